"""jaxflow.data again, as plain Python generators over NumPy values, with no index arithmetic."""

import builtins
import contextlib
import itertools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np
import reference_order as order
import reference_streams as streams

from jaxflow.data import Masked


class Refused(Exception):
    pass


def refuse_if(condition):
    if condition:
        raise Refused


_is_cautious = True


def may_refuse_if(condition):
    """For what only an exact analysis could tell to be sound, so that jaxflow may go either way."""
    refuse_if(condition and _is_cautious)


@contextlib.contextmanager
def permissive():
    global _is_cautious
    _is_cautious = False
    try:
        yield
    finally:
        _is_cautious = True


class Item(NamedTuple):
    value: Any
    first: bool = False  # starts a segment
    lent: bool = False
    resumes: bool = False  # that segment is of the same series as the one before
    origin: tuple[int, int] = (0, 0)  # the series, and the row of it


def marked(items, resumes=False):
    """The items as a segment of their own."""
    return (x if n else x._replace(first=True, resumes=resumes) for n, x in enumerate(items))


def unmarked(item):
    return Item(item.value, origin=item.origin)


def in_pieces(series, of_segment):
    """Something of each segment of a series, as the segments of another."""
    pieces = filter(None, (list(of_segment(segment)) for segment in series))
    for n, piece in enumerate(pieces):
        yield from marked(piece, resumes=n > 0)


def series_of(segments):
    series = []
    for segment in segments:
        if series and not segment[0].resumes:
            yield series
            series = []
        series.append(segment)
    if series:
        yield series


def segments(items):
    segment = []
    for item in items:
        if item.first and segment:
            yield segment
            segment = []
        segment.append(item)
    if segment:
        yield segment


def stack(items):
    return jax.tree.map(lambda *xs: np.stack(xs), *(item.value for item in items))


def padded(items, size, on_the_left=False):
    blank = Item(jax.tree.map(np.zeros_like, items[0].value))
    mask, blanks = np.arange(size) < len(items), [blank] * (size - len(items))
    mask, items = (mask[::-1], blanks + items) if on_the_left else (mask, items + blanks)

    def has_mask(tree):
        leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Masked))
        return any(isinstance(x, Masked) for x in leaves)

    def cover(tree):
        if isinstance(tree, Masked):
            return tree
        return tuple(map(cover, tree)) if has_mask(tree) else Masked(tree, mask)

    return cover(stack(items))


class Model:
    def __init__(self, generate, endless=False, tags=frozenset(), shards=(), series_count=1):
        self.generate, self.endless, self.tags = generate, endless, frozenset(tags)
        self.shards, self.series_count = shards, series_count

    def then(self, generate, add=(), remove=(), endless=None):
        endless = self.endless if endless is None else endless
        tags = self.tags - set(remove) | set(add)
        return Model(generate, endless, tags, self.shards, self.series_count)

    def regrouped(self, generate, add=()):
        """For verbs after which segments make no sense."""
        items = list(itertools.islice(self.generate(0), 1000))
        lost = any(x.first for x in items[1:]) or any(x.lent for x in items)
        return self.then(lambda e: map(unmarked, generate(e)), [*add, *["lost"] * lost])

    @property
    def is_stream(self):
        return "stream" in self.tags

    def stream(self):
        if self.is_stream:
            return self
        items = list(itertools.islice(self.generate(0), 1000))
        seams = any(x.first for x in items[1:]) or any(x.lent for x in items)
        return self.then(self.generate, ["stream", *["lost"] * seams])

    def streamed(self, transform, add=(), endless=None):
        """`transform` takes an iterator of values and the epoch, and gives values."""

        def generate(e):
            return map(Item, transform((item.value for item in self.generate(e)), e))

        return self.stream().then(generate, add, endless=endless)

    def filter(self, predicate):
        return self.streamed(lambda values, _: filter(predicate, values), self._by_number())

    def take_while(self, predicate):
        return self.streamed(
            lambda xs, _: itertools.takewhile(predicate, xs), self._by_number(), endless=False
        )

    def scan(self, f, init):
        return self.streamed(lambda values, _: streams.scan(f, init, values))

    def unbatch(self):
        return self.streamed(lambda values, _: streams.unbatch(values), self._by_number())

    def flat_map(self, f):
        return self.map(f).unbatch()

    def pack(self, length, whole_documents=False):
        return self.streamed(
            lambda values, _: streams.pack(values, length, whole_documents), self._by_number()
        )

    def pad(self, length, too_long):
        def resized(document):
            tokens = document.value[document.mask][:length]
            return Masked(
                np.pad(tokens, (0, length - len(tokens))), np.arange(length) < len(tokens)
            )

        return self.map(resized)

    def __iter__(self):
        return (item.value for item in self.generate(0))

    def __len__(self):
        if self.endless:
            raise TypeError
        return sum(1 for _ in self.generate(0))

    def map(self, f):
        def generate(e):
            for item in self.generate(e):
                yield item._replace(value=jax.tree.map(np.asarray, f(item.value)))

        return self.then(generate)

    def random_map(self, f, key):
        refuse_if(("key", key) in self.tags)

        def generate(e):
            for n, item in enumerate(self.generate(e)):
                for count, index in reversed(self.shards):
                    n = n * count + index
                data = np.array(order.element_key(key, e, n), np.uint32)
                value = f(item.value, jax.random.wrap_key_data(data))
                yield item._replace(value=jax.tree.map(np.asarray, value))

        return self.then(generate, ["varies", ("key", key)])

    def enumerate(self):
        return self.then(
            lambda e: (
                x._replace(value=(np.int32(n), x.value)) for n, x in enumerate(self.generate(e))
            ),
            ["numbered"],
        )

    def named(self, name):
        return self

    def cache(self):
        refuse_if(self.is_stream or self.endless or "varies" in self.tags)
        return self

    def _cut(self, leaves_some_out=True):
        if "reshuffles" not in self.tags:
            return []
        return ["cut" if leaves_some_out else "maybe cut"]

    def _by_number(self):
        """The model cannot see whether a function reads the position."""
        return self._cut(leaves_some_out=False) * ("numbered" in self.tags)

    def _has_more_than(self, n):
        return len(list(itertools.islice(self.generate(0), n + 1))) > n

    def take(self, n):
        cut = self._cut(self._has_more_than(n))
        return self.then(lambda e: itertools.islice(self.generate(e), n), cut, endless=False)

    def skip(self, n):
        if n and not self.endless:
            refuse_if("overlaps once" in self.tags and self._has_more_than(n))
            may_refuse_if("may overlap" in self.tags)
        return self.then(lambda e: itertools.islice(self.generate(e), n, None), self._cut(n > 0))

    def shard(self, count, index):
        if count == 1:
            return self
        may_refuse_if("mixed" in self.tags)
        result = self.regrouped(
            lambda e: itertools.islice(self.generate(e), index, None, count),
            self._cut(),
        )
        result.shards += ((count, index),)
        return result

    def select(self, indices):
        refuse_if(self.is_stream or not self._has_more_than(max(indices)))
        cut = self._cut(self._has_more_than(len(set(indices))))

        def chosen(e):
            items = list(itertools.islice(self.generate(e), max(indices) + 1))
            return items, [items[n] for n in indices]

        def ascending(e):
            items, picked = chosen(e)
            yield picked[0]._replace(first=True)
            for (before, n), item in builtins.zip(
                itertools.pairwise(indices), picked[1:], strict=True
            ):
                passed = [x for x in items[before + 1 : n + 1] if x.first]
                is_gap = n - before > min(np.diff(indices))
                resumes = all(x.resumes for x in passed)
                yield item._replace(first=bool(passed) or is_gap, resumes=resumes)

        if indices == sorted(set(indices)):
            result = self.then(ascending, cut)
        else:
            result = self.regrouped(lambda e: chosen(e)[1], [*cut, "reordered", "doubles"])
        result.endless = False
        return result

    def shuffle(self, key, buffer_size=None):
        refuse_if((self.is_stream or self.endless) == (buffer_size is None))
        if buffer_size is not None:
            tags = ["shuffled", "reordered", "varies", *["reshuffles"] * (not self.endless)]
            return self.streamed(lambda xs, e: streams.shuffle(xs, key, e, buffer_size), tags)

        def generate(e):
            items = list(self.generate(e))
            return (items[n] for n in order.permutation(key, order.SHUFFLE, e, len(items)))

        return self.regrouped(generate, ["shuffled", "reordered", "varies", "reshuffles"])

    def repeat(self, count=None):
        if self.endless and count != 0:
            return self
        refuse_if("cut" in self.tags)
        may_refuse_if("maybe cut" in self.tags)
        endless = count is None and len(self) > 0

        def generate(e):
            for n in itertools.count() if endless else builtins.range(count or 0):
                yield from marked(self.generate(e * (count or order.GOLDEN) + n))

        tags = ["repeated", *["lost"] * (self.is_stream and count != 1)]
        removed = ["reshuffles"] * (count is None) + ["overlaps once"] * (count != 1)
        return self.then(generate, tags, removed, endless)

    def epoch(self, n):
        refuse_if({"cut", "repeated"} & self.tags)
        may_refuse_if("maybe cut" in self.tags)
        return self.then(lambda _: self.generate(n), remove=["varies", "reshuffles"])

    def batch(self, size, drop_remainder=None):
        refuse_if(drop_remainder is None and not self.endless and len(self) % size)
        refuse_if(drop_remainder is None and not self.endless and self.is_stream and size > 1)

        def generate(e):
            items = iter(self.generate(e))
            while group := list(itertools.islice(items, size)):
                if drop_remainder is False:
                    yield Item(padded(group, size))
                elif len(group) == size:
                    yield Item(stack(group))

        return self.regrouped(generate, ["batched"])

    def _windows(self, of_segment, overlap, passes_over):
        refuse_if("lost" in self.tags)
        tags = ["may overlap"] * overlap + self._cut() * passes_over
        for segment in segments(itertools.islice(self.generate(0), 200)):
            numbered = [x._replace(value=np.int32(n)) for n, x in enumerate(segment, 1)]
            parts = jax.tree.leaves([x.value for x in of_segment(numbered)])
            rows = [n for part in parts if part.dtype != bool for n in part.tolist() if n]
            if len(set(rows)) < len(rows):
                tags += ["overlaps", *["overlaps once"] * ("repeated" not in self.tags)]
        if self.is_stream:  # One segment, of which the tests read only the start.
            values = self.then(lambda e: (Item(x.value) for x in self.generate(e)))
            return self.then(
                lambda e: of_segment(list(itertools.islice(values.generate(e), 3000))), tags
            )
        late = itertools.islice(segments(self.generate(0)), 60, 120 if self.endless else 0)
        endless = any(list(of_segment(segment)) for segment in late)

        def generate(e):
            limit = 60 if self.endless and not endless else None
            for series in series_of(itertools.islice(segments(self.generate(e)), limit)):
                yield from in_pieces(series, of_segment)

        return self.then(generate, tags, endless=endless)

    def sliding_window(self, size, shift=1, stride=1, drop_remainder=True):
        def of_segment(segment):
            for start in builtins.range(0, len(segment), shift):
                window = segment[start::stride][:size]
                if not drop_remainder:
                    yield Item(padded(window, size), lent=window[0].lent, origin=window[-1].origin)
                elif len(window) == size:
                    yield Item(stack(window), lent=window[0].lent, origin=window[-1].origin)

        return self._windows(
            of_segment, (size - 1) * stride >= shift, size < shift or math.gcd(shift, stride) > 1
        )

    def forecast_windows(self, context, horizon, shift=1, min_context=None):
        def of_segment(segment):
            cuts = builtins.range(min_context or context, len(segment) - horizon + 1)
            for cut in [cut for cut in cuts if not segment[cut].lent][::shift]:
                past, future = segment[:cut][-context:], segment[cut : cut + horizon]
                stacked = padded(past, context, on_the_left=True) if min_context else stack(past)
                yield Item((stacked, stack(future)), origin=past[-1].origin)

        refuse_if("reordered" in self.tags or (min_context and self.is_stream))
        return self._windows(of_segment, context + horizon > shift, context + horizon < shift)

    def _require_series(self):
        refuse_if(self.is_stream)
        may_refuse_if("batched" in self.tags)

    def _in_time(self, items):
        """For each series, its segments from first to last."""
        found = sorted(segments(items), key=lambda segment: segment[-1].origin)
        return [list(own) for _, own in itertools.groupby(found, lambda x: x[-1].origin[0])]

    @property
    def series(self):
        self._require_series()
        own = [x.origin[0] for x in self.generate(0) if not x.lent]
        return {"length": np.bincount(own, minlength=self.series_count)}

    def with_series(self, rows):
        self._require_series()
        return self.then(
            lambda e: (x._replace(value=(x.value, rows[x.origin[0]])) for x in self.generate(e))
        )

    def last_windows(self, context):
        self._require_series()
        refuse_if(self.endless or {"reordered", "lost"} & self.tags)

        def generate(e):
            for *_, segment in self._in_time(self.generate(e)):
                window = padded(segment[-context:], context, on_the_left=True)
                yield Item(window, first=True, origin=segment[-1].origin)

        return self.then(generate, remove=["lends"])

    def sample(self, key, weights=None, per_series=False):
        refuse_if(self.is_stream or self.endless or not len(self))
        refuse_if("shuffled" in self.tags and any(isinstance(x, tuple) for x in self.tags))
        origins = [x.origin[0] for x in self.generate(0)]
        groups = [[n] for n in builtins.range(len(origins))]
        if per_series:
            self._require_series()
            groups = [[n for n, x in enumerate(origins) if x == s] for s in sorted(set(origins))]
            weights = weights and [weights[s] for s in sorted(set(origins))]
        table = weights and order.alias_table(weights)

        def generate(e):
            for n in itertools.count():
                epoch, number = 0 if "shuffled" in self.tags else e * order.GOLDEN + n, n
                for count, index in reversed(self.shards):
                    number = number * count + index
                position = order.sample(key, e, number, groups, table)
                yield unmarked(next(itertools.islice(self.generate(epoch), position, None)))

        added = ["shuffled", "reordered", "repeated", "varies", "lost"]
        removed = ["reshuffles", "cut", "maybe cut", "overlaps once", "mixed"]
        return self.then(generate, added, removed, endless=True)

    def split(self, fractions=(1, 1), key=None, context=0, last=None):
        refuse_if({"shuffled", "repeated", "overlaps", "stream"} & self.tags)
        may_refuse_if({"may overlap", "doubles"} & self.tags)
        refuse_if(context and (key is not None or "lost" in self.tags))
        refuse_if(key is not None and "lends" in self.tags)
        if last:
            self._require_series()
            refuse_if({"reordered", "lost"} & self.tags)
        whole = self
        if key is not None:

            def dealt(e):
                items = list(self.generate(e))
                return (items[n] for n in order.permutation(key, order.SPLIT, 0, len(items)))

            whole = self.regrouped(dealt, ["reordered"])

        def part(number):
            def of_series(series, ends):
                own = [x for segment in series for x in segment if not x.lent]
                start, stop = (
                    math.floor(math.fsum(fractions[:n]) * len(own) + 0.5)
                    for n in (number, number + 1)
                )
                members = set(map(id, own[start:stop]))
                if last:
                    members = {id(x) for x in own if (id(x) in ends) == number}

                def of_segment(segment):
                    places = [n for n, x in enumerate(segment) if id(x) in members]
                    if not places:
                        return []
                    lent = [x._replace(lent=True) for x in segment[: places[0]]]
                    lent = lent[max(len(lent) - context, 0) :] if number else lent
                    return lent + [segment[n] for n in places]

                return in_pieces(series, of_segment)

            def generate(e):
                items = [x._replace() for x in whole.generate(e)]  # Each is then its own object.
                ends = {
                    id(x)
                    for own in (self._in_time(items) if last else ())
                    for x in [x for segment in own for x in segment if not x.lent][-last:]
                }
                for series in [[items]] if "lost" in whole.tags else series_of(segments(items)):
                    yield from of_series(series, ends)

            refuse_if(fractions[number] and not any(not x.lent for x in generate(0)))
            lends = any(x.lent for x in generate(0))
            return whole.then(generate, ["lends"] * lends, ["lends"] * ("lost" not in whole.tags))

        return [part(number) for number in builtins.range(len(fractions))]


def from_segments(trees):
    def generate(_):
        for number, tree in enumerate(trees):
            rows = builtins.range(len(jax.tree.leaves(tree)[0]))
            yield from marked(
                Item(jax.tree.map(lambda x, n=n: x[n], tree), origin=(number, n)) for n in rows
            )

    return Model(generate, series_count=len(trees))


def from_arrays(tree):
    return from_segments([tree])


def range(n):
    return from_arrays(np.arange(n, dtype=np.int32))


def unfold(f, init):
    def generate(_):
        return map(Item, streams.scan(lambda carry, _: f(carry), init, itertools.repeat(None)))

    return Model(generate, True, {"stream"})


def _tags(models):
    if any(model.is_stream for model in models):
        models = [model.stream() for model in models]
    return frozenset().union(*(model.tags for model in models))


def zip(*models):
    lengths = {len(model) for model in models if not model.endless}
    refuse_if(len(lengths) > 1)
    counts = [model.series_count for model in models]

    def generate(e):
        for items in builtins.zip(*(model.generate(e) for model in models), strict=False):
            value, first, lent, _, origins = builtins.zip(*items, strict=True)
            resumes = all(x.resumes for x in items if x.first)
            yield Item(value, any(first), any(lent), resumes, origins[np.argmax(counts)])

    return Model(generate, not lengths, _tags(models), models[0].shards, max(counts))


def concatenate(models):
    """Of parts of one source, like `mix`."""
    refuse_if(any(model.endless for model in models[:-1]))
    return Model(
        lambda e: itertools.chain.from_iterable(marked(model.generate(e)) for model in models),
        models[-1].endless,
        _tags(models) | {"doubles"} | ({"lost"} if "stream" in _tags(models) else set()),
        models[0].shards,
        models[0].series_count,
    )


def mix(models, weights):
    """Two inputs only: the second is drawn whenever it is owed half an element."""
    refuse_if(not all(model.endless for model in models))

    def generate(e):
        first, second = (iter(model.generate(e)) for model in models)
        owed = Fraction(0)
        while True:
            owed += Fraction(weights[1], sum(weights))
            draw = owed >= Fraction(1, 2)
            owed -= draw
            yield unmarked(next(second if draw else first))

    tags = _tags(models) | {"lost", "mixed"}
    return Model(generate, True, tags, models[0].shards, models[0].series_count)
