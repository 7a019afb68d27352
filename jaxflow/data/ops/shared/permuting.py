"""Reorders the rows of a large block where they lie.

A gather needs a second block to write into, and inside a loop XLA then copies that back. Here one
chunk of places after another gets its final rows. Each row that this pushes out of the chunk goes
to a place that an arriving row has left.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflow.data.core.budget import IN_PLACE_BYTES, block_length
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import count_up, gather, int32, iota, scatter


class _Progress(NamedTuple):
    rows: Element
    sources: jax.Array
    """For each unfinished place, where the row that belongs there is now."""
    targets: jax.Array
    """For each unfinished place, where the row that is there now belongs."""


def permuted(rows: Element, order: jax.Array) -> Element:
    """`gather(rows, order)`, for a permutation."""
    size, order = len(order), order.astype(jnp.int32)
    length = block_length(IN_PLACE_BYTES, Spec.of(rows, 1).nbytes, size)
    if length == size:
        return gather(rows, order)

    def finish_chunk(number: jax.Array, before: _Progress) -> _Progress:
        places, end = number * length + iota(length), (number + 1) * length
        is_real = places < size
        sources = jnp.where(is_real, gather(before.sources, places), 0)
        targets = jnp.where(is_real, gather(before.targets, places), 0)
        # As many rows come from later chunks as belong in them, and sorting lines the two up.
        vacated = jnp.sort(sources)
        targets, pushed_out = jax.lax.sort((targets, places), num_keys=1)
        is_pushed_out = targets >= end
        moving = gather(before.rows, jnp.concatenate([sources, pushed_out]))
        return _Progress(
            scatter(
                before.rows,
                jnp.concatenate([places, vacated]),
                jnp.concatenate([is_real, is_pushed_out]),
                moving,
            ),
            scatter(before.sources, targets, is_pushed_out, vacated),
            scatter(before.targets, vacated, is_pushed_out, targets),
        )

    targets = jnp.zeros_like(order).at[order].set(iota(size), unique_indices=True)
    chunks = -(-size // length)
    return count_up(finish_chunk, _Progress(rows, order, targets), int32(chunks), chunks).rows
