"""Memory-mapped files of rows, joined as one series."""

import ctypes
import dataclasses
import functools
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxflow.data.core.faults import unreadable
from jaxflow.data.core.spec import Array, Spec
from jaxflow.data.host import conversion
from jaxflow.data.host.joined import gather_joined
from jaxflow.data.host.steps import Records, Step, Values

MAX_FILES = 50_000
"""Linux allows a process 65,530 maps."""


@dataclasses.dataclass(frozen=True)
class File:
    name: str
    rows: Array
    lost: Callable[[], int] = int
    """How many of its bytes the file has lost since. Touching those would kill the process."""

    @classmethod
    def of(cls, source: Path | Array) -> "File":
        if isinstance(source, Path):
            return cls._opened(source.absolute())
        if np.ma.is_masked(source):
            raise ValueError("from_npy: the array's mask would be lost. Pass array.filled(value).")
        whole = _owner(source)
        if not isinstance(whole.base, mmap.mmap) or not isinstance(whole, np.memmap):
            return cls("the array", source)
        mapping, end = whole.base, whole.offset + whole.nbytes
        return cls(str(whole.filename), np.asarray(source), lambda: end - mapping.size())

    @classmethod
    def _opened(cls, path: Path) -> "File":
        try:
            if sys.platform == "win32":  # It has no low limit on open files.
                return cls.of(np.lib.format.open_memmap(path, "r"))
            with open(path, "rb") as file:
                return cls._mapped(str(path), file)
        except (ValueError, EOFError) as error:
            remedy = "For a raw file, pass np.memmap(path, dtype, mode='r')."
            if path.suffix.lower() == ".npz":
                remedy = "An archive cannot be mapped: pass dict(np.load(path)) to from_arrays."
            raise ValueError(
                f"from_npy: {path} is cut short, or is no .npy file of numbers ({error}). " + remedy
            ) from error

    @classmethod
    def _mapped(cls, name: str, file: BinaryIO) -> "File":
        npy = np.lib.format
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        offset, status = file.tell(), os.fstat(file.fileno())
        end, inode = offset + math.prod(shape) * dtype.itemsize, status.st_ino
        if status.st_size < end:
            raise ValueError(f"it has {status.st_size:,} of {end:,} bytes")

        def lost() -> int:
            try:
                now = os.stat(name)
            except OSError:
                return 0
            return end - now.st_size if now.st_ino == inode else 0  # A map outlives its name.

        rows = np.ndarray(
            shape, dtype, _memory(file, end), offset, order="F" if is_fortran else "C"
        )
        return cls(name, rows, lost)

    def whole_rows(self) -> Array:
        """Those that the file still has."""
        if (lost := self.lost()) <= 0:
            return self.rows
        gone = math.ceil(lost / self.rows.strides[0]) if self.rows.flags.c_contiguous else math.inf
        return self.rows[: int(max(len(self.rows) - gone, 0))]


def is_mapped(array: Any) -> bool:
    return isinstance(array, np.ndarray) and isinstance(_owner(array).base, mmap.mmap)


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _memory(file: BinaryIO, nbytes: int) -> memoryview:
    """Before Python 3.13, its own `mmap` keeps a descriptor open for each file."""
    libc = _libc()
    address = libc.mmap(None, nbytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
    memory = (ctypes.c_char * nbytes).from_address(address)
    weakref.finalize(memory, libc.munmap, address, nbytes).atexit = False
    return memoryview(memory).toreadonly()


@functools.cache
def _libc() -> Any:
    libc, pointer, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = [pointer, size, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.mmap.restype, libc.munmap.argtypes = pointer, [pointer, size]
    return libc


class Files(Step):
    reads_arrays = True

    def __init__(self, files: Sequence[File]) -> None:
        super().__init__("the files")
        self.files = [file for file in files if len(file.rows)]
        self.mapped_parts = max(len(self.files), 1)
        self.bounds = np.cumsum([0, *(len(file.rows) for file in self.files)], dtype=np.int64)
        self._dtype = np.result_type(*{file.rows.dtype for file in files})
        self._is_head_checked = False

    def read_into(self, starts: Array, run: int, columns: list[Array]) -> bool:
        (result,) = columns
        # Not when it is opened, since host_map gets all 64 bits.
        if not self._is_head_checked and result.dtype == np.float32:
            self._check_head()
        wide = result if result.dtype == self._dtype else np.empty(result.shape, self._dtype)
        try:
            gather_joined(self._intact, self.bounds, starts, wide)
            if wide is not result:
                conversion.store("it", wide, result)
        except ValueError:  # Reading one at a time will show where.
            return False
        return True

    def _intact(self, number: int) -> Array:
        if (file := self.files[number]).lost() > 0:
            raise ValueError("the file is cut short")
        return file.rows

    def _check_head(self) -> None:
        if wide := [file for file in self.files if file.rows.dtype.itemsize > 4]:
            count, pieces = max(conversion.HEAD_BYTES // max(wide[0].rows[:1].nbytes, 1), 2), []
            for file in wide:
                pieces.append(file.whole_rows()[:count])
                if not (count := count - len(pieces[-1])):
                    break
            first = np.concatenate(pieces)
            row = Spec.of(jax.ShapeDtypeStruct(first.shape[1:], np.float32))
            if error := conversion.merged_ids(wide[0].name, row, [first], int(self.bounds[-1])):
                raise error
        self._is_head_checked = True

    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        whole_rows = functools.cache(lambda number: self.files[number].whole_rows())
        return (self._row(whole_rows, index) for index in records.payloads)

    def _row(self, whole_rows: Callable[[int], Array], index: int) -> Any:
        number, row = self._place(index)
        if row < len(rows := whole_rows(number)):
            return rows[row].copy()
        return unreadable(
            f"{self.label(index)}: the file has been cut short since it was opened. Restore it, "
            "and resume from the last position.",
            index,
        )

    def _place(self, index: int) -> tuple[int, int]:
        number = int(self.bounds.searchsorted(index, "right")) - 1
        return number, index - int(self.bounds[number])

    def label(self, position: int) -> str:
        number, row = self._place(position)
        return f"Row {row:,} of {self.files[number].name}"
