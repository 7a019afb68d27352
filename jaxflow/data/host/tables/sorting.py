"""A stable sort of rows by several keys."""

import numpy as np

from jaxflow.data.host.tables.sql import Array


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
        for digit in _digits(key):
            if ((digit := taken(digit, result))[1:] < digit[:-1]).any():
                result = _stable(digit) if result is None else result.take(_stable(digit))
    return None if result is None or (result[1:] > result[:-1]).all() else result


def _digits(key: Array) -> list[Array]:
    """An integer key in parts that leave room for a row's number in 64 bits, lowest first."""
    if key.dtype.kind not in "iu" or not len(key):
        return [key]
    room, digits = 64 - len(key).bit_length(), key.astype(np.uint64)
    digits -= np.uint64(int(key.min()) % 2**64)
    if not int(key.max()) - int(key.min()) >> room:
        return [digits]
    return [digits & np.uint64(2**room - 1), digits >> np.uint64(room)]


def _stable(digit: Array) -> Array:
    """NumPy sorts values many times as fast as it finds their order, so each carries its row."""
    if digit.dtype != np.uint64:
        return np.argsort(digit, kind="stable")
    bits = len(digit).bit_length()
    packed = digit << np.uint64(bits)
    packed |= np.arange(len(digit), dtype=np.uint64)
    packed.sort()
    packed &= np.uint64(2**bits - 1)
    return packed.view(np.int64)
