"""Convolutions, pooling, batch normalisation and resizing."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.control.graph.tensorflow.table import OPS, Op, integers, op

_FORMATS = {"data_format": ["NHWC", "NCHW"]}
_PADDINGS = {"padding": ["SAME", "VALID", "EXPLICIT"]}
_ONES = 1, 1, 1, 1


def _padding(padding: str, explicit: Sequence[int] | None) -> Any:
    """For all four axes."""
    return np.reshape(explicit or [], (4, 2)).tolist() if padding == "EXPLICIT" else padding


def _convolution(
    x: Any,
    kernel: Any,
    *,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] | None = None,
    data_format: str = "NHWC",
    dilations: Sequence[int] = _ONES,
) -> Any:
    spatial, widths = (
        slice(data_format.index("H"), data_format.index("W") + 1),
        _padding(padding, explicit_paddings),
    )
    for name, given in ("strides", strides), ("dilations", dilations):
        if len(given) != 4 or any(given[data_format.index(axis)] != 1 for axis in "NC"):
            raise ValueError(f"{name} is {given}, but only the height and the width may have one.")
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        strides[spatial],
        widths if isinstance(widths, str) else widths[spatial],
        rhs_dilation=dilations[spatial],
        dimension_numbers=(data_format, "HWIO", data_format),
        feature_group_count=x.shape[data_format.index("C")] // kernel.shape[2],
    )


@functools.wraps(_convolution)
def _depthwise(x: Any, kernel: Any, **attributes: Any) -> Any:
    return _convolution(x, jnp.reshape(kernel, (*kernel.shape[:2], 1, -1)), **attributes)


def _transposed(forward: Any) -> Any:
    @functools.wraps(forward)
    def backward(sizes: Any, kernel: Any, y: Any, **attributes: Any) -> Any:
        shape, data_format = integers(sizes, "shape"), attributes.get("data_format", "NHWC")
        if len(shape) == 2:  # the height and the width alone
            named = dict(zip("NHWC", [len(y), *shape, kernel.shape[2]], strict=True))
            shape = [named[axis] for axis in data_format]
        x = jax.ShapeDtypeStruct(shape, y.dtype)
        return jax.linear_transpose(lambda x: forward(x, kernel, **attributes), x)(jnp.asarray(y))[
            0
        ]

    return backward


for _name, _function in ("Conv2D", _convolution), ("DepthwiseConv2dNative", _depthwise):
    _options: Any = {"only": _FORMATS | _PADDINGS, "idle": ["use_cudnn_on_gpu"]}
    OPS[_name] = Op(_function, **_options)
    OPS[f"{_name}BackpropInput"] = Op(_transposed(_function), **_options)


@op("MaxPool", only=_FORMATS | _PADDINGS)
def _max_pool(
    x: Any,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Any = None,
) -> Any:
    """The sizes are given for each axis, so the data format changes nothing."""
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    widths = _padding(padding, explicit_paddings)
    return jax.lax.reduce_window(
        jnp.asarray(x), np.array(lowest, x.dtype), jax.lax.max, ksize, strides, widths
    )


@op("MaxPoolV2", only=_FORMATS | _PADDINGS)
def _max_pool_by_inputs(x: Any, ksize: Any, strides: Any, *, padding: str) -> Any:
    return _max_pool(
        x, ksize=integers(ksize, "window"), strides=integers(strides, "strides"), padding=padding
    )


@op("AvgPool", only=_FORMATS | {"padding": ["SAME", "VALID"]})
def _average_pool(x: Any, *, ksize: Sequence[int], strides: Sequence[int], padding: str) -> Any:
    """Padding does not count."""
    wide = jnp.asarray(x, jnp.promote_types(x.dtype, jnp.float32))

    def total(values: Any) -> Any:
        return jax.lax.reduce_window(
            values, np.zeros((), wide.dtype), jax.lax.add, ksize, strides, padding
        )

    pooled = [
        size if window * step > 1 else 1
        for size, window, step in zip(x.shape, ksize, strides, strict=True)
    ]
    return (total(wide) / total(jnp.ones(pooled, wide.dtype))).astype(x.dtype)


class _Normalised(NamedTuple):
    y: Any
    batch_mean: Any
    batch_variance: Any


@op(
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    only={"is_training": [False], "data_format": ["NHWC", "NCHW", "NDHWC", "NCDHW"]},
    idle=["exponential_avg_factor"],
)
def _batch_norm(
    x: Any, *statistics: Any, is_training: bool, epsilon: float = 1e-4, data_format: str = "NHWC"
) -> _Normalised:
    """`is_training` is required, since TensorFlow takes it to be true if it is left out."""
    shape = [-1 if axis == "C" else 1 for axis in data_format]
    scale, offset, mean, variance = (jnp.reshape(each, shape) for each in statistics)
    y = (x.astype(scale.dtype) - mean) * (jax.lax.rsqrt(variance + epsilon) * scale) + offset
    return _Normalised(y.astype(x.dtype), *statistics[2:])


def _sources(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Any:
    """Where each new pixel lies among the old, in float32 as TensorFlow computes it."""
    if align_corners and half_pixel_centers:
        raise ValueError("align_corners and half_pixel_centers cannot both be set.")
    ends = int(align_corners and new > 1)
    scale = np.float32(old - ends) / np.float32(new - ends)
    return (np.arange(new, dtype=np.float32) + np.float32(half_pixel_centers / 2)) * scale


@op("ResizeBilinear")
def _bilinear(
    x: Any, size: Any, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Any:
    x = jnp.asarray(x, np.float32)
    for axis, new in reversed(list(enumerate(integers(size, "size"), 1))):
        old = x.shape[axis]
        at = _sources(old, new, align_corners, half_pixel_centers) - np.float32(
            half_pixel_centers / 2
        )
        lower, upper = (
            jnp.take(x, np.clip(f(at), 0, old - 1).astype(np.int32), axis, mode="clip")
            for f in (np.floor, np.ceil)
        )
        x = lower + (upper - lower) * (at - np.floor(at)).reshape(
            [new if n == axis else 1 for n in range(4)]
        )
    return x


@op("ResizeNearestNeighbor")
def _nearest(
    x: Any, size: Any, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Any:
    for axis, new in enumerate(integers(size, "size"), 1):
        at = _sources(x.shape[axis], new, align_corners, half_pixel_centers)
        x = jnp.take(
            x, np.floor(at.astype(float) + align_corners / 2).astype(np.int32), axis, mode="clip"
        )
    return x
