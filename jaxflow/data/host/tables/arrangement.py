"""Puts the rows of tables in order, and finds their series and segments."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxflow.data.core.timeline import Timeline
from jaxflow.data.host.tables import gaps, sorting, times
from jaxflow.data.host.tables.columns import Columns
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import Array


class Arrangement(NamedTuple):
    order: Array | None
    """None if the rows are in order already."""
    lengths: Array
    """Of the segments."""
    series: Array
    """The number of the series that each segment is a piece of."""
    times: Timeline | None = None
    """In that order."""
    times_repeat: bool = False
    """Whether most rows share their time with another, and no group says why."""
    calendar_gaps: bool = False

    @property
    def starts(self) -> Array:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def series_starts(self) -> Array:
        return self.starts[np.diff(self.series, prepend=-1) > 0]

    @property
    def series_lengths(self) -> Array:
        return np.diff(self.series_starts, append=self.lengths.sum())


def of(parts: list[Columns], groups: list[Array], options: Options) -> Arrangement:
    """Dates may fit several readings, such as day first and month first. All must give the same."""
    clocks = [part.times for part in parts if part.times is not None]
    if not clocks:
        order = sorting.order(groups, None)
        return _segments(order, _changes(groups, order, sum(part.size for part in parts)), None)
    if other := next((x for x in clocks if x.is_clock != clocks[0].is_clock), None):
        raise other.refuse(
            0,
            f"but {clocks[0].table.label} has {'numbers' if other.is_clock else 'dates'} there. "
            "Give the time column one type in every file, or pass date_format=.",
        )
    has_gaps = options.max_gap is not None and len(clocks[0].rows)  # With no rows it has no type.
    gap = gaps.parsed("max_gap", options.max_gap, clocks[0]) if has_gaps else None
    first, *others = times.readings(clocks)
    result = _in_time(clocks, first, groups, gap, options)
    for reading in others:
        differing = [n for n, x in enumerate(reading) if not np.array_equal(x, first[n])]
        if not differing:
            continue
        part, place = clocks[differing[0]], (first[differing[0]] != reading[differing[0]]).argmax()
        if not _agree(result, _in_time(clocks, reading, groups, gap, options)):
            raise _ambiguous(part, place, ", and that changes the order or the gaps")
        doubt = _ambiguous(part, place, "")
        if options.freq is not None or options.calendar or result.times is None:
            raise doubt
        result = result._replace(times=dataclasses.replace(result.times, doubt=str(doubt)))
    return result


def _ambiguous(part: times.Times, place: np.intp, consequence: str) -> ValueError:
    fields, examples = "the day or the month", "'%d/%m/%Y' or '%m/%d/%Y'"
    if part.query.has_short_years:
        fields = "the day, the month or the year"
        examples = "'%d/%m/%y', '%m/%d/%y' or '%y/%m/%d'"
    return part.refuse(
        place, f"which could have {fields} first{consequence}. Pass date_format=, as in {examples}."
    )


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
    timeline = times.timeline(str(options.time), clocks, reading)
    if (order := sorting.order(groups, timeline.instants)) is not None:
        timeline = timeline.reordered(order)
    jumps = None if gap is None else gaps.jumps(timeline, gap)
    changes = _changes(groups, order, len(timeline.values))
    if timeline.has_nanoseconds and (np.diff(timeline.ticks) < 0)[~changes[1:]].any():
        timeline = dataclasses.replace(timeline, is_exactly_ordered=False)
    return _segments(order, changes, jumps)._replace(
        times=timeline,
        times_repeat=options.group is None and _mostly_repeats(timeline.instants),
        calendar_gaps=gap is not None and gap.follows_calendar,
    )


def _changes(groups: list[Array], order: Array | None, size: int) -> Array:
    """Whether each row is the first of its series."""
    starts = np.zeros(size, bool)
    starts[:1] = True
    for codes in (sorting.taken(codes, order) for codes in groups):
        starts[1:] |= codes[1:] != codes[:-1]
    return starts


def _segments(order: Array | None, starts_series: Array, jumps: Array | None) -> Arrangement:
    starts = np.flatnonzero(starts_series if jumps is None else starts_series | np.r_[False, jumps])
    lengths = np.diff(starts, append=len(starts_series))
    return Arrangement(order, lengths, np.cumsum(starts_series[starts]) - 1)


def _mostly_repeats(ordered: Array) -> bool:
    ties = ordered[1:] == ordered[:-1]
    runs = np.count_nonzero(ties[1:] > ties[:-1]) + ties[:1].sum()
    return bool(2 * (np.count_nonzero(ties) + runs) > len(ordered))
