"""Slices, gathers and scatters. Where TensorFlow raises on an index, these give poison."""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import poison, select
from jaxflow.control.graph.lists import Capacity, Prefix
from jaxflow.control.graph.nodes import Noted, is_static, plain
from jaxflow.control.graph.tensorflow.table import (
    as_indices,
    axis_of,
    folded,
    integer,
    integers,
    op,
    static,
)

# A slice such as x[i : i + 2, 1:3] has a fixed shape, though its bounds are traced vectors. To see
# that, Pack notes its entries, and arithmetic on a traced integer and constants notes its terms.


class _Offset(NamedTuple):
    """`base * scale + amount`."""

    base: Any
    scale: int
    amount: int


def _offset(value: Any) -> _Offset:
    if is_static(value):
        return _Offset(None, 0, int(value))
    is_offset = isinstance(value, Noted) and isinstance(value.note, _Offset)
    return value.note if is_offset else _Offset(plain(value), 1, 0)


def _is_index(value: Any) -> bool:
    return not plain(value).ndim and plain(value).dtype in (np.int32, np.int64)


def _linear(function: Any) -> Any:
    def noting(x: Any, y: Any) -> Any:
        result = folded(lambda x, y: function(jnp.asarray(x), y), x, y)
        if not _is_index(result) or is_static(x) == is_static(y):
            return result
        a, b = _offset(x), _offset(y)
        at_0, at_1 = (function(a.scale * n + a.amount, b.scale * n + b.amount) for n in (0, 1))
        return Noted(result, _Offset(b.base if is_static(x) else a.base, at_1 - at_0, at_0))

    return noting


op("Add", "AddV2", raw=True)(_linear(operator.add))
op("Sub", raw=True)(_linear(operator.sub))
op("Mul", raw=True)(_linear(operator.mul))


@op("Pack", raw=True)
def _pack(*values: Any, axis: int = 0) -> Any:
    result = folded(lambda *arrays: jnp.stack(arrays, axis), *values)
    return Noted(result, values) if not is_static(result) and _is_index(values[0]) else result


def _entries(vector: Any) -> list[Any]:
    return list(vector.note if isinstance(vector, Noted) else vector)


def _slicing(function: Any) -> Any:
    """An op whose inputs after the first reach it as lists of scalars."""

    @functools.wraps(function)
    def call(x: Any, *bounds: Any, **attributes: Any) -> Any:
        entries = list(map(_entries, bounds))
        if all(map(is_static, bounds)):
            return folded(lambda x: function(x, *entries, **attributes), x)
        return function(plain(x), *entries, **attributes)

    return call


def _window(x: Any, axis: int, start: Any, size: int) -> Any:
    if size > x.shape[axis]:  # A loop that never runs is traced all the same.
        return jnp.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), poison(x), x.dtype)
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
        if not is_static(start) or size > x.shape[axis] == 0:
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
        row = plain(begin)  # An axis that shrinks ignores the other masks.
        begin, end = None if bit & begin_mask else begin, None if bit & end_mask else end
        if bit & shrink_axis_mask:
            x, place = _row(x, axis, row)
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
    if not is_static(place) or not size:
        return _window(x, axis, jnp.where(place < 0, place + size, place), 1), 0
    if not -size <= place < size:
        raise ValueError(f"StridedSlice: index {place} is outside axis {axis} of {x.shape}.")
    return x, int(place)


def _traced_length(begin: Any, end: Any, step: int) -> int:
    if begin is not None and end is not None and step > 0:
        first, last = _offset(begin), _offset(end)
        if first.base is last.base and first.scale == last.scale:
            return max(last.amount - first.amount, 0)
    return static(None, "length")


@op("Range", raw=True)
def _range(start: Any, limit: Any, delta: Any) -> Any:
    is_of_list = isinstance(limit, Noted) and isinstance(limit.note, Capacity)
    if is_of_list and (integer(start, "length"), integer(delta, "length")) == (0, 1):
        return Prefix(np.arange(limit.note.size, dtype=start.dtype), limit.array)
    if is_static(start) or not _is_index(start):
        return folded(_static_range, start, limit, delta)
    step = integer(delta, "length")
    offsets = np.arange(0, _traced_length(start, limit, step), step, dtype=delta.dtype)
    return plain(start) + offsets


def _static_range(start: Any, limit: Any, delta: Any) -> Any:
    first, last, step = (static(x, "length") for x in (start, limit, delta))
    if not step or (last - first) * step < 0:
        raise ValueError(f"Range cannot go from {first} to {last} in steps of {step}.")
    if start.dtype.kind in "iu":
        count = len(range(first, last, step))
    else:  # in the op's own precision, as TensorFlow counts
        count = math.ceil(abs((limit - start) / delta))
    return start + jnp.arange(count, dtype=start.dtype) * delta


def _never_empty(x: Any, axes: Any) -> Any:
    """JAX refuses to index an empty axis, even in a loop that never runs."""
    shape = [max(size, axis in axes) for axis, size in enumerate(x.shape)]
    return jnp.asarray(x) if x.size else jnp.full(shape, poison(x), x.dtype)


def _all_inside(indices: Any, sizes: Any) -> Any:
    """Whether each vector along the last axis indexes an array of those sizes."""
    return ((indices >= 0) & (indices < np.array(sizes, np.int32))).all(-1)


@op("Gather", "GatherV2", idle=["validate_indices"])
def _gather(x: Any, indices: Any, axis: Any = None, *, batch_dims: int = 0) -> Any:
    axis = 0 if axis is None else axis_of(x, axis)
    batch_dims += indices.ndim * (batch_dims < 0)
    indices = as_indices(indices)
    take: Any = functools.partial(jnp.take, axis=axis - batch_dims, mode="fill")
    for _ in range(batch_dims):
        take = jax.vmap(take)
    return take(_never_empty(x, [axis]), jnp.where(indices < 0, x.shape[axis], indices))


_POLICY = {"bad_indices_policy": ["", "DEFAULT", "ERROR"]}


@op("GatherNd", only=_POLICY)
def _gather_nd(x: Any, indices: Any) -> Any:
    depth, indices = indices.shape[-1], as_indices(indices)
    rows = _never_empty(x, range(depth))[tuple(jnp.moveaxis(indices, -1, 0))]
    rows = jnp.broadcast_to(rows, (*indices.shape[:-1], *x.shape[depth:]))
    return select(_all_inside(indices, x.shape[:depth]), rows, poison(rows))


def _scattering(method: str) -> Any:
    def scatter(x: Any, indices: Any, updates: Any) -> Any:
        indices = as_indices(indices)
        places = jnp.asarray(x).at[tuple(jnp.moveaxis(indices, -1, 0))]
        result = getattr(places, "max" if (method, x.dtype) == ("add", bool) else method)(updates)
        inside = _all_inside(indices, x.shape[: indices.shape[-1]]).all()
        return jnp.where(inside, result, poison(result))

    return scatter


_METHODS = {"Update": "set", "Add": "add", "Sub": "subtract", "Max": "max", "Min": "min"}
for _name, _method in _METHODS.items():
    op(f"TensorScatter{_name}", only=_POLICY)(_scattering(_method))


@op("ScatterNd", only=_POLICY)
def _scatter_nd(indices: Any, updates: Any, shape: Any) -> Any:
    return _scattering("add")(jnp.zeros(integers(shape, "shape"), updates.dtype), indices, updates)


def _by_segment(method: str, start: Any) -> Any:
    def reduce(x: Any, segments: Any, count: Any) -> Any:
        count, segments = integer(count, "number of segments"), as_indices(segments)
        empty = jnp.full((count, *x.shape[segments.ndim :]), start(x.dtype), x.dtype)
        places = empty.at[jnp.where(segments < 0, count, segments)]  # Negative ones are dropped.
        result = getattr(places, method)(x, mode="drop")
        return jnp.where((segments < count).all(), result, poison(result))

    return reduce


def _limits(dtype: Any) -> Any:
    return jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)


op("UnsortedSegmentSum")(_by_segment("add", lambda _: 0))
op("UnsortedSegmentMax")(_by_segment("max", lambda dtype: _limits(dtype).min))
op("UnsortedSegmentMin")(_by_segment("min", lambda dtype: _limits(dtype).max))


@op("ReverseSequence")
def _reverse_sequence(x: Any, lengths: Any, *, seq_dim: int, batch_dim: int = 0) -> Any:
    rows, lengths = jnp.moveaxis(x, (batch_dim, seq_dim), (0, 1)), as_indices(lengths)
    place, length = jnp.arange(rows.shape[1], dtype=lengths.dtype), lengths[:, None]
    rows = jax.vmap(lambda row, order: row[order])(
        rows, jnp.where(place < length, length - 1 - place, place)
    )
    rows = select((lengths >= 0) & (lengths <= rows.shape[1]), rows, poison(rows))
    return jnp.moveaxis(rows, (0, 1), (batch_dim, seq_dim))
