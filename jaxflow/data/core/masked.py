"""Padding, and the masks that tell it from real entries."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import constant, poison, select
from jaxflow.data.core.spec import Element


class Masked(NamedTuple):
    """Zero-padded values, and a boolean mask over their leading axes that marks the real ones.

    >>> value, mask = jf.data.range(5).batch(3, drop_remainder=False)[1]
    >>> value.tolist(), mask.tolist()
    ([3, 4, 0], [True, True, False])
    """

    value: Any
    mask: Any

    # As a plain tuple it would mix its mask into sums, and repeat itself when multiplied.
    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "A Masked is a pair of values and a mask, and is no array. Use its .value and .mask, "
            "or jaxflow.data.masked_mean."
        )

    def __mul__(self, _: Any) -> NoReturn:
        self.__array__()

    def __rmul__(self, _: Any) -> NoReturn:
        self.__array__()

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str | tuple):
            raise TypeError(f"This is a Masked. For its values, write .value[{index!r}].")
        return tuple.__getitem__(self, index)


def masked_mean(value: Element, mask: Any = None, *, axis_name: Hashable = None) -> Element:
    """The mean of each array's real entries, or 0 if none is real.

    Takes a `Masked`, or values and a mask over their leading axes. Padding is selected away, so
    a NaN computed from it does not reach the result (as with `jnp.where`, it can reach a
    gradient). With `axis_name`, the mean spans that mapped axis too; under pmap,
    `lax.pmean` its gradient as usual.

    >>> last = jf.data.range(5).batch(3, drop_remainder=False)[1]
    >>> float(jf.data.masked_mean(last))
    3.5
    >>> float(jf.data.masked_mean(jnp.log(last.value) * 0 + 2, last.mask))
    2.0
    """
    if isinstance(value, Masked) == (mask is not None):
        raise TypeError("masked_mean: pass either a Masked, or values and a mask.")
    if mask is None:
        value, mask = value
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"masked_mean: the mask has dtype {mask.dtype}. Pass a boolean mask.")

    def mean(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        if leaf.shape[: mask.ndim] != mask.shape:
            raise ValueError(
                f"masked_mean: a mask of shape {mask.shape} does not cover the leading axes of "
                f"values of shape {leaf.shape}. Keep the masked axes in front, unreduced."
            )
        # Sums of integers would wrap, and of half-precision floats overflow or stall.
        inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
        dtype = np.promote_types(leaf.dtype, np.float32) if inexact else jnp.result_type(float)
        total = select(mask, leaf, constant(leaf, 0)).astype(dtype).sum()
        count = mask.sum(dtype=total.real.dtype) * math.prod(leaf.shape[mask.ndim :])
        if axis_name is not None:
            total, count = jax.lax.psum((total, count), axis_name)
        return total / jnp.maximum(count, 1).astype(dtype)

    return jax.tree.map(mean, value)


def pad(element: Element, mask: jax.Array) -> Element:
    """Zeroes what `mask` excludes, and leaves every array under exactly one mask."""
    return _cover(jax.tree.map(lambda x: select(mask, x, constant(x, 0)), element), mask)


def poison_unless(real: jax.Array, element: Element) -> Element:
    """The element if `real`, and otherwise values that nobody mistakes for data."""

    def poisoned(part: Any) -> Any:
        if _is_masked(part):
            return Masked(poison_unless(real, part.value), jnp.logical_and(part.mask, real))
        return select(real, part, poison(part))

    return jax.tree.map(poisoned, element, is_leaf=_is_masked)


def _is_masked(part: Any) -> bool:
    return isinstance(part, Masked)


def _cover(part: Element, mask: jax.Array) -> Element:
    # Zeroing has already made inner masks false on the padding, so they are the combined ones.
    pieces = jax.tree.leaves(part, is_leaf=_is_masked)
    if _is_masked(part) or not pieces:
        return part
    if not any(map(_is_masked, pieces)):
        return Masked(part, mask)
    return jax.tree.map(lambda child: _cover(child, mask), part, is_leaf=lambda x: x is not part)
