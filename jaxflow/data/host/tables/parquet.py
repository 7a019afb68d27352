"""Opens Parquet files, with the columns that their folders' names hold."""

import base64
import dataclasses
import glob
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxflow.data.host.tables import frames, sql, zones
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import Column, Table

_SOURCE = "read_parquet($path, hive_partitioning=false)"
_NULL = "__HIVE_DEFAULT_PARTITION__"
_TYPES = {
    "BOOLEAN": re.compile("true|false", re.I),
    "BIGINT": re.compile(r"-?\d{1,18}"),
    "DOUBLE": re.compile(r"-?\d+\.\d+(e[-+]?\d+)?|-?\d+e[-+]\d+|-?\d{1,15}|-?inf|nan", re.I),
    "VARCHAR": re.compile(".*", re.S),
}


def tables(connection: Any, paths: Sequence[Path], root: Path, options: Options) -> list[Table]:
    """A table for each file. Each folder `key=value` below `root` gives it a column."""
    names = [glob.escape(str(path.resolve())) for path in paths]
    opened = [
        _table(Table(connection, str(path), _SOURCE, {"path": name}), schema, options)
        for path, name, schema in zip(paths, names, _schemas(connection, names), strict=True)
    ]
    partitions = [_partition(path, root) for path in paths]
    for number, key in enumerate(dict.fromkeys(key for each in partitions for key in each)):
        texts = {each.get(key, _NULL) for each in partitions} - {_NULL}
        kind = next(name for name, form in _TYPES.items() if all(map(form.fullmatch, texts)))
        for table, partition in zip(opened, partitions, strict=True):
            if all(column.name != key for column in table.columns):
                value = partition.get(key, _NULL)
                table.parameters[f"key{number}"] = None if value == _NULL else value
                table.columns.append(Column(key, f"$key{number}::{kind}", kind))
    return opened


def _partition(path: Path, root: Path) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in path.absolute().parts[len(root.parts) : -1])
    return {urllib.parse.unquote(k): urllib.parse.unquote(v) for k, sign, v in pairs if k and sign}


def _table(table: Table, schema: list[tuple[str, bool]], options: Options) -> Table:
    names = [name for name, _ in schema]
    columns = [
        _as_integers(column) if is_whole and column.type == "DOUBLE" else column
        for column, (_, is_whole) in zip(sql.described(table), schema, strict=True)
    ]
    if options.categorical or any(column.is_zoned for column in columns):
        query = "SELECT value FROM parquet_kv_metadata($path) WHERE key = 'ARROW:schema'"
        for (encoded,) in table.connection.execute(query, table.parameters).fetchall():
            columns = _with_arrow_types(table, columns, names, encoded)
    table.columns = sql.renamed(columns, names)
    return table


def _with_arrow_types(
    table: Table, columns: list[Column], names: list[str], encoded: bytes
) -> list[Column]:
    """Parquet itself stores no time zone, and no order among categories."""
    import pyarrow.parquet

    schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(base64.b64decode(encoded)))
    types, result = dict(zip(schema.names, schema.types, strict=True)), []
    for column, name in zip(columns, names, strict=True):
        zone, categories = zones.named(getattr(types.get(name), "tz", None)), None
        # Other writers may store a column's dictionary in any order.
        if getattr(types.get(name), "ordered", False) and schema.pandas_metadata:
            with pyarrow.parquet.ParquetFile(table.label) as file:
                categories = frames.ordered_categories(file.read([name]).column(0))
        result.append(dataclasses.replace(column, zone=zone, categories=categories))
    return result


def _schemas(connection: Any, paths: list[str]) -> list[list[tuple[str, bool]]]:
    """For each file, each column's own name, and whether it holds decimals with no fraction."""
    query = """SELECT name, coalesce(num_children, 0), converted_type = 'DECIMAL' AND scale = 0
        FROM parquet_schema(?)"""
    # Each file lists a root, and each entry is followed by all that is nested in it.
    entries = iter(connection.execute(query, [paths]).fetchall())

    def entry() -> tuple[str, bool]:
        name, children, is_whole = next(entries)
        for _ in range(children):
            entry()
        return name, bool(is_whole)

    return [[entry() for _ in range(count)] for _, count, _ in entries]


def _as_integers(column: Column) -> Column:
    """DuckDB reads decimals of more than 38 digits as doubles."""
    lost = "error('Not implemented: integers beyond 2**53 in decimals of more than 38 digits.')"
    exact = f"CASE WHEN abs({column.sql}) >= 2 ** 53 THEN {lost} ELSE {column.sql}::BIGINT END"
    return dataclasses.replace(column, sql=exact, type="BIGINT")
