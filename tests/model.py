"""jaxflow.data again, as plain Python generators over NumPy values, with no index arithmetic."""

import builtins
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


class Item(NamedTuple):
    value: Any
    first: bool = False  # starts a segment
    lent: bool = False


def marked(items):
    """The items as a segment of their own."""
    return (item._replace(first=item.first or n == 0) for n, item in enumerate(items))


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


def padded(items, size):
    blank = Item(jax.tree.map(np.zeros_like, items[0].value))
    mask = np.arange(size) < len(items)

    def has_mask(tree):
        leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Masked))
        return any(isinstance(x, Masked) for x in leaves)

    def cover(tree):
        if isinstance(tree, Masked):
            return tree
        return tuple(map(cover, tree)) if has_mask(tree) else Masked(tree, mask)

    return cover(stack(items + [blank] * (size - len(items))))


class Model:
    def __init__(self, generate, endless=False, tags=frozenset()):
        self.generate, self.endless, self.tags = generate, endless, frozenset(tags)

    def then(self, generate, add=(), remove=(), endless=None):
        endless = self.endless if endless is None else endless
        return Model(generate, endless, self.tags - set(remove) | set(add))

    def regrouped(self, generate, add=()):
        """For verbs after which segments make no sense."""
        items = list(itertools.islice(self.generate(0), 1000))
        lost = any(x.first for x in items[1:]) or any(x.lent for x in items)
        return self.then(lambda e: map(Item, generate(e)), [*add, *["lost"] * lost])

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
        return self.streamed(lambda values, _: filter(predicate, values))

    def take_while(self, predicate):
        return self.streamed(lambda xs, _: itertools.takewhile(predicate, xs), endless=False)

    def scan(self, f, init):
        return self.streamed(lambda values, _: streams.scan(f, init, values))

    def unbatch(self):
        return self.streamed(lambda values, _: streams.unbatch(values))

    def flat_map(self, f):
        return self.map(f).unbatch()

    def pack(self, length, whole_documents=False):
        return self.streamed(lambda values, _: streams.pack(values, length, whole_documents))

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
        def generate(e):
            for n, item in enumerate(self.generate(e)):
                data = np.array(order.element_key(key, e, n), np.uint32)
                value = f(item.value, jax.random.wrap_key_data(data))
                yield item._replace(value=jax.tree.map(np.asarray, value))

        return self.then(generate, ["varies"])

    def enumerate(self):
        return self.then(
            lambda e: (
                x._replace(value=(np.int32(n), x.value)) for n, x in enumerate(self.generate(e))
            )
        )

    def named(self, name):
        return self

    def cache(self):
        refuse_if(self.is_stream or self.endless or "varies" in self.tags)
        return self

    def _cut(self):
        return ["cut"] * ("reshuffles" in self.tags)

    def take(self, n):
        return self.then(
            lambda e: itertools.islice(self.generate(e), n), self._cut(), endless=False
        )

    def skip(self, n):
        return self.then(lambda e: itertools.islice(self.generate(e), n, None), self._cut())

    def shard(self, count, index):
        if count == 1:
            return self
        return self.regrouped(
            lambda e: (x.value for x in itertools.islice(self.generate(e), index, None, count))
        )

    def shuffle(self, key, buffer_size=None):
        refuse_if((self.is_stream or self.endless) == (buffer_size is None))
        if buffer_size is not None:
            tags = ["shuffled", "varies", *["reshuffles"] * (not self.endless)]
            return self.streamed(lambda xs, e: streams.shuffle(xs, key, e, buffer_size), tags)

        def generate(e):
            items = list(self.generate(e))
            return (items[n].value for n in order.permutation(key, order.SHUFFLE, e, len(items)))

        return self.regrouped(generate, ["shuffled", "varies", "reshuffles"])

    def repeat(self, count=None):
        refuse_if("cut" in self.tags)
        if self.endless and count != 0:
            return self
        endless = count is None and len(self) > 0

        def generate(e):
            for n in itertools.count() if endless else builtins.range(count or 0):
                yield from marked(self.generate(e * (count or order.GOLDEN) + n))

        tags = ["repeated", *["lost"] * (self.is_stream and count != 1)]
        return self.then(generate, tags, ["reshuffles"] * (count is None), endless)

    def epoch(self, n):
        refuse_if({"cut", "repeated"} & self.tags)
        return self.then(lambda _: self.generate(n), remove=["varies", "reshuffles"])

    def batch(self, size, drop_remainder=None):
        refuse_if(drop_remainder is None and not self.endless and len(self) % size)
        refuse_if(drop_remainder is None and not self.endless and self.is_stream and size > 1)

        def generate(e):
            items = iter(self.generate(e))
            while group := list(itertools.islice(items, size)):
                if drop_remainder is False:
                    yield padded(group, size)
                elif len(group) == size:
                    yield stack(group)

        return self.regrouped(generate)

    def _windows(self, of_segment, overlap):
        refuse_if("lost" in self.tags)
        if self.is_stream:  # One segment, of which the tests read only the start.
            values = self.then(lambda e: (Item(x.value) for x in self.generate(e)))
            return self.then(lambda e: of_segment(list(itertools.islice(values.generate(e), 3000))))
        late = itertools.islice(segments(self.generate(0)), 60, 120 if self.endless else 0)
        endless = any(list(of_segment(segment)) for segment in late)

        def generate(e):
            limit = 60 if self.endless and not endless else None
            for segment in itertools.islice(segments(self.generate(e)), limit):
                yield from marked(of_segment(segment))

        return self.then(generate, ["overlaps"] * overlap, endless=endless)

    def sliding_window(self, size, shift=1, stride=1, drop_remainder=True):
        def of_segment(segment):
            for start in builtins.range(0, len(segment), shift):
                window = segment[start::stride][:size]
                if not drop_remainder:
                    yield Item(padded(window, size), lent=window[0].lent)
                elif len(window) == size:
                    yield Item(stack(window), lent=window[0].lent)

        return self._windows(of_segment, (size - 1) * stride >= shift)

    def forecast_windows(self, context, horizon, shift=1):
        def of_segment(segment):
            cuts = builtins.range(context, len(segment) - horizon + 1)
            for cut in [cut for cut in cuts if not segment[cut].lent][::shift]:
                past, future = segment[cut - context : cut], segment[cut : cut + horizon]
                yield Item((stack(past), stack(future)))

        return self._windows(of_segment, context + horizon > shift)

    def split(self, fractions, key=None, context=0):
        refuse_if({"shuffled", "repeated", "overlaps", "stream"} & self.tags)
        refuse_if(context and (key is not None or "lost" in self.tags))
        refuse_if(key is not None and "lends" in self.tags)
        whole = self
        if key is not None:

            def dealt(e):
                items = list(self.generate(e))
                return (items[n].value for n in order.permutation(key, order.SPLIT, 0, len(items)))

            whole = self.regrouped(dealt)

        def part(number):
            def generate(e):
                items = list(whole.generate(e))
                for segment in [items] if "lost" in whole.tags else segments(items):
                    on_loan = sum(x.lent for x in segment)
                    own = len(segment) - on_loan
                    start, stop = (
                        on_loan + math.floor(math.fsum(fractions[:n]) * own + 0.5)
                        for n in (number, number + 1)
                    )
                    if start < stop:
                        lent = [x._replace(lent=True) for x in segment[:start]]
                        lent = lent[max(start - context, 0) :] if number else lent
                        yield from marked(lent + segment[start:stop])

            lends = any(x.lent for x in generate(0))
            return whole.then(generate, ["lends"] * lends, ["lends"] * ("lost" not in whole.tags))

        return [part(number) for number in builtins.range(len(fractions))]


def from_segments(trees):
    def generate(_):
        for tree in trees:
            rows = builtins.range(len(jax.tree.leaves(tree)[0]))
            yield from marked(Item(jax.tree.map(lambda x, n=n: x[n], tree)) for n in rows)

    return Model(generate)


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

    def generate(e):
        for items in builtins.zip(*(model.generate(e) for model in models), strict=False):
            value, first, lent = builtins.zip(*items, strict=True)
            yield Item(value, any(first), any(lent))

    return Model(generate, not lengths, _tags(models))


def concatenate(models):
    refuse_if(any(model.endless for model in models[:-1]))
    return Model(
        lambda e: itertools.chain.from_iterable(marked(model.generate(e)) for model in models),
        models[-1].endless,
        _tags(models) | ({"lost"} if "stream" in _tags(models) else set()),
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
            yield Item(next(second if draw else first).value)

    return Model(generate, True, _tags(models) | {"lost"})
