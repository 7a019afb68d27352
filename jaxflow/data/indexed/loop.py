"""One compiled loop over many elements."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxflow._elementwise import row
from jaxflow._loop import loop
from jaxflow.data.core import wide
from jaxflow.data.core.budget import affordable
from jaxflow.data.core.spec import Element
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed import blocks
from jaxflow.data.indexed.base import Operator
from jaxflow.data.indexed.reading import State

Carry = TypeVar("Carry")

# Enough steps to make planning vectorise, and few enough that their plans stay in cache.
_PLAN_BYTES = 2**16
_MAX_BLOCK = 256


def fold_elements(
    step: Callable[[Carry, Element], Carry],
    carry: Carry,
    operator: Operator,
    state: State,
    steps: jax.Array,
) -> tuple[Carry, State]:
    """Folds at most `steps` (two words) elements. `step` is traced once, whatever the counts."""
    if not operator.size:
        return carry, state
    with wide.arithmetic():
        start, wanted = wide.unpack(state.position), wide.unpack(steps)
        left = u64(operator.size) - jnp.minimum(start, u64(operator.size))
        stop = wide.pack(start + jnp.where(state.overrun, u64(0), jnp.minimum(wanted, left)))
        overrun = state.overrun | ((wanted > left) & operator.outline.endless)
    count = affordable(_PLAN_BYTES, blocks.plan_bytes(operator), min(operator.size, _MAX_BLOCK))

    def run_block(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        remaining, carry = state
        with wide.arithmetic():
            left = wide.unpack(remaining)
            position = wide.pack(wide.unpack(stop) - left)
            taken = jnp.minimum(left, u64(count))
            remaining, trips = wide.pack(left - taken), taken.astype(jnp.int32)
        plans = blocks.plan_from(operator, position, count)

        def run_step(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
            number, carry = state
            return number + 1, step(carry, operator.assemble(row(plans, number), 0))

        start = jnp.zeros_like(trips), carry
        return remaining, loop(lambda state: state[0] < trips, run_step, start, count)[1]

    with wide.arithmetic():
        total = wide.pack(wide.unpack(stop) - start)
    most_blocks = -(-operator.size // count)
    _, carry = loop(lambda state: state[0].any(), run_block, (total, carry), most_blocks)
    return carry, State(stop, overrun)
