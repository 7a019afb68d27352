"""Reads host data from Python: ahead, on threads, and with no callback."""

import abc
import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import is_key, without_key_type
from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import AnyFunction, is_tracing
from jaxflow.data.core import planning, wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.budget import BLOCK_BYTES, MAX_BLOCK, block_length
from jaxflow.data.core.indexed import only_where, rows_at
from jaxflow.data.core.metadata import Lineage, require_decoded
from jaxflow.data.core.placing import dealt_out, replicate
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import Pipeline, Stream, count_up, int32
from jaxflow.data.core.wide import u64
from jaxflow.data.host import loading
from jaxflow.data.host.arrow import ArrowRows
from jaxflow.data.host.collating import cache_of, steps_of
from jaxflow.data.host.feeds import FIXED_RECORDS
from jaxflow.data.host.files import Files
from jaxflow.data.host.streams import StagedStream, Usage, detached_stream
from jaxflow.data.host.workers import Pace, Pool, ahead
from jaxflow.data.ops.distribute import distributed
from jaxflow.data.read.agreement import require_agreement, spans_all_processes
from jaxflow.data.read.base import AnyState, Block, Reader, Ready
from jaxflow.data.read.cursor import Cursor, Loop
from jaxflow.data.read.indexed import IndexedReader
from jaxflow.data.read.streams import StreamReader, StreamState, stacked
from jaxflow.errors import ReadError, StreamError

_SHARED_BLOCK = 8  # Processes must make the same calls, so there the length cannot follow a clock.
_SMALL_BYTES, _MAX_SMALL_BLOCK = 2**20, 1024


class HostBlock(NamedTuple):
    rows: Block
    """On the device, with whatever comes from the host loaded."""
    start: int
    count: int  # type: ignore[assignment]
    state_after: Callable[[int], AnyState]
    is_last: bool
    failure: Callable[[], Exception] | None = None
    """Makes the error that follows its elements."""
    found: Any = None
    """What other processes must have found too."""


class HostReader(Reader):
    """Inside a trace it reads as any other does, and its operators call back to the host."""

    is_private = True

    @property
    @abc.abstractmethod
    def block_capacity(self) -> int: ...

    @abc.abstractmethod
    def load(
        self, state: Any, position: int, count: int, capacity: int, pool: Pool, usage: Usage
    ) -> HostBlock:
        """Up to `count` elements from a state at `position`."""

    def fixed_length(self) -> int | None:
        """The length of every block, where it must not depend on timing."""
        sharding = self.pipeline.sharding
        return None if sharding is None or sharding.is_fully_addressable else _SHARED_BLOCK

    def forget(self, everything: bool) -> None:
        for step in steps_of(self.pipeline):
            cache_of(step).forget(everything)

    def start(self) -> AnyState:
        self.forget(everything=True)
        return super().start()  # type: ignore[safe-super]

    def peek(self, verb: str, state: AnyState) -> tuple[Element, AnyState] | None:
        require_decoded("reading", self.pipeline.meta)
        if (position := self.position(verb, state)) == self.length:
            return None
        with Pool() as pool:
            block = self._agreed(verb, self.load(state, position, 1, 1, pool, Usage()))
        if block.count:
            return _element(self.compiled, block.rows, int32()), block.state_after(1)
        if block.failure:
            raise block.failure()
        return None

    def blocks(
        self, verb: str, state: AnyState, end: int | None
    ) -> Generator[HostBlock, None, None]:
        """Each is read while the one before is used. The threads last as long as this does."""
        require_decoded("reading", self.pipeline.meta)
        position = self.position(verb, state)
        self.forget(everything=not position)
        end = min(x for x in (end, self.length, MAX_COUNT) if x is not None)
        capacity = self.block_capacity if position < end else 1
        pace = Pace(capacity, self.fixed_length() if position < end else None)

        def read(state: AnyState, position: int) -> Iterator[HostBlock]:
            while position < end:
                usage, count = Usage(), min(pace.length, end - position)
                yield (block := self.load(state, position, count, capacity, pool, usage))
                if block.is_last:
                    return
                pace.update(pool, count, usage.seconds, usage.nbytes)
                position += count
                state = None if self.length is not None else block.state_after(count)

        with Pool(reads_ahead=True) as pool:
            for block in ahead(read(state, position), pool):
                yield self._agreed(verb, block)
                if block.failure:
                    raise block.failure()
                position += block.count
        if position == self.length:
            self.require_end(verb, state)

    def _agreed(self, verb: str, block: HostBlock) -> HostBlock:
        if block.found is not None:
            try:
                require_agreement(verb, block.start, block.found)
            except StreamError as disagreement:
                raise (block.failure() if block.failure else disagreement) from None
        return block

    def cursor(self, verb: str, state: AnyState, end: int | None) -> Cursor:
        return _HostCursor(verb, self, state, end)

    def ready(self, state: AnyState) -> Generator[Ready, None, None]:
        with contextlib.closing(self.blocks("iterate", state, None)) as blocks:
            for block in blocks:
                start = 0
                while start < block.count:
                    if block.count - start >= self._unrolled > 1:
                        elements = _elements(self.compiled, block.rows, int32(start))
                    else:
                        elements = [_element(self.compiled, block.rows, int32(start))]
                    yield elements, functools.partial(_state_within, block, start)
                    start += len(elements)

    @functools.cached_property
    def _unrolled(self) -> int:
        return _capacities.eval_shape(self.compiled).shape[0]


def _state_within(block: HostBlock, start: int, count: int) -> AnyState:
    return block.state_after(start + count)


@bounded_jit()
def _capacities(reader: Reader) -> jax.Array:
    """Its shape holds them. It is jitted so that they are worked out once for each structure."""
    return jnp.zeros((reader.unrolled_capacity(),))


@bounded_jit()
def _element(reader: Reader, block: Block, place: jax.Array) -> Element:
    return reader.element(block, place)


@bounded_jit()
def _elements(reader: Reader, block: Block, start: jax.Array) -> list[Element]:
    return [reader.element(block, start + n) for n in range(reader.unrolled_capacity())]


@pytree
class _LoadedBlock:
    reader: Reader
    rows: Block

    def fold(self, step: AnyFunction, carry: Any, start: jax.Array, stop: jax.Array) -> Any:
        def body(place: jax.Array, carry: Any) -> Any:
            return step(carry, self.reader.element(self.rows, place))

        return count_up(body, carry, stop, start=start)[::-1]


class _HostCursor(Cursor):
    def __init__(self, verb: str, reader: HostReader, state: AnyState, end: int | None) -> None:
        super().__init__(verb, reader, state)
        self._blocks = reader.blocks(verb, state, end)
        self._block: HostBlock | None = None

    def has_more(self) -> bool:
        while self._block is None or self.position == self._block.start + self._block.count:
            if (block := next(self._blocks, None)) is None:
                return False
            self._block = block
        return True

    def fold(self, loop: Loop[Any], steps: int) -> Any:
        block = self._block
        assert block is not None
        start = self.position - block.start
        stop = min(start + steps, block.count)
        result, _ = loop(_LoadedBlock(self.reader.compiled, block.rows), int32(start), int32(stop))
        self.state, self.position = block.state_after(stop), block.start + stop
        return jax.block_until_ready(result)  # Or blocks would pile up behind a slow step.

    def close(self) -> None:
        self._blocks.close()


@pytree
class IndexedHostReader(HostReader, IndexedReader):
    @functools.cached_property
    def compiled(self) -> Reader:
        return IndexedReader(loading.detached(self.pipeline))

    @functools.cached_property
    def block_capacity(self) -> int:
        nbytes, size = _nbytes.eval_shape(self.compiled).shape[0], self.length
        capacity = block_length(BLOCK_BYTES, nbytes, min(size, MAX_BLOCK))
        if all(isinstance(step, Files | ArrowRows) for step in steps_of(self.pipeline)):
            return max(capacity, block_length(_SMALL_BYTES, nbytes, min(size, _MAX_SMALL_BLOCK)))
        return capacity

    def fixed_length(self) -> int | None:
        if any(step.sees_batches for step in steps_of(self.pipeline)):
            return max(FIXED_RECORDS // loading.loaded_type(self.pipeline)[1], 1)
        return super().fixed_length()

    @functools.cached_property
    def _reads_rows_again(self) -> bool:
        return loading.reads_rows_again(self.pipeline)

    def load(
        self, state: Any, position: int, count: int, capacity: int, pool: Pool, usage: Usage
    ) -> HostBlock:
        operator, began = self.pipeline, time.perf_counter()
        plans = loading.planned(operator, position, capacity)
        plans, good, error = loading.load(operator, plans, count, pool, self._reads_rows_again)
        usage.seconds += time.perf_counter() - began
        pool.require_open()
        if error is not None and not (
            operator.sharding is None or operator.sharding.is_fully_addressable
        ):
            good = 0  # The other processes have not stopped here, and must not be met half way.
        rows = jax.device_put(plans) if operator.sharding is None else operator.placed(plans)
        failure = functools.partial(self._failure, error, position + good) if error else None
        state_after = functools.partial(self.moved, state, position)
        return HostBlock(rows, position, good, state_after, error is not None, failure)

    def _failure(self, error: ReadError, position: int) -> ReadError:
        self.forget(everything=False)
        error.add_note(f"The dataset has given {position:,} elements, and can resume from there.")
        return error

    def load_shards(self, held: None, indices: Sequence[int], shards: int, shared: bool) -> Any:
        if not self.length:
            return None
        index = np.array(indices, u64)[:, None]
        plans = only_where(index < u64(self.length), planning.plan_at(self.pipeline, index))
        with Pool() as pool:
            plans, _, error = loading.load(
                self.pipeline, plans, len(index), pool, self._reads_rows_again
            )
        if error is not None:
            raise self._failure(error, min(indices))
        return plans, np.tile(wide.words_of(self.length), (len(index), 1)), None


@bounded_jit()
def _nbytes(reader: Reader) -> jax.Array:
    return jnp.zeros(planning.cost(reader.pipeline).nbytes, bool)


@pytree
class StreamHostReader(HostReader, StreamReader):
    """One device runs the stream, once, and its blocks are then dealt out."""

    @functools.cached_property
    def _staged(self) -> StagedStream:
        stream = self.pipeline
        return StagedStream(stream if stream.sharding is None else stream.upstream)

    @functools.cached_property
    def compiled(self) -> Reader:
        if is_tracing():  # Its arrays may be traced, and only its shapes are wanted.
            return StreamReader(detached_stream(self.pipeline, []))
        return StreamReader(distributed(self._staged.detached, self.pipeline.sharding))

    @functools.cached_property
    def block_capacity(self) -> int:
        self._staged.prepare(capacity := max(self.unrolled_capacity(), self.loop_capacity()))
        return capacity

    @functools.cached_property
    def _capacity(self) -> int:
        return self.block_capacity

    def pull(
        self, state: Any, requested: int, capacity: int, pool: Pool | None = None, usage: Any = None
    ) -> tuple[Block, int, Any]:
        with Pool() if pool is None else contextlib.nullcontext(pool) as pool:
            block, count, held, fault = self._staged.pull(
                state.held, 0, requested, capacity, pool, usage
            )
        position = wide.words_of(wide.int_of(state.position) + int(count))
        return block, int(count), StreamState(position, int32(int(fault)), held)

    def load(
        self, state: Any, position: int, count: int, capacity: int, pool: Pool, usage: Usage
    ) -> HostBlock:
        block, good, after = self.pull(state, count, capacity, pool, usage)
        fault, sharding, found = int(after.fault), self.pipeline.sharding, None

        @functools.cache
        def state_after(taken: int) -> AnyState:
            """Within the block, or before a fault, it is found by pulling again."""
            known = (
                after
                if taken == count
                else self.pull(state, taken, capacity)[2]
                if taken
                else state
            )
            return replicate(known, sharding)

        if spans_all_processes(sharding):
            found = (
                rows_at(jax.tree.map(without_key_type, block), slice(good)),
                np.array([good, fault > 0]),
            )
        failure = (
            functools.partial(self.error_for, "reading", fault, position + good) if fault else None
        )
        if fault:
            state_after(good)  # Now, since the failed pass is forgotten once its error is raised.
        return HostBlock(
            dealt_out(block, sharding), position, good, state_after, good < count, failure, found
        )

    def error_for(self, verb: str, fault: int, position: int) -> Exception:
        errors = [cache_of(step).errors.get(fault) for step in steps_of(self.pipeline)]
        self.forget(everything=False)
        return next(filter(None, errors), None) or super().error_for(verb, fault, position)

    def load_shards(self, held: Any, indices: Sequence[int], shards: int, shared: bool) -> Any:
        held, results = _on_host(held), []
        rounds: dict[int, Any] = {}
        for place, index in enumerate(indices):
            if index // shards not in rounds:
                state = rows_at(held, place)
                block, count, after = self.pull(state, shards, shards)
                block = _on_host(block)
                if shared and not rounds:
                    require_agreement(
                        "next", wide.int_of(state.position), rows_at(block, slice(count))
                    )
                rounds[index // shards] = block, after
            block, after = rounds[index // shards]
            reached = after.position * (after.fault == 0)
            results.append((rows_at(block, [index % shards]), reached, after))
        return stacked(results)


def _on_host(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), tree)


def reader_for(pipeline: Pipeline, sharding: jax.NamedSharding | None = None) -> Reader:
    """The one place that asks which kind of pipeline it is."""
    on_host, pipeline = Lineage.ON_HOST in pipeline.meta.lineage, distributed(pipeline, sharding)
    if isinstance(pipeline, Stream):
        return (StreamHostReader if on_host else StreamReader)(pipeline)
    return (IndexedHostReader if on_host else IndexedReader)(pipeline)
