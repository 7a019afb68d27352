"""Columns of lists, as flat arrays and offsets."""

from typing import Any

import numpy as np

from jaxflow.data.core.arrays import copy_checked
from jaxflow.data.core.documents import widest_type
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import Array, Table


def are_asked_for(tables: list[Table], options: Options) -> bool:
    named = (x for x in tables[0].columns if x.name in (options.columns or ()))
    return any(column.type.endswith("]") for column in named)


def read(tables: list[Table], options: Options) -> tuple[dict[str, Array], Array]:
    names = list(options.columns or ())
    if options.time is not None or options.group is not None or options.categorical:
        raise ValueError(
            f"the columns {names} hold documents, which keep the order of the rows. Leave out "
            "time, group and categorical."
        )
    parts = [_lists(table, names) for table in tables]
    lengths = np.concatenate([[0], *(lengths for _, lengths in parts)]).astype(np.int64)
    values = {name: _joined(name, [own[name] for own, _ in parts]) for name in names}
    return values, np.cumsum(lengths)


def _joined(name: str, parts: list[Array]) -> Array:
    """A file of empty lists has no type of its own."""
    parts = [part for part in parts if len(part)] or [np.zeros(0, np.int32)]
    result = np.empty(sum(map(len, parts)), widest_type([part.dtype for part in parts]))
    for part, end in zip(parts, np.cumsum(list(map(len, parts))), strict=True):
        copy_checked(f"column {name!r}", part, result[end - len(part) : end])
    return result


def _lists(table: Table, names: list[str]) -> tuple[dict[str, Array], Array]:
    import pyarrow.compute as pc

    columns = list(map(table.find, names))
    for column in columns:
        if not column.type.endswith("]") or column.type.count("[") > 1 or "VARCHAR" in column.type:
            raise ValueError(
                f"{table.label}: column {column.name!r} has type {column.type}, and documents are "
                "lists of numbers. Name only such lists in columns=, or none of them."
            )
    found = table.as_arrow([column.sql for column in columns])
    values: dict[str, Array] = {}
    lengths: Any = None
    for name, column, lists in zip(names, columns, found.columns, strict=True):
        own = pc.list_value_length(lists).fill_null(-1).to_numpy()
        lengths = own if lengths is None else lengths
        if (own < 0).any():
            raise table.refuse(column, int(own.argmin()), "which is no document. Store [] there.")
        if len(uneven := np.flatnonzero(own != lengths)):
            problem = (
                f"but {names[0]!r} has {lengths[uneven[0]]:,} tokens in document {uneven[0]:,}."
            )
            raise table.refuse(column, int(uneven[0]), f"{problem} Give both one length.")
        tokens = pc.list_flatten(lists)
        if tokens.null_count:
            first = np.argmax(tokens.is_null().to_numpy())
            row = int(np.searchsorted(np.cumsum(own), first, "right"))
            raise table.refuse(column, row, "in which a token is missing. Fill it in.")
        values[name] = tokens.to_numpy()
    return values, lengths
