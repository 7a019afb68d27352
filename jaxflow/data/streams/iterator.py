"""Python iteration over a stream, with many elements fetched by each compiled call."""

from collections import deque
from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import row
from jaxflow.data._placing import placed_for
from jaxflow.data._spec import Element
from jaxflow.data.indexed.blocks import affordable
from jaxflow.data.indexed.iterator import BLOCK_BYTES, MAX_BLOCK, Iterator, refuse_in_trace
from jaxflow.data.streams import reading
from jaxflow.data.streams.base import Stream
from jaxflow.data.streams.reading import StreamState

_ALL = np.int32(MAX_BLOCK)


class StreamIterator(Iterator):
    def __init__(self, dataset: Any, stream: Stream, state: StreamState) -> None:
        refuse_in_trace()
        reading.consumed("iterate", stream, state)
        self.dataset, self._stream = dataset, stream
        self._before = placed_for(stream, state)
        """The state before the block in hand."""
        self._handed_out, self._ready = 0, deque()
        self._coming: Any = None
        self._last: StreamState | None = None

    @property
    def state(self) -> Any:
        """The position after the last element handed out, found by reading its block again."""
        if not self._handed_out:
            return self._before
        return _fetch_block(self._stream, self._before, np.int32(self._handed_out))[2]

    def __copy__(self) -> Iterator:
        return StreamIterator(self.dataset, self._stream, self.state)

    def __next__(self) -> Element:
        refuse_in_trace()
        if not self._ready and self._last is None:
            self._read()
        if not self._ready:
            assert self._last is not None
            reading.raise_for("iterate", self._last.fault, self._last.position)
            raise StopIteration
        self._handed_out += 1
        return self._ready.popleft()

    def _read(self) -> None:
        before, fetched = self._coming or (self._before, None)
        elements, count, after = fetched or _fetch_block(self._stream, before, _ALL)
        if (count := int(jax.device_get(count))) < len(elements):
            self._last = after
        else:  # The device fills the next block while this one is used.
            self._coming = after, _fetch_block(self._stream, after, _ALL)
        self._before, self._handed_out, self._ready = before, 0, deque(elements[:count])


@jax.jit
def _fetch_block(stream: Stream, state: StreamState, want: jax.Array) -> Any:
    room = affordable(BLOCK_BYTES, stream.weight(), min(stream.size, MAX_BLOCK))
    block, count, state = reading.pull(stream, state, want.clip(max=room), room)
    return [stream.delivered(row(block, place)) for place in range(room)], count, state
