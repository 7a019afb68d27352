"""Reads a stream, whose state holds its operators' counters, carries and buffers."""

import functools
import operator
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import is_key, row
from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import is_debugging
from jaxflow.data.core import wide
from jaxflow.data.core.budget import (
    BLOCK_BYTES,
    EARLY_ELEMENTS,
    MAX_BLOCK,
    block_length,
    for_device,
)
from jaxflow.data.core.faults import Fault, error_for
from jaxflow.data.core.metadata import nodes_of
from jaxflow.data.core.placing import placed_for, replicate
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import Stream, int32
from jaxflow.data.core.wide import u64
from jaxflow.data.handles import encoding, stream_state
from jaxflow.data.handles.stream_state import Codec, HasCodec
from jaxflow.data.read.agreement import require_agreement, spans_all_processes
from jaxflow.data.read.base import Block, Reader, Ready, elements_of, fetch, shown
from jaxflow.data.read.cursor import Cursor
from jaxflow.data.read.look_ahead import Ahead, LookAhead
from jaxflow.data.read.stream_cursor import StreamCursor

_FOLD_BYTES, _MAX_FOLD_BLOCK = 2**20, 1024


class StreamState(NamedTuple):
    """A position in a stream, with all that it holds there. Get one from `Dataset.init`.

    >>> odd = jf.data.range(9).filter(lambda x: x % 2 == 1)
    >>> _, state = odd.next(odd.init())
    >>> int(odd.next(state)[0])
    3
    """

    position: jax.Array
    """How many elements have been consumed, as high and low uint32 words."""
    fault: jax.Array
    """0, or why compiled code could not go on."""
    held: Any
    """The operators' counters, carries and buffers."""

    def __repr__(self) -> str:
        arrays = [leaf for leaf in jax.tree.leaves(self.held) if hasattr(leaf, "dtype")]
        return shown(self, "failed", f", holding {Spec.of(arrays).nbytes:,} bytes")


@pytree
class StreamReader(Reader):
    def start(self) -> StreamState:
        return placed_for(self.pipeline, _start(self.compiled))

    @functools.cached_property
    def _state_spec(self) -> Spec:
        return Spec.of(_start.eval_shape(self.compiled))

    def require_state(self, verb: str, state: Any) -> None:
        if not isinstance(state, StreamState):
            raise TypeError(
                f"{verb}: state has type {type(state).__name__}. Pass what this stream's init() "
                "returned, or the second result of next or fold; from_string_handle reads a handle."
            )
        if (given := Spec.of(state)) != (own := self._state_spec):
            raise ValueError(
                f"{verb}: the state is {given!s:.300}, but this stream's is {own!s:.300}. Use a "
                "state with the dataset that it came from, and a batch of them only under vmap."
            )

    def advance(self, state: StreamState, requested: Any, capacity: int) -> tuple[Block, Any, Any]:
        requested = jnp.where(state.fault == 0, requested, 0)
        epoch = jnp.asarray(wide.zero())
        block, count, held, fault = self.pipeline.pull(state.held, epoch, requested, capacity)
        fault = jnp.where(state.fault == 0, fault, state.fault)
        return block, count, StreamState(wide.plus(state.position, count), fault, held)

    def element(self, block: Block, place: Any) -> Element:
        return self.pipeline.delivered(row(block, place))

    def overrun(self, state: StreamState, is_past_end: jax.Array) -> StreamState:
        fault = jnp.where(is_past_end & (state.fault == 0), Fault.OVERRUN.value, state.fault)
        return state._replace(fault=fault)

    def is_done(self, state: StreamState) -> jax.Array:
        """Only looking for the next element can tell."""
        return fetch(self, state)[1].fault != 0

    def capacity(self, nbytes: int, at_most: int) -> int:
        stream = self.compiled.pipeline
        return block_length(nbytes, stream.element_bytes(), min(stream.size, at_most))

    def loop_capacity(self) -> int:
        return self.capacity(for_device(_FOLD_BYTES), _MAX_FOLD_BLOCK)

    def unrolled_capacity(self) -> int:
        return self.capacity(BLOCK_BYTES, MAX_BLOCK)

    def locate_shard(self, held: Any, index: jax.Array, shards: int) -> tuple[Block, Any, Any]:
        """Each shard pulls a whole round, which shows it how far the stream reaches."""
        block, _, after = self.advance(held, int32(shards), shards)
        with wide.arithmetic():
            own = (wide.unpack(index) % u64(shards)).astype(jnp.int32)
        # A round that a fault cuts short is withheld from all, so that none goes on alone.
        reached = jnp.where(after.fault == 0, after.position, np.uint32(0))
        return jax.tree.map(lambda x: x[None], row(block, own)), reached, after

    length = None

    def position(self, verb: str, state: StreamState) -> int:
        self.require_state(verb, state)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in state[:2]):
            raise TypeError(f"{verb}: the state is traced. Return it from the compiled code first.")
        self.raise_faults(verb, state)
        return wide.int_of(state.position)

    def raise_faults(self, verb: str, held: Any) -> None:
        if (faults := np.asarray(held.fault).ravel()).any():
            first = np.flatnonzero(faults)[0]
            position = wide.int_of(np.asarray(held.position).reshape(-1, 2)[first])
            raise self.error_for(verb, int(faults[first]), position)

    def error_for(self, verb: str, fault: int, position: int) -> Exception:
        return error_for(verb, fault, position)

    def peek(self, verb: str, state: StreamState) -> tuple[Element, StreamState] | None:
        """Checking a state waits for the device, so the one that was last given out is trusted."""
        leaves = jax.tree.leaves(state)
        if (ahead := self._look_ahead.take(_ids(leaves))) is None:
            self.position(verb, state)
        steps, in_order = ahead or ([], 0)
        if not steps and in_order >= EARLY_ELEMENTS:
            steps = self._sound_steps(state)[::-1]
        if not steps:
            steps = [fetch(self, placed_for(self.pipeline, state))]
            if (fault := int(np.asarray(steps[0][1].fault))) == Fault.OVERRUN:
                return None
            if fault:
                self.raise_faults(verb, steps[0][1])
        found = steps[-1]
        if verb != "done":
            after = jax.tree.leaves(found[1])
            self._look_ahead.leave(_ids(after), Ahead(steps[:-1], in_order + 1), after)
        elif all(isinstance(leaf, jax.Array) for leaf in leaves):  # `next` will want it.
            self._look_ahead.leave(_ids(leaves), Ahead(steps, in_order), leaves)
        return found

    @functools.cached_property
    def _look_ahead(self) -> LookAhead:
        return LookAhead()

    def _sound_steps(self, state: StreamState) -> list[tuple[Element, StreamState]]:
        """Several results of `next` for one wait on the device, as far as the first fault."""
        each = self._state_spec.nbytes + self.pipeline.meta.spec.nbytes
        count = block_length(_FOLD_BYTES, each, MAX_BLOCK)
        if count == 1 or self.pipeline.devices is not None or is_debugging():
            return []
        steps, sound = _fetch_steps(self, state, count)
        return steps[: int(sound)]

    def ready(self, state: StreamState) -> Generator[Ready, None, None]:
        unrolled, capacity = self.unrolled_capacity(), self.block_capacity
        if capacity == unrolled:
            yield from super().ready(state)
            return
        position, count = self.position("iterate", state), capacity
        while count == capacity:
            before, (block, _, state) = state, self.pull(state, capacity, capacity)
            count = self.counted("iterate", position, capacity, state)
            for start in range(0, count, unrolled):
                elements = elements_of(self, block, int32(start), unrolled)[: count - start]
                yield elements, functools.partial(self._within, before, position, start)
            position += count
        self.require_end("iterate", state)

    def _within(self, state: StreamState, position: int, start: int, count: int) -> StreamState:
        return self.moved(state, position, start + count)

    def counted(self, verb: str, position: int, requested: int, after: StreamState) -> int:
        self.require_agreement(verb, position, after)
        return wide.int_of(after.position) - position

    def require_agreement(self, verb: str, position: int, after: StreamState) -> None:
        """Raises unless all processes that read it have come to that state."""
        if spans_all_processes(self.pipeline.sharding):
            counters = [x for x in jax.tree.leaves(after) if x.size <= 2 and x.dtype.kind in "iu"]
            require_agreement(verb, position, counters)

    def cursor(self, verb: str, state: StreamState | None, end: int | None) -> Cursor:
        return StreamCursor(verb, self, self.start() if state is None else state)

    def pull(self, state: StreamState, requested: int, capacity: int) -> tuple[Block, int, Any]:
        """`advance`, from Python."""
        block, count, after = _advance(
            self, placed_for(self.pipeline, state), int32(requested), capacity
        )
        return block, int(count), after

    def moved(self, state: StreamState, position: int, count: int) -> StreamState:
        """Reads the elements again, since a state is known only where a block ends."""
        while count and (taken := min(count, self.block_capacity)):
            _, got, state = self.pull(state, taken, self.block_capacity)
            count = count - taken if got == taken else 0
        return placed_for(self.pipeline, state)

    def replayed(self, position: int) -> StreamState:
        """The state at a position, found by reading from the start."""
        start = self.start()
        self.begin(start.position)
        return self.moved(start, 0, position)

    @functools.cached_property
    def block_capacity(self) -> int:
        """Each call copies the state, so one with a large buffer is pulled in long blocks."""
        unrolled = self.unrolled_capacity()
        longer = self.capacity(min(2 * self._state_spec.nbytes, BLOCK_BYTES), _MAX_FOLD_BLOCK)
        return longer if longer >= 2 * unrolled else unrolled

    def held_spec(self) -> Spec:
        return self._state_spec

    @functools.cached_property
    def _streams(self) -> list[Stream]:
        return [node for node in nodes_of(self.pipeline) if isinstance(node, Stream)]

    @functools.cached_property
    def _codecs(self) -> list[Codec]:
        return list(dict.fromkeys(x.codec for x in self._streams if isinstance(x, HasCodec)))

    def stored_arrays(self, held: Any) -> Any:
        """A state without the parts that a handle stores in other ways."""
        for codec in self._codecs:
            held = codec.without(held)
        return held

    def save(self, held: Any) -> dict[str, Any]:
        fields = {"held": stream_state.encode(self.stored_arrays(held))}
        for stream in self._streams:
            fields |= stream.handle_fields()
        for codec in self._codecs:
            fields |= codec.fields(held)
        return fields

    def stored_bytes(self) -> int:
        return self._state_spec.nbytes + sum(each.other_form_bytes() for each in self._streams)

    def _has_another_form(self, contents: encoding.Contents) -> bool:
        return not all(x.fits_handle(contents.version, contents.record) for x in self._streams)

    def _decoded(self, record: dict[str, Any], like: Any) -> Any:
        likes = [like]
        for codec in self._codecs:
            likes.append(codec.without(likes[-1]))
        held = stream_state.decode(record.get("held"), likes.pop())
        for codec in reversed(self._codecs):
            held = codec.put_back(self.pipeline, held, likes.pop(), record)
        return held

    def restore(self, contents: encoding.Contents) -> StreamState:
        if self._has_another_form(contents):
            return self.replayed(contents.position)
        held = self._decoded(contents.record, self._state_spec.tree().held)
        state = StreamState(wide.words_of(contents.position), int32(), held)
        return replicate(state, self.pipeline.devices)

    def restore_shards(self, contents: encoding.Contents, positions: Sequence[int]) -> Any:
        if not self._has_another_form(contents):
            return self._decoded(contents.record, self._state_spec.tree(len(positions)))
        states = {position: self.replayed(position) for position in set(positions)}
        return stacked([states[position] for position in positions])


def _ids(leaves: list[Any]) -> tuple[int, ...]:
    return tuple(map(id, leaves))


@bounded_jit()
def _start(reader: StreamReader) -> StreamState:
    return StreamState(wide.zero(), int32(), reader.pipeline.start())


@bounded_jit(3)
def _advance(reader: StreamReader, state: StreamState, requested: Any, capacity: int) -> Any:
    return reader.advance(state, requested, capacity)


@bounded_jit(2)
def _fetch_steps(reader: StreamReader, state: StreamState, count: int) -> Any:
    def step(before: StreamState, _: None) -> Any:
        found = fetch.function(reader, before)
        return found[1], found

    steps = jax.lax.scan(step, state, length=count)[1]
    each = [jax.tree.map(operator.itemgetter(n), steps) for n in range(count)]
    return each, (steps[1].fault == 0).sum()


def stacked(trees: Sequence[Any]) -> Any:
    def stack(*leaves: Any) -> Any:
        return (jnp if is_key(leaves[0]) else np).stack(leaves)

    return jax.tree.map(stack, *trees)
