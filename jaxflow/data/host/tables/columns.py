"""Reads a table's columns in one pass, and refuses any cell that could be misread."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.data.host.tables import times
from jaxflow.data.host.tables.sql import Column, Table

Array = np.ndarray[Any, Any]

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none"]
_SAMPLE_ROWS = 2000
_INTEGER = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(
    r"[-+\u2212(<>$€£ ]*[\d.,' \xa0\u202f]*\d\.?(e[-+]?\d+)?[ %)$€£-]*|[-+]?inf(inity)?", re.I
)
_DATE = re.compile(r"\d+\.\d\d?\.\d{2}(\d\d)?|\d{4}\.\d\d?\.\d\d?")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average|avg|all)\b|$", re.I)
_DROP = "Pass skip_rows=[{}] to leave that row out"


@dataclasses.dataclass(frozen=True)
class Options:
    columns: Sequence[str] | None = None
    time: str | None = None
    group: str | None = None
    categorical: Mapping[str, Sequence[Any] | None] = dataclasses.field(default_factory=dict)
    """The vocabulary of each, if the user gave one."""
    date_format: str | None = None
    missing: Sequence[str] = ()
    decimal: str = "."
    thousands: str = ""
    skip_rows: Sequence[int] | None = None


class Columns(NamedTuple):
    numbers: dict[str, Array]
    labels: dict[str, Array]
    """The categorical columns, and the group."""
    times: list[Array]
    """Each reading of the time column that fits every row."""
    is_clock: bool
    rows: Array
    """The place of each row among the table's data rows."""


def find(table: Table, name: str) -> Column:
    exact = [column for column in table.columns if column.name == name]
    found = exact or [x for x in table.columns if x.name.casefold() == name.strip().casefold()]
    if len(found) != 1:
        names = [column.name for column in table.columns]
        raise ValueError(
            f"{table.label} has {len(found) or 'no'} columns named {name!r}; they are "
            f"{names!s:.400}. Name one of those that is there once, in columns= if need be."
        )
    return found[0]


def read(table: Table, options: Options) -> Columns:
    special = [x for x in (options.time, options.group, *options.categorical) if x is not None]
    set_aside = {find(table, name) for name in special}
    labelled = {x: find(table, x) for x in (*options.categorical, options.group) if x is not None}
    kinds = _kinds(table, options)
    if options.columns is None:
        wanted = [x for x in table.columns if kinds[x] != "text" and x not in set_aside]
        numeric = {x.name: find(table, x.name) for x in wanted}
    else:
        numeric = {x: find(table, x) for x in options.columns if x not in options.categorical}
    clock, parameters, is_clock = list[str](), dict[str, Any](), False
    if options.time is not None:
        time = find(table, options.time)
        is_clock = kinds[time] == "text" or options.date_format is not None
        clock, parameters = (
            times.readings(table, time, options.date_format)
            if is_clock
            else ([_number(time, kinds[time], options)], {})
        )
    last = table.columns[-1]
    select = [
        *(_number(column, kinds[column], options) for column in numeric.values()),
        *(_label(column, options) for column in labelled.values()),
        *clock,
        f"({table.shape_check})::TINYINT",
    ]
    marks = {"decimal": options.decimal, "thousands": options.thousands}
    parameters = parameters | {"unlabelled": [text.strip() for text in options.missing]}
    arrays = _fetch(table, select, missing=_missing(options), **marks, **parameters)
    rows = _kept_rows(table, len(arrays[0]), options.skip_rows)
    *arrays, shapes = (array if len(rows) == len(array) else array[rows] for array in arrays)
    _require_whole_rows(table, shapes, rows)
    values, numbers = iter(arrays), {}
    for name, column in numeric.items():
        array = _checked(table, column, kinds[column], next(values), rows, options.columns is None)
        if array is not None:
            numbers[name] = array
    labels = {name: next(values) for name in labelled}
    readings = _whole_readings(table, time, list(values), rows) if clock else []
    if clock and not is_clock and kinds[time] == "int" and (np.abs(readings[0]) >= 2**53).any():
        readings = [_long_integers(table, time, rows)]  # Such as nanoseconds since 1970.
    if options.skip_rows is None and last.type == "CELL":
        if len(shapes) and shapes[-1] < 0:
            raise table.refuse(
                last,
                rows[-1],
                "which looks like later rows swallowed by a quote that is never closed. Close it, "
                "or pass skip_rows=[] if that is one cell.",
            )
        _require_no_totals(table, [x for x in table.columns if kinds[x] == "text"], numbers)
    return Columns(numbers, labels, readings, is_clock, rows)


def _missing(options: Options) -> list[str]:
    return [*_MISSING, *(text.strip().lower() for text in options.missing)]


def _kinds(table: Table, options: Options) -> dict[Column, str]:
    """`bool`, `int`, `float` or `text`. A CSV file's first rows say, and the rest are checked."""
    kinds, missing = {}, set(_missing(options))
    cells = [column for column in table.columns if column.type == "CELL"]
    limit = f"LIMIT {max(_SAMPLE_ROWS * 8 // max(len(cells), 8), 50)} OFFSET {table.first_row}"
    sample = table.query([x.sql for x in cells], limit).fetchall() if cells else []
    for number, column in enumerate(cells):
        texts = [x for row in sample if (x := (row[number] or "").strip().lower()) not in missing]
        numbers = [x for x in texts if _NUMBER.fullmatch(x) and not _DATE.fullmatch(x)]
        if 2 * sum(x in ("true", "false") for x in texts) > len(texts):
            kinds[column] = "bool"
        # One word such as "?" may fill most of a numeric column, so distinct values count too.
        elif 2 * len(numbers) < len(texts) and 2 * len(set(numbers)) <= len(set(texts)):
            kinds[column] = "text"
        else:
            whole = all(_INTEGER.fullmatch(x.replace(options.thousands, "")) for x in numbers)
            kinds[column] = "int" if whole else "float"
    for column in set(table.columns) - set(cells):
        is_float = column.type in ("FLOAT", "DOUBLE") or re.fullmatch(r"DECIMAL\(.*\)", column.type)
        is_int = re.fullmatch(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|DECIMAL\(\d+,0\)", column.type)
        kinds[column] = (
            "bool"
            if column.type == "BOOLEAN"
            else "int"
            if is_int
            else "float"
            if is_float
            else "text"
        )
    return kinds


def _number(column: Column, kind: str, options: Options) -> str:
    """SQL for a column's numbers. In a CSV file, NaN is a missing value and NULL is other text."""
    text = column.sql
    if column.type != "CELL":
        return text if kind != "text" else "NULL::DOUBLE"
    if options.thousands:
        text = f"replace({text}, $thousands, '')"
    if options.decimal != ".":
        text = f"replace(replace({text}, '.', '?'), $decimal, '.')"
    value = f"try_cast({text} AS DOUBLE)"
    if kind == "bool":
        value = f"CASE lower(trim({column.sql})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END::DOUBLE"
    absent = f"CASE WHEN list_contains($missing, lower(trim({column.sql}))) THEN 'nan'::DOUBLE END"
    return f"coalesce({absent}, {value})" if options.missing else f"coalesce({value}, {absent})"


def _label(column: Column, options: Options) -> str:
    """NA may name a country, so among labels only the user's own spellings are missing."""
    if column.type != "CELL":
        return column.sql
    text = f"trim({column.sql})"
    return f"if(list_contains($unlabelled, {text}), '', {text})" if options.missing else text


def _fetch(table: Table, select: list[str], **parameters: Any) -> list[Any]:
    named = [f"{expression} AS x{number}" for number, expression in enumerate(select)]
    try:
        arrays = table.query(named, parallel=True, **parameters).fetchnumpy()
    except Exception as error:
        if "parallel" not in str(error).partition("\n  file")[0]:
            raise
        arrays = table.query(named, **parameters).fetchnumpy()  # A quoted cell has a line break.
    return [array[table.first_row :] for array in arrays.values()]


def _kept_rows(table: Table, count: int, skipped: Sequence[int] | None) -> Array:
    if beyond := [row for row in skipped or () if not 0 < abs(row) <= count]:
        raise ValueError(
            f"skip_rows has {beyond[0]}, but {table.label} has {count:,} data rows. Count from 1, "
            "or from -1 for the last."
        )
    rows = np.arange(count)
    return np.delete(rows, [row - (row > 0) for row in skipped]) if skipped else rows


def _require_whole_rows(table: Table, shapes: Array, rows: Array) -> None:
    if (wrong := np.flatnonzero(shapes > 0)).size:
        row = rows[wrong[0]]
        raise table.refuse(
            table.columns[0],
            row,
            f"and that row has {'fewer' if shapes[wrong[0]] == 1 else 'more'} cells than the "
            f"header's {len(table.columns)}. {_DROP.format(row + 1)}, or delimiter= if the cells "
            "were split wrongly.",
        )


def _checked(
    table: Table, column: Column, kind: str, array: Any, rows: Array, optional: bool
) -> Array | None:
    """The column in its own dtype, or None if it turns out to hold text and was not asked for."""
    values, null = np.ma.getdata(array), np.flatnonzero(np.ma.getmask(array))
    if null.size and (column.type == "CELL" or kind == "text"):
        is_late_text = kind in ("int", "float") and np.isnan(np.delete(values, null)).all()
        if optional and is_late_text and null[0] >= 50:
            return None
        row = rows[null[0]]
        if kind == "text" and (column.type != "CELL" or null.size == len(values)):
            raise table.refuse(
                column,
                row,
                "which is no number. Leave the column out of columns=, and pass it as time= or "
                "categorical= if need be; for a column of arrays, use from_source. For numbers "
                "spelled another way in a CSV file, pass decimal= or thousands=.",
            )
        raise table.refuse(
            column,
            row,
            "which is no number. For another spelling of numbers pass decimal=',' or thousands=; "
            f"for a missing value, missing=[...]. {_DROP.format(row + 1)} if it holds units or "
            "totals, or header= if it holds the names. For a column of text, pass categorical= or "
            "leave it out of columns=.",
        )
    if null.size:
        values = values.astype(np.float64 if kind != "float" else values.dtype)
        values[null] = np.nan
    if kind == "float" or values.dtype.kind != "f":
        return values
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    if (whole == values).all():
        if kind == "int" and len(whole) and max(whole.max(), -whole.min()) >= 2**53:
            return _long_integers(table, column, rows)
        return whole.astype(bool) if kind == "bool" else whole
    exactly = 2 ** (np.finfo(jax.dtypes.canonicalize_dtype(np.float64)).nmant + 1)
    large = np.flatnonzero((np.abs(values) > min(exactly, 2**53 - 1)) & np.isfinite(values))
    if large.size and ((np.floor(values) == values) | np.isnan(values)).all():
        raise table.refuse(
            column,
            rows[large[0]],
            "which a float would round, and the column needs floats for its missing or very long "
            "values. Fill those, pass it as categorical=, or leave it out of columns=.",
        )
    return values


def _long_integers(table: Table, column: Column, rows: Array) -> Array:
    """Reads the column again, since a double holds only 53 bits."""
    array = _fetch(table, [f"try_cast({column.sql} AS BIGINT)"])[0][rows]
    if (unread := np.flatnonzero(np.ma.getmask(array))).size:
        raise table.refuse(
            column,
            rows[unread[0]],
            "but integers that long must be plain digits. Pass the column as categorical=, or "
            "leave it out of columns=.",
        )
    return np.ma.getdata(array)


def _whole_readings(table: Table, column: Column, readings: list[Any], rows: Array) -> list[Array]:
    gaps = [np.flatnonzero(np.ma.getmaskarray(x) | np.isnan(np.ma.getdata(x))) for x in readings]
    if whole := [np.ma.getdata(x) for x, gap in zip(readings, gaps, strict=True) if not gap.size]:
        return whole
    row = rows[max(gap[0] for gap in gaps)]
    drop = f"{_DROP.format(row + 1)} if it holds units or totals."
    raise table.refuse(
        column,
        row,
        "which does not read as a time. Pass date_format=, as in '%d/%m/%Y %H:%M'. "
        + (drop if column.type == "CELL" else "Fill or drop rows that have no time."),
    )


def _require_no_totals(table: Table, texts: list[Column], numbers: dict[str, Array]) -> None:
    """A last row that sums or averages the others would pass for data."""
    columns = {name: x for name, x in numbers.items() if x.dtype != bool and len(x) > 2}
    with np.errstate(all="ignore"):
        sums = {name: x[:-1].sum() for name, x in columns.items()}
        sums = {k: np.nansum(columns[k][:-1]) if np.isnan(x) else x for k, x in sums.items()}
    count = max(map(len, columns.values()), default=0) - 1

    def matching(divisor: int) -> list[str]:
        return [
            k for k, x in sums.items() if x and np.isclose(columns[k][-1], x / divisor, 2e-3, 0)
        ]

    if not (found := matching(1) or matching(count)):
        return
    labels = [(table.cell(x, count), table.cell(x, count - 1)) for x in texts]
    labelled = any(
        _TOTAL.match(own.strip()) and not _TOTAL.match(above.strip()) for own, above in labels
    )
    if labelled or (not texts and count > 3 and len(matching(1)) == len(columns) > 1):
        raise table.refuse(
            find(table, found[0]),
            count,
            "which looks like the total or mean of the rows above. Pass skip_rows=[-1] to leave "
            "that row out, or skip_rows=[] if it is data.",
        )
