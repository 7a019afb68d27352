"""Digests of a few rows, which tell one source's values from another's at constant cost.

Handles store them, so they are a format, which docs/formats.md defines.
"""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxflow.data.core.arrays import is_numeric
from jaxflow.data.core.budget import block_length
from jaxflow.data.core.metadata import Metadata
from jaxflow.data.core.spec import Array

_MAX_ROWS, _MAX_BYTES, _MAX_ENTRIES = 32, 2**25, 1024


def sampled_rows(source: Metadata) -> list[int]:
    """Evenly spread from the first to the last."""
    count = min(max(block_length(_MAX_BYTES, source.spec.nbytes, _MAX_ROWS), 2), source.size)
    return [n * (source.size - 1) // max(count - 1, 1) for n in range(count)]


def digest_of_columns(columns: Iterable[Array]) -> str:
    """Of the arrays of some rows. It equals `digest_of_items` on the same rows."""
    return digest(_numbers(x.reshape(len(x), -1)[:, _spread(x[0].size)]) for x in columns if len(x))


def digest_of_items(items: Iterable[Any]) -> str:
    fields = itertools.zip_longest(*map(_fields, items), fillvalue=b"")
    return digest(itertools.chain.from_iterable(fields))


def digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:16]


def _fields(item: Any) -> Iterator[bytes]:
    """Other objects add nothing: looking into an image or an open file would change it."""
    if type(item) is np.ndarray and item.dtype.kind in "biufc":
        yield _numbers(item.flat[_spread(item.size)])
    elif isinstance(item, str):
        yield item.encode(errors="surrogatepass")
    elif isinstance(item, bytes | bytearray | memoryview):
        yield bytes(item)
    elif isinstance(item, os.PathLike):  # Its folder may be mounted elsewhere next time.
        yield os.fsencode(os.path.basename(item))
    elif (array := _as_array(item)) is not None:
        entries = array.flat[_spread(array.size)]
        if is_numeric(array.dtype):
            yield _numbers(entries)
        else:
            yield b"".join(_fields(tuple(entries.tolist())))
    else:
        for part in _parts(item):
            yield from _fields(part)


def _as_array(item: Any) -> Array | None:
    first = item
    while isinstance(first, list) and first:
        first = first[0]
    is_stored = hasattr(first, "chunks")  # It would be read whole.
    if isinstance(first, int | float | complex) or (hasattr(first, "__array__") and not is_stored):
        with contextlib.suppress(Exception):  # It is ragged, or on another library's device.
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
