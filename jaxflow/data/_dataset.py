"""`Dataset`: chained verbs, as a thin front over a tree of operators."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, overload

import jax
import numpy as np

from jaxflow.data import _collecting, _display, _habits, _handles, _reading, _verbs
from jaxflow.data._reading import AnyState, Pipeline
from jaxflow.data._recipe import Recipe, Stage, digest_of, random_map_stage, stage, vocabulary_of
from jaxflow.data.core import wide
from jaxflow.data.core.arguments import (
    MAX_COUNT,
    Key,
    flag,
    function,
    integer_scalar,
    key_words,
    reals,
    whole_number,
)
from jaxflow.data.core.iterator import Iterator
from jaxflow.data.core.outline import require_decoded
from jaxflow.data.core.placing import replicate
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.indexed import cache, distribute, order, select, split, windows
from jaxflow.data.streams.base import Stream


@pytree
class Dataset:
    """An immutable sequence of elements, each a pytree of arrays.

    A dataset is itself a pytree, whose leaves are its source arrays and keys. Pass it into
    compiled functions as an argument; one that is closed over may be compiled in as a constant.

    >>> ds = jf.data.range(6).batch(2)
    >>> first, state = jax.jit(lambda ds, state: ds.next(state))(ds, ds.init())
    >>> first.tolist(), [rest.tolist() for rest in ds.iterate(state)]
    ([0, 1], [[2, 3], [4, 5]])
    """

    _operator: Pipeline
    _recipe: Recipe
    _sharding: jax.NamedSharding | None = static(default=None)

    @functools.cached_property
    def _reader(self) -> Pipeline:
        """The operator to read from. Verbs build on `_operator`, so distribute stays last."""
        if self._sharding is None:
            return self._operator
        return _reading.distributed(self._operator, self._sharding)

    def _then(self, operator: Pipeline, last: Stage) -> "Dataset":
        return assembled(operator, (*self._recipe, last), self._sharding)

    # Reading

    def init(self) -> AnyState:
        """The state before the first element."""
        return _reading.start(self._reader)

    def next(self, state: AnyState) -> tuple[Element, AnyState]:
        """The element at `state`, and the state after it. Pure, so it runs under any transform.

        Past the end, an eager call raises `OutOfRangeError`. Compiled code cannot raise: it gets
        poison (NaN, the integer extreme, an all-false mask), and a state whose next eager use does.

        >>> ds = jf.data.range(3)
        >>> element, state = ds.next(ds.init())
        >>> int(element), int(ds.next(state)[0])
        (0, 1)
        """
        return _reading.next_element(self._reader, state)

    def done(self, state: AnyState) -> jax.Array:
        """A boolean scalar: whether nothing is left."""
        return _reading.is_done(self._reader, state)

    def iterate(self, state: AnyState | None = None) -> Iterator:
        """A Python iterator from `state`, or from the start; its `.state` is the position consumed.

        >>> ds = jf.data.range(4)
        >>> it = ds.iterate()
        >>> int(next(it)), [int(x) for x in ds.iterate(it.state)]
        (0, [1, 2, 3])
        """
        return _reading.iterator(self, self._reader, self.init() if state is None else state)

    def __iter__(self) -> Iterator:
        return self.iterate()

    def __len__(self) -> int:
        if _verbs.indexed_only("len", self._operator).outline.endless:
            raise TypeError("An endless dataset has no len. Limit it with take(n) or repeat(n).")
        return self._operator.size

    def __bool__(self) -> bool:
        if isinstance(self._operator, Stream):
            return not self.done(self.init())
        return self._operator.size > 0

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray[Any, Any]) -> "Dataset": ...

    @overload
    def __getitem__(self, index: int | np.integer[Any] | jax.Array) -> Element: ...

    def __getitem__(self, index: Any) -> Any:
        """One element, at the same cost wherever it is. The index may be negative, or traced.

        A slice gives a dataset, by `take`, `shard` and `skip`, and so does an array, by `select`.

        >>> ds = jf.data.range(10)
        >>> int(ds[-1]), ds[2:5].to_arrays().tolist(), ds[[7, 0]].to_arrays().tolist()
        (9, [2, 3, 4], [7, 0])
        """
        if type(index) is not int:
            if isinstance(index, slice):
                return self._sliced(index)
            if isinstance(index, list | range) or getattr(index, "shape", ()) != ():
                return self.select(index)
            index = integer_scalar("ds[i]", "the index", index, minimum=-MAX_COUNT)
        return _reading.element_at(_verbs.indexed_only("ds[i]", self._reader), index)

    def _sliced(self, part: slice) -> "Dataset":
        start, stop, step = (
            None if x is None else whole_number("ds[a:b]", "a bound or step", x, -MAX_COUNT)
            for x in (part.start, part.stop, part.step)
        )
        if step == 0:
            raise ValueError("ds[a:b]: the step is 0. Pass another, or leave it out.")
        step = step or 1
        if min(start or 0, stop or 0, step) < 0:
            start, stop, step = slice(start, stop, step).indices(len(self))
            if step < 0:
                return self.select(range(start, stop, step))
        ds, (rounds, first) = self if stop is None else self.take(stop), divmod(start or 0, step)
        ds = ds.shard(step, first) if step > 1 else ds
        return ds.skip(rounds) if rounds else ds

    def to_arrays(self) -> Element:
        """Every element of finite data, stacked along a new leading axis, as NumPy arrays.

        >>> jf.data.range(5).filter(lambda x: x > 2).to_arrays().tolist()
        [3, 4]
        """
        return _collecting.to_arrays(self._operator, self._sharding)

    @property
    def element_spec(self) -> Element:
        """An element's structure, with a `jax.ShapeDtypeStruct` for each array.

        >>> jf.data.from_arrays(np.zeros((8, 3), np.float32)).batch(4).element_spec.shape
        (4, 3)
        """
        require_decoded("element_spec", self._operator.outline)
        return self._operator.outline.spec.tree()

    @property
    def vocabulary(self) -> dict[str, tuple[Any, ...]]:
        """For each categorical column of a table, the value that each code stands for."""
        return vocabulary_of("vocabulary", self._recipe)

    def __repr__(self) -> str:
        return _display.text(_display.caption(self._operator, self._sharding), self._recipe)

    def _repr_html_(self) -> str:
        return _display.html(_display.caption(self._operator, self._sharding), self._recipe)

    if not TYPE_CHECKING:  # An editor should still flag a name that does not exist.

        def __getattr__(self, name: str) -> NoReturn:
            raise _habits.no_method(name)

    # Handles

    def to_string_handle(self, state: AnyState) -> str:
        """The position as a short ASCII string that is valid in any process.

        It also records what decides the order, but cannot see data values or functions' bodies.

        >>> ds = jf.data.range(5)
        >>> handle = ds.to_string_handle(ds.next(ds.init())[1])
        >>> [int(x) for x in ds.iterate(ds.from_string_handle(handle))]
        [1, 2, 3, 4]
        """
        return _reading.to_handle(self._operator, self._recipe, state)

    def from_string_handle(self, handle: str) -> AnyState:
        """The state in a handle. Raises `HandleError` if it is damaged, or another pipeline's."""
        held = _reading.held_bytes(self._operator)
        contents = _handles.decode_for(handle, self._recipe, self._operator.outline, held)
        return _reading.from_handle(self._reader, contents)

    def named(self, name: str) -> "Dataset":
        """The same elements, under a name that handles record, to tell like pipelines apart.

        >>> train, val = (jf.data.range(3).named(name) for name in ("train", "val"))
        >>> jf.data.resume(val.to_string_handle(val.init()), [train, val]).dataset is val
        True
        """
        if not isinstance(name, str):
            raise TypeError(f"named: name is {name!r}. Pass a string.")
        return self._then(self._operator, stage("named", name=name))

    # Devices

    def distribute(self, sharding: jax.NamedSharding | None = None) -> "Dataset":
        """The same elements as global arrays, with axis 0 split over all devices or as given.

        The sources are replicated, and each device reads its own rows. Handles do not record the
        sharding, so a job can continue on any number of devices.

        >>> batch = jf.data.range(64).batch(16).distribute()[1]
        >>> batch.shape, batch.addressable_shards[0].data.tolist()  # on 8 devices
        ((16,), [16, 17])
        """
        return assembled(self._operator, self._recipe, distribute.checked_sharding(sharding))

    # Grouping

    def sliding_window(
        self, size: int, shift: int = 1, stride: int = 1, drop_remainder: bool = True
    ) -> "Dataset":
        """Windows of `size` elements, `stride` apart, that start every `shift` elements.

        This is TensorFlow's SlidingWindowDataset, applied to each segment by itself. With
        `drop_remainder=False` the short windows at the end are kept, and all are `Masked`.

        >>> [window.tolist() for window in jf.data.range(7).sliding_window(3, shift=2)]
        [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
        """
        verb = "sliding_window"
        shape = windows.Shape(
            whole_number(verb, "size", size, minimum=1),
            whole_number(verb, "shift", shift, minimum=1),
            whole_number(verb, "stride", stride, minimum=1),
            padded=not flag(verb, "drop_remainder", drop_remainder),
        )
        last = stage(
            verb,
            size=shape.size,
            shift=shape.shift,
            stride=shape.stride,
            drop_remainder=not shape.padded,
        )
        return self._then(_verbs.windows(self._operator, verb, shape), last)

    def forecast_windows(self, context: int, horizon: int, shift: int = 1) -> "Dataset":
        """`(past, future)` pairs: `context` elements, and the `horizon` that follow them.

        Rows that `split` lent as look-back are never in a future.

        >>> past, future = jf.data.range(10).forecast_windows(3, 2)[0]
        >>> past.tolist(), future.tolist()
        ([0, 1, 2], [3, 4])
        """
        verb = "forecast_windows"
        context = whole_number(verb, "context", context, minimum=1)
        size = context + whole_number(verb, "horizon", horizon, minimum=1)
        shape = windows.Shape(size, whole_number(verb, "shift", shift, minimum=1), context=context)
        last = stage(verb, context=context, horizon=size - context, shift=shape.shift)
        return self._then(_verbs.windows(self._operator, verb, shape), last)

    def batch(self, size: int, drop_remainder: bool | None = None) -> "Dataset":
        """Groups neighbours along a new leading axis.

        If `size` does not divide the length you must choose: `drop_remainder=True` drops the
        short last batch, and `False` pads it and makes every batch `Masked`.

        >>> jf.data.range(6).batch(2)[1].tolist()
        [2, 3]
        """
        size = whole_number("batch", "size", size, minimum=1)
        if drop_remainder is not None:
            drop_remainder = flag("batch", "drop_remainder", drop_remainder)
        last = stage("batch", size=size, drop_remainder=drop_remainder)
        return self._then(_verbs.batch(self._operator, size, drop_remainder), last)

    # Order

    def shuffle(self, key: Key, buffer_size: int | None = None) -> "Dataset":
        """A pseudorandom permutation of all elements, new in each epoch of a later `repeat`.

        `key` is a JAX key or a seed in [0, 2**32). There is no table. Only a stream or endless
        data takes `buffer_size`: each element is then drawn from the next that many.

        >>> sorted(int(x) for x in jf.data.range(5).shuffle(0))
        [0, 1, 2, 3, 4]
        """
        words = key_words("shuffle", key)
        if buffer_size is None:
            whole = _verbs.indexed_only("shuffle", self._operator)
            return self._then(order.shuffle(whole, words), stage("shuffle", key=words))
        size = whole_number("shuffle", "buffer_size", buffer_size, minimum=1)
        last = stage("buffered_shuffle", called="shuffle", key=words, buffer_size=size)
        return self._then(_verbs.buffered_shuffle(self._operator, words, size), last)

    def repeat(self, count: int | None = None) -> "Dataset":
        """`count` epochs, or endlessly many. Batches run across the seams; windows do not.

        >>> jf.data.range(3).repeat().batch(4)[1].tolist()
        [1, 2, 0, 1]
        """
        if count is not None:
            count = whole_number("repeat", "count (None for endless)", count)
        return self._then(_verbs.repeat(self._operator, count), stage("repeat", count=count))

    def epoch(self, n: int | jax.Array) -> "Dataset":
        """Pass `n` of `repeat()`, alone. `n` may be traced, and a new one never recompiles.

        >>> ds = jf.data.range(100).shuffle(0)
        >>> int(ds.epoch(2)[7]) == int(ds.repeat()[207])
        True
        """
        words = jax.device_put(wide.words_of(integer_scalar("epoch", "n", n)))
        return self._then(_verbs.epoch(self._operator, words), stage("epoch", n=words))

    # Computing

    def map(self, f: Callable[[Element], Element]) -> "Dataset":
        """Applies a pure JAX function to each element, which it receives as one argument.

        >>> float(jf.data.range(4).map(lambda x: x / 2)[3])
        1.5
        """
        f = function("map", "f", f)
        return self._then(_verbs.map_elements(self._operator, f), stage("map", f))

    def random_map(self, f: Callable[[Element, jax.Array], Element], key: Key) -> "Dataset":
        """Applies `f(element, key)`, with a key of its own for each element, epoch and shard.

        Each `random_map` in a chain needs another `key`.

        >>> noisy = jf.data.range(4).random_map(lambda x, key: x + jax.random.uniform(key), 0)
        >>> bool(noisy[3] == noisy.batch(2)[1][1]), bool(noisy[3] == noisy.epoch(1)[3])
        (True, False)
        """
        f, words = function("random_map", "f", f), key_words("random_map", key)
        last = random_map_stage(self._recipe, f, key, words)
        return self._then(_verbs.random_map(self._operator, f, words), last)

    def host_map(self, f: Callable[[Any], Any], *, threads: int | None = None) -> "Dataset":
        """Applies a Python function, such as a decoder, on a pool of threads and in order.

        It gets the source's own objects, or else NumPy arrays, and runs once now for the shapes.

        >>> [int(x) for x in jf.data.range(3).host_map(lambda n: len(str(10**n)))]
        [1, 2, 3]
        """
        f = function("host_map", "f", f)
        threads = min(32, (os.cpu_count() or 1) + 4) if threads is None else threads
        threads = whole_number("host_map", "threads", threads, minimum=1)
        operator = _verbs.host_map(self._operator, f, threads, _reading.first_element)
        return self._then(operator, stage("host_map", f))

    def enumerate(self) -> "Dataset":
        """`(position, element)` pairs.

        >>> [int(x) for x in jf.data.range(9).skip(5).enumerate()[1]]
        [1, 6]
        """
        return self._then(_verbs.enumerate_elements(self._operator), stage("enumerate"))

    def cache(self) -> "Dataset":
        """Computes all elements now and keeps them on the device, so earlier maps run once.

        >>> jf.data.range(4).map(jnp.square).cache().batch(4)[0].tolist()
        [0, 1, 4, 9]
        """
        return self._then(cache.cache(_verbs.indexed_only("cache", self._operator)), stage("cache"))

    # Selecting

    def take(self, n: int) -> "Dataset":
        """The first `n` elements, or all if there are fewer.

        >>> len(jf.data.range(3).repeat().take(10))
        10
        """
        n = whole_number("take", "n", n)
        return self._then(_verbs.take(self._operator, n), stage("take", n=n))

    def skip(self, n: int) -> "Dataset":
        """All but the first `n` elements. No skipped element is read.

        It is refused on one pass of overlapping windows, where it would look like a held-out part.

        >>> int(jf.data.range(10).repeat().skip(2**40)[0])
        6
        """
        n = whole_number("skip", "n", n)
        return self._then(_verbs.skip(self._operator, n), stage("skip", n=n))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Every `num_shards`-th element, from `index`. Shards may differ in length by one.

        >>> [int(x) for x in jf.data.range(8).shard(3, 1)]
        [1, 4, 7]
        """
        num_shards = whole_number("shard", "num_shards", num_shards, minimum=1)
        index = whole_number("shard", "index", index)
        last = stage("shard", num_shards=num_shards, index=index)
        return self._then(_verbs.shard(self._operator, num_shards, index), last)

    def select(self, indices: Any) -> "Dataset":
        """The elements at those positions, in that order.

        Args:
            indices: Integers, which may be negative, repeated or traced; or a boolean for each
                element. Windows never cross a gap between ascending indices.

        >>> ds = jf.data.from_arrays(np.array([10, 11, 12, 13]))
        >>> ds.select([3, 0]).to_arrays().tolist()
        [13, 10]
        >>> ds.select([True, False, True, False]).to_arrays().tolist()
        [10, 12]
        """
        whole = _verbs.indexed_only("select", self._operator)
        positions = select.positions_of(whole.outline, indices)
        digest = positions if isinstance(positions, jax.core.Tracer) else digest_of(positions)
        last = stage("select", count=len(positions), indices=digest)
        return self._then(select.select(whole, positions), last)

    def split(
        self, parts: Sequence[float], key: Key | None = None, context: int = 0
    ) -> tuple["Dataset", ...]:
        """Divides the dataset by fractions or counts that cover it. Membership never changes.

        Each series is cut once, in order, or, with `key`, all elements are dealt out at random.
        `context` lends each later part that many earlier rows, as look-back for its first windows.

        >>> train, test = jf.data.range(10).split([0.8, 0.2], context=3)
        >>> [(past.tolist(), int(future[0])) for past, future in test.forecast_windows(3, 1)]
        [([5, 6, 7], 8), ([6, 7, 8], 9)]
        """
        words = None if key is None else key_words("split", key)
        context = whole_number("split", "context", context)
        parts = reals("split", "parts", parts, "[0.8, 0.2]")
        shares, whole = tuple(parts), _verbs.indexed_only("split", self._operator)
        result = []
        for number, part in enumerate(split.split(whole, parts, words, context)):
            verb = _handles.SPLIT_ACROSS_GAPS if part.spans_gaps else "split"
            last = stage(
                verb, called="split", parts=shares, part=number, context=context, key=words
            )
            result.append(self._then(part.operator, last))
        return tuple(result)

    # Making a stream

    def filter(self, predicate: Callable[[Element], Any]) -> "Dataset":
        """A stream of the elements for which a pure JAX function is true.

        >>> [int(x) for x in jf.data.range(7).filter(lambda x: x % 3 == 0)]
        [0, 3, 6]
        """
        predicate = function("filter", "predicate", predicate)
        stream = _verbs.filter_elements(self._operator, predicate)
        return self._then(stream, stage("filter", predicate))

    def take_while(self, predicate: Callable[[Element], Any]) -> "Dataset":
        """A stream that ends before the first element for which the predicate is false.

        >>> [int(x) for x in jf.data.range(4).repeat().take_while(lambda x: x < 2)]
        [0, 1]
        """
        predicate = function("take_while", "predicate", predicate)
        stream = _verbs.take_while(self._operator, predicate)
        return self._then(stream, stage("take_while", predicate))

    def scan(self, f: Callable[[Any, Element], tuple[Any, Element]], init: Any) -> "Dataset":
        """A stream of `y` from `carry, y = f(carry, element)`. Each epoch starts from `init`.

        >>> [int(x) for x in jf.data.range(5).scan(lambda total, x: (total + x, total + x), 0)]
        [0, 1, 3, 6, 10]
        """
        f = function("scan", "f", f)
        stream = _verbs.scan(self._operator, f, init)
        return self._then(stream, stage("scan", f, carry=Spec.of(stream.first)))

    def unbatch(self) -> "Dataset":
        """A stream of each element's rows along axis 0, without the padding of a `Masked`.

        >>> [int(x) for x in jf.data.range(3).batch(2, drop_remainder=False).unbatch()]
        [0, 1, 2]
        """
        stream = _verbs.unbatch(self._operator)
        return self._then(stream, stage("unbatch", input=self._operator.outline.spec))

    def flat_map(self, f: Callable[[Element], Element]) -> "Dataset":
        """`map(f).unbatch()`. Return a `Masked` to give a number of rows that varies.

        >>> def that_many(n):
        ...     return jf.data.Masked(jnp.full(3, n), jnp.arange(3) < n)
        >>> [int(x) for x in jf.data.range(3).flat_map(that_many)]
        [1, 2, 2]
        """
        return self.map(function("flat_map", "f", f)).unbatch()

    def pack(self, length: int, *, whole_documents: bool = False) -> "Dataset":
        """Packs rows of tokens, `Masked` where lengths differ, into a stream of rows of `length`.

        Each is a dict of `tokens`, `segment_ids` (from 1; 0 is padding) and `positions` (from 0 in
        each segment). A document that does not fit continues in the next row or, with
        `whole_documents`, waits for one with room, and is split only if longer than a row.

        >>> rows = jf.data.range(6).batch(3).pack(4)
        >>> [(row["tokens"].tolist(), row["segment_ids"].tolist()) for row in rows]
        [([0, 1, 2, 3], [1, 1, 1, 2]), ([4, 5, 0, 0], [1, 1, 0, 0])]
        """
        length = whole_number("pack", "length", length, minimum=1)
        whole = flag("pack", "whole_documents", whole_documents)
        spec = self._operator.outline.spec
        last = stage("pack", length=length, whole_documents=whole, input=spec)
        return self._then(_verbs.pack(self._operator, length, whole), last)


def assembled(
    operator: Pipeline, recipe: Recipe, sharding: jax.NamedSharding | None = None
) -> Dataset:
    if sharding is not None:
        distribute.require_divisible(operator, sharding)
        operator, recipe = replicate((operator, recipe), sharding)
    return Dataset(operator, _display.annotated(recipe, operator), sharding)


def operator_of(verb: str, dataset: object) -> Pipeline:
    if not isinstance(dataset, Dataset):
        kind, remedy = type(dataset), "Make one from arrays with jaxflow.data.from_arrays."
        if kind.__module__.startswith("jaxflow."):
            remedy = "Pass the dataset itself, with distribute() if it is for many devices."
        raise TypeError(f"{verb}: got {kind.__name__} where a Dataset belongs. {remedy}")
    return dataset._reader
