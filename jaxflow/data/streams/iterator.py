"""Python iteration over a stream, with many elements fetched by each compiled call."""

from collections import deque
from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import row
from jaxflow._interrupts import interrupts_kept
from jaxflow._programs.compiling import bounded_jit
from jaxflow.data.core import wide
from jaxflow.data.core.budget import BLOCK_BYTES, MAX_BLOCK, affordable
from jaxflow.data.core.iterator import Iterator
from jaxflow.data.core.placing import placed_for
from jaxflow.data.core.spec import Element
from jaxflow.data.streams import faults, reading
from jaxflow.data.streams.base import Stream
from jaxflow.data.streams.reading import StreamState

_ALL = np.int32(MAX_BLOCK)


class StreamIterator(Iterator):
    def __init__(self, dataset: Any, stream: Stream, state: StreamState) -> None:
        super().__init__(dataset)
        reading.consumed("iterate", stream, state)
        self._stream = stream
        self._before = placed_for(stream, state)
        """The state before the block in hand."""
        self._handed_out, self._ready = 0, deque[Element]()
        self._coming: Any = None
        self._last: StreamState | None = None

    def _current_state(self) -> StreamState:
        """The position after the last element handed out, found by reading its block again."""
        if not self._handed_out:
            return self._before
        return _fetch_block(self._stream, self._before, np.int32(self._handed_out))[2]

    @property
    def _position(self) -> int:
        return wide.int_of(self._before.position) + self._handed_out

    def _next(self) -> Element:
        if not self._ready and self._last is None:
            self._read()
        if not self._ready:
            assert self._last is not None
            faults.raise_for("iterate", self._last.fault, self._last.position)
            raise StopIteration
        self._handed_out += 1
        return self._ready.popleft()

    def _read(self) -> None:
        before, fetched = self._coming or (self._before, None)
        self._coming = before, None  # If this is interrupted, the block is read again.
        with interrupts_kept():
            elements, count, after = fetched or _fetch_block(self._stream, before, _ALL)
            is_last = (count := int(jax.device_get(count))) < len(elements)
            # The device fills the next block while this one is used.
            following = None if is_last else _fetch_block(self._stream, after, _ALL)
        self._coming, self._last = (after, following), after if is_last else None
        self._before, self._handed_out, self._ready = before, 0, deque(elements[:count])


@bounded_jit()
def _fetch_block(stream: Stream, state: StreamState, want: jax.Array) -> Any:
    room = affordable(BLOCK_BYTES, stream.weight(), min(stream.size, MAX_BLOCK))
    block, count, state = reading.pull(stream, state, want.clip(max=room), room)
    return [stream.delivered(row(block, place)) for place in range(room)], count, state
