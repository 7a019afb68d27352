"""Indexed data as a stream."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core import planning, wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.budget import BLOCK_BYTES, block_length
from jaxflow.data.core.faults import Fault
from jaxflow.data.core.indexed import Operator
from jaxflow.data.core.metadata import inputs_of
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import BoundariesUnknown
from jaxflow.data.core.stream import (
    Pipeline,
    Pulled,
    Reached,
    SourceInfo,
    Stream,
    count_of,
    furthest,
    int32,
)
from jaxflow.data.host import callbacks, loading
from jaxflow.data.host.boundary import PlacesItself
from jaxflow.data.host.cache import Cache
from jaxflow.data.host.drawing import Draw, Drawn, counting_from
from jaxflow.data.host.fetching import planned
from jaxflow.data.host.nodes import RecordStream, records_at
from jaxflow.data.host.ports import Port, Ports
from jaxflow.data.host.stages import IndexedStage
from jaxflow.data.host.steps import Records


@pytree
class InOrder(RecordStream, PlacesItself):
    """From first to last. The state is the position."""

    upstream: Operator
    passes_elements = True

    def start(self) -> Any:
        return wide.zero()

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        if not self.upstream.size:
            return Pulled(self.blank(capacity), int32(), state, int32())
        plans, count, fault = self.planned(state, epoch, requested, capacity)
        return Pulled(self.upstream.assemble(plans, 1), count, wide.plus(state, count), fault)

    def planned(self, state: Any, epoch: Any, requested: Any, capacity: int) -> tuple[Any, ...]:
        """Plans ready to assemble, how many of them are good, and why there are no more."""
        count = jnp.minimum(requested, wide.until(self.upstream.size, state))
        plans = planning.plan_from(self.upstream, state, capacity, epoch)
        return plans, count, jnp.where(count < requested, self.fault_at_end, 0)

    def placed(self, ports: Ports) -> Stream:
        if ports.cache is not None:
            return _CallingBack(self.meta, self.source_info, self.upstream, ports.cache)
        port = ports.to(self, IndexedStage)
        return _PlannedOnHost(self.meta, self.source_info, loading.detached(self.upstream), port)

    @property
    def fault_at_end(self) -> Any:
        return int32(Fault.UNCOUNTABLE if self.meta.endless else Fault.NONE)

    def records(self, state: Any, epoch: int) -> Draw:
        position, size = count_of(state), self.upstream.size
        nbytes = loading.passing_bytes(self.upstream)

        def draw(count: int) -> Drawn:
            nonlocal position
            start, records = position, Records([], [])
            count = min(count, size - start, block_length(BLOCK_BYTES, nbytes, count))
            if count:
                plans = planned(self.upstream, start, count, epoch)
                records = records_at(self.upstream, plans)
            position += count
            stop = self.fault_at_end if position == size else None
            return Drawn(records, counting_from(start), stop, count * nbytes)

        return draw

    def element_bytes(self) -> int:
        return planning.cost(loading.detached(self.upstream)).nbytes if self.upstream.size else 1

    def reads(self, state: Any) -> jax.Array:
        return state[1]

    def skipped(self, state: Any, count: jax.Array) -> Any:
        return wide.plus(state, count)

    def reached(self, state: Any, ahead: int) -> Reached:
        yield self.upstream, furthest(state) + ahead


@pytree
class _PlannedOnHost(InOrder):
    """For reading from Python, which plans and loads ahead of the device."""

    port: Port

    def planned(self, state: Any, epoch: Any, requested: Any, capacity: int) -> tuple[Any, ...]:
        row = loading.loaded_type(self.upstream)[0]
        plans, count, _, fault = self.port.pull(row, state, epoch, requested, capacity)
        return plans, count, fault


@pytree
class _CallingBack(InOrder):
    """For reading inside a trace, which plans by itself so that its arrays stay on the device."""

    cache: Cache = static()

    def planned(self, state: Any, epoch: Any, requested: Any, capacity: int) -> tuple[Any, ...]:
        plans, count, fault = super().planned(state, epoch, requested, capacity)
        return callbacks.load_for_stream(self.upstream, plans, count, fault, self.cache)


def as_stream(pipeline: Pipeline) -> Stream:
    if isinstance(pipeline, Stream):
        return pipeline
    try:
        has_boundaries = bool(pipeline.size) and not pipeline.segments().is_plain
    except BoundariesUnknown:
        has_boundaries = True
    meta = pipeline.meta._replace(size=MAX_COUNT if pipeline.meta.endless else pipeline.size)
    return InOrder(meta, SourceInfo(has_boundaries, _longest(pipeline)), pipeline)


def _longest(operator: Operator) -> int:
    if not operator.meta.endless:
        return operator.size
    return max(map(_longest, inputs_of(operator)), default=0)
