"""What a host source reads from: memory-mapped files, or any object with random access."""

import abc
import contextlib
import dataclasses
import math
import mmap
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxflow._tracing import AnyFunction
from jaxflow.data.core.arrays import copy_checked
from jaxflow.data.core.spec import Spec
from jaxflow.data.host import elements, workers
from jaxflow.errors import ReadError

Array = np.ndarray[Any, Any]

# How much of a source's start is searched for ids and timestamps that float32 would merge.
# Searching each block instead would make a refusal depend on the order of reading.
_HEAD_BYTES, _HEAD_ITEMS = 2**22, 256


class Reader(abc.ABC):
    """Compared by identity, as a static part of a dataset."""

    _is_head_checked = False

    def __deepcopy__(self, memo: Any) -> "Reader":
        return self

    @abc.abstractmethod
    def size(self) -> int:
        """The number of rows."""

    @abc.abstractmethod
    def read(self, starts: Array, run: int, spec: Spec) -> list[Array]:
        """For each leaf, `run` rows from each start, with shape `(len(starts), run, ...)`."""

    @abc.abstractmethod
    def items(self, indices: list[int]) -> list[Any]:
        """The rows as the source holds them."""


@dataclasses.dataclass(frozen=True)
class File:
    name: str
    rows: Array
    mapping: mmap.mmap | None
    end: int
    """The byte after the last row."""

    @classmethod
    def of(cls, source: Path | Array) -> "File":
        try:
            rows = (
                source if isinstance(source, np.ndarray) else np.lib.format.open_memmap(source, "r")
            )
        except (ValueError, EOFError) as error:
            remedy = "For a raw file, pass np.memmap(path, dtype, mode='r')."
            if isinstance(source, Path) and source.suffix.lower() == ".npz":
                remedy = "An archive cannot be mapped: pass dict(np.load(path)) to from_arrays."
            raise ValueError(
                f"from_npy: {source} is cut short, or is no .npy file of numbers ({error}). "
                + remedy
            ) from error
        if np.ma.is_masked(rows):
            raise ValueError("from_npy: the array's mask would be lost. Pass array.filled(value).")
        whole: Any = rows
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not isinstance(whole.base, mmap.mmap) or not isinstance(whole, np.memmap):
            return cls("the array", rows, None, 0)
        return cls(str(whole.filename), np.asarray(rows), whole.base, whole.offset + whole.nbytes)

    def read(self, starts: Array, run: int) -> Array:
        rows = self.rows
        # Touching a mapped page that the file no longer has would kill the process.
        if self.mapping is not None and (lost := self.end - self.mapping.size()) > 0:
            whole = len(rows) - math.ceil(lost / rows.strides[0]) if rows.flags.c_contiguous else 0
            if (beyond := starts[starts + run > whole]).size:
                raise elements.unreadable(
                    f"Row {(row := max(beyond[0], whole)):,} of {self.name}: the file has been cut "
                    "short since it was opened. Restore it, and resume from the last position.",
                    row,
                )
        shape = len(rows) - run + 1, run, *rows.shape[1:]
        return np.lib.stride_tricks.as_strided(rows, shape, rows.strides[:1] + rows.strides)[starts]


class Files(Reader):
    """Arrays joined along axis 0."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = [file for file in files if len(file.rows)]
        self.bounds = np.cumsum([0, *(len(file.rows) for file in self.files)], dtype=np.int64)

    def size(self) -> int:
        return int(self.bounds[-1])

    def read(self, starts: Array, run: int, spec: Spec) -> list[Array]:
        if not self._is_head_checked:  # Not when it is opened, since host_map gets all 64 bits.
            self._check_head(spec)
            self._is_head_checked = True
        if len(self.files) == 1:
            return [self._within(0, starts, run, spec)]
        (result,) = elements.blank(spec, len(starts), run)
        first, last = (
            np.searchsorted(self.bounds, x, "right") - 1 for x in (starts, starts + run - 1)
        )
        for number in np.unique(first[first == last]):
            chosen = (first == number) & (last == number)
            result[chosen] = self._within(number, starts[chosen] - self.bounds[number], run, spec)
        for place in np.flatnonzero(first != last):
            result[place] = self.read(starts[place] + np.arange(run), 1, spec)[0][:, 0]
        return [result]

    def _check_head(self, spec: Spec) -> None:
        wide = [file for file in self.files if file.rows.dtype.itemsize > 4]
        if not wide or spec.leaves[0][1] != np.float32:
            return
        count, pieces = max(_HEAD_BYTES // max(wide[0].rows[:1].nbytes, 1), 2), []
        with contextlib.suppress(ReadError):  # That is raised when its row is reached.
            for file in wide:
                if run := min(count, len(file.rows)):
                    pieces.append(file.read(np.zeros(1, int), run)[0])
                    count -= run
        if pieces:
            elements.require_distinct_rows(wide[0].name, np.concatenate(pieces), self.size())

    def _within(self, number: int, starts: Array, run: int, spec: Spec) -> Array:
        file = self.files[number]
        rows = file.read(starts, run)
        if rows.dtype == spec.leaves[0][1]:
            return rows
        (result,) = elements.blank(spec, len(starts), run)
        try:
            copy_checked("it", rows, result)
        except ValueError:
            for place, offset in np.ndindex(len(starts), run):
                row, at = starts[place] + offset, (place, offset, ...)
                try:
                    copy_checked(f"Row {row:,} of {file.name}", rows[at], result[at])
                except ValueError as error:
                    raise elements.unreadable(str(error), row) from None
        return result

    def items(self, indices: list[int]) -> list[Any]:
        numbers = np.searchsorted(self.bounds, indices, "right") - 1
        within = np.array(indices, np.int64) - self.bounds[numbers]
        return [
            self.files[n].read(x, 1)[0, 0] for n, x in zip(numbers, within[:, None], strict=True)
        ]


class ItemReader(Reader):
    origin: str

    def read(self, starts: Array, run: int, spec: Spec) -> list[Array]:
        wanted, inverse = np.unique(starts[:, None] + np.arange(run), return_inverse=True)
        indices = wanted.tolist()
        items = self.items(indices)
        columns = elements.stacked(items, indices, spec, self.origin)
        if not self._is_head_checked:
            if any(map(elements.has_large_doubles, items[:_HEAD_ITEMS])):
                self._check_head(spec)
            self._is_head_checked = True
        return [column[inverse.reshape(len(starts), run)] for column in columns]

    def _check_head(self, spec: Spec) -> None:
        count = min(self.size(), _HEAD_ITEMS, max(_HEAD_BYTES // max(spec.nbytes, 1), 2))
        indices = list(range(count))
        try:
            items = self.items(indices)
            elements.stacked(items, indices, spec, self.origin)
        except ReadError:  # That is raised when its element is reached.
            return
        for name, rows in elements.doubles(items, spec).items():
            elements.require_distinct_rows(
                f"{self.origin}{name and f', in {name},'}", rows, self.size()
            )


class Objects(ItemReader):
    """Anything with `__len__` and `__getitem__`. It is never read from two threads at once."""

    def __init__(self, source: Any) -> None:
        self.source, self.origin = source, f"the {type(source).__name__}"
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Objects, (self.source,)

    def size(self) -> int:
        return len(self.source)

    def items(self, indices: list[int]) -> list[Any]:
        with self._lock:
            if len(indices) > 1 and callable(many := getattr(self.source, "__getitems__", None)):
                try:
                    with workers.users_code():
                        items = list(map(elements.own_copy, many(indices)))
                    if len(items) == len(indices):
                        return items
                except Exception:  # Reading one at a time will show where.
                    pass
            return workers.in_order(self._item, indices, threads=1)

    def _item(self, index: int) -> Any:
        try:
            item = self.source[index]  # Any but a plain sequence may fill the same buffer again.
            return item if type(self.source) in (list, tuple) else elements.own_copy(item)
        except Exception as error:
            raise elements.failure(self.origin, index, error) from error


@dataclasses.dataclass(eq=False)
class Decoded(ItemReader):
    reader: Reader
    function: AnyFunction
    threads: int
    origin: str = "host_map"

    def size(self) -> int:
        return self.reader.size()

    def items(self, indices: list[int]) -> list[Any]:
        return decoded(self.function, self.reader.items(indices), indices, self.threads)


def decoded(
    function: AnyFunction, items: list[Any], numbers: Sequence[int], threads: int
) -> list[Any]:
    def call(pair: tuple[int, Any]) -> Any:
        try:
            # `function` may change an item that is read again, or fill the same buffer again.
            return elements.own_copy(function(elements.own_copy(pair[1])))
        except Exception as error:
            failure = elements.failure("host_map", pair[0], error)
            name = getattr(function, "__qualname__", None) or repr(function)
            failure.add_note(f"It was raised by {name:.200}, the function given to host_map.")
            raise failure from error

    return workers.in_order(call, list(zip(numbers, items, strict=True)), threads)
