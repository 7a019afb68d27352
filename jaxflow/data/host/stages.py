"""The two kinds of host stage: verbs on records, and indexed data in order."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.records import Drawn, Given, draw_all
from jaxflow.data.core.stream import Stream
from jaxflow.data.host import elements, loading
from jaxflow.data.host.collating import Collator
from jaxflow.data.host.feeds import Chunk, HostStage, Place, Produce
from jaxflow.data.host.fetching import Planner
from jaxflow.data.host.workers import Abandoned, Pool
from jaxflow.errors import ReadError


class RecordStage(HostStage):
    """Verbs on Python objects, whose results are collated."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, stream.meta.spec)
        self._collator = Collator(stream)
        self.decodes = not all(isinstance(step, Given) for step in self._collator.steps)

    def open(self, state: Any, epoch: int) -> Produce:
        draw, has_stopped = self.stream.records(state, epoch), False

        def produce(count: int) -> Callable[[Pool], Chunk]:
            nonlocal has_stopped
            drawn = draw_all(draw, 0 if has_stopped else count, BLOCK_BYTES)
            has_stopped |= drawn.stop is not None
            # In a list, so that the records are let go as soon as they are decoded.
            return functools.partial(self._decoded, [drawn])

        return produce

    def _decoded(self, pending: list[Drawn], pool: Pool) -> Chunk:
        drawn = pending.pop()
        columns = elements.blank(self.row, drawn.size, filled=drawn.size)
        # These records cannot be drawn again, so the chunk is finished even if its reader has left.
        count, error = self._collator.collate(drawn.records, columns, pool, abandon=False)
        stop = error or drawn.stop
        fault = self.cache.fault_for(stop) if isinstance(stop, ReadError) else stop
        return Chunk(columns, count, drawn.state_after, fault)


class IndexedStage(HostStage):
    """Indexed host data in order. Its elements are plans, with their rows loaded."""

    def __init__(self, stream: Any) -> None:
        row, records_each = loading.loaded_type(stream.upstream)
        super().__init__(stream, row, records_each)
        self._remember = loading.reads_rows_again(stream.upstream)

    def place(self, state: Any, epoch: Any) -> Place:
        """A state is a position, which an operator may also have moved by itself."""
        return Place(np.asarray(epoch).tobytes(), wide.int_of(state))

    def open(self, state: Any, epoch: int) -> Produce:
        stream: Any = self.stream
        operator, position = stream.upstream, wide.int_of(state)
        planner = Planner(operator, epoch)

        def load(count: int, pool: Pool) -> Chunk:
            nonlocal position
            start, count = position, min(count, operator.size - position)
            plans, error = planner.plans(start, max(count, 1)), None
            try:
                plans, count, error = loading.load(operator, plans, count, pool, self._remember)
            except Abandoned:  # The next reader takes it from here.
                return Chunk(None, 0, int, None)
            position += count
            fault = stream.fault_at_end if position == operator.size else None
            return Chunk(
                plans, count, start.__add__, self.cache.fault_for(error) if error else fault
            )

        return lambda count: functools.partial(load, count)
