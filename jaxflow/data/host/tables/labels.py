"""Reads the columns whose values are names: `group` and `categorical`."""

import contextlib
import datetime
import decimal
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import CELL, Array, Column

Vocabulary = tuple[Any, ...]


def select(column: Column, options: Options) -> str:
    """NA may name a country, so among labels only the user's own spellings are missing."""
    if column.type != CELL:
        return f"{column.sql}::VARCHAR" if _exceeds_double(column) else column.sql
    text = f"trim({column.sql})"
    return f"if(list_contains($unlabelled, {text}), '', {text})" if options.missing else text


def _exceeds_double(column: Column) -> bool:
    return column.type.startswith(("DECIMAL", "HUGEINT", "UHUGEINT")) and "[" not in column.type


def values(column: Column, array: Any) -> list[Any]:
    """What `select` fetched, as Python objects."""
    items = array.tolist()
    if column.type == "BLOB":
        return [bytes(item) if item else None for item in items]
    if _exceeds_double(column):
        exact = {text: text and _number(text) for text in set(items)}
        return list(map(exact.__getitem__, items))
    return items


def _number(text: str) -> Any:
    """The plainest Python number that holds every digit."""
    exact = decimal.Decimal(text)
    if exact.is_finite() and exact == exact.to_integral_value():
        return int(exact)
    return float(exact) if decimal.Decimal(repr(float(exact))) == exact else exact


def coded(name: str, parts: list[list[Any]]) -> tuple[Array, Vocabulary]:
    """Codes into the sorted values. A missing value is None, and comes last."""
    items = parts[0] if len(parts) == 1 else [item for part in parts for item in part]
    try:
        distinct = set(items)
        present = sorted(x for x in distinct if x is not None and x != "" and x == x)
    except TypeError:
        types = sorted({type(item).__name__ for item in items if item is not None})
        raise ValueError(
            f"column {name!r} holds values of type {' and '.join(types)}, which cannot be sorted "
            "as labels. Convert it to text or to numbers, in every file."
        ) from None
    codes = dict.fromkeys(distinct, len(present)) | {x: code for code, x in enumerate(present)}
    vocabulary = (*present, *[None] * (len(present) < len(distinct)))
    return np.fromiter(map(codes.__getitem__, items), np.int32, len(items)), vocabulary


def recoded(
    name: str, codes: Array, own: Vocabulary, given: Sequence[Any] | None
) -> tuple[Array, Vocabulary]:
    """The same values as codes into the user's vocabulary, if there is one."""
    if given is None:
        return codes, own
    places = {value: code for code, value in enumerate(given)}
    if absent := [value for value in own if value not in places]:
        places |= _across_types(absent, given)
    if unknown := [value for value in own if value not in places]:
        raise ValueError(
            f"column {name!r} holds {unknown!s:.200}, which its vocabulary {tuple(given)!s:.200} "
            "lacks. Add them at the end of it, so that the other codes keep their meaning."
        )
    return np.array([places[value] for value in own], np.int32)[codes], tuple(given)


def _across_types(values: list[Any], given: Sequence[Any]) -> dict[Any, int]:
    """A CSV file's labels are text, so text matches the value of another type that it spells."""
    codes: dict[Any, list[int]] = {}
    for code, value in enumerate(given):
        codes.setdefault(_meaning(value), []).append(code)
    matches = ((value, codes.get(_meaning(value), [])) for value in values)
    return {
        value: found[0]
        for value, found in matches
        if len(found) == 1 and isinstance(value, str) != isinstance(given[found[0]], str)
    }


def _meaning(value: Any) -> Any:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if type(value) is datetime.date:
        value = value.isoformat()
    if not isinstance(value, str):
        return value
    for parse in _number, datetime.datetime.fromisoformat:
        with contextlib.suppress(ArithmeticError, ValueError):
            if (parsed := parse(value)) == parsed:  # "nan" stays text.
                return parsed
    return {"true": True, "false": False}.get(value.lower(), value)
