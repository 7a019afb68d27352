"""Joins tables, and arranges their rows into series."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxflow.data.host.tables import columns, times
from jaxflow.data.host.tables.columns import Array, Columns, Options
from jaxflow.data.host.tables.sql import Table


class Series(NamedTuple):
    columns: dict[str, Array]
    lengths: Array
    vocabulary: dict[str, tuple[Any, ...]]


def arranged(tables: Sequence[Table], options: Options, max_gap: Any, by_file: bool) -> Series:
    parts = [columns.read(table, options) for table in tables]
    for table, part in zip(tables, parts, strict=True):
        if part.numbers.keys() != parts[0].numbers.keys() or part.is_clock != parts[0].is_clock:
            raise ValueError(
                f"{table.label} has the numeric columns {list(part.numbers)}, but "
                f"{tables[0].label} has {list(parts[0].numbers)}. Choose some with columns=."
            )
    result = {name: _joined([part.numbers[name] for part in parts]) for name in parts[0].numbers}
    coded = {name: _coded([part.labels[name] for part in parts]) for name in parts[0].labels}
    vocabulary = {}
    for name, given in options.categorical.items():
        result[name], vocabulary[name] = _recoded(name, *coded[name], given)
    if not result:
        names = [column.name for column in tables[0].columns]
        raise ValueError(
            f"{tables[0].label} has no numeric column among {names!s:.300}. "
            "Pass categorical= for text, or delimiter= if the cells were not split."
        )
    sizes = [len(part.rows) for part in parts]
    groups = np.repeat(np.arange(len(parts)), sizes) if by_file else None
    groups = groups if options.group is None else coded[options.group][0]
    gap = None if max_gap is None else times.in_units(tables[0], max_gap, parts[0].is_clock)
    order, lengths = _one_arrangement(tables, parts, options, groups, gap)
    return Series(
        {k: x if order is None else x[order] for k, x in result.items()}, lengths, vocabulary
    )


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _coded(parts: list[Any]) -> tuple[Array, tuple[Any, ...]]:
    """Codes into the sorted values. A missing value is None, and comes last."""
    values = [None if x == "" or x != x else x for part in parts for x in part.tolist()]
    distinct: set[Any] = set(values)
    vocabulary = (*sorted(distinct - {None}), *[None] * (None in distinct))
    codes = {value: code for code, value in enumerate(vocabulary)}
    return np.fromiter(map(codes.__getitem__, values), np.int32, len(values)), vocabulary


def _recoded(
    name: str, codes: Array, own: tuple[Any, ...], given: Sequence[Any] | None
) -> tuple[Array, tuple[Any, ...]]:
    """The same values as codes into the user's vocabulary, if there is one."""
    if given is None:
        return codes, own
    places = {value: code for code, value in enumerate(given)}
    if unknown := [value for value in own if value not in places]:
        raise ValueError(
            f"column {name!r} holds {unknown!s:.200}, which its vocabulary {tuple(given)!s:.200} "
            "lacks. Add them at the end of it, so that the other codes keep their meaning."
        )
    return np.array([places[value] for value in own], np.int32)[codes], tuple(given)


def _one_arrangement(
    tables: Sequence[Table], parts: list[Columns], options: Options, groups: Array | None, gap: Any
) -> tuple[Array | None, Array]:
    """Dates may fit two readings, day first and month first. Then both must give the same."""
    size = sum(len(part.rows) for part in parts)
    if options.time is None:
        return _arrangement(size, groups, None, None)
    both = [part for part in parts if len(part.times) > 1]
    first, second = (_joined([part.times[which] for part in parts]) for which in (0, -1))
    order, lengths = _arrangement(size, groups, first, gap)
    if both:
        other_order, other_lengths = _arrangement(size, groups, second, gap)
        if not (np.array_equal(order, other_order) and np.array_equal(lengths, other_lengths)):  # type: ignore[arg-type]
            table, part = next((t, p) for t, p in zip(tables, parts, strict=True) if p is both[0])
            raise table.refuse(
                columns.find(table, options.time),
                part.rows[np.argmax(part.times[0] != part.times[1])],
                "which could have the day or the month first, and that changes the order or the "
                "gaps. Pass date_format=, as in '%d/%m/%Y' or '%m/%d/%Y'.",
            )
    return order, lengths


def _arrangement(
    size: int, groups: Array | None, time: Array | None, gap: Any
) -> tuple[Array | None, Array]:
    """The order of the rows, or None if they have it, and the lengths of the series."""
    keys, order = [key for key in (time, groups) if key is not None], None
    if any((key[1:] < key[:-1]).any() for key in keys):
        order = np.lexsort(keys)
        order = None if (order[1:] > order[:-1]).all() else order
    cuts = np.zeros(max(size - 1, 0), bool)
    if groups is not None:
        cuts |= np.diff(groups if order is None else groups[order]) != 0
    if time is not None and gap is not None:
        time = time.astype(np.int64) if time.itemsize < 8 and time.dtype.kind == "i" else time
        cuts |= np.diff(time if order is None else time[order]) > gap
    return order, np.diff([0, *(np.flatnonzero(cuts) + 1), size])
