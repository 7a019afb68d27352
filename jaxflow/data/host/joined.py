"""Reads rows from many arrays as if they were one."""

import functools
from collections.abc import Callable

import numpy as np

from jaxflow.data.core.budget import block_length
from jaxflow.data.core.spec import Array
from jaxflow.data.host import conversion
from jaxflow.data.host.steps import Step

_MANY = 24  # For fewer rows of a piece, slices are quicker than indexing by an array.
_CACHED_BYTES = 2**18  # NumPy gathers into a copy first, which should stay in the cache.


def windows_of(rows: Array, run: int) -> Array:
    shape = len(rows) - run + 1, run, *rows.shape[1:]
    return np.lib.stride_tricks.as_strided(rows, shape, rows.strides[:1] + rows.strides)


def gather_joined(
    piece: Callable[[int], Array], bounds: Array, starts: Array, result: Array
) -> None:
    """Fills `result[i]` with the rows from `starts[i]` on. Piece `n` starts at `bounds[n]`."""
    run, piece = result.shape[1], functools.cache(piece)
    if len(bounds) == 2:
        return _gather(piece(0), starts, result, None)
    numbers = np.searchsorted(bounds, starts, "right") - 1
    within, crosses = starts - bounds[numbers], starts + run > bounds[numbers + 1]
    for place in np.flatnonzero(crosses).tolist():
        number, offset, filled = int(numbers[place]), int(within[place]), 0
        while filled < run:
            rows = piece(number)[offset : offset + run - filled]
            result[place, filled : filled + len(rows)] = rows
            number, offset, filled = number + 1, 0, filled + len(rows)
    places = np.flatnonzero(~crosses)
    places = places[np.argsort(numbers[places])]
    numbers, within = numbers[places], within[places]
    edges = np.flatnonzero(np.diff(numbers, prepend=-1))
    targets, offsets = places.tolist(), within.tolist()
    for number, first, end in zip(
        numbers[edges].tolist(), edges.tolist(), [*edges[1:].tolist(), len(places)], strict=False
    ):
        rows = piece(number)
        if end - first >= _MANY:
            _gather(rows, within[first:end], result, places[first:end])
        else:
            for target, offset in zip(targets[first:end], offsets[first:end], strict=True):
                result[target] = rows[offset : offset + run]


def _gather(rows: Array, starts: Array, result: Array, places: Array | None) -> None:
    is_plain = rows.flags.c_contiguous and rows.flags.aligned and rows.dtype == result.dtype
    if places is None and result.shape[1] == 1 and is_plain:
        rows.take(starts[:, None], 0, result, mode="clip")
        return
    windows = windows_of(rows, result.shape[1])
    length = block_length(_CACHED_BYTES, result[0].nbytes, len(starts))
    for first in range(0, len(starts), length):
        part = slice(first, first + length)
        result[part if places is None else places[part]] = windows[starts[part]]


def narrow_into(result: Array, wide: Array, step: Step) -> None:
    """Raises for what must be looked at one by one: a value that does not fit, or possible ids."""
    if wide is result:
        return
    conversion.store("it", wide, result)
    if not step.id_search.is_done and conversion.has_large_doubles(wide):
        raise ValueError("these could be ids")
