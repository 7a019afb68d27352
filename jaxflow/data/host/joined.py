"""Reads rows from many arrays as if they were one."""

from collections.abc import Callable

import numpy as np

from jaxflow.data.core.budget import block_length
from jaxflow.data.core.spec import Array
from jaxflow.data.host import conversion
from jaxflow.data.host.steps import Step

_MANY = 24  # For fewer rows of a piece, slices are quicker than indexing by an array.
_LONG_BYTES = 2**13  # Copying this much once more takes longer than making a slice of it.
_CACHED_BYTES = 2**18  # NumPy gathers into a copy first, which should stay in the cache.


def windows_of(rows: Array, run: int) -> Array:
    shape = len(rows) - run + 1, run, *rows.shape[1:]
    return np.lib.stride_tricks.as_strided(rows, shape, rows.strides[:1] + rows.strides)


def gather_joined(
    piece: Callable[[int], Array], bounds: Array, starts: Array, result: Array
) -> None:
    """Fills `result[i]` with the rows from `starts[i]` on. Piece `n` starts at `bounds[n]`."""
    if len(bounds) == 2:
        return _gather(piece(0), starts, result, None)
    run, numbers = result.shape[1], np.searchsorted(bounds, starts, "right") - 1
    within, crosses = starts - bounds[numbers], starts + run > bounds[numbers + 1]
    counts = np.bincount(numbers[~crosses], minlength=len(bounds))
    pieces = {number: piece(number) for number in np.flatnonzero(counts).tolist()}
    is_one_of_many = ~crosses & (counts[numbers] >= _MANY)

    singles = np.flatnonzero(~crosses & ~is_one_of_many)
    entries = zip(
        singles.tolist(), numbers[singles].tolist(), within[singles].tolist(), strict=True
    )
    for place, number, offset in entries:
        result[place] = pieces[number][offset : offset + run]

    places = np.flatnonzero(is_one_of_many)
    places = places[np.argsort(numbers[places])]
    for own in (
        np.split(places, np.flatnonzero(np.diff(numbers[places])) + 1) if places.size else ()
    ):
        _gather(pieces[int(numbers[own[0]])], within[own], result, own)

    for place in np.flatnonzero(crosses).tolist():
        number, offset, filled = int(numbers[place]), int(within[place]), 0
        while filled < run:
            if number not in pieces:
                pieces[number] = piece(number)
            rows = pieces[number][offset : offset + run - filled]
            result[place, filled : filled + len(rows)] = rows
            number, offset, filled = number + 1, 0, filled + len(rows)


def _gather(rows: Array, starts: Array, result: Array, places: Array | None) -> None:
    is_plain = rows.flags.c_contiguous and rows.flags.aligned and rows.dtype == result.dtype
    if places is None and result.shape[1] == 1 and is_plain:
        rows.take(starts[:, None], 0, result, mode="clip")
        return
    run = result.shape[1]
    is_long = result.flags.c_contiguous and result[:1].nbytes >= _LONG_BYTES
    if places is None and is_plain and is_long:
        slices = [rows[start : start + run] for start in starts.tolist()]
        np.concatenate(slices, out=result.reshape(-1, *result.shape[2:]))
        return
    windows = windows_of(rows, run)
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
