"""Streams on several devices, each of which runs the whole stream and keeps its own part."""

from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element
from jaxflow.data.indexed import distribute
from jaxflow.data.streams.base import Chained, Pulled


@pytree
class Distribute(Chained):
    """Always the last operator, over one whose leaves are replicated on the mesh."""

    layout: NamedSharding = static()

    @property
    def sharding(self) -> NamedSharding:
        return self.layout

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        # Under shard_map, since automatic partitioning may insert collectives.
        return jax.shard_map(
            lambda upstream, *arguments: upstream.pull(*arguments, room),
            mesh=self.layout.mesh,
            in_specs=jax.P(),
            out_specs=jax.P(),
            check_vma=False,
        )(self.upstream, state, epoch, want)

    def delivered(self, element: Element) -> Element:
        return jax.tree.map(lambda array: distribute.laid_out(array, self.layout), element)
