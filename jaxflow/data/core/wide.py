"""64-bit positions, whether or not JAX's x64 mode is on.

Index arithmetic runs on uint64 inside `arithmetic()`. Whatever leaves that context, as a state,
a leaf or a plan, is made of 32-bit words, because JAX would silently narrow it otherwise.
"""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

u64 = np.uint64


def arithmetic() -> AbstractContextManager[Any]:
    return jax.enable_x64(True)


def words_of(number: int | jax.Array) -> Any:
    """`[high, low]` for a Python int or a traced integer scalar; a negative one counts as 0."""
    if isinstance(number, int):
        return np.array(divmod(number, 2**32), np.uint32)
    return _traced_words(number)


@jax.jit  # Narrows a NumPy argument of an eager vmap before 64 bits are switched on.
def _traced_words(number: jax.Array) -> jax.Array:
    with arithmetic():
        return pack(jnp.maximum(number, 0).astype(jnp.uint64))


def int_of(words: Any) -> int:
    high, low = jax.device_get(words).tolist()
    return int(high << 32 | low)


def pack(values: jax.Array) -> jax.Array:
    """uint64 values as uint32 `[..., 2]`."""
    return jnp.stack([(values >> u64(32)).astype(jnp.uint32), values.astype(jnp.uint32)], -1)


def unpack(words: jax.Array) -> jax.Array:
    halves = jnp.unstack(jnp.asarray(words).astype(jnp.uint64), axis=-1)
    return halves[0] << u64(32) | halves[1]


def zero() -> jax.Array:
    return jnp.zeros(2, jnp.uint32)


def plus(words: jax.Array, count: jax.Array) -> jax.Array:
    """A position moved on by an int32 that is not negative."""
    low = words[1] + count.astype(jnp.uint32)
    return jnp.stack([words[0] + (low < words[1]).astype(jnp.uint32), low])


def until(end: int | jax.Array, words: jax.Array) -> jax.Array:
    """How far a position is from `end`, a number or words, as an int32 from 0 to 2**31-1."""
    with arithmetic():
        last = u64(end) if isinstance(end, int) else unpack(end)
        left = last - jnp.minimum(unpack(words), last)
        return jnp.minimum(left, u64(2**31 - 1)).astype(jnp.int32)


def divide(values: Any, divisor: int, below: int) -> tuple[Any, Any]:
    """`divmod` of values known to be under `below`; in 32 bits when possible, which vectorises."""
    if isinstance(values, np.ndarray):
        return np.divmod(values, u64(divisor))
    if divisor >= below:
        return jnp.zeros_like(values), values
    dtype = np.uint32 if below < 2**32 else np.uint64
    quotient = jax.lax.div(values.astype(dtype), dtype(divisor)).astype(jnp.uint64)
    return quotient, values - quotient * u64(divisor)
