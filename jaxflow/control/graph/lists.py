"""Lists of arrays as buffers of fixed capacity, which is what compiled code can carry."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import constant, poison, row, select
from jaxflow.control.graph.nodes import is_static
from jaxflow.data.core.masked import Masked
from jaxflow.data.core.pytree import pytree, static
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

    def resized(self, size: int) -> "Rows":
        """Cut short, or with zeros added."""

        def resized(x: Any) -> Any:
            return jnp.pad(x[:size], [(0, max(size - len(x), 0)), *[(0, 0)] * (x.ndim - 1)])

        if size == self.size:
            return self
        return Rows(resized(self.buffer), self.spoilt, jax.tree.map(resized, self.written))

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
class Unwritten:
    """Rows whose shape the first write will tell."""

    size: int
    dtype: Any
    write_once: bool

    def allocated(self, shape: Any) -> Rows:
        if not is_known(shape):
            raise GraphError(
                "it reads a list whose elements have no known shape, before any is written. Give "
                "the TensorArray an element_shape."
            )
        written = jnp.zeros(self.size, jnp.int32) if self.write_once else None
        return Rows(jnp.zeros((self.size, *shape), self.dtype), jnp.zeros((), bool), written)

    def resized(self, size: int) -> "Unwritten":
        return dataclasses.replace(self, size=size)


def is_known(shape: Any) -> bool:
    return shape is not None and all(size is not None and size >= 0 for size in shape)


@pytree
class Growing:
    """A list whose length may differ from the capacity of its rows."""

    rows: Rows | Unwritten
    length: Any
    """An int32. If it exceeds the capacity, the rows are spoilt."""
    is_pinned: bool = static(default=False)
    """Whether a loop carries it, so that its capacity cannot change."""
    is_dynamic: bool = static(default=False)
    """Whether it is a TensorArray that any write may lengthen."""
    most: int | None = static(default=None)
    """The greatest length that the graph allows it, if it says."""

    @classmethod
    def of(cls, value: "AnyList") -> "Growing":
        return value if isinstance(value, Growing) else cls(value, np.int32(value.size))

    def reaching(self, end: Any, max_list_size: int | None) -> "Growing":
        """At least `end` long."""
        if is_static(end) and is_static(self.length):
            length: Any = np.int32(max(end, self.length))
        else:
            length = jnp.maximum(self.length, jnp.asarray(end, np.int32))
        rows = self.rows
        if not self.is_pinned:
            wanted = int(end) if is_static(end) else self.most or max_list_size
            if wanted is None:
                raise UnknownCapacity()
            rows = rows.resized(max(rows.size, min(wanted, self.most or wanted)))
        return dataclasses.replace(self, rows=rows, length=length)


AnyList = Rows | Unwritten | Growing


class UnknownCapacity(GraphError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "a list grows here, and the graph does not show how far. Pass max_list_size= to "
            "import_graph_def: the most elements that it may come to have."
        )


def alike(value: Any, other: Any) -> Any:
    """A list with the element shape and the capacity that it must share with another."""
    if not (isinstance(value, AnyList) and isinstance(other, AnyList)):
        return value
    if isinstance(value, Growing) or isinstance(other, Growing):
        value, other = Growing.of(value), Growing.of(other)
        rows = alike(value.rows.resized(max(value.rows.size, other.rows.size)), other.rows)
        return dataclasses.replace(value, rows=rows)
    return value.allocated(other.buffer.shape[1:]) if isinstance(other, Rows) else value


class Capacity(NamedTuple):
    """A note on a list's length."""

    size: int


@pytree
class Prefix:
    """An array of which only the start is real along one axis, by a length that is traced."""

    padded: Any
    length: Any
    axis: int = static(default=0)

    def masked(self) -> Masked:
        shape = self.padded.shape[: self.axis + 1]
        mask = jax.lax.broadcasted_iota(np.int32, shape, self.axis) < self.length
        return Masked(select(mask, self.padded, constant(self.padded, 0)), mask)

    def cut(self) -> jax.Array:
        """The array itself, once the length is known."""
        length, capacity = int(self.length), self.padded.shape[self.axis]
        if length > capacity:
            raise ValueError(
                f"A list in this graph grew to {length:,} elements, but has room for {capacity:,}. "
                "Pass a larger max_list_size to import_graph_def."
            )
        return jax.lax.slice_in_dim(self.padded, 0, length, axis=self.axis)


class NeedsLength(GraphError):
    """An op cannot work on a `Prefix`."""

    def __init__(self, prefix: Prefix) -> None:
        super().__init__(
            "it reads a stacked list whose length depends on the data, which only a direct call "
            "can give it, and only outside loops and conditions. Name that stack as the output: "
            "under jit or vmap it is Masked, and the rest can be done in JAX."
        )
        self.prefix: Any = prefix
        self.value: Any = None
        """The graph's value that holds it."""
