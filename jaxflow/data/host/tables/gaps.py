"""Finds where time jumps by more than `max_gap`."""

import datetime
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxflow.data.host.tables.sql import Array
from jaxflow.data.host.tables.times import Times

_DAY = 86_400_000_000
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_PARTS = """SELECT 12 * year(x) + month(x), day(x), (60 * hour(x) + minute(x)) * 60000000
    + microsecond(x) FROM (SELECT try_cast(? AS INTERVAL) AS x)"""


class Gap(NamedTuple):
    """The longest step within a segment. Months and days follow the calendar."""

    fixed: Any
    """In microseconds, or in the units of a numeric column."""
    months: int = 0
    days: int = 0

    @property
    def follows_calendar(self) -> bool:
        return bool(self.months or self.days)


def parsed(max_gap: Any, times: Times) -> Gap:
    gap = None
    if isinstance(max_gap, int | float | np.number) and not isinstance(max_gap, np.timedelta64):
        gap = None if times.is_clock else Gap(max_gap)
    elif not times.is_clock:
        pass
    elif isinstance(max_gap, datetime.timedelta | np.timedelta64):
        gap = Gap(np.timedelta64(max_gap, "us").astype(np.int64))
    # M is months to pandas, but minutes or milliseconds to DuckDB.
    elif isinstance(max_gap, str) and not re.search(r"\d\s*MS?\b", max_gap):
        months, days, fixed = times.table.connection.execute(_PARTS, [max_gap]).fetchone()
        gap = None if fixed is None else Gap(fixed, months, days)
    if gap is None or not gap.fixed + (28 * gap.months + gap.days) * _DAY >= 0:
        numeric = "a number, or date_format= if it holds dates such as 20240131"
        text = "a timedelta, or text such as '90 minutes' or '1 month'"
        example = text if times.is_clock else numeric
        raise ValueError(f"max_gap is {max_gap!r}. For this time column, pass {example}.")
    return gap


def jumps(time: Array, gap: Gap, local: Callable[[Array], Array]) -> Array:
    """Whether each step is too long. `local` gives the local times at some places of `time`.

    A series may be regular in UTC or on the local clock, so a step must be too long in both.
    """
    time = time.astype(np.int64) if time.itemsize < 8 and time.dtype.kind == "i" else time
    steps = np.diff(time)
    if not gap.follows_calendar:
        return steps > gap.fixed
    shortest, longest = (gap.fixed + (n * gap.months + gap.days) * _DAY for n in (28, 31))
    result = steps > shortest
    # Clocks have changed by as much as a day.
    unsure = np.flatnonzero(result & (steps <= longest + _DAY))
    result[unsure] = time[unsure + 1] > _after(time[unsure], gap)
    unsure = unsure[result[unsure]]
    result[unsure] = local(unsure + 1) > _after(local(unsure), gap)
    return result


def _after(time: Array, gap: Gap) -> Array:
    """The time a gap later. A month after the last day of a month is the last day of the next."""
    if gap.months:
        day, clock = np.divmod(time, _DAY)
        month = day.astype("M8[D]").astype("M8[M]")
        first, end, new_first, new_end = (
            (month + np.timedelta64(n, "M")).astype("M8[D]").astype(np.int64)
            for n in (0, 1, gap.months, gap.months + 1)
        )
        same_day = np.minimum(new_first + day - first, new_end - 1)
        time = np.where(day == end - 1, new_end - 1, same_day) * _DAY + clock
    return time + gap.days * _DAY + gap.fixed


def local_times(parts: Sequence[Times], time: Array, rows: Array) -> Array:
    """What the clock showed at these rows of the joined tables."""
    result = time[rows]
    starts = np.cumsum([0, *(len(part.rows) for part in parts)])
    owners = np.searchsorted(starts, rows, "right") - 1
    for number, part in enumerate(parts):
        if part.local is not None:
            own = owners == number
            result[own] = part.local[rows[own] - starts[number]]
        elif (zone := part.query.column.zone) is not None:
            own = owners == number
            instants, inverse = np.unique(result[own], return_inverse=True)
            result[own] += np.array([_offset(x, zone) for x in instants.tolist()], int)[inverse]
    return result


def _offset(instant: int, zone: datetime.tzinfo) -> int:
    unit = datetime.timedelta(microseconds=1)
    return ((_EPOCH + instant * unit).astimezone(zone).utcoffset() or 0 * unit) // unit
