"""Padding, and the masks that tell it from real entries."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import constant, only, poison, select
from jaxflow.data.core.spec import Element


class Masked(NamedTuple):
    """Zero-padded values, and a boolean mask over their leading axes that marks the real ones.

    >>> value, mask = jf.data.range(5).batch(3, drop_remainder=False)[1]
    >>> value.tolist(), mask.tolist()
    ([3, 4, 0], [True, True, False])
    """

    value: Any
    """A pytree of arrays, with zeros where the mask is false."""
    mask: Any
    """Booleans, shaped like the leading axes of those arrays."""

    def filled(self) -> Any:
        """The values, with each padded entry replaced by a real one.

        A model then meets only data, so that padding makes neither its loss nor its gradient NaN.
        The mask still says what counts. Where no entry is real, the values are ones.

        Raises:
            ValueError: If the mask does not cover the leading axes of the values.

        >>> jf.data.range(5).batch(3, drop_remainder=False)[1].filled().tolist()
        [3, 4, 3]
        """
        mask = jnp.asarray(self.mask).astype(bool)
        return jax.tree.map(lambda leaf: _filled(_covered("filled", leaf, mask), mask), self.value)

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

    Padding is selected away, so a NaN computed from it does not reach the result. To keep it out of
    a gradient too, compute from `Masked.filled`.

    Args:
        value: A `Masked`, or a pytree of arrays.
        mask: For arrays, booleans over their leading axes that are true for the real entries.
        axis_name: A mapped axis that the mean spans too. Under pmap, `lax.pmean` its gradient as
            usual.

    Raises:
        TypeError: If the mask is missing, given twice or not boolean.
        ValueError: If it does not cover the leading axes of the values.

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
        leaf = _covered("masked_mean", leaf, mask)
        # Sums of integers would wrap, and of half-precision floats overflow or stall.
        inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
        dtype = np.promote_types(leaf.dtype, np.float32) if inexact else jnp.result_type(float)
        total = select(mask, leaf, constant(leaf, 0)).astype(dtype).sum()
        count = mask.sum(dtype=total.real.dtype) * math.prod(leaf.shape[mask.ndim :])
        if axis_name is not None:
            total, count = jax.lax.psum((total, count), axis_name)
        return total / jnp.maximum(count, 1).astype(dtype)

    return jax.tree.map(mean, value)


def _covered(verb: str, leaf: Any, mask: jax.Array) -> jax.Array:
    leaf = jnp.asarray(leaf)
    if leaf.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"{verb}: a mask of shape {mask.shape} does not cover the leading axes of "
            f"values of shape {leaf.shape}. Keep the masked axes in front, unreduced."
        )
    return leaf


@jax.jit
def _filled(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Fills each window from itself, and then an empty window from another, and so on outwards."""
    for axis in reversed(range(mask.ndim)):
        # Found by reductions, since JAX does not gather along an axis that is split over devices.
        place = jnp.zeros_like(mask, jnp.int32) + jax.lax.broadcasted_iota(
            jnp.int32, mask.shape, axis
        )
        first = jnp.min(place, axis, where=mask, initial=mask.shape[axis], keepdims=True)
        real = only(place == first, values, functools.partial(_sum_along, axis))
        values, mask = select(mask, values, real), mask.any(axis)
    return select(mask, values, constant(values, 1))


def _sum_along(axis: int, values: jax.Array) -> jax.Array:
    return values.sum(axis, values.dtype, keepdims=True)


def pad(element: Element, mask: jax.Array) -> Element:
    """Zeroes what `mask` excludes, and leaves every array under exactly one mask."""
    return cover(jax.tree.map(lambda x: select(mask, x, constant(x, 0)), element), mask)


def poison_unless(real: jax.Array, element: Element) -> Element:
    """The element if `real`, and otherwise values that nobody mistakes for data."""

    def poisoned(part: Any) -> Any:
        if _is_masked(part):
            return Masked(
                poison_unless(real, part.value), select(real, part.mask, constant(part.mask, 0))
            )
        return select(real, part, poison(part))

    return jax.tree.map(poisoned, element, is_leaf=_is_masked)


def _is_masked(part: Any) -> bool:
    return isinstance(part, Masked)


def cover(part: Element, mask: Any) -> Element:
    """Puts under `mask` whatever has none."""
    # Zeroing has already made inner masks false on the padding, so they are the combined ones.
    pieces = jax.tree.leaves(part, is_leaf=_is_masked)
    if _is_masked(part) or not pieces:
        return part
    if not any(map(_is_masked, pieces)):
        return Masked(part, mask)
    return jax.tree.map(lambda child: cover(child, mask), part, is_leaf=lambda x: x is not part)
