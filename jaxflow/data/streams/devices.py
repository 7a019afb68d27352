"""Streams on several devices, each of which runs the whole stream and keeps its own part."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxflow._elementwise import row
from jaxflow.data._masked import pad, poison_unless
from jaxflow.data._pytree import pytree, static
from jaxflow.data._spec import Element
from jaxflow.data.indexed import distribute, shards, wide
from jaxflow.data.indexed.wide import u64
from jaxflow.data.streams import reading
from jaxflow.data.streams.base import Chained, Pulled, Stream, number
from jaxflow.data.streams.reading import StreamState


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


def shard_step(
    stream: Stream, words: jax.Array, state: StreamState, count: int
) -> tuple[Element, jax.Array, StreamState]:
    """Like `shards.step`. A shard pulls a whole round, which shows how far the stream reaches."""
    block, _, state = reading.pull(stream, state, number(count), count)
    with wide.arithmetic():
        # A round that a fault cuts short is withheld from all, so that none goes on alone.
        reached = jnp.where(state.fault == 0, wide.unpack(state.position), u64(0))
        own = jax.lax.rem(wide.unpack(words[shards.INDEX]), u64(count)).astype(jnp.int32)
        real, live, words = shards.advance(words, reached, count, endless=False)
    return poison_unless(live, pad(row(block, own), real)), words, state
