"""A checksum of each array, and whether it is finite, from one pass that gathers nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import without_key_type

_SMALL_BYTES = 2**20  # NumPy is done with these before anything would have compiled.


class Summary(NamedTuple):
    checksum: int
    """The sum of its words, which no sharding changes."""
    level: int
    """2 if it holds a NaN, or else 1 if it holds an infinity, or else 0."""


def summaries(arrays: list[Any]) -> list[Summary]:
    """For arrays that span processes, all of those must call this."""
    found = jax.device_get([_summary(without_key_type(array)) for array in arrays])
    return [Summary(int(checksum), int(level)) for checksum, level in found]


def _summary(array: Any) -> tuple[Any, Any]:
    if isinstance(array, jax.Array) and array.is_fully_replicated and array.nbytes < _SMALL_BYTES:
        array = np.asarray(array)
    if isinstance(array, jax.Array):
        return _on_device(array)
    words, levels = _entries(np.ravel(array), np)
    return words.sum(dtype=np.uint32), levels.max(initial=0)


@jax.jit
def _on_device(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    # As two reductions, XLA would first write out a copy of the array for each.
    return jax.lax.reduce(
        tuple(x.astype(np.uint32) for x in _entries(array, jnp)),
        (np.uint32(0), np.uint32(0)),
        lambda x, y: (x[0] + y[0], jnp.maximum(x[1], y[1])),
        range(array.ndim),
    )


def _entries(array: Any, xp: Any) -> tuple[Any, Any]:
    """An unsigned integer of at most 32 bits for each entry, and its level."""
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        real, imaginary = _entries(array.real, xp), _entries(array.imag, xp)
        return real[0] + imaginary[0], xp.maximum(real[1], imaginary[1])
    levels = xp.zeros_like(array, np.uint8)
    if jnp.issubdtype(array.dtype, jnp.floating):
        levels = xp.isnan(array).astype(np.uint8) + (~xp.isfinite(array)).astype(np.uint8)
        array = array.view(jnp.dtype(f"uint{jnp.finfo(array.dtype).bits}"))
    words = array.astype(np.uint32)
    if array.dtype.itemsize > 4:
        words += (array >> array.dtype.type(32)).astype(np.uint32)
    return words, levels
