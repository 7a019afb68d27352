"""Joins tables into the columns of series."""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.data.host.tables import arrangement, calendar, columns, grid, labels, numeric, sorting
from jaxflow.data.host.tables.arrangement import Arrangement
from jaxflow.data.host.tables.columns import Columns
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import Array, Table

_BY_FILE = "filename"


class Series(NamedTuple):
    columns: dict[str, Array]
    arrangement: Arrangement
    lengths: Array
    names: dict[str, Array]
    """The group columns, with a row for each series."""
    vocabulary: dict[str, labels.Vocabulary]
    left_out: tuple[str, ...]


def arranged(tables: Sequence[Table], options: Options) -> Series:
    group, options = options.group or (), _without_absent(tables, options)
    files = [columns.read(table, options) for table in tables]
    parts = [part for part in files if part.size] or files[:1]  # A file with no rows has no types.
    numbers = _numbers(parts)
    _require_columns(tables[0], [*numbers, *options.categorical], options)
    coded = {name: labels.coded(name, [x.labels[name] for x in parts]) for name in options.labels}
    keys = {x: coded[x] if x in (options.group or ()) else _by_file(files) for x in group}
    rows = arrangement.of(parts, [codes for codes, _ in keys.values()], options)
    firsts = rows.series_starts if rows.order is None else rows.order[rows.series_starts]
    names = {k: labels.as_column(values)[codes[firsts]] for k, (codes, values) in keys.items()}
    places = np.arange(len(firsts))
    if group and not options.group:  # A file with no rows is a series too.
        names, places = {_BY_FILE: labels.as_column(keys[_BY_FILE][1])}, keys[_BY_FILE][0][firsts]
    result = {name: sorting.taken(numbers.pop(name), rows.order) for name in list(numbers)}
    coded = {x: (sorting.taken(coded[x][0], rows.order), coded[x][1]) for x in options.categorical}
    clocks = [part.times for part in parts if part.times is not None]
    if options.freq is not None and (filled := grid.of(rows, clocks, options)):
        result = {name: _filled(name, x, filled, tables[0], options) for name, x in result.items()}
        # A label holds until the next real row, so a static one stays so and none is foreseen.
        coded = {name: (codes[filled.sources], own) for name, (codes, own) in coded.items()}
        rows = filled.arrangement
    vocabulary = {}
    for name, given in options.categorical.items():
        if given is None:
            given = labels.declared([part.labels[name] for part in parts], coded[name][1])
        result[name], vocabulary[name] = labels.recoded(name, *coded[name], given)
    if options.calendar and rows.times is not None:
        result |= calendar.columns(rows.times, options.calendar)
    lengths = np.zeros(max(map(len, names.values()), default=1), np.int64)
    lengths[places] = rows.series_lengths
    return Series(result, rows, lengths, names, vocabulary, _left_out(parts, options))


def _without_absent(tables: Sequence[Table], options: Options) -> Options:
    """A vocabulary from training may name a column, such as the label, that new data lacks."""
    group = options.group
    if group and _BY_FILE in group and all(x.name != _BY_FILE for x in tables[0].columns):
        group = [name for name in group if name != _BY_FILE]
    categorical = {
        name: given
        for name, given in options.categorical.items()
        if given is None or any(table.has(name) for table in tables)
    }
    return dataclasses.replace(options, group=group, categorical=categorical)


def _require_columns(table: Table, chosen: list[str], options: Options) -> None:
    if not chosen and not options.calendar:
        names = [column.name for column in table.columns]
        lists = [column.name for column in table.columns if column.type.endswith("]")]
        remedy = "Pass categorical= for text, or delimiter= if the cells were not split."
        raise ValueError(
            f"{table.label} has no numeric column among {names!s:.300}. "
            + (f"To read lists as documents, pass columns={lists[:1]}." if lists else remedy)
        )
    if taken := [name for name in options.calendar if name in chosen]:
        raise ValueError(
            f"calendar would add a column {taken[0]!r}, but {table.label} has one already. Leave "
            "it out of calendar=, or out of columns=."
        )


def _by_file(parts: list[Columns]) -> tuple[Array, labels.Vocabulary]:
    """Each file is named by its path from the folder that they share."""
    paths = [os.path.abspath(part.table.label) for part in parts]
    folder = os.path.commonpath([os.path.dirname(path) for path in paths])
    codes = np.repeat(np.arange(len(parts), dtype=np.int32), [part.size for part in parts])
    return codes, tuple(os.path.relpath(path, folder) for path in paths)


def _filled(name: str, values: Array, filled: grid.Grid, table: Table, options: Options) -> Array:
    times, column = filled.arrangement.times, table.find(name)
    if column == table.find(str(options.time)) and times is not None:
        return times.values
    if column in map(table.find, options.group or ()):
        return values[filled.sources]
    if values.dtype.kind != "f":
        floats = values.astype(jax.dtypes.canonicalize_dtype(np.float64))
        with np.errstate(invalid="ignore"):
            rounded = values[floats.astype(values.dtype) != values]
        if len(rounded):
            raise ValueError(
                f"column {name!r} holds {rounded[0]}, which a float would round, and freq makes "
                "floats of it for the missing rows. Pass it as categorical=, or leave it out of "
                "columns=."
            )
        values = floats
    values = values[filled.sources]
    values[filled.added] = np.nan
    return values


def _left_out(parts: list[Columns], options: Options) -> tuple[str, ...]:
    names = dict.fromkeys(column.name for part in parts for column in part.table.columns)
    shared = set.intersection(*(set(part.numbers) for part in parts))
    for part in parts:
        used = (x.column for k, x in part.numbers.items() if k in shared or _has_values(x))
        for column in [*used, *map(part.table.find, options.categorical)]:
            names.pop(column.name, None)
    return tuple(names)


def _has_values(numbers: numeric.Numbers) -> bool:
    return not np.isnan(numbers.values).all()


def _numbers(parts: list[Columns]) -> dict[str, Array]:
    """The numeric columns of all the tables. Where one has no values, the others give its type."""
    result = {}
    for name in dict.fromkeys(name for part in parts for name in part.numbers):
        holders = [part for part in parts if name in part.numbers]
        if len(holders) < len(parts):
            holders = [part for part in holders if _has_values(part.numbers[name])]
        if holders:
            own = [x.numbers.get(name) or _missing(x, name, holders[0]) for x in parts]
            result[name] = numeric.joined(own)
    return result


def _missing(part: Columns, name: str, holder: Columns) -> numeric.Numbers:
    """NaN for a column that is not numeric in this table because it has no values."""
    table = part.table
    for column in table.columns:
        if column.name == name and not table.query([f"count({column.sql})"]).fetchone()[0]:
            values = np.full(part.size, np.nan, np.float32)
            return numeric.Numbers(values, table, column, np.arange(part.size), False)
    raise ValueError(
        f"{table.label} has the numeric columns {list(part.numbers)!s:.400}, without the "
        f"{name!r} of {holder.table.label}. Choose some with columns=."
    )
