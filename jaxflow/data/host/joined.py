"""Reads rows from many arrays as if they were one."""

import itertools
from collections.abc import Callable

import numpy as np

from jaxflow.data.core.arrays import copy_checked
from jaxflow.data.core.records import Step
from jaxflow.data.core.rounding import has_large_values
from jaxflow.data.core.spec import Array
from jaxflow.data.host.collating import cache_of

_CACHED_BYTES = 2**18  # NumPy gathers into a copy first, which should stay in the cache.


def windows_of(rows: Array, run: int) -> Array:
    shape = len(rows) - run + 1, run, *rows.shape[1:]
    return np.lib.stride_tricks.as_strided(rows, shape, rows.strides[:1] + rows.strides)


def gather_joined(
    piece: Callable[[int], Array], bounds: Array, starts: Array, result: Array
) -> None:
    """Fills `result[i]` with the rows from `starts[i]` on. Piece `n` starts at `bounds[n]`."""
    run, numbers = result.shape[1], np.searchsorted(bounds, starts, "right") - 1
    within, crosses = starts - bounds[numbers], starts + run > bounds[numbers + 1]
    for place in np.flatnonzero(crosses):
        gather_joined(piece, bounds, starts[place] + np.arange(run), result[place, :, None])
    places = np.flatnonzero(~crosses)
    places = places[np.argsort(numbers[places], kind="stable")]
    edges = [*np.flatnonzero(np.diff(numbers[places], prepend=-1)).tolist(), len(places)]
    own_numbers, targets, offsets = (x.tolist() for x in (numbers[places], places, within[places]))
    for first, end in itertools.pairwise(edges):
        rows = piece(own_numbers[first])
        if end - first < 16:  # Slices are quicker than indexing by an array, for a few.
            for target, offset in zip(targets[first:end], offsets[first:end], strict=True):
                result[target] = rows[offset : offset + run]
        else:
            windows, length = (
                windows_of(rows, run),
                max(_CACHED_BYTES // max(result[0].nbytes, 1), 1),
            )
            for start in range(first, end, length):
                chosen = places[start : min(start + length, end)]
                result[chosen] = windows[within[chosen]]


def narrow_into(result: Array, wide: Array, step: Step) -> None:
    """Raises for what must be looked at one by one: a value that does not fit, or possible ids."""
    if wide is not result:
        copy_checked("it", wide, result)
        is_unchecked = cache_of(step).head is not None
        if (
            is_unchecked
            and wide.dtype.kind == "f"
            and wide.itemsize > 4
            and has_large_values(result)
        ):
            raise ValueError("these could be ids")
