"""Slices, gathers and scatters. Where TensorFlow raises on an index, these give poison."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import poison, select
from jaxflow.control.graph.nodes import Noted, plain
from jaxflow.control.graph.tensorflow.table import (
    Op,
    integer,
    integers,
    is_static,
    op,
    static,
)

# A slice such as x[i : i + 2, 1:3] has a fixed shape, though its bounds are traced vectors. To see
# that, Pack notes its entries, and a traced integer plus a constant notes both.


class _Offset(NamedTuple):
    base: Any
    amount: int


def _offset(value: Any) -> _Offset:
    if is_static(value):
        return _Offset(None, int(value))
    return value.note if isinstance(value, Noted) else _Offset(value, 0)


def _is_index(value: Any) -> bool:
    return not plain(value).ndim and plain(value).dtype in (np.int32, np.int64)


def _adding(sign: int, function: Any) -> Any:
    compute = Op(function)

    def add(x: Any, y: Any) -> Any:
        result = compute({}, x, y).result
        if not _is_index(result) or is_static(x) == is_static(y) or (sign < 0 and is_static(x)):
            return result
        (base, amount), constant = (_offset(x), y) if is_static(y) else (_offset(y), x)
        return Noted(result, _Offset(base, amount + sign * int(constant)))

    return add


op("Add", "AddV2", raw=True)(_adding(1, lambda x, y: jnp.add(x, y)))
op("Sub", raw=True)(_adding(-1, lambda x, y: jnp.subtract(x, y)))

_STACK = Op(lambda *arrays, axis: jnp.stack(arrays, axis))


@op("Pack", raw=True)
def _pack(*values: Any, axis: int = 0) -> Any:
    result = _STACK({"axis": axis}, *values).result
    return Noted(result, values) if not is_static(result) and _is_index(values[0]) else result


def _entries(vector: Any) -> list[Any]:
    return list(vector.note if isinstance(vector, Noted) else vector)


def _slicing(function: Any) -> Any:
    """An op whose inputs after the first reach it as lists of scalars."""

    @functools.wraps(function)
    def call(x: Any, *bounds: Any, **attributes: Any) -> Any:
        entries = list(map(_entries, bounds))
        if all(map(is_static, bounds)):
            return Op(lambda x: function(x, *entries, **attributes))({}, x).result
        return function(plain(x), *entries, **attributes)

    return call


def _window(x: Any, axis: int, start: Any, size: int) -> Any:
    inside = (start >= 0) & (start <= x.shape[axis] - size)
    part = jax.lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
    return jnp.where(inside, part, poison(x))


@op("Slice", raw=True)
@_slicing
def _slice(x: Any, *bounds: list[Any]) -> Any:
    for axis, (start, size) in enumerate(zip(*bounds, strict=True)):
        start, size = plain(start), integer(size, "size")
        if size == -1:
            size = x.shape[axis] - integer(start, "size")
        if not is_static(start):
            x = _window(x, axis, start, size)
        elif 0 <= start <= x.shape[axis] - size:
            x = jax.lax.slice_in_dim(x, int(start), int(start) + size, axis=axis)
        else:
            raise ValueError(f"Slice cannot take {size} from {start} on axis {axis} of {x.shape}.")
    return x


@op("StridedSlice", raw=True)
@_slicing
def _strided_slice(
    x: Any,
    *bounds: list[Any],
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Any:
    x, index, axis = jnp.asarray(x), list[Any](), 0
    bits = [1 << number for number in range(len(bounds[0]))]
    named_axes = sum(not bit & (ellipsis_mask | new_axis_mask) for bit in bits)
    for bit, begin, end, stride in zip(bits, *bounds, strict=True):
        if bit & ellipsis_mask:
            index.append(...)
            axis += x.ndim - named_axes
            continue
        if bit & new_axis_mask:
            index.append(None)
            continue
        size, step = x.shape[axis], integer(stride, "stride")
        begin, end = None if bit & begin_mask else begin, None if bit & end_mask else end
        if bit & shrink_axis_mask:
            x, place = _row(x, axis, np.int32(0) if begin is None else plain(begin))
            index.append(place)
        elif all(bound is None or is_static(bound) for bound in (begin, end)):
            first, last = (bound if bound is None else int(bound) for bound in (begin, end))
            index.append(slice(first, last, step))
        else:
            length = _traced_length(begin, end, step)
            begin, end = plain(begin), plain(end)
            start = jnp.where(begin < 0, begin + size, begin)
            # Bounds on both sides of zero would give another length.
            x = _window(x, axis, jnp.where((begin < 0) == (end < 0), start, -1), length)
            index.append(slice(None, None, step))
        axis += 1
    return x[tuple(index)]


def _row(x: Any, axis: int, place: Any) -> tuple[Any, int]:
    """An array, and where in it the entry at `place` is."""
    size = x.shape[axis]
    if not is_static(place):
        return _window(x, axis, jnp.where(place < 0, place + size, place), 1), 0
    if not -size <= place < size:
        raise ValueError(f"StridedSlice: index {place} is outside axis {axis} of {x.shape}.")
    return x, int(place)


def _traced_length(begin: Any, end: Any, step: int) -> int:
    if begin is not None and end is not None and step > 0:
        first, last = _offset(begin), _offset(end)
        if first.base is last.base:
            return max(last.amount - first.amount, 0)
    return static(None, "length")


def _all_inside(indices: Any, sizes: Any) -> Any:
    """Whether each vector along the last axis indexes an array of those sizes."""
    return ((indices >= 0) & (indices < np.array(sizes, np.int32))).all(-1)


def _wide(indices: Any) -> Any:
    return jnp.asarray(indices, np.promote_types(indices.dtype, np.int32))


@op("Gather", "GatherV2", idle=["validate_indices"])
def _gather(x: Any, indices: Any, axis: Any = None, *, batch_dims: int = 0) -> Any:
    axis = 0 if axis is None else range(x.ndim)[integer(axis, "axis")]
    batch_dims += indices.ndim * (batch_dims < 0)
    indices = _wide(indices)
    take: Any = functools.partial(jnp.take, axis=axis - batch_dims, mode="fill")
    for _ in range(batch_dims):
        take = jax.vmap(take)
    return take(jnp.asarray(x), jnp.where(indices < 0, x.shape[axis], indices))


_POLICY = {"bad_indices_policy": ["", "DEFAULT", "ERROR"]}


@op("GatherNd", only=_POLICY)
def _gather_nd(x: Any, indices: Any) -> Any:
    depth, indices = indices.shape[-1], _wide(indices)
    rows = jnp.asarray(x)[tuple(jnp.moveaxis(indices, -1, 0))]
    rows = jnp.broadcast_to(rows, (*indices.shape[:-1], *x.shape[depth:]))
    return select(_all_inside(indices, x.shape[:depth]), rows, poison(rows))


def _scattering(method: str) -> Any:
    def scatter(x: Any, indices: Any, updates: Any) -> Any:
        indices = _wide(indices)
        result = getattr(jnp.asarray(x).at[tuple(jnp.moveaxis(indices, -1, 0))], method)(updates)
        inside = _all_inside(indices, x.shape[: indices.shape[-1]]).all()
        return jnp.where(inside, result, poison(result))

    return scatter


for _name, _method in {"Update": "set", "Add": "add", "Sub": "subtract"}.items():
    op(f"TensorScatter{_name}", only=_POLICY)(_scattering(_method))


@op("ScatterNd", only=_POLICY)
def _scatter_nd(indices: Any, updates: Any, shape: Any) -> Any:
    return _scattering("add")(jnp.zeros(integers(shape, "shape"), updates.dtype), indices, updates)


@op("UnsortedSegmentSum")
def _segment_sum(x: Any, segments: Any, count: Any) -> Any:
    count, segments = integer(count, "number of segments"), _wide(segments)
    rows = jnp.reshape(x, (segments.size, *x.shape[segments.ndim :]))
    sums = jax.ops.segment_sum(rows, segments.ravel(), count)
    return jnp.where((segments < count).all(), sums, poison(sums))  # Negative ones are dropped.


@op("ReverseSequence")
def _reverse_sequence(x: Any, lengths: Any, *, seq_dim: int, batch_dim: int = 0) -> Any:
    rows, lengths = jnp.moveaxis(x, (batch_dim, seq_dim), (0, 1)), _wide(lengths)
    place, length = jnp.arange(rows.shape[1], dtype=lengths.dtype), lengths[:, None]
    rows = jax.vmap(lambda row, order: row[order])(
        rows, jnp.where(place < length, length - 1 - place, place)
    )
    rows = select((lengths >= 0) & (lengths <= rows.shape[1]), rows, poison(rows))
    return jnp.moveaxis(rows, (0, 1), (batch_dim, seq_dim))
