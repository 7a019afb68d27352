"""Copies of users' records, so that a source may fill one again and a function may change one.

A record is copied part by part, rather than by `copy.deepcopy`, since some parts must stay as they
are: an open file, a tokenizer, or the dataset that a record points back to.
"""

import array
import collections
import contextlib
import copy
import dataclasses
import enum
import math
import os
import random
import sys
import types
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxflow.data.core.spec import Array
from jaxflow.errors import ReadError

IMMUTABLE = {
    bytes,
    str,
    int,
    float,
    bool,
    type(None),
    *(np.dtype(x).type for x in "?bBhHiIlLqQefd"),
}
MAX_OBJECTS, MAX_DEPTH = 4096, 6
"""Objects past these limits are left shared, since records that link to one another have no end.
Dicts, lists, tuples and arrays do not count."""

_NUMBERS = {int, float, bool}
_ENTRY_BYTES = 32
_VALUES: type = type({}.values())
_MAX_SEARCHED = 256
_MAX_FIELDS = 8  # A longer tuple is likely all numbers, which `_entries` copies at once.
_CONTAINERS = Mapping, list, set, collections.deque
_NEVER_COPIED = (
    type,
    enum.Enum,
    ReadError,  # It stands in for a record.
    os.PathLike,
    random.Random,  # Each copy would draw the same numbers.
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
)
_SPECIAL = {"nbytes", "read"} | {
    f"__{name}__"
    for name in ("slots", "new", "copy", "reduce", "reduce_ex", "getstate", "setstate", "next")
}
_simple_classes = weakref.WeakSet[type]()
"""Those that have been met. Asking a class how it is copied takes longer than copying."""


def own_copy(record: Any) -> Any:
    """New containers and buffers, so that changing one record in place leaves the other intact."""
    kind = type(record)
    if kind is np.ndarray and not record.dtype.hasobject:
        return record.copy()
    return record if kind in IMMUTABLE else Copier().copy(record, is_record=True)


def own_copies(records: Iterable[Any]) -> Iterable[Any]:
    """Each is made only when it is wanted."""
    if type(records) is list and IMMUTABLE.issuperset(map(type, records)):
        return records
    return map(own_copy, records)


def copy_into(copies: list[Any], records: Iterable[Any], max_bytes: float = math.inf) -> int:
    """Appends copies until they hold that much, and gives roughly what they hold."""
    nbytes, counted = 0, set[int]()
    for record in records:
        if type(record) is bytes or type(record) is str:
            copies.append(record)
            nbytes += len(record)
        elif type(record) is np.ndarray and not record.dtype.hasobject:
            copies.append(record.copy())
            nbytes += record.nbytes
        else:
            copier = Copier()
            copier.counted = counted
            copies.append(copier.copy(record, is_record=True))
            nbytes += copier.nbytes
        if nbytes >= max_bytes:
            break
    return nbytes


def expendable_copy(record: Any) -> Any:
    """One that may be used up, as an open file is by reading it. Raises if none can be made."""
    copier = Copier()
    copier.is_expendable = True
    return copier.copy(record, is_record=True)


class Copier:
    """For one record."""

    nbytes = 0
    """Roughly what the copy holds."""
    is_expendable = False
    counted: set[int] | None = None
    """Where sizes matter, the ids of the shared parts that earlier records have had."""
    _objects: dict[int, tuple[Any, Any]] | None = None
    """By id, each that has been met and its copy, since objects may refer to one another."""
    _enclosing: tuple[Any, ...] = ()
    """What the current part lies in, from the first object on."""
    _depth = 0
    """How many of those are objects."""

    def copy(self, part: Any, is_record: bool = False) -> Any:
        kind = type(part)
        if kind in IMMUTABLE:
            self.nbytes += len(part) if kind is bytes or kind is str else _ENTRY_BYTES
            return part
        # The usual records are plain arrays in dicts and tuples, so those take a short cut.
        if kind is np.ndarray and not part.dtype.hasobject:
            self.nbytes += part.nbytes
            return part.copy()
        if kind is dict and not self._enclosing:
            return self._fields(part)
        if kind is tuple and not self._enclosing and len(part) <= _MAX_FIELDS:
            return tuple([self.copy(field) for field in part])
        if kind in _simple_classes and jax.tree_util.all_leaves([part]):
            self.nbytes += _ENTRY_BYTES
            return self._object(part, is_simple=True)
        if isinstance(part, np.ndarray):
            return self._array(part)
        if kind is dict:  # JAX would sort the keys.
            return dict(zip(part, self._entries(part, part.values()), strict=True))
        if kind is list:
            return self._entries(part, part)
        if kind is tuple:
            return tuple(self._entries(part, part))
        if isinstance(part, np.generic | jax.Array):
            self.nbytes += part.nbytes
            return part.copy() if kind is np.void else part  # A structured row is a view.
        if isinstance(part, _NEVER_COPIED):
            return part
        if kind is _VALUES:
            return dict(enumerate(self._entries(part, part))).values()
        if kind is not collections.defaultdict and not jax.tree_util.all_leaves([part]):
            return jax.tree.map(self.copy, part, is_leaf=lambda child: child is not part)
        if isinstance(part, tuple):
            return self._tuple(part)
        if kind is types.MappingProxyType:
            return kind(self.copy(dict(part)))
        if self.is_expendable and _can_be_used_up(part):
            duplicate = copy.deepcopy(part)
        elif _is_buffer(kind):
            duplicate = _copied_buffer(part)
        elif _is_resource(part) or (_is_service(kind) and not is_record):
            duplicate = part
        else:
            duplicate = self._object(part, is_simple=False)
            if _is_simple(kind):
                _simple_classes.add(kind)
        self.nbytes += _own_bytes(duplicate)
        if duplicate is part:
            # What many records share, such as their dataset, counts only once.
            if self.counted is not None and id(part) not in self.counted:
                self.counted.add(id(part))
                self.nbytes += _held_bytes(part)
        elif hasattr(kind, "toarray") or isinstance(part, set):
            self.nbytes += _held_bytes(part)
        return duplicate

    def _fields(self, fields: dict[Any, Any]) -> dict[Any, Any]:
        duplicate = fields.copy()
        for name, value in fields.items():
            kind = type(value)
            if kind is np.ndarray and not value.dtype.hasobject:
                self.nbytes += value.nbytes
                duplicate[name] = value.copy()
            elif kind is not int:
                duplicate[name] = self.copy(value)
        return duplicate

    def _entries(self, container: Any, entries: Collection[Any]) -> list[Any]:
        if _are_numbers(entries):
            self.nbytes += _ENTRY_BYTES * len(entries)
            return list(entries)
        if not self._enclosing:
            return [self.copy(entry) for entry in entries]
        if self._leads_back(entries):
            return list(entries)
        outer, self._enclosing = self._enclosing, (*self._enclosing, container)
        copies = [self.copy(entry) for entry in entries]
        self._enclosing = outer
        return copies

    def _leads_back(self, entries: Collection[Any]) -> bool:
        """Whether they are the record and its fellows, as in a document's list of sentences."""
        if len(entries) > _MAX_SEARCHED:
            return type(next(iter(entries))) is type(self._enclosing[0])
        return not set(map(id, self._enclosing)).isdisjoint(map(id, entries))

    def _tuple(self, part: tuple[Any, ...]) -> Any:
        """One of a subclass."""
        try:
            duplicate = tuple.__new__(type(part), self._entries(part, part))
        except TypeError:  # It is built in, like the result of `os.stat`.
            return part
        if type(part).__dictoffset__:
            vars(duplicate).update(self._fields(vars(part)))
        return duplicate

    def _array(self, part: Array) -> Array:
        if isinstance(part, np.memmap) and part.mode == "r":  # It cannot change, and may be huge.
            return part
        duplicate = part.copy()
        self.nbytes += part.nbytes
        if part.dtype.kind == "O":
            for place, entry in enumerate(self._entries(part, part.ravel())):
                duplicate.flat[place] = entry
        return duplicate

    def _object(self, part: Any, is_simple: bool) -> Any:
        self._objects = objects = self._objects or {}
        if id(part) in objects:
            return objects[id(part)][1]
        if len(objects) == MAX_OBJECTS or self._depth == MAX_DEPTH:
            return part
        attributes = vars(part) if is_simple else _attributes(part)
        if not attributes and isinstance(part, Hashable):
            return part  # It has no state that Python can see, and says that it does not change.
        try:
            duplicate = object.__new__(type(part)) if is_simple else copy.copy(part)
        except Exception:  # It is a lock or a connection, say.
            return part
        if duplicate is not part:
            objects[id(part)] = part, duplicate
            outer, self._enclosing = self._enclosing, (*self._enclosing, part)
            self._depth += 1
            if is_simple:
                vars(duplicate).update(self._fields(attributes))
            else:
                self._copy_attributes(part, attributes, duplicate)
                self._copy_entries(part, duplicate)
            self._enclosing, self._depth = outer, self._depth - 1
        return duplicate

    def _copy_attributes(self, part: Any, attributes: dict[str, Any], duplicate: Any) -> None:
        """It goes around the class's own `__setattr__`, since the class may be frozen."""
        if type(part).__dictoffset__:
            if vars(part) is part:  # A dict that serves as its own attributes.
                object.__setattr__(duplicate, "__dict__", duplicate)
                return
            if vars(duplicate) is vars(part):  # Its `__setstate__` has adopted the original's.
                object.__setattr__(duplicate, "__dict__", dict(vars(part)))
        slots = _slots(type(part))
        for name, value in attributes.items():
            if name in slots:
                slots[name].__set__(duplicate, self.copy(value))
            else:
                vars(duplicate)[name] = self.copy(value)

    def _copy_entries(self, part: Any, duplicate: Any) -> None:
        if isinstance(part, dict):
            entries = self._entries(part, dict.values(part))
            dict.update(duplicate, zip(dict.keys(part), entries, strict=True))
        elif isinstance(part, list | collections.deque):
            for place, entry in enumerate(self._entries(part, part)):
                duplicate[place] = entry


def _are_numbers(entries: Collection[Any]) -> bool:
    return _NUMBERS.issuperset(map(type, entries))


def _is_simple(kind: type) -> bool:
    """Whether it is a dataclass with no base, whose objects are nothing but their `__dict__`."""
    is_alone = dataclasses.is_dataclass(kind) and kind.__bases__ == (object,)
    return is_alone and _SPECIAL.isdisjoint(vars(kind))


def _is_buffer(kind: type) -> bool:
    is_array_like = hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")
    is_array_like |= hasattr(kind, "toarray")  # One of SciPy's sparse matrices.
    return is_array_like or issubclass(kind, memoryview | bytearray | array.array)


def _is_resource(part: Any) -> bool:
    """Whether it owns something, such as a file, that a copy would close under it."""
    kind = type(part)
    if hasattr(kind, "__del__"):
        return True
    if not callable(getattr(kind, "close", None)) or dataclasses.is_dataclass(kind):
        return False
    return np.ndarray not in map(type, _attributes(part).values())


def _can_be_used_up(part: Any) -> bool:
    """As a file or an iterator is by reading it, and an image that is not loaded yet may be."""
    if _is_buffer(type(part)):
        return getattr(part, "fp", None) is not None
    return isinstance(part, Iterator) or hasattr(type(part), "read")


def _is_service(kind: type) -> bool:
    """Whether its objects are called or indexed, like a tokenizer, a transform or a dataset."""
    if issubclass(kind, _CONTAINERS) or dataclasses.is_dataclass(kind):
        return False
    return any("__call__" in vars(base) or "__getitem__" in vars(base) for base in kind.__mro__)


def _attributes(part: Any) -> dict[str, Any]:
    """Those in its `__dict__`, and in its slots."""
    found = dict(vars(part)) if type(part).__dictoffset__ else {}
    for name, slot in _slots(type(part)).items():
        with contextlib.suppress(AttributeError):  # It has not been set.
            found[name] = slot.__get__(part)
    return found


def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    if not hasattr(kind, "__slots__"):
        return {}
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _own_bytes(part: Any) -> int:
    """Without its parts, which are counted as they are copied."""
    with contextlib.suppress(Exception):  # Its `__getattr__` may raise anything.
        if hasattr(type(part), "getbands"):  # Pillow's images do not say.
            return 4 * part.width * part.height
        if isinstance(part.nbytes, int):
            return part.nbytes
    return sys.getsizeof(part)


def _held_bytes(part: Any) -> int:
    """Of the arrays and bytes directly in it."""
    members = part if isinstance(part, set | frozenset) else _attributes(part).values()
    return sum(_own_bytes(x) for x in members if isinstance(x, np.ndarray | bytes | str))


def _copied_buffer(part: Any) -> Any:
    """A copy of the same type, if it can make one."""
    if isinstance(part, memoryview):
        return np.array(part).data
    # An array store, or an image that is not loaded yet, is read from its file when it is used.
    is_unloaded = getattr(part, "fp", None) is not None and not getattr(part, "is_animated", False)
    if hasattr(part, "chunks") or is_unloaded:
        return part
    if (method := getattr(part, "clone", None) or getattr(part, "copy", None)) is not None:
        return method()
    values = np.asarray(part)
    with contextlib.suppress(TypeError):  # It may hold a lock or a file.
        if not np.may_share_memory(values, np.asarray(duplicate := copy.deepcopy(part))):
            return duplicate
    return values.copy()
