"""Reads a table's columns in one pass."""

from typing import NamedTuple

from jaxflow.data.host.tables import labels, layout, numeric, rows, times
from jaxflow.data.host.tables.labels import Labels
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import CELL, Table


class Columns(NamedTuple):
    table: Table
    size: int
    numbers: dict[str, numeric.Numbers]
    labels: dict[str, Labels]
    """The categorical columns, and the group."""
    times: times.Times | None


def read(table: Table, options: Options) -> Columns:
    set_aside = set(map(table.find, options.set_aside))
    labelled = {name: table.find(name) for name in options.labels}
    kinds = numeric.kinds_of(table, options)
    texts = [column for column in table.columns if kinds[column] == "text"]
    if options.columns is None:
        unwanted = set_aside.union(texts)
        wanted = [x.name for x in table.columns if x not in unwanted and not x.is_index]
    else:
        wanted = [name for name in options.columns if name not in options.categorical]
    chosen = {name: table.find(name) for name in wanted}
    is_csv = any(column.type == CELL for column in table.columns)
    if is_csv and not texts and options.time is None and not options.skip_empty:
        layout.keep_empty_rows(table)
    time = None if options.time is None else times.query(table, options.time, kinds, options)
    select = [
        f"({table.shape_check})::TINYINT",
        *(numeric.select(column, kinds[column], options) for column in chosen.values()),
        *(time.select.values() if time else ()),
        *(labels.select(x) for x in labelled.values() if not x.is_text),
    ]
    shapes, *arrays = table.fetch(
        select,
        [labels.select(x) for x in labelled.values() if x.is_text],
        missing=options.missing_marks,
        decimal=options.decimal,
        thousands=options.thousands,
        **(time.parameters if time else {}),
    )
    kept = rows.kept(table, shapes, options)
    fetched = (array if len(kept) == len(array) else array.take(kept) for array in arrays)
    numbers = {}
    for name, column in chosen.items():
        optional = options.columns is None
        if found := numeric.checked(table, column, kinds[column], next(fetched), kept, optional):
            numbers[name] = found
    read_times = time and times.checked(table, time, [next(fetched) for _ in time.select], kept)
    texts_last = sorted(labelled.items(), key=lambda pair: pair[1].is_text)
    names = {
        name: labels.encoded(name, column, next(fetched), options) for name, column in texts_last
    }
    if is_csv and options.skip_rows is None:
        rows.require_no_totals(table, texts, {name: x.values for name, x in numbers.items()})
    return Columns(table, len(kept), numbers, names, read_times)
