"""Keeps convolutions fast inside loops on a CPU.

XLA's quick CPU kernels need channels last, and it moves them there only outside loops. Inside one,
any other layout, such as that of every convolution's gradient, runs dozens of times slower. So in a
loop each convolution is swapped for a primitive that does the moving itself.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxflow._programs.rewriting import Rewriter
from jaxflow._tracing import AnyFunction

_plain_p = jax.lax.conv_general_dilated_p


def _swapped(equation: JaxprEqn) -> JaxprEqn:
    return equation.replace(primitive=_in_loop_p) if equation.primitive is _plain_p else equation


for_loops = Rewriter(_swapped)
"""A jaxpr, with every convolution in it ready to run in a loop."""


def call_for_loops(function: AnyFunction, *arguments: Any) -> Any:
    """`function(*arguments)`, with every convolution in it ready to run in a loop."""
    closed, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(for_loops(closed))())


def _channels_last(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """The same convolution, computed as NHWC by HWIO."""
    (batch, feature, *spatial), (outputs, inputs, *window), result = params["dimension_numbers"]
    last, middle = lhs.ndim - 1, range(1, lhs.ndim - 1)
    order = result[0], *result[2:], result[1]
    params["dimension_numbers"] = jax.lax.ConvDimensionNumbers(
        (0, last, *middle), (last, last - 1, *range(last - 1)), (0, last, *middle)
    )
    if (layout := params["out_sharding"]) is not None:
        entries = [*layout.spec, *[None] * lhs.ndim]
        params["out_sharding"] = layout.update(spec=jax.P(*(entries[axis] for axis in order)))
    lhs, rhs = lhs.transpose(batch, *spatial, feature), rhs.transpose(*window, inputs, outputs)
    result = _plain_p.bind(lhs, rhs, **params).transpose(np.argsort(order).tolist())
    # What follows a transpose inherits its layout, in which a bias's gradient misses XLA's quick
    # kernel for sums. A difference takes the layout of its first operand, and is not folded away.
    return jnp.zeros_like(result) - (-result)


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
    result_dims = []

    def batched(*operands: jax.Array) -> jax.Array:
        result, dim = batching.fancy_primitive_batchers[_plain_p](axis, operands, dims, **params)
        result_dims.append(dim)
        return result

    return call_for_loops(batched, *operands), result_dims[0]


_lowered = functools.partial(mlir.lower_fun, multiple_results=False)
_in_loop_p = Primitive("conv_in_loop")
_in_loop_p.def_impl(_plain_p.bind)
_in_loop_p.def_effectful_abstract_eval(_plain_p.abstract_eval)
mlir.register_lowering(_in_loop_p, _lowered(_plain_p.bind))
mlir.register_lowering(_in_loop_p, _lowered(_channels_last), platform="cpu")
ad.primitive_jvps[_in_loop_p] = ad.primitive_jvps[_plain_p]
batching.fancy_primitive_batchers[_in_loop_p] = _batch
