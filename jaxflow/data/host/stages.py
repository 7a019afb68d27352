"""The two kinds of host stage: verbs on records, and indexed data in order."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.stream import Stream
from jaxflow.data.host import elements, loading
from jaxflow.data.host.collating import Collator, Job
from jaxflow.data.host.combining import unzipped
from jaxflow.data.host.drawing import Drawn, counting_from, draw_all
from jaxflow.data.host.feeds import Bookmark, Chunk, Decode, HostStage, Produce
from jaxflow.data.host.fetching import Planner
from jaxflow.data.host.loader import Loader
from jaxflow.data.host.nodes import records_from
from jaxflow.data.host.steps import Given
from jaxflow.data.host.workers import Abandoned
from jaxflow.errors import ReadError


class RecordStage(HostStage):
    """Verbs on Python objects, whose results are collated.

    If the stream is a zip of `views`, each of those is collated in its own way.
    """

    def __init__(self, stream: Stream, views: Sequence[Stream] = ()) -> None:
        super().__init__(stream, stream.meta.spec)
        self._views, self._collator = views, Collator(views or [stream])
        self.decodes = not all(isinstance(step, Given) for step in self._collator.steps)

    def open(self, state: Any, epoch: int) -> Produce:
        draw, has_stopped = records_from(self.stream, state, epoch), False

        def produce(count: int) -> Decode:
            nonlocal has_stopped
            drawn = draw_all(draw, 0 if has_stopped else count, BLOCK_BYTES)
            has_stopped |= drawn.stop is not None
            # In a list, so that the records are let go as soon as they are decoded.
            return functools.partial(self._decoded, [drawn])

        return produce

    def _decoded(self, pending: list[Drawn], loader: Loader) -> Chunk:
        drawn = pending.pop()
        parts = unzipped(drawn.records, len(self._views)) or [drawn.records]
        jobs = [
            Job(records, elements.blank(stream.meta.spec, drawn.size, filled=drawn.size))
            for stream, records in zip(self._views or [self.stream], parts, strict=True)
        ]
        # These records cannot be drawn again, so the chunk is finished even if its reader has left.
        count, error = self._collator.collate(jobs, loader, abandon=False)
        stop = error or drawn.stop
        fault = loader.cache.fault_for(stop) if isinstance(stop, ReadError) else stop
        columns = [column for job in jobs for column in job.columns]
        return Chunk(columns, count, drawn.state_after, fault)


class IndexedStage(HostStage):
    """Indexed host data in order. Its elements are plans, with their rows loaded."""

    def __init__(self, stream: Any) -> None:
        row, records_each = loading.loaded_type(stream.upstream)
        super().__init__(stream, row, records_each)
        self.reading_bytes += loading.passing_bytes(stream.upstream)
        self._loading = loading.PlanLoading(stream.upstream)

    def bookmark(self, state: Any, epoch: Any) -> Bookmark:
        """A state is a position, which an operator may also have moved by itself."""
        return Bookmark(np.asarray(epoch).tobytes(), wide.int_of(state))

    def open(self, state: Any, epoch: int) -> Produce:
        stream: Any = self.stream
        operator, position = stream.upstream, wide.int_of(state)
        planner = Planner(operator, epoch)

        def load(count: int, loader: Loader) -> Chunk:
            nonlocal position
            state_after, count = counting_from(position), min(count, operator.size - position)
            plans = planner.plans(position, max(count, 1))
            try:
                plans, count, error = self._loading.load(plans, count, loader)
            except Abandoned:  # The next reader takes it from here.
                return Chunk([], 0, state_after, None)
            position += count
            fault = stream.fault_at_end if position == operator.size else None
            if error is not None:
                fault = loader.cache.fault_for(error)
            return Chunk(jax.tree.leaves(plans), count, state_after, fault)

        return lambda count: functools.partial(load, count)
