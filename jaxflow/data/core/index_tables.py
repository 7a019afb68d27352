"""Columns of positions, one per segment, kept as leaves so that they never become constants."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._tracing import is_tracing
from jaxflow.data.core import wide
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.wide import u64

Integers = np.ndarray[Any, np.dtype[np.int64]]
Column = Any
"""uint32 `[n]`, or `[n, 2]` words if some value needs more than 32 bits."""
_MAX_UNGUIDED, _BUCKETS_PER_KEY, _MAX_BUCKETS = 8, 8, 2**24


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
    values = xp.minimum(values, u64(np.iinfo(keys.dtype).max)).astype(keys.dtype)
    return xp.searchsorted(keys, values, side="right").astype(np.int32) - 1


@pytree
class Search:
    """`last_at_most` in a few steps, however long the column. Its keys rise strictly from 0.

    The values are divided into even buckets, and a guide has the answer for the start of each.
    """

    keys: Column
    guide: Column | None
    bucket_bits: int = static()
    steps: int = static()

    @classmethod
    def of(cls, keys: Integers, end: int) -> "Search":
        """For values below `end`."""
        if len(keys) <= _MAX_UNGUIDED:
            return cls(store(keys), None, 0, (len(keys) - 1).bit_length())
        bits = (end // min(_BUCKETS_PER_KEY * len(keys), _MAX_BUCKETS)).bit_length()
        guide = np.searchsorted(keys, np.arange((end >> bits) + 1) << bits, "right") - 1
        widest = int(np.diff(guide, append=len(keys) - 1).max())
        return cls(store(keys), store(guide), bits, widest.bit_length())

    def row(self, values: Any) -> Any:
        xp = wide.namespace(values)
        row = xp.zeros_like(values, np.int32)
        if self.guide is not None:
            bucket = xp.minimum(values >> u64(self.bucket_bits), u64(len(self.guide) - 1))
            row = look_up(self.guide, bucket.astype(np.int32)).astype(np.int32)
        for step in reversed(range(self.steps)):
            later = xp.minimum(row + np.int32(1 << step), np.int32(len(self.keys) - 1))
            row = xp.where(look_up(self.keys, later) <= values, later, row)
        return row
