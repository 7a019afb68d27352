"""Hugging Face datasets, whose numbers are read straight from their Arrow buffers."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxflow.data.core.spec import Array
from jaxflow.data.host import conversion
from jaxflow.data.host.documents import as_documents
from jaxflow.data.host.joined import gather_joined, narrow_into
from jaxflow.data.host.objects import Batches, Objects
from jaxflow.data.host.steps import Records, Step, Values

_ARRAY_FORMATS = None, "numpy", "jax", "tensorflow", "torch"


class ArrowRows(Batches):
    sees_batches = False  # One with a transform is read a row at a time.
    reads_arrays, mapped_parts = True, 1

    @functools.cached_property
    def _columns(self) -> list["_Column"] | None:
        """One for each array of an element, if Arrow holds just what the dataset gives."""
        first, table = self.source[0], self.source.data.table
        if (spec := conversion.spec_of(first)) is None:
            return None
        row, expected = self._stored(np.zeros(1, int)), jax.tree.leaves(conversion.as_arrays(first))
        with contextlib.suppress(Exception):  # Such as for images, which Arrow holds encoded.
            paths = jax.tree.leaves_with_path(spec.tree())
            columns = [_Column(table, [x.key for x in path], leaf.shape) for path, leaf in paths]
            pairs = zip((column.read(row, 1)[0, 0] for column in columns), expected, strict=True)
            if all(np.array_equal(x.astype(y.dtype), y, equal_nan=True) for x, y in pairs):
                return columns
        return None

    @functools.cached_property
    def _order(self) -> Array | None:
        """Its `shuffle`, `select` and `filter` leave the table as it is, and keep these."""
        indices = self.source._indices  # The public ways to apply them cost 10 µs for each row.
        return None if indices is None else indices.column(0).to_numpy().astype(np.int64)

    def _stored(self, rows: Array) -> Array:
        return rows if self._order is None else self._order[rows]

    def read_into(self, starts: Array, run: int, columns: list[Array]) -> bool:
        try:
            if self._columns is None:
                return False
            if self._order is not None:
                starts, run = self._stored(np.add.outer(starts, np.arange(run)).ravel()), 1
            for column, result in zip(self._columns, columns, strict=True):
                narrow_into(result, column.read(starts, run).reshape(result.shape), self)
        except Exception:  # Such as a null or another length. The dataset's own rows show where.
            return False
        return True

    def read_batch(self, indices: list[int]) -> list[Any] | None:
        """In an array format, one null would turn its column into floats for the whole batch."""
        if self.source.format["type"] is not None and self._has_nulls:
            return None
        return super().read_batch(indices)

    @functools.cached_property
    def _has_nulls(self) -> bool:
        columns = self.source.data.table.select(list(self.source[0])).columns
        return any(_has_nulls(chunk) for column in columns for chunk in column.chunks)

    def as_views(self) -> Step | None:
        """The same documents from Arrow's buffers, if every column is a list of numbers."""
        import pyarrow as pa

        names, table = sorted(self.source[0]), self.source.data.table
        lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType
        columns = (table.schema.field(name).type for name in names)
        kinds = [each.value_type if isinstance(each, lists) else pa.null() for each in columns]
        tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
        is_plain = all(any(test(kind) for test in tests) for kind in kinds)
        return _ArrowDocuments(self, names) if is_plain else None


def _has_nulls(values: Any) -> bool:
    """At any depth of an Arrow array, but for text, where they change nothing else."""
    values = getattr(values, "storage", values)
    if str(values.type) in ("string", "large_string", "binary", "large_binary"):
        return False
    if values.null_count:
        return True
    if not values.type.num_fields:
        return False
    inner = values.flatten() if hasattr(values, "field") else [values.values]
    return any(map(_has_nulls, inner))


class _ArrowDocuments(Step):
    lends_values = is_free = True

    def __init__(self, rows: ArrowRows, names: list[str]) -> None:
        super().__init__(rows.name)
        self._rows, self._structure = rows, jax.tree.structure(dict.fromkeys(names, 0))
        self._columns = [_Lists(rows.source.data.table.column(name)) for name in names]

    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        stored = self._rows._stored(np.array(records.payloads, np.int64))
        try:
            return as_documents(self._structure, [each.views(stored) for each in self._columns])
        except ValueError:  # The dataset's own rows show where.
            return self._rows.evaluate(records)


class _Lists:
    def __init__(self, column: Any) -> None:
        self._chunks = [chunk for chunk in column.chunks if len(chunk)]
        self._bounds = np.cumsum([0, *map(len, self._chunks)])
        self._flat = functools.lru_cache(2**16)(self._flattened)

    def views(self, rows: Array) -> list[Array]:
        numbers = self._bounds.searchsorted(rows, "right") - 1
        chunks, within = map(self._flat, numbers.tolist()), (rows - self._bounds[numbers]).tolist()
        return [
            values[ends[n] : ends[n + 1]] for (values, ends), n in zip(chunks, within, strict=True)
        ]

    def _flattened(self, number: int) -> tuple[Array, Array]:
        chunk = self._chunks[number]
        if chunk.null_count or (values := chunk.flatten()).null_count:
            raise ValueError("a value is missing")
        lengths = chunk.value_lengths().to_numpy()
        return values.to_numpy(zero_copy_only=False), np.cumsum(
            np.pad(lengths, (1, 0)), dtype=np.int64
        )


class _Column:
    def __init__(self, table: Any, path: list[str], shape: tuple[int, ...]) -> None:
        self._chunks = [chunk for chunk in table.column(path[0]).chunks if len(chunk)]
        self._bounds = np.cumsum([0, *map(len, self._chunks)])
        self._fields, self._shape = path[1:], shape
        self._piece = functools.lru_cache(2**16)(self._as_numpy)

    def read(self, starts: Array, run: int) -> Array:
        dtype = self._piece(int(self._bounds.searchsorted(starts[0], "right")) - 1).dtype
        result = np.empty((len(starts), run, *self._shape), dtype)
        gather_joined(self._piece, self._bounds, starts, result)
        return result

    def _as_numpy(self, number: int) -> Array:
        """A view of one chunk, or a copy if it holds bits."""
        values = self._chunks[number]
        for name in self._fields:
            values = values.flatten()[values.type.get_field_index(name)]
        for length in self._shape:
            values = getattr(values, "storage", values)
            if values.null_count or (values.value_lengths().to_numpy() != length).any():
                raise ValueError("the rows differ in shape")
            values = values.flatten()
        if values.null_count:
            raise ValueError("a value is missing")
        return values.to_numpy(zero_copy_only=False).reshape(-1, *self._shape)


def step_for(source: Any, threads: int) -> Step | None:
    """None unless it is a Hugging Face dataset."""
    kind: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    if kind not in type(source).__mro__:
        return None
    # A transform may pad a batch to its longest row, which would make rows depend on the reader.
    is_plain = type(source).__getitem__ is kind.__getitem__
    is_plain &= source.format["type"] in _ARRAY_FORMATS and not source.format["format_kwargs"]
    return (ArrowRows if is_plain else Objects)(source, threads)
