"""Decides which rows of a table are data, and refuses those that might not be."""

import enum
import re

import numpy as np

from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import Array, Column, Table

SKIP = "Pass skip_rows=[{}] to leave that row out"
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average|avg|all)\b|$", re.I)


class Shape(enum.IntEnum):
    """What is unusual about a row of a CSV file."""

    WHOLE = 0
    SHORT = 1
    LONG = 2
    EMPTY = 3
    OPEN_QUOTE = 4  # Its last cell could hold more rows.


def kept(table: Table, shapes: Array, options: Options) -> Array:
    """The places of the rows to keep, among the table's data rows."""
    count, skipped = len(shapes), options.skip_rows
    if count and shapes[-1] == Shape.EMPTY:  # Spreadsheets leave such rows below the data.
        count = int(np.flatnonzero(shapes != Shape.EMPTY).max(initial=-1)) + 1
    if beyond := [row for row in skipped or () if not 0 < abs(row) <= count]:
        raise ValueError(
            f"skip_rows has {beyond[0]}, but {table.label} has {count:,} data rows. Count from 1, "
            "or from -1 for the last."
        )
    rows = np.arange(count)
    rows = np.delete(rows, [row - (row > 0) for row in skipped]) if skipped else rows
    if shapes.any():
        _require_whole(table, shapes[rows], rows, options)
    return rows


def _require_whole(table: Table, shapes: Array, rows: Array, options: Options) -> None:
    if (wrong := np.flatnonzero((shapes == Shape.SHORT) | (shapes == Shape.LONG))).size:
        row, amount = rows[wrong[0]], "fewer" if shapes[wrong[0]] == Shape.SHORT else "more"
        raise table.refuse(
            table.columns[0],
            row,
            f"and that row has {amount} cells than the header's {len(table.columns)}. "
            f"{SKIP.format(row + 1)}, or delimiter= if the cells were split wrongly.",
        )
    empty = (rows[shapes == Shape.EMPTY] + 1).tolist()
    if empty and options.skip_rows != [] and "" not in options.missing:
        keep = "missing=['']" if options.skip_rows else "skip_rows=[]"
        raise ValueError(
            f"{table.label}: data row {empty[0]:,} has only empty cells, so it could be missing "
            f"values or a blank line, and no time column shows which. Pass {keep} to read such "
            f"rows as NaN. {SKIP.format(empty[0])}, or skip_rows=['empty'] for all such rows."
        )
    if options.skip_rows is None and len(shapes) and shapes[-1] == Shape.OPEN_QUOTE:
        raise table.refuse(
            table.columns[-1],
            rows[-1],
            "which looks like later rows swallowed by a quote that is never closed. Close it, "
            "or pass skip_rows=[] if that is one cell.",
        )


def require_no_totals(table: Table, texts: list[Column], numbers: dict[str, Array]) -> None:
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
            table.find(found[0]),
            count,
            "which looks like the total or mean of the rows above. Pass skip_rows=[-1] to leave "
            "that row out, or skip_rows=[] if it is data.",
        )
