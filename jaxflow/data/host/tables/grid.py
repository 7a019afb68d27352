"""Puts each series on a regular grid of times."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxflow.data.core import zones
from jaxflow.data.core.timeline import Timeline
from jaxflow.data.core.zones import DAY
from jaxflow.data.host.tables import gaps
from jaxflow.data.host.tables.arrangement import Arrangement
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import Array
from jaxflow.data.host.tables.times import Times

MAX_IN_GAP, MAX_IN_TABLE, MAX_GROWTH = 50_000, 10_000_000, 10
"""The rows that a grid may add, unless they are at most `MAX_GROWTH` times those already there."""
_TOLERANCE = 1e-3  # of a step, for times that are floats


class Grid(NamedTuple):
    arrangement: Arrangement
    sources: Array
    """For each row of the grid, the row of the table that it is or that it follows."""
    added: Array
    """The places of the rows that are new."""


class _Fit(NamedTuple):
    """How the rows fit the grid by one clock."""

    steps: Array
    """From each row to the next."""
    is_off: Array
    moved: Callable[[Array, Array], Array]
    """What that clock shows some steps after some rows."""
    is_local: bool = False


def of(rows: Arrangement, clocks: Sequence[Times], options: Options) -> Grid | None:
    """None if no time is missing."""
    times, freq = rows.times, options.freq
    if times is None or not len(times.values):
        return None
    if isinstance(freq, str) and re.fullmatch(r"[\d ]*m", freq):
        raise ValueError(f"freq is {freq!r}, which could be minutes or months. Spell the unit out.")
    step = gaps.parsed("freq", freq, clocks[0])
    if (
        not 0 <= min(step) <= max(step) < np.inf
        or not any(step)
        or (step.months and (step.days or step.fixed))
    ):
        raise ValueError(
            f"freq is {freq!r}. Pass one step above zero, such as '15 minutes' or '3 months'."
        )

    def refuse(row: Any, problem: str) -> ValueError:
        place = row if rows.order is None else rows.order[row]
        for part in clocks:
            if place < len(part.rows):
                break
            place -= len(part.rows)
        return part.refuse(place, problem)

    fit = _best_fit(_fits(times, rows, step), rows, times, freq, refuse)
    missing = np.append(fit.steps - 1, 0)
    missing[rows.starts[1:] - 1] = 0  # A gap that ends a segment stays open.
    _require_modest(missing, rows, times, options, refuse)
    if not (missing := missing.astype(np.int64)).any():
        return None
    sources = np.repeat(np.arange(len(missing)), missing + 1)
    added = np.flatnonzero(sources[1:] == sources[:-1]) + 1
    before = sources[added]
    moved = fit.moved(before, added - np.searchsorted(sources, before))
    lengths = rows.lengths + np.add.reduceat(missing, rows.starts)
    filled = _filled(times.reordered(sources), added, moved, fit.is_local)
    return Grid(rows._replace(lengths=lengths, times=filled), sources, added)


def _fits(times: Timeline, rows: Arrangement, step: gaps.Gap) -> Iterator[_Fit]:
    """A series may be regular in UTC or on the local clock. The likelier comes first."""
    clocks: list[tuple[bool, Callable[[], Array]]] = [(False, lambda: gaps.widened(times.instants))]
    if times.is_zoned:
        clocks.insert(0 if step.follows_calendar else 1, (True, times.local))
    if (zone := times.zone) is not None:  # Where a clock skips midnight, that day starts later.
        clocks.append((True, lambda: times.instants + zones.offsets(times.instants - 1, zone)))
    for is_local, clock in clocks:
        if step.months:
            yield _monthly(clock(), rows, step.months)._replace(is_local=is_local)
        else:
            yield _even(clock(), step.fixed + step.days * DAY)._replace(is_local=is_local)


def _even(time: Array, step: Any) -> _Fit:
    spans = np.diff(time)
    if time.dtype.kind == "f" or step != int(step):
        steps = np.rint(spans / step)
        is_off = ~(np.abs(spans / step - steps) <= _TOLERANCE)
    else:
        steps = spans // (step := int(step))
        is_off = steps * step != spans
    return _Fit(steps, is_off, lambda rows, count: time[rows] + count.astype(time.dtype) * step)


def _monthly(time: Array, rows: Arrangement, step: int) -> _Fit:
    """Each segment keeps to one day of the month, or to the last day where a month is shorter."""

    def first_day(month: Array) -> Array:
        return month.astype("M8[M]").astype("M8[D]").astype(np.int64)

    day, clock = np.divmod(time, DAY)
    days, places = zones.distinct(day)
    months = days.astype("M8[D]").astype("M8[M]").astype(np.int64)
    month, is_last = months[places], (days + 1 == first_day(months + 1))[places]
    of_month = day - first_day(months)[places]
    starts = rows.starts
    usual = np.where(
        np.logical_and.reduceat(is_last, starts), 30, np.maximum.reduceat(of_month, starts)
    ).repeat(rows.lengths)
    differs = (of_month != usual) & ~is_last
    steps, rest = np.divmod(np.diff(month), step)

    def moved(rows: Array, count: Array) -> Array:
        later = month[rows] + count * step
        day = np.minimum(first_day(later) + usual[rows], first_day(later + 1) - 1)
        return day * DAY + clock[rows]

    return _Fit(steps, (rest != 0) | (np.diff(clock) != 0) | (differs[1:] != differs[:-1]), moved)


def _best_fit(
    fits: Iterator[_Fit], rows: Arrangement, times: Timeline, freq: Any, refuse: Any
) -> _Fit:
    faults = []
    for fit in fits:
        is_wrong = fit.is_off | (fit.steps < 1)
        if times.has_nanoseconds:
            is_wrong |= np.diff(times.ticks) % 1000 != 0
        is_wrong[rows.starts[1:] - 1] = False
        if not is_wrong.any():
            return fit
        faults.append(np.flatnonzero(is_wrong))
    row = min(faults, key=len)[0] + 1
    earlier, own = times.at(np.array([row - 1, row]))
    if earlier == own:
        raise refuse(
            row,
            "and another row of its series has the same time, but a grid has one row for each. "
            "Pass group= for the columns that tell series apart, or drop or average such rows.",
        )
    raise refuse(
        row,
        f"which is off the grid: it is no whole number of steps of {freq!r} after {earlier}, the "
        "time before it in its series. Correct or round one of them, or pass a finer freq.",
    )


def _require_modest(
    missing: Array, rows: Arrangement, times: Timeline, options: Options, refuse: Any
) -> None:
    """Counted before anything is allocated."""
    starts, lengths = rows.series_starts, rows.series_lengths
    wide = np.flatnonzero(missing > MAX_IN_GAP) if options.max_gap is None else starts[:0]
    limits = np.maximum(
        MAX_GROWTH * lengths[np.searchsorted(starts, wide, "right") - 1], MAX_IN_GAP
    )
    total, most = missing.sum(dtype=float), max(MAX_GROWTH * len(missing), MAX_IN_TABLE)
    if (is_over := missing[wide] > limits).any():
        row, excess = wide[is_over][0], f"The limit for one gap is {limits[is_over][0]:,}"
    elif total > most:
        row = missing.argmax()
        excess = f"That makes {total:,.0f} for the table, whose limit is {most:,}"
    else:
        return
    series = np.searchsorted(starts, row, "right") - 1
    # The stray time is on the side of the gap that has fewer rows.
    stray, other = (
        (row, row + 1) if 2 * (row + 1 - starts[series]) < lengths[series] else (row + 1, row)
    )
    raise refuse(
        stray,
        f"and freq={options.freq!r} would add {int(missing[row]):,} rows between it and "
        f"{times.at(np.array([other]))[0]}. {excess}. Correct the time if it is mistyped, or pass "
        "max_gap= to leave long gaps open.",
    )


def _filled(times: Timeline, added: Array, moved: Array, is_local: bool) -> Timeline:
    """Each new row has had the time, and so keeps the offset, of the row before it."""
    values = times.values.astype(
        np.result_type(times.values, moved) if moved.dtype.kind == "f" else times.values.dtype
    )
    if values.dtype.kind not in "Mm":
        values[added] = moved
        return dataclasses.replace(times, values=values)
    if is_local and times.zone is not None:
        moved, is_local = zones.instants(moved, times.zone), False
    values[added] += (moved - (times.local(added) if is_local else times.instants[added])).view(
        "m8[us]"
    )
    return dataclasses.replace(times, values=values)
