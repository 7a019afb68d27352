"""Reads a time column as numbers that sort."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxflow.data.host.tables.sql import Column, Table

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
_DAY_FIRST, _MONTH_FIRST = _numeric("%d", "%m"), _numeric("%m", "%d")
_SHORT_START = r"'^\d\d?[-/.]\d'"


def readings(
    table: Table, column: Column, date_format: str | None
) -> tuple[list[str], dict[str, Any]]:
    """SQL for each way to read the column as microseconds, and the parameters that it uses."""
    if column.type.startswith(("TIME", "DATE", "INTERVAL")):
        return [f"epoch_us({column.sql})"], {}
    text = f"trim({column.sql}::VARCHAR)"  # Dates may be held as integers or categories.
    if date_format is not None:
        return [f"epoch_us(try_strptime({text}, $given))"], {"given": date_format}
    first = str(table.cell(column, 0)).strip()
    if not (
        len(first) > 2
        and (first[1] in "/.-" or first[2] in "/.-")
        and first.lstrip("0123456789")[1:2].isdigit()
    ):
        return [_year_first(column, first)], {"plain": _PLAIN}
    formats = {"day_first": _DAY_FIRST, "month_first": _MONTH_FIRST}
    return [f"epoch_us(try_strptime({text}, ${name}))" for name in formats], formats


def _year_first(column: Column, first: str) -> str:
    cell = f"{column.sql}::VARCHAR"
    naive, zoned = (f"epoch_us(try_cast({cell} AS TIMESTAMP{x}))" for x in ("", "TZ"))
    # Reading offsets is slow, so it is skipped for the usual shapes that have none.
    shape = "____-__-__" if len(first) <= 10 else "____-__-_____:__" + ":__" * (len(first) > 16)
    parsed = f"coalesce({zoned}, epoch_us(try_strptime(trim({cell}), $plain)))"
    other = f"CASE WHEN NOT regexp_matches(trim({cell}), {_SHORT_START}) THEN {parsed} END"
    return f"CASE WHEN {cell} LIKE '{shape}' THEN {naive} ELSE {other} END"


def in_units(table: Table, max_gap: Any, is_clock: bool) -> Any:
    """`max_gap` in the units of the time column."""
    if isinstance(max_gap, int | float | np.number) and not isinstance(max_gap, np.timedelta64):
        gap = None if is_clock else max_gap
    elif not is_clock:
        gap = None
    elif isinstance(max_gap, str) and re.search(r"\d\s*MS?\b", max_gap):
        gap = None  # Months to pandas, but minutes or milliseconds to DuckDB.
    elif isinstance(max_gap, str):
        query = "SELECT epoch(try_cast(? AS INTERVAL)) * 1e6"
        (gap,) = table.connection.execute(query, [max_gap]).fetchone()
    else:
        gap = np.timedelta64(max_gap, "us").astype(np.int64)
    if gap is None or not gap >= 0:
        numeric = "a number, or date_format= if it holds dates such as 20240131"
        example = "a timedelta, or text such as '90 minutes'" if is_clock else numeric
        raise ValueError(f"max_gap is {max_gap!r}. For this time column, pass {example}.")
    return gap
