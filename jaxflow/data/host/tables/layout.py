"""Finds where the table is in a CSV file: below any title, and among blank rows."""

import collections
import glob
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxflow.data.host.tables.sql import Column, Table

_HEAD_ROWS, _HEAD_CELLS = 200, 4000
_SNIFF = """SELECT Delimiter, len(Columns) FROM sniff_csv($path, encoding=$encoding,
    all_varchar=true, comment='', header=false, strict_mode=false, sample_size=2048, {})"""
_LIKE_DATA = re.compile(
    r"[-+]?[\d.,]*\d(e[-+]?\d+)?|\d+[-/.]\w+[-/.]\d+[\w :./+-]*|true|false|na|nan|n/a|null|",
    re.I,
)
_YEAR = re.compile(r"(1[89]|2[01])\d\d")


def csv_table(
    connection: Any, path: Path, delimiter: str | None, encoding: str, header: int | None
) -> Table:
    parameters = {"path": glob.escape(str(path.resolve())), "encoding": encoding}
    delimiter, width = _dialect(connection, parameters, delimiter)
    table = _of_width(connection, path, parameters | {"delimiter": delimiter}, width, header)
    while len(table.columns) > width:  # A preamble can make DuckDB count too few.
        width *= 4
        table = _of_width(connection, path, table.parameters, width, header)
    return table


def _of_width(
    connection: Any, path: Path, parameters: dict[str, Any], width: int, header: int | None
) -> Table:
    cells = [f"c{number}" for number in range(width + 2)]  # More show the rows that are too long.
    parameters = parameters | {"cells": dict.fromkeys(cells, "VARCHAR")}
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
    head = table.query(
        cells, f"LIMIT {max(_HEAD_ROWS, _HEAD_CELLS // width, header or 0)}"
    ).fetchall()
    rows = [[cell.strip() for cell in row if cell is not None] for row in head]
    if not rows:
        raise ValueError(f"{path} has no rows. Check that it was saved in full.")
    names, table.first_row = _header(table, rows, header)
    table.columns = [Column(name, cell, "CELL") for name, cell in zip(names, cells, strict=False)]
    if len(names) == 1:
        _keep_quoted_blanks(table)
    beyond = (f"trim({cell}) > ''" for cell in cells[len(names) :])
    excess = " OR ".join([*beyond, f"{cells[-1]} IS NOT NULL"])  # DuckDB drops any after that.
    last = cells[len(names) - 1]
    table.shape_check = (
        f"CASE WHEN {last} IS NULL THEN 1 WHEN {excess} THEN 2 "
        f"WHEN contains({last}, chr(10)) AND contains({last}, $delimiter) THEN -1 ELSE 0 END"
    )
    return table


def _keep_quoted_blanks(table: Table) -> None:
    """In a file of one column, writers spell a missing value "" to tell it from a blank line."""
    table.source += " OR (c0 = '' AND c1 IS NULL)"
    if table.first_row:  # It was counted without them.
        blanks = iter(table.query(["c0 = '' AND c1 IS NULL"]).fetchone, None)
        filled = (number for number, (is_blank,) in enumerate(blanks, 1) if not is_blank)
        table.first_row = next(itertools.islice(filled, table.first_row - 1, None))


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


def _header(table: Table, rows: list[list[str]], given: int | None) -> tuple[list[str], int]:
    """The column names, and how many rows precede the data."""
    if given is None:
        given = _header_row(table, rows)
    elif not 0 <= given <= len(rows):
        raise ValueError(f"header is {given}. Pass a row from 1 to {len(rows)}, or 0 for none.")
    if not given:
        return [f"column{number}" for number in range(len(rows[0]))], 0
    names = rows[given - 1][: max(map(_used, rows[given - 1 :]))]
    return [name or f"column{n}" for n, name in enumerate(names)], given


def _used(row: list[str]) -> int:
    return max((n + 1 for n, cell in enumerate(row) if cell), default=1)


def _has_data(cells: Iterable[str]) -> bool:
    return any(cell and _LIKE_DATA.fullmatch(cell) for cell in cells)


def _header_row(table: Table, rows: list[list[str]]) -> int:
    """Counted from 1, or 0 if there is none."""
    body = [row for row in rows if _has_data(row)] or rows
    body = body[len(body) // 2 :]  # The earlier rows may be a preamble.
    width = collections.Counter(map(_used, body)).most_common(1)[0][0]
    top = _below_title(rows, width, max(map(_used, body)))
    names = rows[top]
    columns = itertools.zip_longest(*body, fillvalue="")
    over_data = [name for name, column in zip(names, columns, strict=False) if _is_data(column)]
    if names[-3:] == list(map(str, range(len(names))))[-3:] or _are_years(over_data, body[-1]):
        return top + 1
    if all(map(_LIKE_DATA.fullmatch, names)):
        if not top:
            return 0
        raise ValueError(
            f"{table.label}: {rows[top - 1]} is too narrow to be the header of {names}. If commas "
            "are decimal marks, pass delimiter=';' and decimal=','; otherwise name every column, "
            "or pass header=0 if there is no header."
        )
    if len(rows) > top + 1 and _has_data(over_data) and all(map(_LIKE_DATA.fullmatch, over_data)):
        raise ValueError(
            f"{table.label}: {names!s:.300} could be the header or data. Pass header={top + 1}, or "
            "header=0 if there is no header; or delimiter= if the cells were split wrongly."
        )
    return top + 1


def _below_title(rows: list[list[str]], width: int, widest: int) -> int:
    # A title fills one cell, or few of many; a header may leave an index column unnamed.
    filled = [sum(map(bool, row)) + (not row[0]) for row in rows]
    enough = min(max(width // 2 + 1, 2), widest)
    wide = [n for n, count in enumerate(filled) if count >= enough] or [0]
    for n in wide:  # Notes as wide as that give way only to a full row of names.
        is_note = rows[n][0].startswith("#") or rows[n][0].endswith(":") or filled[n] < width
        if not is_note or _has_data(rows[n][:1]):
            return wide[0] if _has_data(rows[n]) or not any(map(_has_data, rows[n:])) else n
    return wide[0]


def _is_data(column: Iterable[str]) -> bool:
    cells = [cell for cell in column if cell]
    return 2 * sum(bool(_LIKE_DATA.fullmatch(cell)) for cell in cells) > len(cells)


def _are_years(names: list[str], data: list[str]) -> bool:
    are_years = len(names) > 1 and all(map(_YEAR.fullmatch, names))
    return are_years and names == sorted(set(names)) and not any(map(_YEAR.fullmatch, data))
