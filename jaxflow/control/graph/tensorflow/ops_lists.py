"""Version 1 TensorArrays and version 2 TensorLists.

A TensorArray's contents travel in its flow value, and its handle holds nothing.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import poison, select
from jaxflow.control.graph.lists import (
    AnyList,
    Capacity,
    Growing,
    Prefix,
    Rows,
    Unwritten,
    is_known,
)
from jaxflow.control.graph.nodes import Noted, is_static, plain
from jaxflow.control.graph.tensorflow.table import integer, integers, op
from jaxflow.errors import GraphError

_ARRAY_WRITES = {"TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3"}
_ALWAYS_GROW = {"TensorListPushBack", "TensorListPopBack"}


def growing(definitions: list[Any]) -> list[bool]:
    """Whether each of a graph's nodes may change the length of a list."""

    def is_set(definition: Any, name: str) -> bool:
        return name in definition.attr and definition.attr[name].b

    ops = _ALWAYS_GROW | (
        _ARRAY_WRITES if any(is_set(x, "dynamic_size") for x in definitions) else set()
    )
    return [x.op in ops or is_set(x, "resize_if_index_out_of_bounds") for x in definitions]


def _new(size: Any, dtype: Any, shape: Any, write_once: bool = False) -> Rows | Unwritten:
    empty = Unwritten(integer(size, "size"), dtype, write_once)
    return empty.allocated(shape) if is_known(shape) else empty


def _written(
    items: AnyList, indices: Any, values: Any, grows: bool = False, max_list_size: int | None = None
) -> AnyList:
    indices, values = plain(indices), plain(values)
    if not isinstance(items, Growing):
        return items.allocated(values.shape[indices.ndim :]).write(indices, values)
    if grows and indices.size:
        items = items.reaching(indices.max() + 1, max_list_size)
    rows = items.rows.allocated(values.shape[indices.ndim :]).write(indices, values)
    return replace(items, rows=replace(rows, spoilt=rows.spoilt | (indices >= items.length).any()))


def _read(items: AnyList, indices: Any, shape: Any) -> Any:
    if isinstance(indices, Prefix):
        return Prefix(_read(items, indices.padded, shape), indices.length)
    if not isinstance(items, Growing):
        return items.allocated(shape).read(plain(indices))
    values = _read(items.rows, indices, shape)
    return select(jnp.asarray(plain(indices) < items.length), values, poison(values))


def _stacked(items: AnyList, shape: Any) -> Any:
    items = Growing.of(items)
    if is_static(items.length):
        return _read(items.rows, np.arange(items.length, dtype=np.int32), shape)
    return Prefix(
        _read(items.rows, np.arange(items.rows.size, dtype=np.int32), shape), items.length
    )


class _Made(NamedTuple):
    handle: Any
    flow: Any


@op(
    "TensorArrayV3",
    raw=True,
    idle=["clear_after_read", "identical_element_shapes", "tensor_array_name"],
)
def _tensor_array(
    size: Any, *, dtype: Any, element_shape: Any = None, dynamic_size: bool = False
) -> _Made:
    rows = _new(size, dtype, element_shape, write_once=True)
    return _Made(np.True_, replace(Growing.of(rows), is_dynamic=True) if dynamic_size else rows)


@op("TensorArrayWriteV3", "TensorArrayScatterV3", raw=True)
def _array_write(
    _: Any, indices: Any, values: Any, items: Any, *, max_list_size: int | None = None
) -> AnyList:
    return _written(items, indices, values, getattr(items, "is_dynamic", False), max_list_size)


@op("TensorArrayReadV3", "TensorArrayGatherV3", raw=True, takes_prefix=True)
def _array_read(_: Any, indices: Any, items: Any, *, element_shape: Any = None) -> Any:
    return _read(items, indices, element_shape)


class _Joined(NamedTuple):
    value: Any
    lengths: Any


@op("TensorArrayConcatV3", raw=True, idle=["element_shape_except0"])
def _array_concat(_: Any, items: Any) -> _Joined:
    stacked = _stacked(items, None)
    padded = stacked.padded if isinstance(stacked, Prefix) else stacked
    count, length, *rest = padded.shape
    joined = _Joined(padded.reshape(count * length, *rest), np.full(count, length, np.int64))
    if not isinstance(stacked, Prefix):
        return joined
    return _Joined(
        Prefix(joined.value, stacked.length * length), Prefix(joined.lengths, stacked.length)
    )


class _JoinedList(NamedTuple):
    tensor: Any
    lengths: Any


@op("TensorListConcatV2", raw=True)
def _list_concat(items: Any, *_: Any) -> _JoinedList:
    return _JoinedList(*_array_concat(None, items))


def _pieces(values: Any, lengths: Any) -> Any:
    values, lengths = plain(values), integers(lengths, "lengths")
    if len(set(lengths)) > 1:
        raise GraphError(f"it cuts pieces of lengths {lengths}. JAX needs one for all; pad them.")
    return jnp.reshape(values, (len(lengths), max(lengths, default=0), *values.shape[1:]))


@op("TensorArraySplitV3", raw=True)
def _array_split(_: Any, values: Any, lengths: Any, items: Any) -> AnyList:
    pieces = _pieces(values, lengths)
    return _array_write(None, np.arange(len(pieces), dtype=np.int32), pieces, items)


@op("TensorListSplit", raw=True)
def _list_split(values: Any, shape: Any, lengths: Any) -> Rows:
    return _from_tensor(_pieces(values, lengths), shape)


@op("TensorArraySizeV3", "TensorListLength", raw=True)
def _length(*inputs: Any) -> Any:
    items = Growing.of(inputs[-1])
    return (
        items.length if is_static(items.length) else Noted(items.length, Capacity(items.rows.size))
    )


@op("TensorArrayCloseV3", raw=True)
def _close(_: Any) -> Any:
    return np.True_


def _element_shape(shape: Any) -> list[int] | None:
    """A scalar -1 stands for any rank."""
    return integers(shape, "element shape") if is_static(shape) and shape.ndim else None


@op("TensorListReserve", raw=True)
def _reserve(shape: Any, size: Any, *, element_dtype: Any) -> Any:
    return _new(size, element_dtype, _element_shape(shape))


@op("EmptyTensorList", raw=True)
def _empty(shape: Any, most: Any, *, element_dtype: Any) -> Growing:
    rows = _reserve(shape, np.int32(0), element_dtype=element_dtype)
    return Growing(rows, np.int32(0), most=int(most) if is_static(most) and most > 0 else None)


@op("TensorListFromTensor", raw=True)
def _from_tensor(values: Any, _: Any) -> Rows:
    return Rows(jnp.asarray(plain(values)), jnp.zeros((), bool), None)


@op("TensorListSetItem", raw=True)
def _set_item(
    items: Any,
    index: Any,
    value: Any,
    *,
    resize_if_index_out_of_bounds: bool = False,
    max_list_size: int | None = None,
) -> AnyList:
    items = Growing.of(items) if resize_if_index_out_of_bounds else items
    return _written(items, index, value, resize_if_index_out_of_bounds, max_list_size)


@op("TensorListPushBack", raw=True)
def _push_back(items: Any, value: Any) -> AnyList:
    items = Growing.of(items)
    return _written(items, items.length, value, grows=True, max_list_size=items.rows.size + 1)


class _Popped(NamedTuple):
    output_handle: Any
    tensor: Any


@op("TensorListPopBack", raw=True)
def _pop_back(items: Any, shape: Any) -> _Popped:
    items = Growing.of(items)
    last = items.length - np.int32(1)
    value = _read(items, last, _element_shape(shape))
    # A later write beyond the end must find zeros on the way.
    return _Popped(replace(_written(items, last, jnp.zeros_like(value)), length=last), value)


@op("TensorListScatterIntoExistingList", raw=True)
def _scatter(items: Any, values: Any, indices: Any, *, max_list_size: int | None = None) -> AnyList:
    if is_static(indices) and indices.size and not isinstance(items, Growing):
        items = items.resized(max(items.size, int(indices.max()) + 1))
    size = max_list_size or Growing.of(items).rows.size
    return _written(items, indices, values, True, size)


@op("TensorListGetItem", "TensorListGather", raw=True, takes_prefix=True)
def _get_items(items: Any, indices: Any, shape: Any) -> Any:
    return _read(items, indices, _element_shape(shape))


@op("TensorListStack", raw=True)
def _stack(items: Any, shape: Any, *, num_elements: int = -1) -> Any:
    stacked = _stacked(items, _element_shape(shape))
    if num_elements == -1:
        return stacked
    if isinstance(stacked, Prefix):
        values = _read(items, np.arange(num_elements, dtype=np.int32), _element_shape(shape))
        return jnp.where(stacked.length == num_elements, values, poison(values))
    if num_elements != len(stacked):
        raise ValueError(
            f"The list has {len(stacked)} elements, but the graph says {num_elements}."
        )
    return stacked
