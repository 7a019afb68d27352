"""Reads the columns whose values are names: `group` and `categorical`."""

import contextlib
import datetime
import decimal
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import CELL, Array, Column

Vocabulary = tuple[Any, ...]
_SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


class Labels(NamedTuple):
    """One table's part of a column, as codes into some values."""

    codes: Array
    values: list[Any]
    categories: Vocabulary | None


def select(column: Column) -> str:
    return f"{column.sql}::VARCHAR" if column.is_text or _exceeds_double(column) else column.sql


def _exceeds_double(column: Column) -> bool:
    return column.type.startswith(("DECIMAL", "HUGEINT", "UHUGEINT")) and "[" not in column.type


def encoded(name: str, column: Column, array: Any, options: Options) -> Labels:
    """What `select` fetched. Only distinct values become Python objects, if they can be told."""
    import pyarrow

    if column.is_text or array.dtype.kind in "biuf":
        if not column.is_text:
            array = pyarrow.chunked_array([pyarrow.array(array)])
        array = array.dictionary_encode("encode").combine_chunks()
        values = array.dictionary.to_pylist()
        if column.type == CELL:  # NA may name a country, so only the user's spellings are missing.
            missing = {text.strip() for text in options.missing}
            values = [None if x in missing else x for x in (x and x.strip(_SPACES) for x in values)]
        return Labels(array.indices.to_numpy(), values, column.categories)
    items = array.tolist()
    if column.type == "BLOB":
        items = [bytes(item) if item else None for item in items]
    try:
        places = {item: place for place, item in enumerate(dict.fromkeys(items))}
    except TypeError:
        raise _unsortable(name, items) from None
    values = [x and _number(x) for x in places] if _exceeds_double(column) else list(places)
    codes = np.fromiter(map(places.__getitem__, items), np.int32, len(items))
    return Labels(codes, values, column.categories)


def category(value: Any) -> Any:
    """A declared category as a label. Intervals, dates and the like are their text."""
    return value if isinstance(value, str | bytes | int | float) else str(value)


def _number(text: str) -> Any:
    """The plainest Python number that holds every digit."""
    exact = decimal.Decimal(text)
    if exact.is_finite() and exact == exact.to_integral_value():
        return int(exact)
    return float(exact) if decimal.Decimal(repr(float(exact))) == exact else exact


def coded(name: str, parts: list[Labels]) -> tuple[Array, Vocabulary]:
    """Codes into the sorted values. A missing value is None, and comes last."""
    distinct = {value for part in parts for value in part.values}
    try:
        present = sorted(x for x in distinct if x is not None and x != "" and x == x)
    except TypeError:
        raise _unsortable(name, distinct) from None
    places, vocabulary = {x: n for n, x in enumerate(present)}, tuple(present)
    vocabulary += (None,) * (len(present) < len(distinct))
    codes = [
        np.array([places.get(x, len(present)) for x in part.values], np.int32)[part.codes]
        for part in parts
    ]
    return codes[0] if len(codes) == 1 else np.concatenate(codes), vocabulary


def _unsortable(name: str, items: Iterable[Any]) -> ValueError:
    types = sorted({type(item).__name__ for item in items if item is not None})
    return ValueError(
        f"column {name!r} holds values of type {' and '.join(types)}, which cannot be sorted "
        "as labels. Convert it to text or to numbers, in every file."
    )


def declared(parts: list[Labels], own: Vocabulary) -> Vocabulary | None:
    """The ordered categories, if every table has some."""
    orders = [part.categories for part in parts if part.categories is not None]
    if len(orders) < len(parts):
        return None
    values = [value for order in sorted(orders, key=len, reverse=True) for value in order]
    return tuple(dict.fromkeys([*values, *[None] * (None in own)]))


def as_column(values: Vocabulary) -> Array:
    """Numbers and times in their own dtype, and anything else as objects."""
    result = np.fromiter(values, object, len(values))
    types = set(map(type, values))
    if types == {datetime.datetime}:
        return result.astype("M8[us]")
    if types in ({bool}, {float}) or (types == {int} and max(map(abs, values)) < 2**63):
        return np.array(values)
    return result


def recoded(
    name: str, codes: Array, own: Vocabulary, given: Sequence[Any] | None
) -> tuple[Array, Vocabulary]:
    """The same values as codes into a given vocabulary, in which `...` stands for any other."""
    if given is None:
        return codes, own
    places = {value: code for code, value in enumerate(given)}
    if absent := [value for value in own if value not in places]:
        places |= _across_types(absent, given)
    if (unknown := [value for value in own if value not in places]) and ... not in places:
        raise ValueError(
            f"column {name!r} holds {unknown!s:.200}, which its vocabulary {tuple(given)!s:.200} "
            "lacks. Add them at the end of it, so that the other codes keep their meaning. To give "
            "all such values one code, add ... there, as in [*vocabulary, ...]."
        )
    table = np.array([places.get(value, places.get(...)) for value in own], np.int32)
    return table[codes], tuple(given)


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
