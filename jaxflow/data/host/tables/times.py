"""Reads a time column as numbers that sort."""

import datetime
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxflow.data.core import zones
from jaxflow.data.core.timeline import Timeline
from jaxflow.data.host.tables import numeric
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.rows import SKIP
from jaxflow.data.host.tables.sql import CELL, Array, Column, Table

_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", "T%H:%M:%S"]
_YEARS = "%y", "%Y"  # In this order, since %Y would take 24 for the year 24.


def _formats(dates: Iterable[str]) -> list[str]:
    return [date + clock for date, clock in itertools.product(dates, _CLOCKS)]


def _numeric(first: str, second: str) -> list[str]:
    return _formats(mark.join([first, second, year]) for mark in "/.-" for year in _YEARS)


_WORDY = [
    *(f"%d{mark}{month}{mark}{year}" for mark in " -" for month in ("%b", "%B") for year in _YEARS),
    *(f"{month} %d{comma} %Y" for month in ("%b", "%B") for comma in (",", "")),
]
_PLAIN = [
    "%Y-%m",
    "%Y/%m",
    "%b %Y",
    "%B %Y",
    *_formats(["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", *_WORDY]),
]
_ORDERS = {
    "day_first": _numeric("%d", "%m"),
    "month_first": _numeric("%m", "%d"),
    "year_first": _formats(mark.join(["%y", "%m", "%d"]) for mark in "/.-"),
}
_SHORT_START = r"^\d\d?[-/.]\d"
_SHORT_YEAR = r"\d\d?[-/. ]\w+[-/. ]\d\d(?!\d)"
_QUARTER = r"(?i)^(?:(\d{4})[-/ :]?Q([1-4])|Q([1-4])[-/ ]?(\d{4}))$"
_OFFSET = r"(:\d\d(?:\.\d+)?(?: ?[AP]M)?) ?(?:[-+]\d\d(?::?\d\d)?|[A-Z][\w/+-]*)$"
_NANOSECONDS = r":\d\d\.\d{6}(\d{1,3})"
_LOCAL, _FINER = "local", "finer"


class Query(NamedTuple):
    column: Column
    kind: numeric.Kind | None
    """None for dates and times, which are read as microseconds."""
    select: dict[str, str]
    """SQL for each way to read the column, and for any `Times.local` and `Times.finer`."""
    parameters: dict[str, Any]
    has_short_years: bool = False


class Times(NamedTuple):
    """One table's part of the time column."""

    table: Table
    query: Query
    rows: Array
    readings: dict[str, Array]
    """Each way to read the column that fits every row."""
    local: Array | None
    """What the clock showed, for text with offsets."""
    finer: Array | None
    """The nanoseconds beyond each microsecond."""

    @property
    def is_clock(self) -> bool:
        return self.query.kind is None

    def refuse(self, place: Any, problem: str) -> ValueError:
        return self.table.refuse(self.query.column, self.rows[place], problem)


def query(table: Table, name: str, kinds: Mapping[Column, numeric.Kind], options: Options) -> Query:
    column = table.find(name)
    if kinds[column] != "text" and options.date_format is None:
        return Query(
            column, kinds[column], {"": numeric.select(column, kinds[column], options)}, {}
        )
    if column.type in ("TIMESTAMP_NS", "TIMESTAMPTZ_NS"):
        coarse, fine = (f"epoch_{x}({column.sql}::TIMESTAMP_NS)" for x in ("us", "ns"))
        return Query(column, None, {"": coarse, _FINER: f"{fine} - 1000 * {coarse}"}, {})
    if column.type.startswith(("TIME", "DATE", "INTERVAL")):
        return Query(column, None, {"": f"epoch_us({column.sql})"}, {})
    text = f"trim({column.sql}::VARCHAR)"  # Dates may be held as integers or categories.
    # A first row that is skipped, such as one of units, says nothing about the dates.
    row = next(n for n in itertools.count() if n + 1 not in (options.skip_rows or ()))
    first = str(table.cell(column, row)).strip()
    without_offset = rf"regexp_replace({text}, '{_OFFSET}', '\1')"
    needs_local = re.search(_OFFSET, first) and not re.search(r"[\d ][AP]M$", first)
    if (given := options.date_format) is not None:
        select, formats = {"": _parsed(text, "given")}, {"given": given}
        if needs_local and (local := re.sub(" ?%[zZ]$", "", given)) != given:
            select[_LOCAL], formats[_LOCAL] = _parsed(without_offset, _LOCAL), local
        return Query(column, None, select, formats)
    has_short_years = bool(re.match(_SHORT_YEAR, first))
    if re.match(_QUARTER, first):
        select = {"": _quarter(text)}
    elif re.match(_SHORT_START, first):
        select = {order: _parsed(text, order) for order in ("day_first", "month_first")}
        if has_short_years:
            padded = rf"regexp_matches({text}, '^\d\d')"
            select["year_first"] = f"CASE WHEN {padded} THEN {_parsed(text, 'year_first')} END"
    else:
        select = {"": _unambiguous(column, first)}
        if needs_local:
            # This cast ignores an offset, but fails at the name of a zone.
            casts = (f"try_cast({x} AS TIMESTAMP)" for x in (text, without_offset))
            select[_LOCAL] = f"epoch_us(coalesce({', '.join(casts)}))"
        if re.search(r":\d\d\.\d", first):
            select[_FINER] = f"rpad(regexp_extract({text}, '{_NANOSECONDS}', 1), 3, '0')::BIGINT"
    return Query(column, None, select, {"plain": _PLAIN, **_ORDERS}, has_short_years)


def _parsed(text: str, formats: str) -> str:
    return f"epoch_us(try_strptime({text}, ${formats}))"


def _quarter(text: str) -> str:
    year, number = (
        f"try_cast(regexp_replace({text}, '{_QUARTER}', '{groups}') AS INTEGER)"
        for groups in (r"\1\4", r"\2\3")
    )
    start = f"epoch_us(make_date({year}, 3 * {number} - 2, 1))"
    return f"CASE WHEN regexp_matches({text}, '{_QUARTER}') THEN {start} END"


def _unambiguous(column: Column, first: str) -> str:
    """SQL for dates that start with the year, or name the month."""
    cell = f"{column.sql}::VARCHAR"
    naive, zoned = (f"epoch_us(try_cast({cell} AS TIMESTAMP{x}))" for x in ("", "TZ"))
    # Reading offsets is slow, so it is skipped for the usual shapes that have none.
    shape = "____-__-__" if len(first) <= 10 else "____-__-_____:__" + ":__" * (len(first) > 16)
    parsed = f"coalesce({zoned}, {_parsed(f'trim({cell})', 'plain')})"
    other = f"CASE WHEN NOT regexp_matches(trim({cell}), '{_SHORT_START}') THEN {parsed} END"
    return f"CASE WHEN {cell} LIKE '{shape}' THEN {naive} ELSE {other} END"


def checked(table: Table, query: Query, arrays: list[Any], rows: Array) -> Times:
    """The readings that fit every row, of the arrays that `query` fetched."""
    fetched = dict(zip(query.select, arrays, strict=True))
    local, finer = fetched.pop(_LOCAL, None), fetched.pop(_FINER, None)
    unread = {
        name: np.flatnonzero(np.ma.getmaskarray(x) | np.isnan(np.ma.getdata(x)))
        for name, x in fetched.items()
    }
    readings = {name: np.ma.getdata(x) for name, x in fetched.items() if not unread[name].size}
    if not readings:
        row = rows[max(places[0] for places in unread.values())]
        skip = f"{SKIP.format(row + 1)} if it holds units or totals."
        raise table.refuse(
            query.column,
            row,
            "which does not read as a time. Pass date_format=, as in '%d/%m/%Y %H:%M'. "
            + (skip if query.column.type == CELL else "Fill or drop rows that have no time."),
        )
    if query.kind == "int" and (np.abs(readings[""]) >= 2**53).any():  # such as nanoseconds
        readings[""] = numeric.long_integers(table, query.column, rows)
    if local is not None:
        local = np.where(np.ma.getmaskarray(local), readings[""], np.ma.getdata(local))
    return Times(table, query, rows, readings, local, finer)


def timeline(name: str, parts: Sequence[Times], reading: list[Array]) -> Timeline:
    """One reading of all the tables' times."""
    values = reading[0] if len(reading) == 1 else np.concatenate(reading)
    if not parts[0].is_clock:
        is_whole = all(x.query.kind == "int" for x in parts) and values.dtype.kind == "f"
        is_whole = is_whole and (np.floor(values) == values).all()
        return Timeline(name, values.astype(np.int64) if is_whole else values)
    columns = [part.query.column for part in parts]
    kind, unit = "m" if re.match(r"TIME(?!S)|INTERVAL", columns[0].type) else "M", "us"
    if any(part.finer is not None and part.finer.any() for part in parts):
        exact = [x * 1000 + _or_zero(part.finer) for part, x in zip(parts, reading, strict=True)]
        values, unit = np.concatenate(exact), "ns"
    values = values.view(f"{kind}8[{unit}]")
    own_zones = [x.zone or (datetime.UTC if x.is_zoned else None) for x in columns]
    if all(x.local is None for x in parts) and own_zones.count(own_zones[0]) == len(parts):
        return Timeline(name, values, own_zones[0])
    offsets = [
        zones.offsets(x, zone or datetime.UTC) if part.local is None else part.local - x
        for part, x, zone in zip(parts, reading, own_zones, strict=True)
    ]
    return Timeline(name, values, None, (np.concatenate(offsets) // zones.SECOND).astype(np.int32))


def _or_zero(values: Array | None) -> Any:
    return 0 if values is None else np.ma.getdata(values)


def readings(parts: Sequence[Times]) -> list[list[Array]]:
    """Each way to read the times of all the tables, as an array for each table."""
    names = list(dict.fromkeys(name for part in parts for name in part.readings))
    names = [name for name in names if all(name in x.readings for x in parts)] or names
    # Where no way fits every table, each has a format of its own.
    own = [next(iter(part.readings.values())) for part in parts]
    found = [[x.readings.get(name, y) for x, y in zip(parts, own, strict=True)] for name in names]
    if any(part.query.has_short_years for part in parts):
        for reading in found:
            _require_one_century(parts, reading)
    return found


def _require_one_century(parts: Sequence[Times], reading: list[Array]) -> None:
    """Two digits are read as 1969 to 2068. That must be the shortest span the years could have."""
    years = [x.astype("M8[us]").astype("M8[Y]").astype(np.int64) for x in reading]
    short = [(part, x) for part, x in zip(parts, years, strict=True) if part.query.has_short_years]
    distinct = np.unique(np.concatenate([x for _, x in short]))
    if np.diff(distinct).max(initial=0) >= 100 - np.ptp(distinct) and np.ptp(distinct) < 100:
        part, own = max(short, key=lambda pair: pair[1].max())
        raise part.refuse(
            own.argmax(),
            f"whose year could be {1870 + distinct[-1]} or {1970 + distinct[-1]}, and that changes "
            "the order. Write the years with four digits. If they all lie from 1969 to 2068, pass "
            "date_format=, as in '%m/%d/%y'.",
        )
