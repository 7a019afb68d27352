"""Sources that are read by row number: any Python object, and array stores such as HDF5."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.arrays import is_numeric
from jaxflow.data.core.budget import BLOCK_BYTES, block_length
from jaxflow.data.core.spec import Array
from jaxflow.data.host import conversion, copying
from jaxflow.data.host.joined import narrow_into, windows_of
from jaxflow.data.host.steps import Records, Step, Values
from jaxflow.data.host.workers import Abandoned, reading, turns_for

_SPAN_BYTES = 2**24
_FIRST_BATCH, _MAX_GROWTH = 8, 8


class Objects(Step):
    """Anything with `__len__` and `__getitem__`."""

    def __init__(self, source: Any, threads: int) -> None:
        super().__init__(f"the {type(source).__name__}", threads)
        self.source, self.turns = source, turns_for(threads)
        self.lends_values = type(source) in (list, tuple, range)  # These never fill a buffer again.
        self.is_free = self.lends_values

    def __reduce__(self) -> Any:
        return type(self), (self.source, self.threads)

    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        """A payload is a row number."""
        if self.lends_values:
            with contextlib.suppress(IndexError):  # It has shrunk. Reading each will show where.
                return [self.source[index] for index in records.payloads]
        return self._items(records.payloads)

    def _items(self, indices: list[int]) -> Iterator[Any]:
        pool = reading.pool
        for index in indices:
            if pool.is_closed:
                raise Abandoned
            with self.turns:
                item = self._item(index)
            yield item

    def _item(self, index: int, tries: int = 2) -> Any:
        try:
            return copying.own_copy(self.source[index])
        except Exception as error:  # Storage often answers when it is asked again.
            return self._item(index, tries - 1) if tries > 1 else self.failure(index, error)


class Batches(Objects):
    """A source with `__getitems__`, as PyTorch and ArrayRecord name it."""

    reads_batches = sees_batches = True
    _batch_length = _FIRST_BATCH

    def read_batch(self, indices: list[int]) -> list[Any] | None:
        with self.turns, contextlib.suppress(Exception):  # Reading one at a time will show where.
            items: list[Any] = []
            nbytes = copying.copy_into(items, self.source.__getitems__(indices))
            # Sizes show only once records are read, so batches start short and follow them.
            longest = _MAX_GROWTH * max(len(indices), self._batch_length // _MAX_GROWTH, 1)
            self._batch_length = block_length(BLOCK_BYTES, nbytes // len(indices), longest)
            return items if len(items) == len(indices) else None
        return None

    def batch_length(self) -> int:
        return max(self._batch_length, 2 * (self.threads or 1))


class Store(Objects):
    """An array in HDF5, Zarr or the like, where a slice costs little more than a row."""

    reads_arrays = reads_batches = True

    def batch_length(self) -> int:
        row_bytes = math.prod(self.source.shape[1:]) * self.source.dtype.itemsize
        return block_length(BLOCK_BYTES, row_bytes, MAX_COUNT)

    def read_into(self, starts: Array, run: int, columns: list[Array]) -> bool:
        try:
            self._read(starts, run, columns[0])
        except Exception:  # Reading one at a time will show where.
            return False
        return True

    def read_batch(self, indices: list[int]) -> list[Any] | None:
        rows = np.empty((len(indices), 1, *self.source.shape[1:]), self.source.dtype)
        return list(rows[:, 0]) if self.read_into(np.array(indices), 1, [rows]) else None

    def _read(self, starts: Array, run: int, result: Array) -> None:
        """Rows in one chunk are read together, with any between, since all are decompressed."""
        source, order = self.source, np.argsort(starts, kind="stable")
        chunk = (getattr(source, "chunks", None) or [1])[0]
        chunk, ordered = chunk if isinstance(chunk, int) else 1, starts[order]
        is_apart = ordered[1:] // chunk > (ordered[:-1] + run) // chunk
        is_apart |= np.diff(ordered // max(_SPAN_BYTES // max(result[0, 0].nbytes, 1), chunk)) > 0
        edges, rows = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(starts)], ordered.tolist()
        wide = result if result.dtype == source.dtype else np.empty(result.shape, source.dtype)
        with self.turns:
            for first, end in itertools.pairwise(edges):
                span = conversion.as_array(source[rows[first] : rows[end - 1] + run])
                span = conversion.unmasked("it", span)
                if span.shape != (rows[end - 1] + run - rows[first], *result.shape[2:]):
                    raise ValueError("its slices are not its rows")
                if end - first == 1:
                    wide[order[first]] = span
                else:
                    wide[order[first:end]] = windows_of(span, run)[ordered[first:end] - rows[first]]
        narrow_into(result, wide, self)


def step_for(source: Any, threads: int) -> Step:
    if callable(getattr(source, "__getitems__", None)):
        return Batches(source, threads)
    return (Store if _is_store(source) else Objects)(source, threads)


def _is_store(source: Any) -> bool:
    """Other sources with a shape may compute on what they index, and so differ for a slice."""
    dtype = getattr(source, "dtype", None)
    if hasattr(source, "chunks") and isinstance(dtype, np.dtype) and is_numeric(dtype):
        with contextlib.suppress(Exception):
            rows = np.stack([source[0], source[1]])
            return rows.dtype == dtype and np.array_equal(rows, source[:2], equal_nan=True)
    return False
