"""Keeps the pullback of a step that writes one row of a large array as cheap as that row.

Such a pullback reads the row's cotangent and then zeroes it. XLA fuses the read into each of its
users, and must then copy the whole array in case the zeroing comes first. So the two are joined
into one function, in which the row is stored and the zeroing waits for it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxflow._programs.rewriting import Rewriter, call_in_place_of

_READS = jax.lax.dynamic_slice_p, jax.lax.gather_p
_WRITES = jax.lax.dynamic_update_slice_p, jax.lax.scatter_p


def _joined(read: JaxprEqn, write: JaxprEqn) -> JaxprEqn:
    update = 1 if write.primitive is jax.lax.dynamic_update_slice_p else 2

    def read_then_write(reading: list[Any], writing: list[Any]) -> tuple[Any, Any]:
        # XLA cannot tell that this is true, and it never repeats a division by an array.
        index = reading[1].ravel()[0]
        always = (index != 0) | (index != 1)
        row = read.primitive.bind(*reading, **read.params)
        row = row / (always | (row == 0)).astype(row.dtype)
        values = writing[update]
        writing[update] = jnp.where(always | (row.ravel()[0] == 0), values, jnp.ones_like(values))
        return row, write.primitive.bind(*writing, **write.params)

    return call_in_place_of([read, write], read_then_write)


def _is_pair(read: JaxprEqn, write: JaxprEqn) -> bool:
    row: Any = read.outvars[0].aval
    is_float = jnp.issubdtype(row.dtype, jnp.floating)
    return read.primitive in _READS and write.primitive in _WRITES and is_float and row.size > 0


def _paired(equations: list[JaxprEqn]) -> list[JaxprEqn]:
    result: list[Any] = list(equations)
    latest: dict[Any, int] = {}
    for number, equation in enumerate(equations):
        array = equation.invars[0] if equation.primitive in (*_READS, *_WRITES) else None
        if not isinstance(array, Var):
            continue
        place, latest[array] = latest.get(array), number
        if place is None or result[place] is not equations[place]:
            continue
        earlier = equations[place]
        read, write = (earlier, equation) if earlier.primitive in _READS else (equation, earlier)
        between = (x for each in equations[place : number + 1] for x in each.invars)
        if _is_pair(read, write) and not any(x is earlier.outvars[0] for x in between):
            result[place], result[number] = None, _joined(read, write)
    return equations if None not in result else [x for x in result if x is not None]


in_place = Rewriter(change_all=_paired)
"""A pullback's jaxpr, with each such pair joined."""
