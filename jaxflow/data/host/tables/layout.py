"""Finds where the table is in a CSV file: below any title, and among blank rows."""

import glob
import itertools
from pathlib import Path
from typing import Any

from jaxflow.data.host.tables import headers
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.rows import Shape
from jaxflow.data.host.tables.sql import CELL, Column, Table

_HEAD_ROWS, _HEAD_CELLS = 200, 4000
_NO_ROW = 2**31
_SNIFF = """SELECT Delimiter, len(Columns) FROM sniff_csv($path, encoding=$encoding,
    all_varchar=true, comment='', header=false, strict_mode=false, sample_size=2048, {})"""


def csv_table(connection: Any, path: Path, options: Options) -> Table:
    parameters = {"path": glob.escape(str(path.resolve())), "encoding": options.encoding}
    delimiter, width = _dialect(connection, parameters, options.delimiter)
    table = _of_width(connection, path, parameters | {"delimiter": delimiter}, width, options)
    while len(table.columns) > width:  # A preamble can make DuckDB count too few.
        width *= 4
        table = _of_width(connection, path, table.parameters, width, options)
    return table


def _of_width(
    connection: Any, path: Path, parameters: dict[str, Any], width: int, options: Options
) -> Table:
    cells = [f"c{number}" for number in range(width + 2)]  # More show the rows that are too long.
    parameters = parameters | {"cells": dict.fromkeys(cells, "VARCHAR"), "quote": '"'}
    # No text is NULL, so NULL marks a cell that its row does not have.
    source = (
        "read_csv($path, auto_detect=false, delim=$delimiter, encoding=$encoding, columns=$cells, "
        "quote=$quote, escape=$quote, header=false, null_padding=true, strict_mode=false, "
        f"nullstr=chr(1), hive_partitioning=false, parallel=$parallel) WHERE {_is_filled(cells)}"
    )
    table = Table(
        connection, str(path), source, parameters | {"parallel": False, "spaces": " \t\xa0"}
    )
    limit = f"LIMIT {max(_HEAD_ROWS, _HEAD_CELLS // width, options.header or 0)}"
    head = table.query(cells, limit).fetchall()
    rows = [[cell.strip() for cell in row if cell is not None] for row in head]
    if not rows:
        raise ValueError(f"{path} has no rows. Check that it was saved in full.")
    names, table.first_row = headers.find(table, rows, options)
    table.columns = [
        Column(name or "index", cell, CELL, is_index=name is None)
        for name, cell in zip(names, cells, strict=False)
    ]
    if len(names) == 1:  # Writers spell a missing value "" here, to tell it from a blank line.
        _keep(table, "c0 = '' AND c1 IS NULL", below_header=True)
    beyond = (f"trim({cell}) > ''" for cell in cells[len(names) :])
    excess = " OR ".join([*beyond, f"{cells[-1]} IS NOT NULL"])  # DuckDB drops any after that.
    last = cells[len(names) - 1]
    table.shape_check = (
        f"CASE WHEN {last} IS NULL THEN {Shape.SHORT} WHEN {excess} THEN {Shape.LONG} "
        f"WHEN contains({last}, chr(10)) AND contains({last}, $delimiter) "
        f"THEN {Shape.OPEN_QUOTE} ELSE {Shape.WHOLE} END"
    )
    return table


def _is_filled(cells: list[str]) -> str:
    """Trimming is slow, so the first character settles most rows."""
    trimmed = " OR ".join(f"trim({cell}, $spaces) > ''" for cell in cells)
    return f"CASE WHEN c0 >= '!' AND c0 < chr(127) THEN true ELSE {trimmed} END"


def keep_empty_rows(table: Table) -> None:
    """Stops passing over rows that have every cell, but nothing in any, once the data begins."""
    if len(table.columns) > 1:
        filled = _is_filled(list(table.parameters["cells"]))
        is_empty = (
            "CASE WHEN c0 < '!' OR starts_with(c0, chr(160)) "
            f"THEN {table.columns[-1].sql} IS NOT NULL AND ({filled}) IS NOT TRUE END"
        )
        _keep(table, is_empty, below_header=False)
        table.shape_check = f"CASE WHEN {is_empty} THEN {Shape.EMPTY} ELSE {table.shape_check} END"


def _keep(table: Table, is_blank: str, below_header: bool) -> None:
    """Reads these blank rows too, from just below the header or from the first filled data row."""
    table.source += f" OR ({is_blank})"
    if count := table.first_row + (not below_header):  # It was counted without them.
        blanks = iter(table.query([is_blank]).fetchone, None)
        filled = (number for number, (blank,) in enumerate(blanks) if not blank)
        table.first_row = next(itertools.islice(filled, count - 1, None), _NO_ROW) + below_header


def _dialect(connection: Any, parameters: dict[str, Any], delimiter: str | None) -> tuple[str, int]:
    """DuckDB's verdict. A line of spaces makes it see one column, so it is then asked again."""
    chosen = "" if delimiter is None else "delim=$delimiter,"
    given = parameters if delimiter is None else parameters | {"delimiter": delimiter}
    lenient = [f"ignore_errors=true, skip={lines}" for lines in (16, 8, 4, 3, 2, 1, 0)]
    for options in ["ignore_errors=false", *lenient]:
        try:
            found, width = connection.execute(_SNIFF.format(chosen + options), given).fetchone()
        except Exception:  # If it is no matter of options, reading the file will report it.
            continue
        if width > 1:
            return found, width
    return delimiter or ",", 1
