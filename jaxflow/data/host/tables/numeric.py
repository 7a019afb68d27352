"""Reads columns as numbers, and refuses any cell that could be misread."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.rows import SKIP
from jaxflow.data.host.tables.sql import CELL, Array, Column, Table

Kind = Literal["bool", "int", "float", "text"]

_SAMPLE_ROWS = 2000
_INTEGER = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(
    r"[-+\u2212(<>$€£ ]*[\d.,' \xa0\u202f]*\d\.?(e[-+]?\d+)?[ %)$€£-]*|[-+]?inf(inity)?", re.I
)
_DATE = re.compile(r"\d+\.\d\d?\.\d{2}(\d\d)?|\d{4}\.\d\d?\.\d\d?")
_TYPES: dict[Kind, re.Pattern[str]] = {
    "bool": re.compile("BOOLEAN"),
    "int": re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|DECIMAL\(\d+,0\)"),
    "float": re.compile(r"FLOAT|DOUBLE|DECIMAL\(.*\)"),
}


class Numbers(NamedTuple):
    """One table's part of a column."""

    values: Array
    table: Table
    column: Column
    rows: Array
    is_integer: bool
    """Whether the table holds integers, though missing values may have made floats of them."""


def kinds_of(table: Table, options: Options) -> dict[Column, Kind]:
    """A CSV file's first rows say what each column holds, and the rest are checked when read."""
    if not table.columns or table.columns[0].type != CELL:
        return {
            column: next((k for k, form in _TYPES.items() if form.fullmatch(column.type)), "text")
            for column in table.columns
        }
    count = max(_SAMPLE_ROWS * 8 // max(len(table.columns), 8), 50)
    limit = f"LIMIT {count} OFFSET {table.first_row}"
    sample = table.query([column.sql for column in table.columns], limit).fetchall()
    missing, kinds = set(options.missing_marks), dict[Column, Kind]()
    for number, column in enumerate(table.columns):
        texts = [x for row in sample if (x := (row[number] or "").strip().lower()) not in missing]
        kinds[column] = _kind_of_cells(texts, options.thousands)
    return kinds


def _kind_of_cells(texts: list[str], thousands: str) -> Kind:
    numbers = [x for x in texts if _NUMBER.fullmatch(x) and not _DATE.fullmatch(x)]
    if 2 * sum(x in ("true", "false") for x in texts) > len(texts):
        return "bool"
    # One word such as "?" may fill most of a numeric column, so distinct values count too.
    if 2 * len(numbers) < len(texts) and 2 * len(set(numbers)) <= len(set(texts)):
        return "text"
    return "int" if all(_INTEGER.fullmatch(x.replace(thousands, "")) for x in numbers) else "float"


def select(column: Column, kind: Kind, options: Options) -> str:
    """SQL for a column's numbers, in which NaN is a missing value and NULL may be other text."""
    text = column.sql
    if column.type != CELL:
        if kind == "text":
            return f"CASE WHEN {text} IS NULL THEN 'nan'::DOUBLE END"
        return f"{text}::DOUBLE" if column.type.startswith("DECIMAL") else text
    if options.thousands:
        text = f"replace({text}, $thousands, '')"
    if options.decimal != ".":
        text = f"replace(replace({text}, '.', '?'), $decimal, '.')"
    value = f"try_cast({text} AS DOUBLE)"
    if kind == "bool":
        value = f"CASE lower(trim({column.sql})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END::DOUBLE"
    absent = f"CASE WHEN list_contains($missing, lower(trim({column.sql}))) THEN 'nan'::DOUBLE END"
    return f"coalesce({absent}, {value})" if options.missing else f"coalesce({value}, {absent})"


def checked(
    table: Table, column: Column, kind: Kind, array: Any, rows: Array, optional: bool
) -> Numbers | None:
    """The column in its own dtype, or None if it turns out to hold text and was not asked for."""
    values, null = np.ma.getdata(array), np.flatnonzero(np.ma.getmask(array))
    if null.size and (column.type == CELL or kind == "text"):
        has_no_number = np.isnan(np.delete(values, null)).all()
        if optional and kind in ("int", "float") and has_no_number and null[0] >= 50:
            return None
        raise table.refuse(
            column, rows[null[0]], _remedy(table, kind, has_no_number, rows[null[0]])
        )
    if null.size:
        values = values.astype(np.float64 if kind != "float" else values.dtype)
        values[null] = np.nan
    if kind != "float" and values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = values.astype(np.int64)
        if (whole == values).all():
            values = whole.astype(bool) if kind == "bool" else whole
            if kind == "int" and len(whole) and max(whole.max(), -int(whole.min())) >= 2**53:
                values = long_integers(table, column, rows)
    return Numbers(values, table, column, rows, kind == "int")


def _remedy(table: Table, kind: Kind, has_no_number: bool, row: int) -> str:
    is_csv = table.columns[0].type == CELL
    unsplit = " If spaces part the cells, pass delimiter=' '." * (
        is_csv and len(table.columns) == 1
    )
    if kind == "text" and has_no_number:
        return (
            "which is no number. Leave the column out of columns=, and pass it as time= or "
            "categorical= if need be; for a column of arrays, use from_source. For numbers "
            f"spelled another way in a CSV file, pass decimal= or thousands=.{unsplit}"
        )
    return (
        f"which is no number.{unsplit} For another spelling of numbers pass decimal=',' or "
        f"thousands=; for a missing value, missing=[...]. {SKIP.format(row + 1)} if it holds units "
        "or totals, or header= if it holds the names. For a column of text, pass categorical= or "
        "leave it out of columns=."
    )


def long_integers(table: Table, column: Column, rows: Array) -> Array:
    """Reads the column again, since a double holds only 53 bits."""
    array = table.fetch([f"try_cast({column.sql} AS BIGINT)"])[0][rows]
    if (unread := np.flatnonzero(np.ma.getmask(array))).size:
        raise table.refuse(
            column,
            rows[unread[0]],
            "but integers that long must be plain digits. Pass the column as categorical=, or "
            "leave it out of columns=.",
        )
    return np.ma.getdata(array)


def joined(parts: Sequence[Numbers]) -> Array:
    """One column from every table. It is refused if it needs floats, and they round an integer."""
    values = parts[0].values if len(parts) == 1 else np.concatenate([x.values for x in parts])
    if values.dtype.kind != "f" or not any(part.is_integer for part in parts):
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    # From 2**53 on, reading the integer as a double may have rounded it already.
    rounded = np.flatnonzero(((narrow != values) | (np.abs(values) >= 2**53)) & np.isfinite(values))
    if not rounded.size or (np.floor(values) < values).any():  # Fractions make it a measurement.
        return values
    place = rounded[0]
    for part in parts:
        if place < len(part.values):
            break
        place -= len(part.values)
    raise part.table.refuse(
        part.column,
        part.rows[place],
        "which a float would round, and the column needs floats for its missing or very long "
        f"values{', in this file or another' * (len(parts) > 1)}. Fill those, pass it as "
        "categorical=, or leave it out of columns=. If it may be rounded, give from_table a frame "
        "in which it is float32.",
    )
