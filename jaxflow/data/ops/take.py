"""The first elements."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core import leaks, wide
from jaxflow.data.core.arguments import whole_number
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.faults import Fault
from jaxflow.data.core.metadata import ENDLESS_REMEDY, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.stream import Pipeline, Pulled, Stateful, Stream, count_of, derive_stream
from jaxflow.data.handles.rebatching import Edit, one_for_one
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.host.drawing import Draw, Drawn, draw_all
from jaxflow.data.host.iterable import used_as
from jaxflow.data.host.nodes import RecordStream, records_from
from jaxflow.data.host.trail import Use
from jaxflow.data.ops.shared.slices import Slice


@pytree
class Take(RecordStream, Stateful):
    """The state is the position, and then the input's."""

    count: int = static()
    has_row_counters = False
    pulls_input_once = True

    def start(self) -> Any:
        return wide.zero(), self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        requested = jnp.minimum(requested, wide.until(self.count, state[0]))
        pulled = self.upstream.pull(state[1], epoch, requested, capacity)
        return pulled._replace(state=(wide.plus(state[0], pulled.count), pulled.state))

    passes_elements = True

    def records(self, state: Any, epoch: int) -> Draw:
        position, inner = count_of(state[0]), records_from(self.upstream, state[1], epoch)

        def draw(count: int) -> Drawn:
            nonlocal position
            start, drawn = position, draw_all(inner, min(count, self.count - position), BLOCK_BYTES)
            position += drawn.size
            stop = Fault.NONE if position == self.count else drawn.stop
            return drawn._replace(stop=stop).within(lambda count, own: (start + count, own))

        return draw


def build(upstream: Pipeline, n: Any) -> Built:
    n = whole_number("take", "n", n)
    gains, last = leaks.picking(upstream.meta, n < upstream.size), stage("take", n=n)
    changes: Any = {"size": min(n, upstream.size), "endless": False, "gains": gains}
    if isinstance(upstream, Stream):
        fields = derive_stream("take", [upstream], **changes)
        return Take(*fields, used_as(Use.START, upstream), n), last
    if upstream.meta.endless and n > upstream.size:
        raise ValueError(
            f"take: {n:,} is more than the {upstream.size:,} elements that this endless "
            f"dataset can count. {ENDLESS_REMEDY}"
        )
    return Slice(derive("take", [upstream], **changes), upstream, 0), last


def _size_before(take: Edit, size: int) -> int:
    return min(size, take.before["n"])


declare("take", Trait.COUNTS_ELEMENTS, one_for_one, _size_before)
