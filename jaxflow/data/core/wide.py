"""64-bit positions, whether or not JAX's x64 mode is on.

Index arithmetic runs on uint64 inside `arithmetic()`. Whatever leaves that context, as a state,
a leaf or a plan, is made of 32-bit words, because JAX would silently narrow it otherwise.
The same arithmetic runs in JAX for data on the device, and in NumPy to plan reads on the host.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

u64 = np.uint64


@contextlib.contextmanager
def arithmetic() -> Iterator[None]:
    with jax.enable_x64(True), np.errstate(over="ignore"):
        yield


def namespace(array: Any) -> Any:
    """`numpy` or `jax.numpy`, whichever the array belongs to."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def number(value: Any) -> Any:
    """A static count as uint64. One that varies between stacked inputs is so already."""
    return u64(value) if isinstance(value, int) else value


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
    high, low = np.asarray(words).tolist()
    return int(high << 32 | low)


def pack(values: Any) -> Any:
    """uint64 values as uint32 `[..., 2]`."""
    halves = [(values >> u64(32)).astype(np.uint32), values.astype(np.uint32)]
    return namespace(values).stack(halves, -1)


def unpack(words: Any, xp: Any = jnp) -> Any:
    halves = xp.asarray(words).astype(u64)
    return halves[..., 0] << u64(32) | halves[..., 1]


def zero() -> Any:
    return words_of(0)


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


def divide(values: Any, divisor: Any, below: Any) -> tuple[Any, Any]:
    """`divmod` of values known to be under `below`; in 32 bits when possible, which vectorises."""
    if isinstance(values, np.ndarray):
        whole = values // u64(divisor)  # NumPy vectorises this, but not divmod.
        return whole, values - whole * u64(divisor)
    if not isinstance(divisor, int) or not isinstance(below, int):
        quotient = jax.lax.div(values, jnp.asarray(number(divisor)))
        return quotient, values - quotient * number(divisor)
    if divisor >= below:
        return jnp.zeros_like(values), values
    dtype = np.uint32 if below < 2**32 else np.uint64
    quotient = jax.lax.div(values.astype(dtype), dtype(divisor)).astype(jnp.uint64)
    return quotient, values - quotient * u64(divisor)
