"""Elementwise maths, comparisons and activations."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflow._elementwise import poison
from jaxflow.control.graph.tensorflow.table import is_integer, on_padding, op, simple


def _dividing(on_integers: Any, on_floats: Any) -> Any:
    """TensorFlow raises on an integer division by zero, which here gives poison."""
    return lambda x, y: (
        jnp.where(y == 0, poison(x), on_integers(x, y)) if is_integer(x) else on_floats(x, y)
    )


def _truncated_quotient(x: Any, y: Any) -> Any:
    return lax.div(*jnp.broadcast_arrays(x, y))


def _power(x: Any, y: Any) -> Any:
    if not is_integer(x):
        return jnp.power(x, y)
    result = jnp.ones_like(x * y)  # jnp.power uses only six bits of an integer exponent.
    for bit in range(y.dtype.itemsize * 8):
        result, x = jnp.where((y >> bit) & 1, result * x, result), x * x
    return jnp.where(y < 0, poison(x), result)


def _unless_zero(which: int, function: Any) -> Any:
    """Zero where that operand is, in the gradient too, whatever the other holds."""

    def guarded(*operands: Any) -> Any:
        zero = operands[which] == 0
        return jnp.where(zero, 0, function(*(jnp.where(zero, 1, x) for x in operands)))

    return guarded


def _shift(function: Any) -> Any:
    return lambda x, y: function(x, jnp.clip(y, 0, x.dtype.itemsize * 8 - 1))


def _rounding(function: Any) -> Any:
    return lambda x: x if is_integer(x) else function(x)


simple(
    Abs=jnp.abs,
    Acos=jnp.arccos,
    Acosh=jnp.arccosh,
    AddN=lambda *terms: functools.reduce(operator.add, terms),
    Angle=jnp.angle,
    Asin=jnp.arcsin,
    Asinh=jnp.arcsinh,
    Atan=jnp.arctan,
    Atan2=jnp.arctan2,
    Atanh=jnp.arctanh,
    BitwiseAnd=jnp.bitwise_and,
    BitwiseOr=jnp.bitwise_or,
    BitwiseXor=jnp.bitwise_xor,
    Ceil=jnp.ceil,
    ClipByValue=lambda x, low, high: jnp.maximum(jnp.minimum(x, high), low),
    Complex=lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)),
    ComplexAbs=jnp.abs,
    Conj=jnp.conj,
    Cos=jnp.cos,
    Cosh=jnp.cosh,
    Digamma=lambda x: jnp.where(x == 0, -np.inf, lax.digamma(x)),
    Div=_dividing(_truncated_quotient, jnp.divide),
    DivNoNan=_unless_zero(1, jnp.divide),
    Elu=jax.nn.elu,
    Erf=lax.erf,
    Erfc=lax.erfc,
    Erfinv=lax.erf_inv,
    Exp=jnp.exp,
    Expm1=jnp.expm1,
    Floor=jnp.floor,
    FloorDiv=_dividing(jnp.floor_divide, lambda x, y: jnp.floor(x / y)),
    FloorMod=_dividing(jnp.mod, jnp.mod),
    Greater=jnp.greater,
    GreaterEqual=jnp.greater_equal,
    Imag=jnp.imag,
    Inv=jnp.reciprocal,
    Invert=jnp.invert,
    IsFinite=jnp.isfinite,
    IsInf=jnp.isinf,
    IsNan=jnp.isnan,
    L2Loss=lambda x: jnp.square(x).sum() / 2,
    LeftShift=_shift(jnp.left_shift),
    Less=jnp.less,
    LessEqual=jnp.less_equal,
    Lgamma=lax.lgamma,
    Log=jnp.log,
    Log1p=jnp.log1p,
    LogSoftmax=jax.nn.log_softmax,
    LogicalAnd=jnp.logical_and,
    LogicalNot=jnp.logical_not,
    LogicalOr=jnp.logical_or,
    Maximum=jnp.maximum,
    Minimum=jnp.minimum,
    Mod=_dividing(jnp.fmod, jnp.fmod),
    MulNoNan=_unless_zero(1, jnp.multiply),
    Neg=jnp.negative,
    OnesLike=jnp.ones_like,
    Pow=_power,
    Real=jnp.real,
    RealDiv=_dividing(_truncated_quotient, jnp.divide),
    Reciprocal=jnp.reciprocal,
    Relu=jax.nn.relu,
    Relu6=lambda x: jnp.clip(x, 0, 6) if is_integer(x) else jax.nn.relu6(x),
    RightShift=_shift(jnp.right_shift),
    Rint=_rounding(jnp.rint),
    Round=_rounding(jnp.rint),
    Rsqrt=lax.rsqrt,
    SelectV2=jnp.where,
    Selu=jax.nn.selu,
    Sigmoid=lax.logistic,
    Sign=jnp.sign,
    Sin=jnp.sin,
    Sinh=jnp.sinh,
    Softmax=jax.nn.softmax,
    Softplus=jax.nn.softplus,
    Softsign=jax.nn.soft_sign,
    Sqrt=jnp.sqrt,
    Square=jnp.square,
    SquaredDifference=lambda x, y: (x - y) * jnp.conj(x - y),
    StopGradient=lax.stop_gradient,
    Tan=jnp.tan,
    Tanh=jnp.tanh,
    TruncateDiv=_dividing(_truncated_quotient, lambda x, y: jnp.trunc(x / y)),
    TruncateMod=_dividing(jnp.fmod, jnp.fmod),
    Xdivy=_unless_zero(0, jnp.divide),
    Xlog1py=_unless_zero(0, lambda x, y: x * jnp.log1p(y)),
    Xlogy=_unless_zero(0, lambda x, y: x * jnp.log(y)),
    ZerosLike=jnp.zeros_like,
)


def _comparison(function: Any, if_incompatible: bool) -> Any:
    def compare(x: Any, y: Any, *, incompatible_shape_error: bool = True) -> Any:
        sizes = zip(x.shape[::-1], y.shape[::-1], strict=False)
        compatible = all(a == b or 1 in (a, b) for a, b in sizes)
        return (
            function(x, y) if compatible or incompatible_shape_error else np.bool_(if_incompatible)
        )

    return compare


op("Equal")(_comparison(jnp.equal, False))
op("NotEqual")(_comparison(jnp.not_equal, True))


@op("LeakyRelu")
def _leaky_relu(x: Any, *, alpha: float = 0.2) -> Any:
    return jnp.where(x > 0, x, jnp.multiply(x, alpha))


@op("Cast", raw=True, takes_prefix=True, only={"Truncate": [False]})
@on_padding
def _cast(x: Any, *, DstT: Any) -> Any:
    loses_imaginary = jnp.iscomplexobj(x) and DstT.kind != "c"
    return jnp.asarray(x.real if loses_imaginary else x).astype(DstT)


@op("Select")
def _select(condition: Any, x: Any, y: Any) -> Any:
    """Unlike SelectV2, a vector chooses between rows."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, y)


@op("BiasAdd", "BiasAddV1", only={"data_format": ["NHWC", "NCHW"]})
def _bias_add(x: Any, bias: Any, *, data_format: str = "NHWC") -> Any:
    return jnp.add(x, bias if data_format == "NHWC" else bias.reshape(-1, *[1] * (x.ndim - 2)))
