"""Blocks of elements, pulled from a stream on the device by a program of its own."""

from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import blank_rows, set_rows
from jaxflow._programs.compiling import BoundedJit
from jaxflow._tracing import is_debugging
from jaxflow.data.core import wide
from jaxflow.data.core.budget import block_length, for_device
from jaxflow.data.core.placing import copied, home_of, placed_at, placed_for
from jaxflow.data.core.stream import int32, is_large
from jaxflow.data.read.cursor import Cursor, Span

# Larger blocks would share out the cost of the calls, but a pull costs as much as its capacity.
_BLOCK_BYTES, _MAX_BLOCK = 2**22, 2**17


class StreamCursor(Cursor):
    """It pulls just what is asked for, since a state is known only where a block ends."""

    def __init__(self, verb: str, reader: Any, state: Any) -> None:
        super().__init__(verb, reader, state)
        state = placed_for(reader.pipeline, state)
        home = home_of((reader, state))
        self._placed_reader, self._state = placed_at((reader, state), home)
        each = reader.pipeline.element_bytes()
        self._capacity = block_length(for_device(_BLOCK_BYTES), each, _MAX_BLOCK)
        # A large state, such as a shuffle buffer, would otherwise be copied for every block.
        self._donates_state = is_large(state) and not is_debugging()
        self._kept = self._state, self.position
        """The latest state that is sure to be valid, and its position."""
        self._pulled: tuple[int, Any] = 0, None
        """How many elements `peek` asked for, and the state after them."""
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
        requested = min(steps, _length(self.reader, self._capacity))
        if not self._donates_state:
            pull, before = _KEEPING_STATE, self.state
        elif self._state is self._kept[0]:
            pull, before = _DONATING_STATE, copied(self._state)
        else:
            pull, before = _DONATING_STATE, self._state
        with jax.transfer_guard("allow"):
            block, count, after = pull.jitted(self.reader)(
                self._placed_reader, before, int32(requested), self._capacity
            )
        self.reader.require_agreement(self.verb, self.position, after)
        self._pulled = requested, after
        return Span(block, 0, count)

    def move_past(self, span: Span) -> int:
        requested, after = self._pulled
        with jax.transfer_guard("allow"):
            count = wide.int_of(after.position) - self.position
            if count < requested:
                self._stopped_at = after
                if np.asarray(after.fault):  # A state that has failed cannot be resumed.
                    kept, position = self._kept
                    after = self.reader.moved(kept, position, self.position + count - position)
        self._state, self.position = after, self.position + count
        return count


def _length(reader: Any, capacity: int) -> int:
    return min(capacity, max(reader.pipeline.size, 1))


def _pull(reader: Any, state: Any, requested: jax.Array, capacity: int) -> Any:
    """A short stream fills only the start of the block."""
    length = _length(reader, capacity)
    block, count, state = reader.advance(state, requested, length)
    if length < capacity:
        blank = jax.tree.map(lambda x: blank_rows(jax.typeof(x), capacity, skip_axes=1), block)
        block = set_rows(blank, int32(), block)
    return block, count, state


_KEEPING_STATE = BoundedJit(_pull, static_argnums=3)
_DONATING_STATE = BoundedJit(_pull, static_argnums=3, donate_argnums=1)
