"""Selecting, indexing and poisoning arrays of any dtype, keys included."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def select(choice: jax.Array, if_true: jax.Array, if_false: jax.Array) -> jax.Array:
    """`jnp.where`, with `choice` lined up against the leading axes."""
    trailing = tuple(range(choice.ndim, jnp.ndim(if_true)))
    return jnp.where(jnp.expand_dims(choice, trailing), if_true, if_false)


def only(chosen: jax.Array, value: jax.Array, total: Any) -> jax.Array:
    """The chosen one's value, as a sum in which the others are zero."""
    if is_key(value):
        words = only(chosen, jax.random.key_data(value), total)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(value))
    value = jax.lax.stop_gradient(value)
    number = value.astype(jnp.uint8) if value.dtype == bool else value
    return total(select(chosen, number, jnp.zeros_like(number))).astype(value.dtype)


def constant(like: jax.Array, value: Any) -> jax.Array:
    """A scalar of the dtype of `like`."""
    if not is_key(like):
        return jnp.asarray(np.array(value, like.dtype))
    words = np.full(jax.random.key_data(like).shape[like.ndim :], value, np.uint32)
    return jax.random.wrap_key_data(jnp.asarray(words), impl=jax.random.key_impl(like))


def poison(like: jax.Array) -> jax.Array:
    """What `jnp.take` fills with: a scalar that nobody mistakes for data."""
    if jnp.issubdtype(like.dtype, jnp.inexact):
        return constant(like, np.nan)
    if jnp.issubdtype(like.dtype, jnp.signedinteger):
        return constant(like, jnp.iinfo(like.dtype).min)
    if jnp.issubdtype(like.dtype, jnp.unsignedinteger):
        return constant(like, jnp.iinfo(like.dtype).max)
    return constant(like, True if like.dtype == np.bool_ else 2**32 - 1)


def nan_unless(valid: jax.Array, value: jax.Array) -> jax.Array:
    """Makes derivatives NaN as well, where selecting NaN would make them zero."""
    real = jnp.finfo(value.dtype).dtype
    factor = jnp.where(valid, np.ones((), real), np.full((), np.nan, real))
    if jnp.issubdtype(value.dtype, jnp.complexfloating):  # A complex product spoils infinities.
        return jax.lax.complex(value.real * factor, value.imag * factor)
    return value * factor


def is_same_or_wider_kind(dtype: Any, than: Any) -> bool:
    """In the order boolean, integer, float, complex. False if either is none of those."""
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
    own, other = (
        next((n for n, kind in enumerate(kinds) if jnp.issubdtype(x, kind)), np.nan)
        for x in (dtype, than)
    )
    return own >= other


def is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def without_key_type(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if is_key(array) else array


def row(block: Any, index: jax.Array | int) -> Any:
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False),
        block,
    )


def set_row(block: Any, index: jax.Array, element: Any) -> Any:
    # JAX's own function for this is jitted, which would hide the write from `_loop/groups.py`.
    return set_rows(block, index, jax.tree.map(lambda x: jax.lax.expand_dims(x, [0]), element))


def set_rows(block: Any, start: jax.Array, rows: Any) -> Any:
    return jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_slice_in_dim(
            x, y, start, 0, allow_negative_indices=False
        ),
        block,
        rows,
    )


def blank_rows(like: Any, count: int, skip_axes: int = 0) -> jax.Array:
    """That many rows of zeros, each with the type of `like` after its first `skip_axes`."""
    zeros, layout = jnp.zeros((count, *like.shape[skip_axes:]), like.dtype), like.sharding
    if layout is None or not layout.mesh.explicit_axes:
        return zeros
    # With no mesh set, JAX 0.11 would ignore an out_sharding given to `zeros`.
    return jax.reshard(zeros, layout.update(spec=jax.P(None, *layout.spec[skip_axes:])))
