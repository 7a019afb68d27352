"""Moves only the real rows of a padded block between the host and an accelerator.

Each length that is padded or cut on the device compiles a small program, so lengths are rounded up.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._tracing import allowing_nans

_SMALL_BYTES = 2**16  # Moving this much takes no longer than one more launch.


def uploaded(block: Any, count: int) -> Any:
    """A block on the device, of which only the first `count` rows matter."""

    def upload(rows: Any) -> jax.Array:
        if not isinstance(rows, np.ndarray):
            return rows
        length = _rounded_up(count, rows)
        real = jax.device_put(rows[:length])
        return real if length == len(rows) else _padded(real, len(rows))

    with allowing_nans():
        return jax.tree.map(upload, block)


def first_rows(rows: jax.Array, count: int) -> jax.Array:
    """At least the first `count`, cut out on the device."""
    length = _rounded_up(count, rows)
    return rows if length == len(rows) else _first(rows, length)


def _rounded_up(count: int, rows: Any) -> int:
    """To the block's length, halved any number of times."""
    length, row_bytes = len(rows), rows.nbytes // max(len(rows), 1)
    while length // 2 >= max(count, 1) and length * row_bytes > _SMALL_BYTES:
        length //= 2
    return length


@functools.partial(jax.jit, static_argnums=1)
def _padded(rows: jax.Array, length: int) -> jax.Array:
    return jnp.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1))


@functools.partial(jax.jit, static_argnums=1)
def _first(rows: jax.Array, length: int) -> jax.Array:
    return rows[:length]
