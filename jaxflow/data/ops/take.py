"""The first elements."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core import leaks, wide
from jaxflow.data.core.arguments import whole_number
from jaxflow.data.core.metadata import ENDLESS_REMEDY, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.stream import (
    Pipeline,
    Pulled,
    Records,
    Stateful,
    Stream,
    count_of,
    derive_stream,
)
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.ops.shared.slices import Slice


@pytree
class Take(Stateful):
    """The state is the position, and then the input's."""

    count: int = static()

    def start(self) -> Any:
        return wide.zero(), self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        requested = jnp.minimum(requested, wide.until(self.count, state[0]))
        pulled = self.upstream.pull(state[1], epoch, requested, capacity)
        return pulled._replace(state=(wide.plus(state[0], pulled.count), pulled.state))

    passes_records = True

    def records(self, state: Any, epoch: int) -> Records:
        counts = range(count_of(state[0]) + 1, self.count + 1)
        for count, (record, inner) in zip(
            counts, self.upstream.records(state[1], epoch), strict=False
        ):
            yield record, (count, inner)


def build(upstream: Pipeline, n: Any) -> Built:
    n = whole_number("take", "n", n)
    gains, last = leaks.picking(upstream.meta, n < upstream.size), stage("take", n=n)
    changes: Any = {"size": min(n, upstream.size), "endless": False, "gains": gains}
    if isinstance(upstream, Stream):
        return Take(*derive_stream("take", [upstream], **changes), upstream, n), last
    if upstream.meta.endless and n > upstream.size:
        raise ValueError(
            f"take: {n:,} is more than the {upstream.size:,} elements that this endless "
            f"dataset can count. {ENDLESS_REMEDY}"
        )
    return Slice(derive("take", [upstream], **changes), upstream, 0), last
