"""The time of every row of a table, which stays on the host."""

import contextlib
import dataclasses
import datetime
import numbers
import re
from typing import Any

import numpy as np

from jaxflow.data.core import zones
from jaxflow.data.core.spec import Array

_DIGITS_BEYOND_MICROSECONDS = re.compile(r":\d\d[.,]\d{6}(\d{1,3})")


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    name: str
    values: Array
    """Numbers, timedelta64 or datetime64. With a zone or offsets, they are in UTC."""
    zone: datetime.tzinfo | None = None
    offsets: Array | None = None
    """For text with offsets, that of each row in seconds."""
    doubt: str | None = None
    """Why the dates are unknown, if a file leaves them open and only their order is certain."""
    is_exactly_ordered: bool = True
    """Rows are sorted to the microsecond, and within one they keep the table's order."""

    @property
    def is_zoned(self) -> bool:
        return self.zone is not None or self.offsets is not None

    def require_certain(self, verb: str) -> None:
        if self.doubt is not None:
            raise ValueError(f"{verb}: {self.doubt}")

    def at(self, rows: Array) -> Array:
        """NumPy has no zones, so times that have one are `datetime` objects."""
        values = self.values[rows]
        if not self.is_zoned:
            return values
        result = np.empty(len(values), object)
        if self.offsets is None:
            result[:] = _in_zone(values, self.zone)
            return result
        for seconds in np.unique(own := self.offsets[rows]).tolist():
            zone = datetime.timezone(datetime.timedelta(seconds=seconds))
            result[own == seconds] = _in_zone(values[own == seconds], zone)
        return result

    @property
    def has_nanoseconds(self) -> bool:
        return self.values.dtype.kind in "Mm" and self._tick == 1

    @property
    def instants(self) -> Array:
        """In microseconds, or the numbers themselves."""
        return self.ticks // 1000 if self.has_nanoseconds else self.ticks

    def local(self, rows: Any = slice(None)) -> Array:
        """What the clock showed at those rows, in microseconds."""
        instants = self.instants[rows]
        if self.offsets is not None:
            return instants + self.offsets[rows] * np.int64(zones.SECOND)
        return instants if self.zone is None else instants + zones.offsets(instants, self.zone)

    def reordered(self, rows: Array) -> "Timeline":
        offsets = None if self.offsets is None else self.offsets[rows]
        return dataclasses.replace(self, values=self.values[rows], offsets=offsets)

    def threshold(self, verb: str, time: Any) -> Any:
        """A user's time, as a number to compare `ticks` with."""
        self.require_certain(verb)
        is_number = isinstance(time, numbers.Real) and not isinstance(time, bool | np.timedelta64)
        kind, nanoseconds = self.values.dtype.kind, None
        if kind not in "Mm" and is_number and time == time:
            return time.item() if isinstance(time, np.generic) else time
        if kind == "M" and not is_number and (moment := _moment(time)) is not None:
            nanoseconds = self._instant(verb, *moment)
        if kind == "m" and isinstance(time, datetime.timedelta | np.timedelta64):
            nanoseconds = int(np.timedelta64(time, "ns").astype(np.int64))
        if nanoseconds is None:
            usage = {"M": "a date or datetime, or text such as '2024-03-31'", "m": "a timedelta"}
            raise ValueError(
                f"{verb}: {time!r:.100} is no time of column {self.name!r}. "
                f"Pass {usage.get(kind, 'a number')}."
            )
        if nanoseconds % 1000 and not self.is_exactly_ordered:
            raise ValueError(
                f"{verb}: {time} is within a microsecond, and some rows of one microsecond are out "
                f"of order. Sort the table by {self.name!r} first, or pass a whole microsecond."
            )
        return -(-nanoseconds // self._tick)

    @property
    def ticks(self) -> Array:
        return self.values.view(np.int64) if self.values.dtype.kind in "Mm" else self.values

    @property
    def _tick(self) -> int:
        """In nanoseconds."""
        return 1 if np.datetime_data(self.values.dtype)[0] == "ns" else 1000

    def _instant(self, verb: str, moment: datetime.datetime, nanoseconds: int) -> int:
        """In nanoseconds. A time with no zone is on the column's own clock."""
        if moment.tzinfo is not None and not self.is_zoned:
            raise ValueError(
                f"{verb}: {moment} has a time zone, but column {self.name!r} has none. "
                "Leave it out."
            )
        aware = moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)
        time = (aware - zones.EPOCH) // zones.MICROSECOND
        if moment.tzinfo is None and self.zone is not None:
            time = int(zones.instants(np.array([time]), self.zone)[0])
        elif moment.tzinfo is None and self.offsets is not None and len(self.offsets):
            # The offset is that of the first row at which the clock had reached this time.
            instants, has_come = self.instants, self.local() >= time
            row = (
                np.where(has_come, instants, 2**62).argmin()
                if has_come.any()
                else instants.argmax()
            )
            time -= int(self.offsets[row]) * zones.SECOND
        return time * 1000 + nanoseconds


def _moment(time: Any) -> tuple[datetime.datetime, int] | None:
    """With the nanoseconds that a `datetime` cannot hold."""
    time = getattr(time, "start_time", time)  # a pandas period
    if isinstance(time, datetime.date | np.datetime64):
        time = str(time) if isinstance(time, np.datetime64) else time.isoformat()
    if not isinstance(time, str):
        return None
    text = time.strip()
    text += "-01" * (2 - text.count("-")) if re.fullmatch(r"\d{4}(-\d\d)?", text) else ""
    digits = _DIGITS_BEYOND_MICROSECONDS.search(text)
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text), int(digits[1].ljust(3, "0")) if digits else 0
    return None


def _in_zone(values: Array, zone: Any) -> Array:
    distinct, places = np.unique(values, return_inverse=True)
    if distinct.dtype == "M8[ns]":
        import pandas  # Python's own datetime stops at microseconds.

        return np.asarray(pandas.DatetimeIndex(distinct, tz="UTC").tz_convert(zone), object)[places]
    moments = [x.replace(tzinfo=datetime.UTC).astimezone(zone) for x in distinct.tolist()]
    return np.array(moments, object)[places]
