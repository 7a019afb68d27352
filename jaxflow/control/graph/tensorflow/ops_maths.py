"""Elementwise maths, activations, reductions and products."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflow._elementwise import poison
from jaxflow.control._cumprod import cumprod
from jaxflow.control.graph.tensorflow.table import integer, integers, op, simple


def _is_integer(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.integer))


def _dividing(on_integers: Any, on_floats: Any) -> Any:
    """TensorFlow raises on an integer division by zero, which here gives poison."""
    return lambda x, y: (
        jnp.where(y == 0, poison(x), on_integers(x, y)) if _is_integer(x) else on_floats(x, y)
    )


def _truncated_quotient(x: Any, y: Any) -> Any:
    return lax.div(*jnp.broadcast_arrays(x, y))


def _power(x: Any, y: Any) -> Any:
    if not _is_integer(x):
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
    return lambda x: x if _is_integer(x) else function(x)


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
    Relu6=lambda x: jnp.clip(x, 0, 6) if _is_integer(x) else jax.nn.relu6(x),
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


@op("Cast", only={"Truncate": [False]})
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


def _extreme(x: Any, lowest: bool) -> Any:
    if _is_integer(x):
        return np.array(jnp.iinfo(x.dtype).min if lowest else jnp.iinfo(x.dtype).max, x.dtype)
    return -np.inf if lowest else np.inf


def _mean(x: Any, axis: tuple[int, ...], keepdims: bool) -> Any:
    if not _is_integer(x):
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
        return function(x, range(x.ndim)[integer(axis, "axis")], np.int32).astype(output_type)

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
    axis = range(x.ndim)[integer(axis, "axis")]
    if exclusive and x.size:
        edges = (-1, 1, 0) if reverse else (1, -1, 0)
        widths = [edges if n == axis else (0, 0, 0) for n in range(x.ndim)]
        x = lax.pad(x, np.zeros((), x.dtype), widths)
    return lax.cumsum(jnp.asarray(x), axis, reverse)


@op("Cumprod")
def _cumprod(x: Any, axis: Any, *, exclusive: bool = False, reverse: bool = False) -> Any:
    return cumprod(x, integer(axis, "axis"), exclusive, reverse)


@op("MatMul", idle=["grad_a", "grad_b"])
def _matmul(a: Any, b: Any, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    if (a.ndim, b.ndim) != (2, 2):
        raise ValueError(f"MatMul takes matrices, but got shapes {a.shape} and {b.shape}.")
    return jnp.matmul(a.T if transpose_a else a, b.T if transpose_b else b)


@op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", idle=["grad_x", "grad_y"])
def _batch_matmul(
    x: Any, y: Any, *, adj_x: bool = False, adj_y: bool = False, Tout: Any = None
) -> Any:
    x, y = (jnp.asarray(z, Tout) for z in (x, y))
    return jnp.matmul(x.mT.conj() if adj_x else x, y.mT.conj() if adj_y else y)


@op("Einsum")
def _einsum(*operands: Any, equation: str) -> Any:
    return jnp.einsum(equation, *operands)
