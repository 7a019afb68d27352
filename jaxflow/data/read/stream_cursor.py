"""Blocks of elements, pulled from a stream on the device by a program of its own."""

from typing import Any

import jax

from jaxflow._programs.compiling import BoundedJit
from jaxflow._tracing import is_debugging
from jaxflow.data.core.budget import block_length, power_of_two_within
from jaxflow.data.core.placing import copied, home_of, placed_at, placed_for
from jaxflow.data.core.stream import int32, is_large
from jaxflow.data.read.cursor import Cursor, Span, long_block

_BLOCK_BYTES, _MAX_BLOCK = 2**22, 2**18

_KEEPING = BoundedJit(long_block, static_argnums=3)
_DONATING = BoundedJit(long_block, static_argnums=3, donate_argnums=1)


class StreamCursor(Cursor):
    """It pulls just what is asked for, since a state is known only where a block ends."""

    def __init__(self, verb: str, reader: Any, state: Any) -> None:
        super().__init__(verb, reader, state)
        state = placed_for(reader.pipeline, state)
        home = home_of((reader, state))
        self._placed_reader, self._state = placed_at((reader, state), home)
        self._stopped_at: Any = None
        length = block_length(_BLOCK_BYTES, reader.pipeline.element_bytes(), _MAX_BLOCK)
        self._capacity = power_of_two_within(length)
        # A large state, such as a shuffle buffer, would otherwise be copied for every block.
        self._donates = is_large(state) and not is_debugging()
        self._kept = self._state, self.position
        """The latest state that is sure to be valid, and its position."""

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

    def take(self, steps: int) -> Span:
        reader, requested = self.reader, min(steps, self._capacity)
        before = self._state if self._donates else self.state
        if self._donates and before is self._kept[0]:
            before = copied(before)
        pull = (_DONATING if self._donates else _KEEPING).jitted(reader)
        with jax.transfer_guard("allow"):
            block, _, after = pull(self._placed_reader, before, int32(requested), self._capacity)
            count = reader.counted(self.verb, self.position, requested, after)
            if count < requested:
                self._stopped_at = after
                if after.fault:  # A state that has failed cannot be resumed.
                    kept, position = self._kept
                    after = reader.moved(kept, position, self.position + count - position)
        self._state, self.position = after, self.position + count
        return Span(block, 0, count)
