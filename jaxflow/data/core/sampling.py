"""Digests of a few rows, which tell one source's values from another's at constant cost.

Handles store them, so they are a format, which docs/formats.md defines.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.data.core.arrays import is_numeric
from jaxflow.data.core.budget import block_length
from jaxflow.data.core.metadata import Metadata
from jaxflow.data.core.spec import Array

_MAX_ROWS, _MAX_BYTES, _MAX_ENTRIES = 32, 2**25, 1024
_RECORD_LEVELS, _RECORD_PARTS, _RECORD_FIELDS = 4, 32, 128

Field = bytes | os.PathLike[Any]
_FIELD_TYPES = bytes, os.PathLike


def sampled_rows(source: Metadata) -> list[int]:
    """Evenly spread from the first to the last."""
    count = min(max(block_length(_MAX_BYTES, source.spec.nbytes, _MAX_ROWS), 2), source.size)
    return [n * (source.size - 1) // max(count - 1, 1) for n in range(count)]


def digest_of_columns(columns: Iterable[Array]) -> str:
    """Of the arrays of some rows. It equals both `digests_of_items` of the same rows."""
    return digest(_numbers(x.reshape(len(x), -1)[:, _spread(x[0].size)]) for x in columns if len(x))


class Digests(NamedTuple):
    plain: str
    """As handles have had since version 2."""
    detailed: str
    """With the fields of dataclasses and the folders of paths. Without those, it is the same."""


def digests_of_items(items: Sequence[Any], first_paths: Sequence[PurePath]) -> Digests:
    """Each path's folder counts as seen from that of its like in the source's first item."""
    leaves = [list(_leaves(item)) for item in items]
    plain = [_plain_fields(each) for each in leaves]
    detailed = [_detailed_fields(each, first_paths) for each in leaves]
    first = _digest_by_field(plain)
    return Digests(first, first if detailed == plain else _digest_by_field(detailed))


def digest_of_contents(item: Any) -> str:
    """Of the images and plain objects in an item, which the digests of a handle leave out."""
    objects = (leaf for leaf in _leaves(item) if not isinstance(leaf, _FIELD_TYPES))
    return digest(_plain(field) for each in objects for field in _contents(each))


def _contents(item: Any) -> Iterable[Field]:
    if hasattr(type(item), "getbands"):  # One of Pillow's images, which stays unloaded if it is.
        if getattr(item, "fp", None) is not None:
            return [os.fsencode(getattr(item, "filename", "")), _numbers(np.array(item.size))]
        with contextlib.suppress(Exception):  # It may have been closed.
            return [item.tobytes()]
        return []
    if dataclasses.is_dataclass(item) or not type(item).__dictoffset__:
        return [field for member in _members(item) for field in _image_contents(member)]
    public = [value for name, value in vars(item).items() if not name.startswith("_")]
    images = [field for value in public for field in _image_contents(value)]
    return [*itertools.islice(_within(public, 1), _RECORD_FIELDS), *images]


def _image_contents(item: Any) -> Iterable[Field]:
    return _contents(item) if hasattr(type(item), "getbands") else []


def paths_of(item: Any) -> list[PurePath]:
    fields = _with_records_opened(_leaves(item))
    return [PurePath(os.fsdecode(field)) for field in fields if not isinstance(field, bytes)]


def digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:16]


def _digest_by_field(items: Iterable[list[bytes]]) -> str:
    return digest(itertools.chain.from_iterable(itertools.zip_longest(*items, fillvalue=b"")))


def _plain(field: Field) -> bytes:
    return field if isinstance(field, bytes) else os.fsencode(os.path.basename(field))


def _plain_fields(leaves: Iterable[Any]) -> list[bytes]:
    return [_plain(leaf) for leaf in leaves if isinstance(leaf, _FIELD_TYPES)]


def _detailed_fields(leaves: Iterable[Any], first_paths: Sequence[PurePath]) -> list[bytes]:
    anchors, fields = iter(first_paths), []
    for field in _with_records_opened(leaves):
        route = ""
        if not isinstance(field, bytes):
            path = PurePath(os.fsdecode(field))
            route = _route(next(anchors, path).parent, path.parent)
        fields.append(os.fsencode(route) + _plain(field))
    return fields


def _route(start: PurePath, end: PurePath) -> str:
    """The folders of each below their common root, which may be mounted elsewhere next time."""
    if start == end:
        return ""
    pairs = zip(start.parts, end.parts, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return "".join("/".join(folder.parts[shared:]) + "\0" for folder in (start, end))


def _leaves(item: Any) -> Iterator[Any]:
    """Its fields and, as they are, the other objects in it."""
    if (field := _as_field(item)) is not None:
        yield field
    elif parts := _parts(item):
        for part in parts:
            yield from _leaves(part)
    else:
        yield item


def _with_records_opened(leaves: Iterable[Any]) -> Iterator[Field]:
    """Other objects add nothing: looking into an image or an open file would change it."""
    for leaf in leaves:
        if isinstance(leaf, _FIELD_TYPES):
            yield leaf
        else:
            yield from itertools.islice(_within(leaf, _RECORD_LEVELS), _RECORD_FIELDS)


def _as_field(item: Any) -> Field | None:
    if type(item) is np.ndarray and item.dtype.kind in "biufc":
        return _numbers(item.flat[_spread(item.size)])
    if isinstance(item, str):
        return item.encode(errors="surrogatepass")
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    if isinstance(item, os.PathLike):
        return item
    if (array := _as_array(item)) is None:
        return None
    entries = array.flat[_spread(array.size)]
    if is_numeric(array.dtype):
        return _numbers(entries)
    return b"".join(_plain_fields(_leaves(tuple(entries.tolist()))))


def _within(item: Any, levels: int) -> Iterator[Field]:
    """The fields of a record that is no pytree. It may hold its whole dataset, hence the limits."""
    for part in itertools.islice(_members(item) if levels else (), _RECORD_PARTS):
        if (field := _as_field(part)) is not None:
            yield field
        else:
            yield from _within(part, levels - 1)


def _members(item: Any) -> Iterable[Any]:
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, dict):  # Other mappings may be read from storage.
        return dict.values(item)
    if isinstance(item, types.SimpleNamespace):
        return vars(item).values()
    if dataclasses.is_dataclass(type(item)):
        names = [field.name for field in dataclasses.fields(item) if field.compare]
    else:
        names = [field.name for field in getattr(type(item), "__attrs_attrs__", ()) if field.eq]
    return [getattr(item, name, None) for name in names]


def _as_array(item: Any) -> Array | None:
    first = item
    while isinstance(first, list) and first:
        first = first[0]
    # It may be ragged, on another library's device, or have a `__getattr__` that raises.
    with contextlib.suppress(Exception):
        is_stored = hasattr(first, "chunks")  # It would be read whole.
        is_array = hasattr(first, "__array__") and not is_stored
        if is_array or isinstance(first, int | float | complex):
            return np.asarray(item)
    return None


def _parts(item: Any) -> Sequence[Any]:
    if isinstance(item, list):
        return item[_spread(len(item))]
    if jax.tree_util.all_leaves([item]):
        return list(item.values()) if isinstance(item, Mapping) else []
    with contextlib.suppress(TypeError, ValueError):  # JAX cannot sort a dict's keys.
        return jax.tree.leaves(item, is_leaf=lambda part: part is not item)
    return []


def _spread(size: int) -> slice:
    return slice(None, None, size // _MAX_ENTRIES + 1)


def _numbers(values: Array) -> bytes:
    """The same whatever width they are stored in."""
    with np.errstate(all="ignore"):
        if values.dtype.kind == "c":
            values = np.stack([values.real, values.imag], -1)
        if values.dtype.kind not in "biu":
            values = values.astype(np.float32)
        wide = values.astype("<f8")
    wide[np.isnan(wide)] = np.nan  # Machines differ in the sign of a computed NaN.
    return wide.tobytes()
