"""Ops that work along an axis: reductions, searches, running totals and losses."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflow._elementwise import poison
from jaxflow.control._cumprod.front import cumprod
from jaxflow.control.graph.tensorflow.table import axis_of, integer, integers, is_integer, op


def _extreme(x: Any, lowest: bool) -> Any:
    if is_integer(x):
        return np.array(jnp.iinfo(x.dtype).min if lowest else jnp.iinfo(x.dtype).max, x.dtype)
    return -np.inf if lowest else np.inf


def _mean(x: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
    if not is_integer(x):
        return jnp.mean(x, axis, keepdims=keepdims)
    with jax.enable_x64(True):  # The sum may need more bits than the mean.
        wide = np.dtype(np.int64 if x.dtype.kind == "i" else np.uint64)
        total = jnp.sum(x, axis, wide, keepdims=keepdims)
        count = np.array(max(x.size // max(total.size, 1), 1), wide)
        return lax.div(total, count).astype(x.dtype)


def _reduction(function: Any) -> Any:
    def reduce(x: Any, axes: Any, *, keep_dims: bool = False) -> Any:
        axis = tuple({n + x.ndim * (n < 0) for n in integers(axes, "axis")})
        return function(x, axis=axis, keepdims=keep_dims).astype(x.dtype)

    return reduce


for _name, _function in {
    "All": jnp.all,
    "Any": jnp.any,
    "EuclideanNorm": lambda x, **over: jnp.sqrt(jnp.sum((x * jnp.conj(x)).real, **over)),
    "Max": lambda x, **over: jnp.max(x, initial=_extreme(x, lowest=True), **over),
    "Mean": _mean,
    "Min": lambda x, **over: jnp.min(x, initial=_extreme(x, lowest=False), **over),
    "Prod": functools.partial(jnp.prod, promote_integers=False),
    "Sum": functools.partial(jnp.sum, promote_integers=False),
}.items():
    op(_name)(_reduction(_function))

_INT64 = np.dtype(np.int64)


def _place_of(function: Any, worst: float) -> Any:
    def find(x: Any, axis: Any, *, output_type: Any = _INT64) -> Any:
        if jnp.issubdtype(x.dtype, jnp.floating):  # TensorFlow passes over NaN.
            x = jnp.where(jnp.isnan(x), worst, x)
        return function(x, axis_of(x, axis), np.int32).astype(output_type)

    return find


op("ArgMax")(_place_of(lax.argmax, -np.inf))
op("ArgMin")(_place_of(lax.argmin, np.inf))


class _Loss(NamedTuple):
    loss: Any
    backprop: Any


@op("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(logits: Any, labels: Any) -> _Loss:
    return _Loss(-(labels * jax.nn.log_softmax(logits)).sum(-1), jax.nn.softmax(logits) - labels)


@op("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(logits: Any, labels: Any) -> _Loss:
    hot = labels[:, None] == jnp.arange(logits.shape[-1], dtype=labels.dtype)
    spoilt = jnp.where(hot.any(-1, keepdims=True), 0, poison(logits))
    loss = spoilt[:, 0] - jnp.where(hot, jax.nn.log_softmax(logits), 0).sum(-1)
    return _Loss(loss, spoilt + jax.nn.softmax(logits) - hot)


class _Top(NamedTuple):
    values: Any
    indices: Any


@op("TopKV2", idle=["sorted"])
def _top_k(x: Any, k: Any, *, index_type: Any = np.int32) -> _Top:
    values, indices = lax.top_k(x, integer(k, "k"))
    return _Top(values, indices.astype(index_type))


@op("Cumsum")
def _cumsum(x: Any, axis: Any, *, exclusive: bool = False, reverse: bool = False) -> Any:
    axis = axis_of(x, axis)
    if exclusive and x.size:
        edges = (-1, 1, 0) if reverse else (1, -1, 0)
        widths = [edges if n == axis else (0, 0, 0) for n in range(x.ndim)]
        x = lax.pad(x, np.zeros((), x.dtype), widths)
    return lax.cumsum(jnp.asarray(x), axis, reverse)


@op("Cumprod")
def _cumprod(x: Any, axis: Any, *, exclusive: bool = False, reverse: bool = False) -> Any:
    return cumprod(x, integer(axis, "axis"), exclusive, reverse)
