"""Finds the names of a CSV file's columns, from its first rows."""

import collections
import itertools
import re
from collections.abc import Iterable, Sequence

from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import Table

_DATE = re.compile(r"\d+[-/.]\w+[-/.]\d+[\w :./+-]*")
_LIKE_DATA = re.compile(
    rf"[-+]?[\d.,]*\d(e[-+]?\d+)?|{_DATE.pattern}|true|false|na|nan|#?n/a|null|",
    re.I,
)
_FRACTION = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?", re.I)
_SPLIT_NUMBER = re.compile(r"[-+]?[\d.]+,\d+|[-+]?\d{1,3},\d{3}\.\d+")
_YEAR = re.compile(r"(1[89]|2[01])\d\d")


def find(table: Table, rows: list[list[str]], options: Options) -> tuple[list[str | None], int]:
    """The column names, and how many rows precede the data. Row names have None for a name."""
    given = options.header
    if given is None:
        marks = {text.strip().lower() for text in options.missing} - {""}
        given = _header_row(table, [["NA" if x.lower() in marks else x for x in r] for r in rows])
    elif not 0 <= given <= len(rows):
        raise ValueError(f"header is {given}. Pass a row from 1 to {len(rows)}, or 0 for none.")
    if not given:
        return [f"column{number}" for number in range(len(rows[0]))], 0
    header, body = rows[given - 1], rows[given:]
    names: list[str | None] = [
        name or f"column{n}" for n, name in enumerate(header[: max(map(_used, [header, *body]))])
    ]
    if _has_row_names(header, body):
        if options.header is None and _could_be_split_numbers(table, given, body):
            raise ValueError(
                f"{table.label}: the header {header!s:.200} has one cell fewer than the rows, "
                f"such as {body[0]!s:.200}. If those start with row names, pass header={given}. "
                "If commas are decimal marks, pass delimiter=';' and decimal=','."
            )
        names = [None, *names[: max(map(_used, body)) - 1]]
    return names, given


def _has_row_names(header: list[str], body: list[list[str]]) -> bool:
    """R gives every row a distinct name, and leaves that column out of the header."""
    return (
        all(len(row) == len(header) + 1 for row in body)
        and any(_used(row) > _used(header) for row in body)
        and len({row[0] for row in body} - {""}) == len(body)
    )


def _could_be_split_numbers(table: Table, first_row: int, body: list[list[str]]) -> bool:
    """A comma inside a number adds a cell to each row too, unless the writer quotes its cells."""
    pairs = zip(*(map(",".join, itertools.pairwise(row)) for row in body), strict=True)
    could_be = [all(map(_SPLIT_NUMBER.fullmatch, column)) for column in pairs]
    if table.parameters["delimiter"] != "," or not any(could_be):
        return False
    names = [row[0] for row in body]
    if len(could_be) > 1 and any(names == list(map(str, range(n, n + len(body)))) for n in (0, 1)):
        return False
    (raw,) = table.query(["c0"], f"LIMIT 1 OFFSET {first_row}", quote="").fetchone()
    return not raw.startswith('"')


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
        if _has_row_names(rows[top - 1], rows[top:]) and len(names) > 2:
            return top
        raise ValueError(
            f"{table.label}: {rows[top - 1]} is too narrow to be the header of {names}. If commas "
            "are decimal marks, pass delimiter=';' and decimal=','; otherwise name every column, "
            f"or pass header=0 if there is no header, or header={top} if rows start with row names."
        )
    if len(rows) == top + 1 or not _has_data(over_data):
        return top + 1
    # A mark such as "?" among numbers is a missing value, whose error will name missing=.
    marks = [name for name in over_data if re.fullmatch(r"[-?.]+", name)]
    is_all_data = all(name in marks or _LIKE_DATA.fullmatch(name) for name in names)
    if not top and (is_all_data or _cannot_be_names(names, rows[1:])):
        return 0
    if all(map(_LIKE_DATA.fullmatch, over_data)):
        raise ValueError(
            f"{table.label}: {names!s:.300} could be the header or data. Pass header={top + 1}, or "
            "header=0 if there is no header; or delimiter= if the cells were split wrongly."
        )
    return top + 1


def _cannot_be_names(first: list[str], rows: Sequence[list[str]]) -> bool:
    """A name is no value of its own column, and fractions that name columns are in order."""
    for cell, column in zip(first, itertools.zip_longest(*rows, fillvalue=""), strict=False):
        is_label = not _LIKE_DATA.fullmatch(cell) and cell in column
        if is_label or (_DATE.fullmatch(cell) and _DATE.fullmatch(column[0])):
            return True
    fractions = [float(cell) for cell in first if _FRACTION.fullmatch(cell)]
    return fractions not in (sorted(set(fractions)), sorted(set(fractions), reverse=True))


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
