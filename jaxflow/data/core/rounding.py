"""Tells ids and timestamps, which float32 would merge, from measurements, which it only rounds.

Two values *merge* if they differ and become the same float32. Measurements merge by chance, and
the more of them there are, the more often. A column is refused if its large values merge more
often than chance explains.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxflow.data.core.spec import Array

LARGE = 2.0**20  # Below this, float32 is within 1/32 of every value.
# Chance is that of values spread over this many float32s, which is about a fifth of their size.
# Fractions in no order are seldom ids or times, so they may lie within about a hundredth.
_SPREAD, _SPREAD_OF_FRACTIONS = 2**21, 2**17
_SIGNIFICANCE = 1e-3
_SAMPLE_ROWS, _MIN_SAMPLE, _MAX_COLUMNS = 2**14, 2**9, 256
_CACHED = 2**17  # A block of this many values is still in the cache for a second pass.


def require_distinct(
    culprit: str, pieces: Sequence[Array], narrow: Array, rows: int | None = None
) -> None:
    """Refuses ids and timestamps that narrowing has merged.

    Args:
        culprit: How the message names the array.
        pieces: The values as they were given, to be joined along axis 0.
        narrow: The same values, joined, as the device will hold them.
        rows: The length of the whole array, if these are only its first rows.
    """
    is_wide = any(x.dtype.kind == "f" and x.dtype.itemsize > 4 for x in pieces)
    if narrow.dtype != np.float32 or not is_wide or not has_large_values(narrow):
        return
    shape, narrow = narrow.shape[1:], narrow.reshape(len(narrow), -1)
    columns = _large_columns(narrow)
    for column in columns:
        place = tuple(map(int, np.unravel_index(column, shape)))
        parts = [np.moveaxis(piece, 0, -1)[place] for piece in pieces]
        wide = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if pair := _merged_pair(wide, narrow[:, column], rows or len(wide), len(columns)):
            where = f" in column {place[0] if len(place) == 1 else place}" if place else ""
            raise ValueError(
                f"{culprit} holds {pair[0]!r} and {pair[1]!r}{where}, which look like ids or "
                "timestamps, and float32 would merge them. Subtract an offset, make them integers "
                "or leave them out. Call .astype('float32') on them if they may be rounded, or "
                "keep 64 bits with jax.config.update('jax_enable_x64', True)."
            )


def has_large_values(values: Array) -> bool:
    flat = values.reshape(-1)
    blocks = (flat[start : start + _CACHED] for start in range(0, len(flat), _CACHED))
    return any(np.fmax.reduce(x) >= LARGE or np.fmin.reduce(x) <= -LARGE for x in blocks)


def _large_columns(matrix: Array) -> Array:
    """Those with a large value; of very many, an even sample."""
    count, width = matrix.shape
    if width == 1:
        return np.zeros(1, int)
    # NumPy reduces short rows slowly, so several are laid end to end.
    fold = max(min(1024 // width, count), 1)
    whole = count - count % fold
    folded = matrix[:whole].reshape(-1, fold * width)
    extremes = (f.reduce(folded).reshape(fold, width) for f in (np.fmax, np.fmin))
    found = np.flatnonzero((np.abs(np.concatenate([*extremes, matrix[whole:]])) >= LARGE).any(0))
    return found[:: math.ceil(len(found) / _MAX_COLUMNS)]


def _merged_pair(wide: Array, narrow: Array, rows: int, columns: int) -> list[float]:
    """Two values that merge, if the column has more such than chance explains."""
    # Sampling by the rounded value keeps together the values that merge, in any order of rows.
    for step in dict.fromkeys([max(len(wide) // _SAMPLE_ROWS, 1), 1]):
        sample = wide
        if step > 1:
            hashes = narrow.view(np.uint32) * np.uint32(2654435761)
            sample = wide[np.flatnonzero(hashes < 2**32 // step)]
        sample = sample[(np.abs(sample) >= LARGE) & np.isfinite(sample)]
        lowest, highest = _extremes_by_float32(sample)
        if len(lowest) >= _MIN_SAMPLE:
            break
    # The last bits of a float64 differ with the order of arithmetic, which is no difference.
    merged = np.flatnonzero(highest - lowest > np.minimum(np.abs(lowest) * 2.0**-49, 0.5))
    if not merged.size:
        return []
    spread = _SPREAD if _is_whole_or_ordered(sample) else _SPREAD_OF_FRACTIONS
    expected = len(lowest) ** 2 * step * (rows / len(wide)) / (2 * spread)
    # In a very long column chance explains anything, except that nearly all rounding merges.
    rounded = np.count_nonzero((lowest != highest) | (lowest != lowest.astype(np.float32)))
    is_saturated = merged.size >= max(0.9 * rounded, 100)
    if is_saturated or _poisson_tail(merged.size, expected) * columns < _SIGNIFICANCE:
        return [float(lowest[merged[0]]), float(highest[merged[0]])]
    return []


def _extremes_by_float32(values: Array) -> tuple[Array, Array]:
    """For each float32 that values round to, the lowest and the highest of them."""
    values = np.sort(values)
    narrow = values.astype(np.float32)
    edges = np.ones(len(values) + 1, bool)
    edges[1:-1] = narrow[1:] != narrow[:-1]
    return values[edges[:-1]], values[edges[1:]]


def _is_whole_or_ordered(values: Array) -> bool:
    """A table of several series steps back once for each, which still counts as in order."""
    steps = np.sign(np.diff(values))
    return bool((np.floor(values) == values).all() or abs(steps.sum()) > 0.8 * abs(steps).sum())


def _poisson_tail(count: int, mean: float) -> float:
    """Chernoff's bound on the chance of `count` events or more."""
    return math.exp(count - mean - count * math.log(count / mean)) if count > mean else 1.0
