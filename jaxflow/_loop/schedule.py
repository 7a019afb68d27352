"""Visits a loop's steps in reverse, keeping only a fixed stack of carries.

This is binomial checkpointing (Griewank, 1992): with s checkpoints, C(s + r, r) steps can be
reversed while none is recomputed more than r times, and no schedule does better.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import row, set_row

MAX_STEPS = 2**31 - 1
_UNBOUNDED_DEPTH = 64
_BOUNDED_DEPTH = 48  # The least that still reverses 20,000 steps in three passes.
_STACK_BYTES, _MIN_DEPTH = 2**28, 8


def depth_for(bound: int | None) -> int:
    """How many carries the stack holds: for a short loop, just enough for two passes."""
    if bound is None:
        return _UNBOUNDED_DEPTH
    return min(math.isqrt(2 * bound) + 2, _BOUNDED_DEPTH + 1, max(bound, 2))


def within_budget(depth: int, carry: Any) -> int:
    """Fewer of a large carry. Below `_MIN_DEPTH`, the passes would grow too quickly."""
    nbytes = sum(x.size * x.dtype.itemsize for x in map(jax.typeof, jax.tree.leaves(carry)))
    return min(depth, max(_STACK_BYTES // max(nbytes, 1), _MIN_DEPTH))


@functools.cache
def _reach(depth: int) -> np.ndarray[Any, Any]:
    """How many steps can be reversed, by checkpoints and passes."""
    fewest = max(depth, _MIN_DEPTH) - 1
    passes = next(r for r in itertools.count() if math.comb(fewest + r, r) >= MAX_STEPS)
    rows = [[min(math.comb(s + r, r), MAX_STEPS) for r in range(passes + 1)] for s in range(depth)]
    return np.array(rows, np.int32)


def _stride(depth: int, checkpoints: jax.Array, length: jax.Array) -> jax.Array:
    """How far into `length` steps the next checkpoint belongs."""
    table = jnp.asarray(_reach(depth))
    reach, one_fewer = row(table, checkpoints), row(table, checkpoints - 1)
    before, after = (jnp.where(reach < length, x, 0).max() for x in (reach, one_fewer))
    return jnp.minimum(before, length - after)


def in_reverse(
    count: jax.Array,
    depth: int,
    advance: Callable[[Any], Any],
    retreat: Callable[[Any, Any], Any],
    start: Any,
    cotangent: Any,
) -> Any:
    """Applies `cotangent = retreat(carry, cotangent)` to each step's carry, from the last.

    `advance` gives the carry of the next step, and `start` is that of the first.
    """

    def sweep(state: Any) -> Any:
        """Pushes one checkpoint or, if every step after the top one fits, reverses those."""
        end, top, positions, stack, cotangent = state
        position, checkpoints = row(positions, top), depth - 1 - top
        length = end - position
        fits = length <= checkpoints + 1
        stride = jnp.where(fits, length - 1, _stride(depth, checkpoints, length))

        def forwards(number: jax.Array, state: Any) -> Any:
            carry = advance(state[0])
            return carry, set_row(state[1], top + 1 + jnp.where(fits, number, 0), carry)

        def backwards(number: jax.Array, cotangent: Any) -> Any:
            return retreat(row(stack, top + stride - number), cotangent)

        _, stack = jax.lax.fori_loop(zero, stride, forwards, (row(stack, top), stack))
        cotangent = jax.lax.fori_loop(zero, jnp.where(fits, length, 0), backwards, cotangent)
        positions = set_row(positions, top + 1, position + stride)
        end, top = jnp.where(fits, position, end), jnp.where(fits, top - 1, top + 1)
        return end, top, positions, stack, cotangent

    zero = jnp.zeros_like(count)
    positions, stack = jax.tree.map(lambda x: jax.lax.broadcast(x, (depth,)), (zero, start))
    state = count, zero, positions, stack, cotangent
    return jax.lax.while_loop(lambda state: state[0] > 0, sweep, state)[-1]
