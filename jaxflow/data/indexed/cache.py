"""Computes every element once, and keeps the results as a new source."""

import jax
import jax.numpy as jnp

from jaxflow._loop.convolutions import call_for_loops
from jaxflow._programs.compiling import bounded_jit
from jaxflow.data.core import wide
from jaxflow.data.core.arrays import require_row_count
from jaxflow.data.core.outline import History, derive
from jaxflow.data.core.spec import Element
from jaxflow.data.indexed import blocks
from jaxflow.data.indexed.base import Operator
from jaxflow.data.indexed.boundaries import NoSegments, with_segments
from jaxflow.data.indexed.origins import Cached, index_arithmetic
from jaxflow.data.indexed.segments import BoundariesLost
from jaxflow.data.indexed.sources import Arrays

_MAX_BLOCK = 2**16


def cache(upstream: Operator) -> Operator:
    if upstream.outline.endless:
        raise ValueError("cache: endless data does not fit in memory. Put cache before repeat.")
    if History.VARIES in upstream.outline.history:
        raise ValueError(
            "cache: after shuffle or random_map, it would replay one epoch's randomness in every "
            "epoch. Put cache first; to freeze one pass on purpose, use epoch(n).cache()."
        )
    if isinstance(upstream, Arrays) or not upstream.size:
        return upstream
    require_row_count("cache", upstream.size)

    def stored() -> Operator:
        outline = derive("cache", [upstream], loses=History.ON_HOST)
        return Cached(outline, _compute_all(upstream), index_arithmetic(upstream))

    try:
        segments = upstream.segments()
    except BoundariesLost as error:
        source = stored()
        return NoSegments(derive("cache", [source]), source, str(error))
    return with_segments("cache", stored(), segments)


@bounded_jit()
def _compute_all(operator: Operator) -> Element:
    size, count = operator.size, blocks.room(operator, _MAX_BLOCK)

    def block(start: jax.Array) -> Element:
        return operator.assemble(blocks.plan_from(operator, wide.words_of(start), count), 1)

    def fill(number: jax.Array, stored: Element) -> Element:
        start = jnp.minimum(number * count, size - count)  # the last block overlaps its neighbour
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            stored,
            block(start),
        )

    # Made from the first block, so that under shard_map it varies over the same axes.
    blank = jax.tree.map(
        lambda part: jnp.broadcast_to(part[0], (size, *part.shape[1:])), block(jnp.int32(0))
    )
    return call_for_loops(jax.lax.fori_loop, 0, -(-size // count), fill, blank)
