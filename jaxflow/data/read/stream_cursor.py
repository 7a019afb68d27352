"""Blocks of elements, pulled from a stream on the device by a program of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow._elementwise import blank_rows, set_rows
from jaxflow._programs.compiling import BoundedJit
from jaxflow._programs.cost import passes_over_data
from jaxflow._programs.tracing import Closure, closures_in
from jaxflow._tracing import allowing_nans, is_debugging
from jaxflow.data.core.budget import block_length, for_device
from jaxflow.data.core.placing import copied, home_of, placed_at, placed_for
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import int32, is_large
from jaxflow.data.read.cursor import Cursor, Span

# Larger blocks would share out the cost of the calls, but a pull costs as much as its capacity.
_BLOCK_BYTES, _MAX_BLOCK = 2**22, 2**17
_CHEAP_PASSES = 8
_MAX_REQUESTED = 2**30


class _Pull(NamedTuple):
    requested: int
    block: Element
    count: jax.Array  # type: ignore[assignment]
    after: Any


class StreamCursor(Cursor):
    """It pulls just what is asked for, since a state is known only where a block ends."""

    def __init__(self, verb: str, reader: Any, state: Any) -> None:
        super().__init__(verb, reader, state)
        state = placed_for(reader.pipeline, state)
        home = home_of((reader, state))
        self._placed_reader, self._state = placed_at((reader, state), home)
        each = reader.pipeline.element_bytes()
        self._capacity = block_length(for_device(_BLOCK_BYTES), each, _MAX_BLOCK)
        self._length = _length(reader, self._capacity)
        # A large state, such as a shuffle buffer, would otherwise be copied for every block.
        self._donates_state = is_large(state) and not is_debugging()
        self._kept = self._state, self.position
        """The latest state that is sure to be valid, and its position."""
        self._current: _Pull | None = None
        self._ahead: _Pull | None = None
        self._wanted_after = 0
        self._stopped_at: Any = None

    @property
    def state(self) -> Any:
        self._kept = self._state, self.position
        return self._state

    @property
    def stopped_at(self) -> Any:
        return self._stopped_at or self.state

    def has_more(self) -> bool:
        if self._stopped_at is not None:
            self.reader.require_end(self.verb, self._stopped_at)
        return self._stopped_at is None

    def peek(self, steps: int) -> Span:
        requested, ahead, self._ahead = min(steps, self._length), self._ahead, None
        if not self._donates_state:
            before = self.state
        else:
            before = copied(self._state) if self._state is self._kept[0] else self._state
        pull = ahead if ahead and ahead.requested == requested else self._pull(before, requested)
        self._current = pull
        self._wanted_after = steps - requested
        self.reader.require_agreement(self.verb, self.position, pull.after)
        return Span(pull.block, 0, pull.count)

    def move_past(self, span: Span) -> int:
        assert self._current is not None
        (requested, _, counted, after), self._current = self._current, None
        # Launched before the count is read, so that the device has work while the host waits.
        if self._wanted_after and not self._donates_state:
            self._ahead = self._pull(after, min(self._wanted_after, self._length))
        return self._moved(requested, counted, after)

    def read_by(self, program: Callable[[Any, Any, Any], Any], steps: int) -> tuple[Any, int]:
        """Moves on by a program that pulls for itself. Gives its result, and how far it went.

        `program(reader, state, requested)` gives a result, a count and the state after that.
        """
        requested = min(steps, _MAX_REQUESTED)
        with jax.transfer_guard_host_to_device("allow"):
            result, counted, after = program(self._placed_reader, self.state, int32(requested))
        return result, self._moved(requested, counted, after)

    def _moved(self, requested: int, counted: jax.Array, after: Any) -> int:
        with jax.transfer_guard_device_to_host("allow"):
            count = int(np.asarray(counted))
            has_failed = count < requested and np.asarray(after.fault) != 0
        if count < requested:
            self._stopped_at = after
        if has_failed:  # A state that has failed cannot be resumed.
            kept, position = self._kept
            after = self.reader.moved(kept, position, self.position + count - position)
        self._state, self.position = after, self.position + count
        return count

    def _pull(self, state: Any, requested: int) -> _Pull:
        jitted = (_DONATING_STATE if self._donates_state else _KEEPING_STATE).jitted(self.reader)
        with jax.transfer_guard_host_to_device("allow"), allowing_nans():
            results = jitted(self._placed_reader, state, int32(requested), self._capacity)
        return _Pull(requested, *results)


def _length(reader: Any, capacity: int) -> int:
    """How much of a block a pull fills. Users' functions run on all of that, wanted or not."""
    if any(map(_is_costly, closures_in(reader))):
        capacity = min(capacity, reader.loop_capacity())
    return min(capacity, max(reader.pipeline.size, 1))


def _is_costly(function: Closure) -> bool:
    jaxpr = function.program.jaxpr
    return bool(jaxpr.effects) or passes_over_data(jaxpr, len(function.constants)) > _CHEAP_PASSES


def _pull(reader: Any, state: Any, requested: jax.Array, capacity: int) -> Any:
    """The block is padded, so that its shape does not depend on the length."""
    length = _length(reader, capacity)
    block, count, state = reader.advance(state, requested, length)
    if length < capacity:
        blank = jax.tree.map(lambda x: blank_rows(jax.typeof(x), capacity, skip_axes=1), block)
        block = set_rows(blank, int32(), block)
    return block, count, state


_KEEPING_STATE = BoundedJit(_pull, static_argnums=3)
_DONATING_STATE = BoundedJit(_pull, static_argnums=3, donate_argnums=1)
