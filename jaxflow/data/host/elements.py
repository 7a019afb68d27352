"""Turns Python objects into arrays of one spec, with every value intact."""

import array
import collections
import contextlib
import copy
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import is_same_or_wider_kind
from jaxflow.data.core.arrays import aligned_empty, copy_checked, is_numeric
from jaxflow.data.core.metadata import UNDECODED, Lineage
from jaxflow.data.core.records import unreadable
from jaxflow.data.core.rounding import has_large_values, require_distinct
from jaxflow.data.core.spec import Array, Element, Spec
from jaxflow.errors import ReadError

IMMUTABLE = {bytes, str, int, float, bool, type(None)}
_SMALL = 2**13  # Up to this many bytes, stacking first and copying again beats a loop.
_LEAF = jax.tree.structure(0)


def as_arrays(item: Any) -> Element:
    """A list counts as an array here, since that is how most sources hand out numbers."""
    return jax.tree.map(np.asarray, item, is_leaf=lambda part: isinstance(part, list))


def own_copy(item: Any) -> Any:
    """New containers and buffers, so that changing one item in place leaves the other intact."""
    kind = type(item)
    if kind is np.ndarray:
        return item.copy()
    if kind in IMMUTABLE:
        return item
    if kind is dict:  # JAX would sort the keys.
        return {key: own_copy(value) for key, value in item.items()}
    if kind is list:
        return item.copy() if IMMUTABLE.issuperset(map(type, item)) else list(map(own_copy, item))
    if kind is tuple:
        return tuple(map(own_copy, item))
    if isinstance(item, np.memmap) and item.mode == "r":  # It cannot change, and may be huge.
        return item
    if isinstance(item, np.ndarray | bytearray):
        return item.copy()
    if jax.tree_util.all_leaves([item]):
        return _copied_object(item)
    return jax.tree.map(own_copy, item, is_leaf=lambda part: part is not item)


def _copied_object(item: Any) -> Any:
    """Of what is like an array, a copy of the same type if it can make one."""
    kind = type(item)
    # An array store, or an image that is not loaded yet, is read from its file when it is used.
    is_unloaded = getattr(item, "fp", None) is not None and not getattr(item, "is_animated", False)
    is_lazy = hasattr(item, "chunks") or is_unloaded
    if is_lazy or isinstance(item, jax.Array | np.generic):
        return item
    if isinstance(item, memoryview):
        return np.array(item).data
    if isinstance(item, array.array | collections.deque):
        return copy.deepcopy(item)
    if not (hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")):
        return item
    if (method := getattr(item, "clone", None) or getattr(item, "copy", None)) is not None:
        return method()
    values = np.asarray(item)
    with contextlib.suppress(TypeError):  # It may hold a lock or a file.
        if not np.may_share_memory(values, np.asarray(duplicate := copy.deepcopy(item))):
            return duplicate
    return values.copy()


def size_of(item: Any) -> int:
    """Roughly how many bytes an item holds."""
    if type(item) is bytes or type(item) is str:
        return len(item)
    if isinstance(nbytes := getattr(item, "nbytes", None), int):
        return nbytes
    if isinstance(item, Mapping):
        return sum(map(size_of, item.values()))
    if isinstance(item, list | tuple):
        return (
            32 * len(item)
            if item and type(item[0]) in (int, float) and type(item) is list
            else sum(map(size_of, item))
        )
    if hasattr(item, "getbands"):  # Pillow's images do not say.
        return 4 * item.width * item.height
    return sys.getsizeof(item)


def spec_of(item: Any) -> Spec | None:
    """None if the item holds text, bytes or anything else that is not numbers."""
    try:
        leaves, structure = jax.tree.flatten(as_arrays(item))
    except (ValueError, TypeError):  # ragged lists
        return None
    if not leaves or not all(is_numeric(leaf.dtype) for leaf in leaves):
        return None
    dtypes = (jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")) for leaf in leaves)
    return Spec(structure, tuple(zip((leaf.shape for leaf in leaves), dtypes, strict=True)))


def blank(spec: Spec, *leading: int, filled: int = 0) -> list[Array]:
    """Zeros, but for the first `filled` rows, which are about to be written."""
    make = (
        np.empty if 2 * filled > max(leading[:1], default=0) else np.zeros
    )  # Pages that are never touched are free.
    columns = [aligned_empty((*leading, *shape), dtype, make) for shape, dtype in spec.leaves]
    for column in columns if make is np.empty else ():
        column[filled:] = 0
    return columns


def described(first: Any, lineage: Lineage = Lineage.NONE) -> tuple[Spec, Lineage]:
    """The spec and lineage of host data whose first item is this."""
    spec, lineage = (
        spec_of(first),
        lineage & ~(Lineage.UNDECODED | Lineage.DOCUMENTS) | Lineage.ON_HOST | Lineage.ONE_BY_ONE,
    )
    return (UNDECODED, lineage | Lineage.UNDECODED) if spec is None else (spec, lineage)


def require_an_element(verb: str, size: int) -> None:
    if not size:
        raise ValueError(f"{verb}: there is no first element to take shapes from. Pass some data.")


def stacked_at_once(items: list[Any], spec: Spec, columns: list[Array]) -> bool:
    """Writes small items into `columns`, unless anything about them needs a closer look."""
    if spec.nbytes > _SMALL or len(items) < 2:
        return False
    try:
        flatten = spec.structure.flatten_up_to
        parts = [items] if spec.structure == _LEAF else zip(*map(flatten, items), strict=True)
        for part, column in zip(parts, columns, strict=True):
            values = np.array(part)
            if not _fits(values, (column.shape, column.dtype)):
                return False
            if values.dtype == column.dtype:
                column[...] = values
            elif values.dtype.kind in "fc" and has_large_values(np.abs(values)):
                return False  # Stacking may have rounded an integer.
            else:
                copy_checked("it", values, column)
    except Exception:
        return False
    return True


def write(item: Any, spec: Spec, columns: list[Array], row: int) -> str | None:
    """Writes one item into `columns`, or says why it cannot."""
    if (
        type(item) is np.ndarray
        and (item.shape, item.dtype) == spec.leaves[0]
        and spec.structure == _LEAF
    ):
        columns[0][row] = item
        return None
    try:
        leaves, structure = jax.tree.flatten(as_arrays(item))
        if structure != spec.structure or not all(map(_fits, leaves, spec.leaves)):
            raise ValueError(
                f"is {spec_of(item) or repr(item)!s:.200}, but the first was {spec}. Give "
                "all one structure, shape and dtype, by padding or converting in host_map."
            )
        for leaf, column in zip(leaves, columns, strict=True):
            if leaf.dtype == column.dtype:
                column[row] = leaf
            else:
                copy_checked("", leaf, column[row, ...])
    except Exception as error:
        return str(error).strip()
    return None


def has_large_doubles(item: Any) -> bool:
    if type(item) is np.ndarray and item.dtype != float:
        return False
    return any(x.dtype == float and has_large_values(x) for x in jax.tree.leaves(as_arrays(item)))


def merged_ids(culprit: str, items: list[Any], spec: Spec, size: int) -> ReadError | None:
    """The error for first items that hold ids or timestamps which float32 would merge."""
    rows = [jax.tree.leaves(as_arrays(item)) for item in items if spec_of(item) == spec]
    for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(spec.tree())):
        if leaf.dtype == np.float32 and rows:
            name = f"{culprit}, in {jax.tree_util.keystr(path)}," if path else culprit
            if error := merged_rows(name, np.stack([row[number] for row in rows]), size):
                return error
    return None


def merged_rows(culprit: str, first_rows: Array, size: int) -> ReadError | None:
    with np.errstate(over="ignore"):
        narrow = first_rows.astype(np.float32)
    try:
        require_distinct(culprit, [first_rows], narrow, size)
    except ValueError as error:
        return unreadable(f"{error} To change them as they are read, use host_map.", 0)
    return None


def _fits(leaf: np.ndarray[Any, Any], expected: tuple[Any, Any]) -> bool:
    shape, dtype = expected
    if leaf.shape != shape:
        return False
    return leaf.dtype == dtype or (
        is_numeric(leaf.dtype) and is_same_or_wider_kind(dtype, leaf.dtype)
    )
