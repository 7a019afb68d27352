"""Calendar features of a table's times."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxflow.data.core import zones
from jaxflow.data.core.timeline import Timeline
from jaxflow.data.host.tables.sql import Array


def _within(days: Array, unit: str, whole: str) -> Array:
    """Counted from 1."""
    dates = days.astype("M8[D]")
    return (dates.astype(f"M8[{unit}]") - dates.astype(f"M8[{whole}]")).astype(np.int64) + 1


_OF_DAYS: dict[str, Callable[[Array], Array]] = {
    "year": lambda days: days.astype("M8[D]").astype("M8[Y]").astype(np.int64) + 1970,
    "month": lambda days: _within(days, "M", "Y"),
    "day": lambda days: _within(days, "D", "M"),
    "weekday": lambda days: (days + 3) % 7,  # 1970 began on a Thursday.
    "dayofyear": lambda days: _within(days, "D", "Y"),
}
_OF_CLOCKS = {"hour": (3600 * zones.SECOND, 24), "minute": (60 * zones.SECOND, 60)}
FEATURES = [*_OF_DAYS, *_OF_CLOCKS]


def columns(times: Timeline, names: Sequence[str]) -> dict[str, Array]:
    if not len(times.values):
        return dict.fromkeys(names, np.zeros(0, np.int32))
    if times.values.dtype.kind != "M":
        raise ValueError(
            f"calendar needs dates, but column {times.name!r} holds {times.values.dtype}. Pass "
            "date_format= if they spell dates, as in '%Y%m%d' for 20240131."
        )
    local, result = times.local(), {}
    if any(name in _OF_DAYS for name in names):
        days, places = zones.distinct(local // zones.DAY)
    for name in names:
        if name in _OF_DAYS:
            result[name] = _OF_DAYS[name](days).astype(np.int32)[places]
        else:
            unit, count = _OF_CLOCKS[name]
            result[name] = (local // unit % count).astype(np.int32)
    return result
