"""Joins tables, and arranges their rows into series."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxflow.data.host.tables import columns, gaps, labels, numeric, times
from jaxflow.data.host.tables.columns import Columns
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import Array, Table

_BY_FILE = "filename"


class Arrangement(NamedTuple):
    order: Array | None
    """None if the rows are in order already."""
    lengths: Array
    """Of the segments."""
    series: Array
    """The number of the series that each segment is a piece of."""
    times_repeat: bool = False
    """Whether most rows share their time with another, and no group says why."""
    calendar_gaps: bool = False


class Series(NamedTuple):
    columns: dict[str, Array]
    arrangement: Arrangement
    vocabulary: dict[str, labels.Vocabulary]
    left_out: tuple[str, ...]


def arranged(tables: Sequence[Table], options: Options) -> Series:
    group = options.group
    if group and _BY_FILE in group and all(x.name != _BY_FILE for x in tables[0].columns):
        options = dataclasses.replace(options, group=[name for name in group if name != _BY_FILE])
    parts = [columns.read(table, options) for table in tables]
    parts = [part for part in parts if part.size] or parts[:1]  # A file with no rows has no types.
    result = _numbers(parts)
    coded = {name: labels.coded(name, [x.labels[name] for x in parts]) for name in options.labels}
    vocabulary = {}
    for name, given in options.categorical.items():
        result[name], vocabulary[name] = labels.recoded(name, *coded[name], given)
    if not result:
        names = [column.name for column in tables[0].columns]
        raise ValueError(
            f"{tables[0].label} has no numeric column among {names!s:.300}. "
            "Pass categorical= for text, or delimiter= if the cells were not split."
        )
    keys = [
        coded[name][0]
        if name in (options.group or ())
        else np.repeat(np.arange(len(parts)), [part.size for part in parts])
        for name in group or ()
    ]
    arrangement = _one_arrangement(parts, keys, options)
    if arrangement.order is not None:
        result = {name: values[arrangement.order] for name, values in result.items()}
    return Series(result, arrangement, vocabulary, _left_out(parts, options))


def _left_out(parts: list[Columns], options: Options) -> tuple[str, ...]:
    names = dict.fromkeys(column.name for part in parts for column in part.table.columns)
    shared = set.intersection(*(set(part.numbers) for part in parts))
    for part in parts:
        used = (x.column for k, x in part.numbers.items() if k in shared or _has_values(x))
        for column in [*used, *map(part.table.find, options.categorical)]:
            names.pop(column.name, None)
    return tuple(names)


def _has_values(numbers: numeric.Numbers) -> bool:
    return not np.isnan(numbers.values).all()


def _numbers(parts: list[Columns]) -> dict[str, Array]:
    """The numeric columns of all the tables. Where one has no values, the others give its type."""
    result = {}
    for name in dict.fromkeys(name for part in parts for name in part.numbers):
        holders = [part for part in parts if name in part.numbers]
        if len(holders) < len(parts):
            holders = [part for part in holders if _has_values(part.numbers[name])]
        if holders:
            own = [x.numbers.get(name) or _missing(x, name, holders[0]) for x in parts]
            result[name] = numeric.joined(own)
    return result


def _missing(part: Columns, name: str, holder: Columns) -> numeric.Numbers:
    """NaN for a column that is not numeric in this table because it has no values."""
    table = part.table
    for column in table.columns:
        if column.name == name and not table.query([f"count({column.sql})"]).fetchone()[0]:
            values = np.full(part.size, np.nan, np.float32)
            return numeric.Numbers(values, table, column, np.arange(part.size), False)
    raise ValueError(
        f"{table.label} has the numeric columns {list(part.numbers)!s:.400}, without the "
        f"{name!r} of {holder.table.label}. Choose some with columns=."
    )


def _one_arrangement(parts: list[Columns], groups: list[Array], options: Options) -> Arrangement:
    """Dates may fit several readings, such as day first and month first. All must give the same."""
    clocks = [part.times for part in parts if part.times is not None]
    if not clocks:
        order = _order(groups)
        return _segments(order, _changes(groups, order, sum(part.size for part in parts)), None)
    if other := next((x for x in clocks if x.is_clock != clocks[0].is_clock), None):
        raise other.refuse(
            0,
            f"but {clocks[0].table.label} has {'numbers' if other.is_clock else 'dates'} there. "
            "Give the time column one type in every file, or pass date_format=.",
        )
    gap = None if options.max_gap is None else gaps.parsed(options.max_gap, clocks[0])
    first, *others = times.readings(clocks)
    result = _in_time(clocks, first, groups, gap, options)
    for reading in others:
        differing = [n for n, x in enumerate(reading) if not np.array_equal(x, first[n])]
        if differing and not _agree(result, _in_time(clocks, reading, groups, gap, options)):
            part, place = clocks[differing[0]], first[differing[0]] != reading[differing[0]]
            fields, examples = "the day or the month", "'%d/%m/%Y' or '%m/%d/%Y'"
            if part.query.has_short_years:
                fields = "the day, the month or the year"
                examples = "'%d/%m/%y', '%m/%d/%y' or '%y/%m/%d'"
            raise part.refuse(
                place.argmax(),
                f"which could have {fields} first, and that changes the order or the gaps. "
                f"Pass date_format=, as in {examples}.",
            )
    return result


def _agree(one: Arrangement, other: Arrangement) -> bool:
    if one.order is None or other.order is None:
        return one.order is other.order and np.array_equal(one.lengths, other.lengths)
    return np.array_equal(one.order, other.order) and np.array_equal(one.lengths, other.lengths)


def _in_time(
    clocks: list[times.Times],
    reading: list[Array],
    groups: list[Array],
    gap: gaps.Gap | None,
    options: Options,
) -> Arrangement:
    time = reading[0] if len(reading) == 1 else np.concatenate(reading)
    order = _order([*groups, time])
    ordered, jumps = time if order is None else time[order], None
    if gap is not None:
        jumps = gaps.jumps(
            ordered,
            gap,
            lambda at: gaps.local_times(clocks, time, at if order is None else order[at]),
        )
    return _segments(order, _changes(groups, order, len(time)), jumps)._replace(
        times_repeat=options.group is None and _mostly_repeats(ordered),
        calendar_gaps=gap is not None and gap.follows_calendar,
    )


def _order(keys: list[Array]) -> Array | None:
    """Sorts by the first key, then by the next. Ties keep their order."""
    if not any((key[1:] < key[:-1]).any() for key in keys):
        return None
    order = np.lexsort(keys[::-1])
    return None if (order[1:] > order[:-1]).all() else order


def _changes(groups: list[Array], order: Array | None, size: int) -> Array:
    """Whether each row is the first of its series."""
    starts = np.zeros(size, bool)
    starts[:1] = True
    for codes in groups:
        starts[1:] |= np.diff(codes if order is None else codes[order]) != 0
    return starts


def _segments(order: Array | None, starts_series: Array, jumps: Array | None) -> Arrangement:
    starts = np.flatnonzero(starts_series if jumps is None else starts_series | np.r_[False, jumps])
    lengths = np.diff(starts, append=len(starts_series))
    return Arrangement(order, lengths, np.cumsum(starts_series[starts]) - 1)


def _mostly_repeats(ordered: Array) -> bool:
    ties = ordered[1:] == ordered[:-1]
    runs = np.count_nonzero(ties[1:] > ties[:-1]) + ties[:1].sum()
    return bool(2 * (np.count_nonzero(ties) + runs) > len(ordered))
