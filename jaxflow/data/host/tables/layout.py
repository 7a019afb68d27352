"""Finds where the table is in a CSV file: below any title, and among blank rows."""

import collections
import glob
import re
from pathlib import Path
from typing import Any

from jaxflow.data.host.tables.sql import Column, Table

_HEAD_ROWS = 200
_SNIFF = """SELECT Delimiter, len(Columns) FROM sniff_csv($path, encoding=$encoding,
    all_varchar=true, comment='', header=false, strict_mode=false, sample_size=2048, {})"""
_LIKE_DATA = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?|\d+[-/.]\w+[-/.]\d+.*|na|nan|n/a|null|", re.I)


def csv_table(connection: Any, path: Path, delimiter: str | None, encoding: str) -> Table:
    parameters = {"path": glob.escape(str(path.resolve())), "encoding": encoding}
    delimiter, width = _dialect(connection, parameters, delimiter)
    cells = [f"c{number}" for number in range(width + 1)]  # One more shows rows that are too long.
    parameters |= {"delimiter": delimiter, "cells": dict.fromkeys(cells, "VARCHAR")}  # type: ignore[dict-item]
    # No text is NULL, so NULL marks a cell that its row does not have.
    source = (
        "read_csv($path, auto_detect=false, delim=$delimiter, encoding=$encoding, columns=$cells, "
        "quote='\"', escape='\"', header=false, null_padding=true, strict_mode=false, "
        "nullstr=chr(1), hive_partitioning=false, parallel=$parallel) "
        f"WHERE {' OR '.join(f'trim({cell}, $spaces) > {chr(39) * 2}' for cell in cells)}"
    )
    table = Table(
        connection, str(path), source, parameters | {"parallel": False, "spaces": " \t\xa0"}
    )
    head = table.query(cells, f"LIMIT {_HEAD_ROWS}").fetchall()
    rows = [[cell.strip() for cell in row if cell is not None] for row in head]
    if not rows:
        raise ValueError(f"{path} has no rows. Check that it was saved in full.")
    names, table.first_row = _header(table, rows)
    table.columns = [Column(name, cell, "CELL") for name, cell in zip(names, cells, strict=False)]
    excess = " OR ".join(f"trim({cell}) > ''" for cell in cells[len(names) :]) or "false"
    last = cells[len(names) - 1]
    table.shape_check = (
        f"CASE WHEN {last} IS NULL THEN 1 WHEN {excess} THEN 2 "
        f"WHEN contains({last}, chr(10)) AND contains({last}, $delimiter) THEN -1 ELSE 0 END"
    )
    return table


def _dialect(connection: Any, parameters: dict[str, Any], delimiter: str | None) -> tuple[str, int]:
    """DuckDB's verdict. A line of spaces makes it see one column, so it is then asked again."""
    chosen = "" if delimiter is None else "delim=$delimiter,"
    given = parameters if delimiter is None else parameters | {"delimiter": delimiter}
    lenient = [f"ignore_errors=true, skip={lines}" for lines in (16, 8, 4, 3, 2, 1, 0)]
    for options in ["ignore_errors=false", *lenient]:
        try:
            found, width = connection.execute(_SNIFF.format(chosen + options), given).fetchone()
        except Exception as error:
            if "unicode" in str(error):
                raise
            continue
        if width > 1:
            return found, width
    return delimiter or ",", 1


def _header(table: Table, rows: list[list[str]]) -> tuple[list[str], int]:
    """The column names, and how many rows precede the data."""
    used = [max(n + 1 for n, cell in enumerate(row) if cell) for row in rows if any(row)] or [1]
    width = max(collections.Counter(used).most_common(1)[0][0], 1)
    # A title fills one cell, or few of many; a header may leave an index column unnamed.
    enough = width if width == 1 else max(width // 2 + 1, 2) if width > 2 else 2
    top = next((n for n, row in enumerate(rows) if sum(map(bool, row)) + (not row[0]) >= enough), 0)
    names = rows[top]
    if (
        not all(_LIKE_DATA.fullmatch(name) for name in names)
        or names[-3:] == list(map(str, range(len(names))))[-3:]
    ):
        return [name or f"column{n}" for n, name in enumerate(names[: max(used[top:])])], top + 1
    if top:
        raise ValueError(
            f"{table.label}: {rows[top - 1]} is too narrow to be the header of {names}. If commas "
            "are decimal marks, pass delimiter=';' and decimal=','; otherwise name every column."
        )
    return [f"column{number}" for number in range(len(names))], 0
