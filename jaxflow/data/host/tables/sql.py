"""A table as DuckDB sees it. Users' text reaches SQL only as parameters or quoted names."""

import collections
import contextlib
import dataclasses
import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

CELL = "CELL"
"""The type of a CSV file's columns, whose text may be anything."""
_INSTALL = "Install jaxflow's tables extra, or run: pip install 'duckdb>=2.0' pyarrow"
_SAVED_INDEX = re.compile(r"__index_level_\d+__")


def connect(verb: str) -> Any:
    try:
        import duckdb
    except ImportError as error:
        raise ImportError(f"{verb} reads through DuckDB. {_INSTALL}") from error
    if int(duckdb.__version__.partition(".")[0]) < 2:
        raise ImportError(
            f"{verb} needs DuckDB 2.0 or later, since older ones misread some tables, but "
            f"{duckdb.__version__} is installed. {_INSTALL}"
        )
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
    """DuckDB's name for it, or `CELL`."""
    alias: str | None = None
    """Another name that finds it, if no column has that name."""
    is_index: bool = False
    """Whether it holds unnamed row labels, which are read only if asked for."""
    zone: datetime.tzinfo | None = dataclasses.field(default=None, compare=False)
    """The time zone that it was saved with. DuckDB keeps only the instants."""
    categories: tuple[Any, ...] | None = dataclasses.field(default=None, compare=False)
    """Its possible values, if it was saved with an order among them."""

    @property
    def is_text(self) -> bool:
        return self.type in (CELL, "VARCHAR") or bool(re.fullmatch(r"ENUM\(.*\)", self.type, re.S))

    @property
    def is_zoned(self) -> bool:
        return self.type in ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS")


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
    """SQL for the `rows.Shape` of a row."""

    def query(self, select: Sequence[str], rest: str = "", **parameters: Any) -> Any:
        return self.connection.execute(*self._statement(select, rest, parameters))

    def as_arrow(self, select: Sequence[str], **parameters: Any) -> Any:
        named = [f"{expression} AS x{number}" for number, expression in enumerate(select)]
        text, parameters = self._statement(named, "", parameters)
        self.connection.abort()  # An earlier query may have rows that nobody has fetched.
        return self.connection.sql(text, params=parameters).to_arrow_table()

    def _statement(self, select: Sequence[str], rest: str, parameters: Any) -> tuple[str, Any]:
        text = f"SELECT {', '.join(select)} FROM {self.source} {rest}"
        code = re.sub(r"""'[^']*'|"[^"]*\"""", "", text)  # A column's name may hold a $.
        given = self.parameters | parameters
        return text, {k: given[k] for k in re.findall(r"\$(\w+)", code)}

    def fetch(
        self, select: Sequence[str], texts: Sequence[str] = (), **parameters: Any
    ) -> list[Any]:
        """An array for each expression, over the data rows. It is masked where that is NULL.

        Those of `texts` come last, as Arrow arrays, which hold no Python object for each row.
        """
        if not any(column.type == CELL for column in self.columns):
            named = [f"{expression} AS x{number}" for number, expression in enumerate(select)]
            arrays = list(self.query(named, **parameters).fetchnumpy().values())
            return arrays + (self.as_arrow(texts, **parameters).columns if texts else [])
        try:
            found = self.as_arrow([*select, *texts], parallel=True, **parameters)
        except Exception:
            # Threads cannot read a quoted cell that has a line break. Other errors come again.
            found = self.as_arrow([*select, *texts], **parameters)
        arrays = found.slice(min(self.first_row, len(found))).columns
        del found
        for number in range(len(select)):
            arrays[number] = _as_numpy(arrays[number])
        return arrays

    def has(self, name: str) -> bool:
        return any(x.name.casefold() == folded(name) or x.alias == name for x in self.columns)

    def find(self, name: str) -> Column:
        found = (
            [x for x in self.columns if x.name == name]
            or [x for x in self.columns if x.name.casefold() == folded(name)]
            or [x for x in self.columns if x.alias == name]
        )
        if len(found) != 1:
            names = [column.name for column in self.columns]
            raise ValueError(
                f"{self.label} has {len(found) or 'no'} columns named {name!r}; they are "
                f"{names!s:.400}. Name one of those that is there once, in columns= if need be."
            )
        return found[0]

    def cell(self, column: Column, row: int) -> Any:
        # Python cannot hold a zoned time from DuckDB without pytz.
        value = (
            f"{column.sql}::VARCHAR"
            if "TIME ZONE" in column.type or column.is_zoned
            else column.sql
        )
        found = self.query([value], f"LIMIT 1 OFFSET {self.first_row + int(row)}").fetchone()
        return found and found[0]

    def refuse(self, column: Column, row: int, problem: str) -> ValueError:
        return ValueError(
            f"{self.label}: column {column.name!r}, data row {row + 1:,}, is "
            f"{self.cell(column, row)!r:.100}, {problem}"
        )


def _as_numpy(numbers: Any) -> Array:
    if not numbers.null_count:
        return numbers.to_numpy()
    return np.ma.array(numbers.fill_null(0).to_numpy().copy(), mask=numbers.is_null().to_numpy())


def folded(name: str) -> str:
    return name.strip().casefold()


def described(table: Table) -> list[Column]:
    """The columns of a source that has types, under DuckDB's names."""
    return [
        Column(name, '"' + name.replace('"', '""') + '"', str(kind))
        for name, kind, *_ in table.query(["*"], "LIMIT 0").description
    ]


def renamed(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """The columns under their own names. DuckDB, which ignores case, reads T and t as T and t_1."""
    result, seen = [], collections.Counter[str]()
    for number, (column, name) in enumerate(zip(columns, map(str.strip, names), strict=True)):
        is_index = bool(_SAVED_INDEX.fullmatch(name))
        repeats = seen[name.lower()]
        alias = "index" if is_index else f"{name}_{repeats}" if repeats else None
        seen[name.lower()] += 1
        if alias and name in names[:number]:
            name = alias
        result.append(
            dataclasses.replace(column, name=name or column.name, alias=alias, is_index=is_index)
        )
    return result
