"""Version 1 TensorArrays and version 2 TensorLists, both as a buffer of fixed size.

A TensorArray's contents travel in its flow value, and its handle holds nothing.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import poison, row, select
from jaxflow.control.graph.nodes import Unshaped, is_static, plain
from jaxflow.control.graph.tensorflow.table import integer, integers, op
from jaxflow.data.core.pytree import pytree
from jaxflow.errors import GraphError


@pytree
class Rows:
    buffer: Any
    spoilt: Any
    """Whether a write happened at which TensorFlow would raise. Reads then give poison."""
    written: Any
    """For a TensorArray, which may be written once at each index."""

    @property
    def size(self) -> int:
        return int(self.buffer.shape[0])

    def allocated(self, shape: Any) -> "Rows":
        return self

    def read(self, indices: Any) -> Any:
        if self._is_everything(indices):
            return jnp.where(self.spoilt, poison(self.buffer), self.buffer)
        if not self.size:  # A loop that never runs is traced all the same.
            shape = (*indices.shape, *self.buffer.shape[1:])
            return jnp.full(shape, poison(self.buffer))
        rows = self.buffer[indices] if indices.ndim else row(self.buffer, indices)
        return select(self._inside(indices) & ~self.spoilt, rows, poison(rows))

    def write(self, indices: Any, rows: Any) -> "Rows":
        if rows.shape != (*indices.shape, *self.buffer.shape[1:]):
            raise GraphError(
                f"it writes elements of shape {rows.shape[indices.ndim :]} among others of shape "
                f"{self.buffer.shape[1:]}. JAX needs one shape for all; pad them."
            )
        spoilt, written = self.spoilt | ~self._inside(indices).all(), self.written
        if not self.size:
            return Rows(self.buffer, spoilt, written)
        if indices.ndim:
            whole = self._is_everything(indices)
            buffer = jnp.asarray(rows) if whole else self.buffer.at[indices].set(rows)
        else:
            buffer = jax.lax.dynamic_update_index_in_dim(self.buffer, rows, indices, 0)
        if written is not None:
            written = written.at[indices].add(1)
            spoilt |= (written[indices] > 1).any()
        return Rows(buffer, spoilt, written)

    def _is_everything(self, indices: Any) -> bool:
        return is_static(indices) and indices.tolist() == list(range(self.size))

    def _inside(self, indices: Any) -> Any:
        return jnp.logical_and(indices >= 0, indices < self.size)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unwritten(Unshaped):
    """Rows whose shape the first write will tell."""

    size: int
    dtype: Any
    write_once: bool

    def allocated(self, shape: Any) -> Rows:
        if not _is_known(shape):
            raise GraphError(
                "it reads a list whose elements have no known shape, before any is written. Give "
                "the TensorArray an element_shape."
            )
        written = jnp.zeros(self.size, jnp.int32) if self.write_once else None
        return Rows(jnp.zeros((self.size, *shape), self.dtype), jnp.zeros((), bool), written)

    def shaped_like(self, other: Any) -> Any:
        return self.allocated(other.buffer.shape[1:]) if isinstance(other, Rows) else self


def _is_known(shape: Any) -> bool:
    return shape is not None and all(size is not None and size >= 0 for size in shape)


def _new(size: Any, dtype: Any, shape: Any, write_once: bool = False) -> Rows | Unwritten:
    empty = Unwritten(integer(size, "size"), dtype, write_once)
    return empty.allocated(shape) if _is_known(shape) else empty


def _written(rows: Any, indices: Any, values: Any) -> Rows:
    indices, values = plain(indices), plain(values)
    return rows.allocated(values.shape[indices.ndim :]).write(indices, values)


def _everything(rows: Any) -> Any:
    return np.arange(rows.size, dtype=np.int32)


class _Made(NamedTuple):
    handle: Any
    flow: Any


@op(
    "TensorArrayV3",
    raw=True,
    only={"dynamic_size": [False]},
    idle=["clear_after_read", "identical_element_shapes", "tensor_array_name"],
)
def _tensor_array(size: Any, *, dtype: Any, element_shape: Any = None) -> _Made:
    return _Made(np.True_, _new(size, dtype, element_shape, write_once=True))


@op("TensorArrayWriteV3", "TensorArrayScatterV3", raw=True)
def _array_write(_: Any, indices: Any, values: Any, rows: Any) -> Rows:
    return _written(rows, indices, values)


@op("TensorArrayReadV3", "TensorArrayGatherV3", raw=True)
def _array_read(_: Any, indices: Any, rows: Any, *, element_shape: Any = None) -> Any:
    return rows.allocated(element_shape).read(plain(indices))


class _Joined(NamedTuple):
    value: Any
    lengths: Any


@op("TensorArrayConcatV3", raw=True, idle=["element_shape_except0"])
def _array_concat(_: Any, rows: Any) -> _Joined:
    stacked = rows.allocated(None).read(_everything(rows))
    count, length, *rest = stacked.shape
    return _Joined(stacked.reshape(count * length, *rest), np.full(count, length, np.int64))


class _JoinedList(NamedTuple):
    tensor: Any
    lengths: Any


@op("TensorListConcatV2", raw=True)
def _list_concat(rows: Any, *_: Any) -> _JoinedList:
    return _JoinedList(*_array_concat(None, rows))


def _pieces(values: Any, lengths: Any) -> Any:
    values, lengths = plain(values), integers(lengths, "lengths")
    if len(set(lengths)) > 1:
        raise GraphError(f"it cuts pieces of lengths {lengths}. JAX needs one for all; pad them.")
    return jnp.reshape(values, (len(lengths), max(lengths, default=0), *values.shape[1:]))


@op("TensorArraySplitV3", raw=True)
def _array_split(_: Any, values: Any, lengths: Any, rows: Any) -> Rows:
    return _written(rows, _everything(rows), _pieces(values, lengths))


@op("TensorListSplit", raw=True)
def _list_split(values: Any, shape: Any, lengths: Any) -> Rows:
    return _from_tensor(_pieces(values, lengths), shape)


@op("TensorArraySizeV3", "TensorListLength", raw=True)
def _length(*inputs: Any) -> Any:
    return np.int32(inputs[-1].size)


@op("TensorArrayCloseV3", raw=True)
def _close(_: Any) -> Any:
    return np.True_


def _element_shape(shape: Any) -> list[int] | None:
    """A scalar -1 stands for any rank."""
    return integers(shape, "element shape") if is_static(shape) and shape.ndim else None


@op("TensorListReserve", raw=True)
def _reserve(shape: Any, size: Any, *, element_dtype: Any) -> Any:
    return _new(size, element_dtype, _element_shape(shape))


@op("TensorListFromTensor", raw=True)
def _from_tensor(values: Any, _: Any) -> Rows:
    return Rows(jnp.asarray(plain(values)), jnp.zeros((), bool), None)


@op("TensorListSetItem", raw=True, only={"resize_if_index_out_of_bounds": [False]})
def _set_item(rows: Any, index: Any, value: Any) -> Rows:
    return _written(rows, index, value)


@op("TensorListScatterIntoExistingList", raw=True)
def _scatter(rows: Any, values: Any, indices: Any) -> Rows:
    return _written(rows, indices, values)


@op("TensorListGetItem", "TensorListGather", raw=True)
def _get_items(rows: Any, indices: Any, shape: Any) -> Any:
    return rows.allocated(_element_shape(shape)).read(plain(indices))


@op("TensorListStack", raw=True)
def _stack(rows: Any, shape: Any, *, num_elements: int = -1) -> Any:
    if num_elements not in (-1, rows.size):
        raise ValueError(f"The list has {rows.size} elements, but the graph says {num_elements}.")
    return _get_items(rows, _everything(rows), shape)
