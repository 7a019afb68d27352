"""Finds where time jumps by more than `max_gap`."""

import datetime
import re
from typing import Any, NamedTuple

import numpy as np

from jaxflow.data.core.timeline import Timeline
from jaxflow.data.core.zones import DAY
from jaxflow.data.host.tables.sql import Array
from jaxflow.data.host.tables.times import Times

_PARTS = """SELECT 12 * year(x) + month(x), day(x), (60 * hour(x) + minute(x)) * 60000000
    + microsecond(x) FROM (SELECT try_cast(? AS INTERVAL) AS x)"""


class Gap(NamedTuple):
    """A step in time. Months and days follow the calendar."""

    fixed: Any
    """In microseconds, or in the units of a numeric column."""
    months: int = 0
    days: int = 0

    @property
    def follows_calendar(self) -> bool:
        return bool(self.months or self.days)


def parsed(option: str, step: Any, times: Times) -> Gap:
    gap = None
    if isinstance(step, int | float | np.number) and not isinstance(step, np.timedelta64):
        gap = None if times.is_clock else Gap(step)
    elif not times.is_clock:
        pass
    elif isinstance(step, np.timedelta64) and np.datetime_data(step.dtype)[0] in ("M", "Y"):
        gap = Gap(0, int(step.astype("m8[M]").astype(np.int64)))
    elif isinstance(step, datetime.timedelta | np.timedelta64):
        gap = Gap(np.timedelta64(step, "us").astype(np.int64))
    # M is months to pandas, but minutes or milliseconds to DuckDB.
    elif isinstance(step, str) and not re.search(r"(^|\d)\s*MS?\b", step):
        text = f"1 {step}" if step.isalpha() else step  # as pandas spells it
        months, days, fixed = times.table.connection.execute(
            _PARTS, [re.sub(r"mo$", "mon", text)]
        ).fetchone()
        gap = None if fixed is None else Gap(fixed, months, days)
    if gap is None or not gap.fixed + (28 * gap.months + gap.days) * DAY >= 0:
        numeric = "a number, or date_format= if it holds dates such as 20240131"
        text = "a timedelta, or text such as '90 minutes' or '1 month'"
        example = text if times.is_clock else numeric
        raise ValueError(f"{option} is {step!r}. For this time column, pass {example}.")
    return gap


def jumps(times: Timeline, gap: Gap) -> Array:
    """Whether each step is too long.

    A series may be regular in UTC or on the local clock, so a step must be too long in both.
    """
    time, local = widened(times.instants), times.local
    steps = np.diff(time)
    if not gap.follows_calendar:
        return steps > gap.fixed
    shortest, longest = (gap.fixed + (n * gap.months + gap.days) * DAY for n in (28, 31))
    result = steps > shortest
    # Clocks have changed by as much as a day.
    unsure = np.flatnonzero(result & (steps <= longest + DAY))
    result[unsure] = time[unsure + 1] > _after(time[unsure], gap)
    unsure = unsure[result[unsure]]
    result[unsure] = local(unsure + 1) > _after(local(unsure), gap)
    return result


def widened(time: Array) -> Array:
    """So that a difference does not wrap."""
    return time.astype(np.int64) if time.itemsize < 8 and time.dtype.kind in "biu" else time


def _after(time: Array, gap: Gap) -> Array:
    """The time a gap later. A month after the last day of a month is the last day of the next."""
    if gap.months:
        day, clock = np.divmod(time, DAY)
        month = day.astype("M8[D]").astype("M8[M]")
        first, end, new_first, new_end = (
            (month + np.timedelta64(n, "M")).astype("M8[D]").astype(np.int64)
            for n in (0, 1, gap.months, gap.months + 1)
        )
        same_day = np.minimum(new_first + day - first, new_end - 1)
        time = np.where(day == end - 1, new_end - 1, same_day) * DAY + clock
    return time + gap.days * DAY + gap.fixed
