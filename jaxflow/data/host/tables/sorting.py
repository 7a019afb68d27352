"""A stable sort of rows by several keys."""

import numpy as np

from jaxflow.data.host.tables.sql import Array

_SAMPLE = 1000


def order(groups: list[Array], time: Array | None) -> Array | None:
    """Sorts by each group column and then by time. None if the rows are in that order already."""
    # Most tables are in time order within each series, and then the groups alone decide.
    result = _by(groups)
    if time is None:
        return result
    steps_back = np.flatnonzero((x := taken(time, result))[1:] < x[:-1])
    pairs = (
        (steps_back, steps_back + 1) if result is None else (result[steps_back + n] for n in (0, 1))
    )
    (before, after), is_within = pairs, np.ones(len(steps_back), bool)
    for codes in groups:
        is_within &= codes[before] == codes[after]
    return _by([*groups, time]) if is_within.any() else result


def taken(values: Array, rows: Array | None) -> Array:
    return values if rows is None else values.take(rows)


def _by(keys: list[Array]) -> Array | None:
    """Sorts by the last key first, since each later sort keeps the order of its ties."""
    result = None
    for key in reversed(keys):
        if result is None and not (key[1:] < key[:-1]).any():
            continue
        for digit in _digits(key):
            step = np.argsort(taken(digit, result), kind="stable")
            result = step if result is None else result.take(step)
    return None if result is None or (result[1:] > result[:-1]).all() else result


def _digits(key: Array) -> list[Array]:
    """An integer key in parts of 16 bits, lowest first. NumPy sorts those in linear time."""
    if key.dtype.kind not in "iu" or key.itemsize <= 2:
        return [key]
    rest = (key - key.min()).view(f"u{key.itemsize}")  # This wraps to the right value.
    unit = np.gcd.reduce(rest[:: len(rest) // _SAMPLE + 1])  # such as the microseconds in a day
    if unit > 1 and np.array_equal((whole := rest // unit) * unit, rest):
        rest = whole
    shifts = range(0, int(rest.max()).bit_length(), 16)
    return [(rest >> shift if shift else rest).astype(np.uint16) for shift in shifts]
