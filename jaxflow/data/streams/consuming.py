"""Reads blocks from a stream until an operator has enough, and gives back what it did not use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._loop import loop
from jaxflow.data.core.budget import affordable
from jaxflow.data.core.spec import Element
from jaxflow.data.streams.base import Stream, choose, number

_BLOCK_BYTES = 2**18  # Blocks that stay in cache.
_MAX_BLOCK = 2**13


class Progress(NamedTuple):
    work: Any
    """Whatever the operator is building."""
    ask: jax.Array
    """How many elements it could use next; 0 once it has had enough."""


def input_room(upstream: Stream, wanted: int) -> int:
    return affordable(_BLOCK_BYTES, upstream.weight(), min(wanted, upstream.size, _MAX_BLOCK))


def consume(
    upstream: Stream,
    state: Any,
    epoch: jax.Array,
    room: int,
    start: Progress,
    use: Callable[[Any, Element, jax.Array, jax.Array], tuple[Progress, jax.Array]],
) -> tuple[Any, Any, jax.Array]:
    """Calls `use(work, block, count, reads)`, which also says how many elements it finished with.

    That is all of them unless it has had enough. Returns the work, the input's state after the
    finished elements, and its fault if that cut the work short.
    """

    def step(loop: Any) -> Any:
        (work, ask), state, _, rewinding = loop
        ask = jnp.minimum(ask, room)
        block, count, after, fault = upstream.pull(state, epoch, ask, room)
        reads = upstream.reads(after) - upstream.reads(state)
        (work, more), used = use(work, block, jnp.where(rewinding, 0, count), reads)
        enough, short = more == 0, count < ask
        fault, more = jnp.where(enough, 0, fault), jnp.where(short, 0, more)
        if (skipped := upstream.skipped(state, used)) is not None:
            return Progress(work, more), skipped, fault, rewinding
        # Pulling just the used elements again, by this same loop, keeps one copy of the code.
        rewinds = ~rewinding & enough & (used < ask)
        progress = Progress(work, jnp.where(rewinds, used, more))
        return progress, choose(rewinds, state, after), fault, rewinds

    first = start, state, number(), jnp.zeros((), bool)
    (work, _), state, fault, _ = loop(lambda x: x[0].ask > 0, step, first)
    return work, state, fault
