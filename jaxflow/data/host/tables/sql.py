"""A table as DuckDB sees it. Users' text reaches SQL only as parameters or quoted names."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Any


def connect(verb: str) -> Any:
    try:
        import duckdb
    except ImportError as error:
        raise ImportError(
            f"{verb} reads through DuckDB. Install jaxflow's tables extra, or run: "
            "pip install duckdb"
        ) from error
    offline: Any = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config=offline)
    connection.execute("SET TimeZone = 'UTC'")
    with contextlib.suppress(duckdb.InvalidInputException):  # in a notebook with no ipywidgets
        connection.execute("SET enable_progress_bar = false")
    return connection


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    sql: str
    type: str
    """DuckDB's name for it, or `CELL` for the text of a CSV file, which may be anything."""


@dataclasses.dataclass
class Table:
    connection: Any
    label: str
    """How messages name it."""
    source: str
    """What follows FROM."""
    parameters: dict[str, Any]
    columns: list[Column] = dataclasses.field(default_factory=list)
    first_row: int = 0
    """How many rows are a title or the header."""
    shape_check: str = "0"
    """1 for a row with too few cells, 2 for too many, and -1 if its last could hold more rows."""

    def query(self, select: Sequence[str], rest: str = "", **parameters: Any) -> Any:
        text = f"SELECT {', '.join(select)} FROM {self.source} {rest}"
        code = re.sub(r"""'[^']*'|"[^"]*\"""", "", text)  # A column's name may hold a $.
        used = {k: v for k, v in (self.parameters | parameters).items() if f"${k}" in code}
        return self.connection.execute(text, used)

    def cell(self, column: Column, row: int) -> Any:
        return self.query([column.sql], f"LIMIT 1 OFFSET {self.first_row + int(row)}").fetchone()[0]

    def refuse(self, column: Column, row: int, problem: str) -> ValueError:
        return ValueError(
            f"{self.label}: column {column.name!r}, data row {row + 1:,}, is "
            f"{self.cell(column, row)!r:.100}, {problem}"
        )


def typed(connection: Any, label: str, source: str, **parameters: Any) -> Table:
    """A table whose columns have types of their own."""
    table = Table(connection, label, source, parameters)
    for name, kind, *_ in table.query(["*"], "LIMIT 0").description:
        table.columns.append(Column(name.strip(), '"' + name.replace('"', '""') + '"', str(kind)))
    return table
