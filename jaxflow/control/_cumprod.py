"""TensorFlow's Cumprod, and its derivatives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jaxflow.control._recurrence import Recurrence, Steps
from jaxflow.data._arguments import flag, whole_number
from jaxflow.data._arrays import narrowed


def cumprod(
    x: ArrayLike, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> jax.Array:
    """Running products along an axis, in the dtype of `x`; integers wrap.

    `exclusive` leaves each entry out of its own product, and `reverse` starts from the end. It
    runs in parallel, yet overflows and underflows only where a sequential product does.

    >>> x = jnp.array([2.0, 3.0, 0.0])
    >>> jf.control.cumprod(x).tolist(), jf.control.cumprod(x, exclusive=True).tolist()
    ([2.0, 6.0, 0.0], [1.0, 2.0, 6.0])
    >>> jax.grad(lambda x: jf.control.cumprod(x).sum())(x).tolist()
    [4.0, 2.0, 6.0]
    """
    x = narrowed("cumprod: x", x)
    if not jnp.issubdtype(x.dtype, jnp.number):
        raise TypeError(f"cumprod: x has dtype {x.dtype}. Pass numbers, as from x.astype(int).")
    if x.ndim == 0:
        raise ValueError("cumprod: x is a scalar. Pass an array with at least one axis.")
    axis = whole_number("cumprod", "axis", axis, minimum=-(2**31))
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"cumprod: axis is {axis}, but x has shape {x.shape}. Pass an axis from {-x.ndim} to "
            f"{x.ndim - 1}."
        )
    exclusive = flag("cumprod", "exclusive", exclusive)
    return _cumprod(x, axis % x.ndim, exclusive, flag("cumprod", "reverse", reverse))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _cumprod(x: jax.Array, axis: int, exclusive: bool, reverse: bool) -> jax.Array:
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    factors = x.astype(jnp.float32) if narrow else x
    return _products(factors, axis, exclusive, reverse).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _products(factors: jax.Array, axis: int, exclusive: bool, reverse: bool) -> jax.Array:
    @jax.custom_batching.custom_vmap
    def products(factors: jax.Array) -> jax.Array:
        return Recurrence(Steps(factors), axis, reverse).solve(inclusive=not exclusive)

    products.def_vmap(lambda _, __, lanes: (_products(lanes, axis + 1, exclusive, reverse), True))
    return products(factors)


@_products.defjvp
def _products_jvp(axis: int, exclusive: bool, reverse: bool, primals: Any, tangents: Any) -> Any:
    # The product rule, step by step: no division, so zeros are no special case.
    (factors,), earlier = primals, _products(primals[0], axis, True, reverse)
    terms = earlier * tangents[0]
    sums = _sums_p.bind(factors, terms, axis=axis, reverse=reverse)
    return (earlier, sums) if exclusive else (earlier * factors, sums * factors + terms)


def _sums(factors: jax.Array, terms: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    """Linear in the terms, and its own transpose but for the direction."""
    return Recurrence(Steps(factors, terms), axis, reverse).solve(inclusive=False)


def _sums_jvp(primals: Any, tangents: Any, **options: Any) -> Any:
    sums = _sums_p.bind(*primals, **options)
    terms = ad.instantiate_zeros(tangents[1])
    if not isinstance(tangents[0], ad.Zero):
        from_factors = sums * tangents[0]
        terms = from_factors if isinstance(tangents[1], ad.Zero) else terms + from_factors
    return sums, _sums_p.bind(primals[0], terms, **options)


def _sums_transpose(cotangent: Any, factors: Any, _: Any, *, axis: int, reverse: bool) -> Any:
    cotangent = ad.instantiate_zeros(cotangent)
    return None, _sums_p.bind(factors, cotangent, axis=axis, reverse=not reverse)


def _sums_batch(lanes: Any, operands: Any, dims: Any, *, axis: int, reverse: bool) -> Any:
    if all(dim is None for dim in dims):
        return _sums_p.bind(*operands, axis=axis, reverse=reverse), None
    stacked = (
        batching.bdim_at_front(x, dim, lanes.size, lanes.explicit_mesh_axis)
        for x, dim in zip(operands, dims, strict=True)
    )
    return _sums_p.bind(*stacked, axis=axis + 1, reverse=reverse), 0


_sums_p = Primitive("weighted_sums")
_sums_p.def_impl(jax.jit(_sums, static_argnames=("axis", "reverse")))
_sums_p.def_abstract_eval(lambda factors, terms, **_: terms)
mlir.register_lowering(_sums_p, mlir.lower_fun(_sums, multiple_results=False))
ad.primitive_jvps[_sums_p] = _sums_jvp
ad.primitive_transposes[_sums_p] = _sums_transpose
batching.fancy_primitive_batchers[_sums_p] = _sums_batch
