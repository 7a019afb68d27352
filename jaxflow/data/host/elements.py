"""Turns Python objects into arrays of one spec, with every value intact."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import is_same_or_wider_kind
from jaxflow.data.core.arrays import aligned_empty, copy_checked, is_numeric
from jaxflow.data.core.rounding import has_large_values, require_distinct
from jaxflow.data.core.spec import Element, Spec
from jaxflow.errors import ReadError


def _as_arrays(item: Any) -> Element:
    """A list counts as an array here, since that is how most sources hand out numbers."""
    return jax.tree.map(np.asarray, item, is_leaf=lambda part: isinstance(part, list))


def own_copy(item: Any) -> Any:
    """New containers and buffers, so that changing one item in place leaves the other intact."""
    if type(item) is dict:  # JAX would sort the keys.
        return {key: own_copy(value) for key, value in item.items()}
    if type(item) is list:
        return item.copy() if item and type(item[0]) in (int, float) else list(map(own_copy, item))
    if isinstance(item, np.memmap) and item.mode == "r":  # It cannot change, and may be huge.
        return item
    if isinstance(item, np.ndarray | bytearray):
        return item.copy()
    if jax.tree_util.all_leaves([item]):
        return item
    return jax.tree.map(own_copy, item, is_leaf=lambda part: part is not item)


def size_of(item: Any) -> int:
    """Roughly how many bytes an item holds."""
    return sum(max(getattr(x, "nbytes", 0), sys.getsizeof(x)) for x in _parts(item))


def _parts(item: Any) -> list[Any]:
    if isinstance(item, dict):  # Its keys may not sort.
        return [part for value in item.values() for part in _parts(value)]
    return jax.tree.leaves(item)


def spec_of(item: Any) -> Spec | None:
    """None if the item holds text, bytes or anything else that is not numbers."""
    try:
        leaves, structure = jax.tree.flatten(_as_arrays(item))
    except (ValueError, TypeError):  # ragged lists
        return None
    if not leaves or not all(is_numeric(leaf.dtype) for leaf in leaves):
        return None
    dtypes = (jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("=")) for leaf in leaves)
    return Spec(structure, tuple(zip((leaf.shape for leaf in leaves), dtypes, strict=True)))


def blank(spec: Spec, *leading: int) -> list[np.ndarray[Any, Any]]:
    return [aligned_empty((*leading, *shape), dtype, np.zeros) for shape, dtype in spec.leaves]


def stacked(items: Sequence[Any], numbers: Sequence[int], spec: Spec, origin: str) -> list[Any]:
    """Each leaf of the items along a new axis. `numbers` are their places, for errors."""
    columns = blank(spec, len(items))
    for row, (item, number) in enumerate(zip(items, numbers, strict=True)):
        try:
            leaves, structure = jax.tree.flatten(_as_arrays(item))
            if structure != spec.structure or not all(map(_fits, leaves, spec.leaves)):
                raise ValueError(
                    f"it is {spec_of(item) or repr(item)!s:.200}, but the first was {spec}. Give "
                    "all one structure, shape and dtype, by padding or converting in host_map."
                )
            for leaf, column in zip(leaves, columns, strict=True):
                copy_checked("it", leaf, column[row, ...])
        except (ValueError, TypeError) as error:
            raise unreadable(f"Element {number:,} of {origin}: {error}", number) from None
    return columns


def has_large_doubles(item: Any) -> bool:
    return any(x.dtype == float and has_large_values(x) for x in jax.tree.leaves(_as_arrays(item)))


def doubles(items: Sequence[Any], spec: Spec) -> dict[str, np.ndarray[Any, Any]]:
    """The leaves that `stacked` makes float32, by name, with all the bits that the items have."""
    rows = [jax.tree.leaves(_as_arrays(item)) for item in items]
    return {
        jax.tree_util.keystr(path): np.stack([row[number] for row in rows])
        for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(spec.tree()))
        if leaf.dtype == np.float32
    }


def require_distinct_rows(culprit: str, first_rows: np.ndarray[Any, Any], size: int) -> None:
    """Refuses a source whose first rows hold ids or timestamps that float32 would merge."""
    with np.errstate(over="ignore"):
        narrow = first_rows.astype(np.float32)
    try:
        require_distinct(culprit, [first_rows], narrow, size)
    except ValueError as error:
        raise unreadable(f"{error} To change them as they are read, use host_map.", 0) from None


def _fits(leaf: np.ndarray[Any, Any], expected: tuple[Any, Any]) -> bool:
    shape, dtype = expected
    if leaf.shape != shape:
        return False
    return leaf.dtype == dtype or (
        is_numeric(leaf.dtype) and is_same_or_wider_kind(dtype, leaf.dtype)
    )


def unreadable(message: str, index: int) -> ReadError:
    error = ReadError(message)
    error.index = int(index)
    return error


def failure(origin: str, number: int, cause: BaseException) -> ReadError:
    message = f"Element {number:,} of {origin}: {type(cause).__name__}: {cause!s:.500}"
    error = unreadable(message, number)
    error.__cause__ = cause
    return error
