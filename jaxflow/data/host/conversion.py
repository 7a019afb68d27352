"""Where Python objects become arrays, whatever their source and whatever is made of them.

`store` judges every value on its way into a block: none may lie under a NumPy mask, and none may
change, except that float64 is rounded to float32 while x64 is off. Stacking or joining several
values first is only a short cut, taken where it cannot alter any of them. So what becomes of a
value never depends on its neighbours.

Ids and timestamps that such rounding would merge show only among many values. `merged_ids` looks
for them at the start of the data.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import is_same_or_wider_kind
from jaxflow.data.core.arrays import copy_checked, is_numeric
from jaxflow.data.core.faults import unreadable
from jaxflow.data.core.rounding import has_large_values, require_distinct
from jaxflow.data.core.spec import Array, Element, Spec
from jaxflow.errors import ReadError

DType = np.dtype[Any]

# How much of the start is searched for ids. Searching each block instead would make a refusal
# depend on the order of reading.
HEAD_BYTES, HEAD_ITEMS = 2**22, 256
SMALL_BYTES = 2**13
"""For items up to this size, stacking first and copying again beats a loop."""
_LEAF = jax.tree.structure(0)


# From objects to arrays of their own types


def as_array(value: Any) -> Array:
    """As `np.asarray`, but a mask is kept for `store` to see, also from within a list."""
    if isinstance(value, np.ma.MaskedArray):
        return value
    array = np.asarray(value)
    if not isinstance(value, list | tuple):
        return array
    if array.ndim > 1 and set(map(type, value)) == {np.ndarray}:
        return array  # Plain rows hold no mask, so their values need no search.
    # A masked number becomes NaN or, if it is a bool, its hidden value. Without either, the
    # numbers themselves need not be looked at, which in a list of tokens would be slow.
    is_suspect = array.dtype == bool or (array.dtype.kind in "fc" and np.isnan(array).any())
    if _holds_a_mask(value, array.ndim if is_suspect else array.ndim - 1):
        return np.ma.stack([as_array(part) for part in value])
    return array


def _holds_a_mask(parts: Sequence[Any], levels: int) -> bool:
    if levels < 1:
        return False
    kinds = set(map(type, parts))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return True
    if levels == 1 or not any(issubclass(kind, list | tuple) for kind in kinds):
        return False
    return any(_holds_a_mask(x, levels - 1) for x in parts if isinstance(x, list | tuple))


def as_arrays(item: Any) -> Element:
    """A list counts as an array here, since that is how most sources hand out numbers."""
    return jax.tree.map(as_array, item, is_leaf=lambda part: isinstance(part, list))


def device_dtype(dtype: DType) -> DType:
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))


def spec_of(item: Any) -> Spec | None:
    """None if the item holds text, bytes or anything else that is not numbers."""
    try:
        leaves, structure = jax.tree.flatten(as_arrays(item))
    except (ValueError, TypeError):  # ragged lists
        return None
    if not leaves or not all(is_numeric(leaf.dtype) for leaf in leaves):
        return None
    return Spec(structure, tuple((leaf.shape, device_dtype(leaf.dtype)) for leaf in leaves))


# The judge


def unmasked(culprit: str, array: Array) -> Array:
    if type(array) is np.ndarray:
        return array
    if np.ma.is_masked(array):
        raise ValueError(
            f"{culprit} has values under a NumPy mask, which would be read as data. Call its "
            ".filled(...) in host_map, and return the mask as a field if the model needs it."
        )
    return np.asarray(array)


@functools.cache
def is_suited(dtype: DType, given: DType) -> bool:
    """Whether values of the `given` type may go into an array of `dtype`, if they fit."""
    return given == dtype or (is_numeric(given) and is_same_or_wider_kind(dtype, given))


@functools.cache
def always_fits(dtype: DType, given: DType) -> bool:
    """NumPy also calls it safe to cast int64 to float64, which rounds."""
    rounds = given.kind in "iu" and dtype.kind in "fc" and given.itemsize == 8
    return bool(np.can_cast(given, dtype)) and not rounds


def store(culprit: str, source: Array, target: Array) -> None:
    """Copies the values, or raises a ValueError that names the first that would change."""
    source = unmasked(culprit, source)
    if always_fits(target.dtype, source.dtype):
        target[...] = source
        return
    own = device_dtype(source.dtype)
    if source.dtype.kind in "biu" or always_fits(target.dtype, own):
        copy_checked(culprit, source, target)
        return
    # The target has the type of the first element, which was a narrower float than this.
    values = np.empty(source.shape, own)
    copy_checked(culprit, source, values)
    with np.errstate(over="ignore"):
        target[...] = values
    if (changed := values[(target.astype(own) != values) & ~np.isnan(values)]).size:
        raise ValueError(
            f"{culprit} holds {changed[0]!s}, which the first element's {target.dtype} would "
            "round. Give all one dtype, by converting in host_map."
        )


# Whole items, and many at once


def write(item: Any, spec: Spec, columns: list[Array], row: int) -> str | None:
    """Writes one item into `columns`, or says why it cannot."""
    try:
        leaves, structure = jax.tree.flatten(as_arrays(item))
        if structure != spec.structure or not all(map(_fits, leaves, spec.leaves)):
            raise ValueError(
                f"is {spec_of(item) or repr(item)!s:.200}, but the first was {spec}. Give "
                "all one structure, shape and dtype, by padding or converting in host_map."
            )
        for leaf, column in zip(leaves, columns, strict=True):
            store("", leaf, column[row, ...])
    except Exception as error:
        return str(error).strip()
    return None


def _fits(array: Array, expected: tuple[tuple[int, ...], DType]) -> bool:
    shape, dtype = expected
    return array.shape == shape and is_suited(dtype, array.dtype)


def stacked_at_once(items: list[Any], spec: Spec, columns: list[Array]) -> bool:
    """Writes small items into `columns`, unless anything about them needs a closer look."""
    if len(items) < 2:
        return False
    try:
        flatten = spec.structure.flatten_up_to
        parts = [items] if spec.structure == _LEAF else zip(*map(flatten, items), strict=True)
        for part, column in zip(parts, columns, strict=True):
            if _joined_as_they_are(part, column):
                continue
            values = as_array(part)
            if not _fits(values, (column.shape, column.dtype)) or _may_hide_ids(values, column):
                return False
            store("it", values, column)
    except Exception:
        return False
    return True


def _joined_as_they_are(items: Sequence[Any], column: Array) -> bool:
    """Writes plain arrays that have just the column's type, with no copy on the way."""
    first = items[0]
    if type(first) is not np.ndarray or first.dtype != column.dtype or column.ndim < 2:
        return False
    if set(map(type, items)) != {np.ndarray} or set(map(len, items)) != {column.shape[1]}:
        return False
    try:
        np.concatenate(items, out=column.reshape(-1, *column.shape[2:]), casting="no")
    except TypeError:
        return False
    return True


def _may_hide_ids(stacked: Array, column: Array) -> bool:
    """Stacking makes 64-bit floats of any integers that stand among floats."""
    if stacked.dtype not in (np.float64, np.complex128):
        return False
    if stacked.dtype == column.dtype:
        return bool((np.abs(stacked) >= 2**53).any())
    return has_large_values(np.abs(stacked))


# Ids and timestamps


def has_large_doubles(array: Array) -> bool:
    return array.dtype.kind == "f" and array.dtype.itemsize > 4 and has_large_values(array)


def merged_ids(culprit: str, row: Spec, fields: Sequence[Array], size: int) -> ReadError | None:
    """The error, if float32 would merge ids among the first rows of `size`."""
    for (path, leaf), values in zip(jax.tree.leaves_with_path(row.tree()), fields, strict=True):
        if leaf.dtype != np.float32 or not len(values):
            continue
        name = f"{culprit}, in {jax.tree_util.keystr(path)}," if path else culprit
        with np.errstate(over="ignore"):
            narrow = values.astype(np.float32)
        try:
            require_distinct(name, [values], narrow, size)
        except ValueError as error:
            return unreadable(f"{error} To change them as they are read, use host_map.", 0)
    return None


class IdSearch:
    """Looks for ids in data that can be seen only as it comes, until it has seen enough."""

    def __init__(self) -> None:
        self.is_done = False
        self._items: list[Sequence[Array]] = []
        self._nbytes = 0

    def is_open(self, row: Spec) -> bool:
        """Whether such rows have a field to search, and the search goes on."""
        return not self.is_done and any(dtype == np.float32 for _, dtype in row.leaves)

    def is_due(self, row: Spec, fields: Sequence[Array]) -> bool:
        """Whether these rows could hold ids that nobody has looked for."""
        if self.is_done:
            return False
        pairs = zip(row.leaves, fields, strict=True)
        return any(dtype == np.float32 and has_large_doubles(x) for (_, dtype), x in pairs)

    def add(self, culprit: str, row: Spec, fields: Sequence[Array]) -> ReadError | None:
        """Takes one item's rows. It looks each time that the number of items has doubled."""
        self._items.append(fields)
        self._nbytes += len(fields[0]) * row.nbytes
        items = self._items.copy()  # Other threads may be adding.
        is_enough = len(items) >= HEAD_ITEMS or (self._nbytes >= HEAD_BYTES and len(items) > 1)
        if len(items).bit_count() > 1 and not is_enough:
            return None
        joined = [np.concatenate(field) for field in zip(*items, strict=True)]
        error = merged_ids(culprit, row, joined, len(joined[0]))
        if error or is_enough:
            self._items, self._nbytes, self.is_done = [], 0, error is None
        return error
