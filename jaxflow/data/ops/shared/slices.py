"""Evenly spaced elements, of indexed data and of a stream."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core import wide
from jaxflow.data.core.indexed import Plan, Reordering, Request
from jaxflow.data.core.metadata import derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import (
    Pipeline,
    Reached,
    Stream,
    bound,
    count_of,
    derive_stream,
    is_large,
)
from jaxflow.data.core.wide import u64
from jaxflow.data.host.drawing import Draw, Drawn
from jaxflow.data.host.iterable import used_as
from jaxflow.data.host.nodes import RecordStream, records_from
from jaxflow.data.host.trail import Use
from jaxflow.data.ops.shared.compaction import Compaction

_MAX_DRAWN = 4096


@pytree
class Slice(Reordering):
    start: int = static()
    spacing: int = static(default=1)
    varying = ("start",)

    def locate(self, request: Request) -> Plan:
        index = request.index * u64(self.spacing) + wide.number(self.start)
        stride = request.stride * self.spacing if (request.run or 1) > 1 else 1
        return self.upstream.locate(request.at(index, stride=stride))

    def reached(self, count: int) -> list[int]:
        return [count and self.start + (count - 1) * self.spacing + 1]

    def segments(self) -> Segments:
        if self.spacing > 1:
            return self.segments_lost_by("shard")
        return self.upstream.segments().slice(self.start, self.start + self.size)


@pytree
class Stride(RecordStream, Compaction):
    first: int = static()
    spacing: int = static()
    has_row_counters = False

    @property
    def search_limit(self) -> None:
        return None

    def entries(
        self, block: Element, position: jax.Array, capacity: int
    ) -> tuple[Element, jax.Array]:
        with wide.arithmetic():
            index = wide.unpack(position) + jnp.arange(capacity, dtype=jnp.uint64)
            on_step = jax.lax.rem(index, u64(self.spacing)) == u64(self.first % self.spacing)
            return block, (index >= u64(self.first)) & on_step

    def asks_exactly(self, state: Any) -> bool:
        """It knows just how many inputs it needs, so that takes no more blocks."""
        return is_large(state)

    def fewest_inputs(self, position: jax.Array, wanted: jax.Array) -> jax.Array:
        with wide.arithmetic():
            start, first, spacing = wide.unpack(position), u64(self.first), u64(self.spacing)
            passed = (jnp.maximum(start, first) - first + spacing - u64(1)) // spacing
            last = first + (passed + wanted.astype(u64) - u64(1)) * spacing
            return jnp.clip(last + u64(1) - start, u64(1), u64(2**31 - 1)).astype(jnp.int32)

    passes_elements = True

    def records(self, state: Any, epoch: int) -> Draw:
        position, inner, spacing = (
            count_of(state[0]),
            records_from(self.upstream, state[2], epoch),
            self.spacing,
        )

        def draw(count: int) -> Drawn:
            nonlocal position
            start, gap = position, max(self.first - position, (self.first - position) % spacing)
            drawn = inner(min(gap + (count - 1) * spacing + 1, _MAX_DRAWN))
            position, own_state = start + drawn.size, drawn.state_after

            def state_after(count: int) -> Any:
                used = gap + (count - 1) * spacing + 1
                return start + used, 0, own_state(used)

            records = drawn.records.at(slice(gap, None, spacing))
            nbytes = drawn.nbytes * len(records.payloads) // max(drawn.size, 1)
            return Drawn(records, state_after, drawn.stop, nbytes)

        return draw

    def reached(self, state: Any, ahead: int) -> Reached:
        return super().reached(state, ahead * self.spacing)


def every(verb: str, upstream: Pipeline, first: int, spacing: int, **changes: Any) -> Pipeline:
    def length(size: int) -> int:
        return len(range(first, size, spacing))

    if isinstance(upstream, Stream):
        fields = derive_stream(verb, [upstream], size=bound(upstream, length), **changes)
        leaves_some_out = first > 0 or spacing > 1
        upstream = used_as(Use.PART, upstream) if leaves_some_out else upstream
        return Stride(*fields, upstream, first, spacing)
    meta = derive(verb, [upstream], size=length(upstream.size), **changes)
    return Slice(meta, upstream, min(first, upstream.size), spacing)
