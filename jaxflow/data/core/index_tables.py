"""Columns of positions, one per segment, kept as leaves so that they never become constants."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._tracing import is_tracing
from jaxflow.data.core import wide

Integers = np.ndarray[Any, np.dtype[np.int64]]
Column = Any
"""uint32 `[n]`, or `[n, 2]` words if some value needs more than 32 bits."""


def store(values: Integers) -> Column:
    if values.max(initial=0) >= 2**32:
        values = np.stack(np.divmod(values, 2**32), -1)
    column = values.astype(np.uint32)
    # A pipeline built under jit must still be able to read its own boundaries.
    return column if is_tracing() else jax.device_put(column)


def load(column: Column) -> Integers:
    values = np.asarray(column).astype(np.int64)
    return values if values.ndim == 1 else values[:, 0] << 32 | values[:, 1]


def look_up(column: Column, row: jax.Array) -> jax.Array:
    if (xp := wide.namespace(row)) is np:
        found: Any = np.asarray(column)[row]
    else:
        rows = jnp.asarray(column).at[row]
        found = rows.get(mode="promise_in_bounds", wrap_negative_indices=False)
    return found.astype(np.uint64) if column.ndim == 1 else wide.unpack(found, xp)


def last_at_most(column: Column, values: jax.Array) -> jax.Array:
    """For each value, the last row of an ascending column that does not exceed it."""
    xp = wide.namespace(values)
    keys = xp.asarray(column) if column.ndim == 1 else wide.unpack(column, xp)
    # Values beyond a 32-bit column's range all belong to its last row.
    values = xp.minimum(values, wide.u64(np.iinfo(keys.dtype).max)).astype(keys.dtype)
    return xp.searchsorted(keys, values, side="right").astype(np.int32) - 1
