"""Shows DuckDB a pandas, Polars or Arrow table, in types that it reads without changing a value.

Only the columns that will be read are shown, so one of an exotic type is merely left out.
"""

import dataclasses
import datetime
import decimal
import numbers
import operator
from typing import Any

import numpy as np

from jaxflow.data.host.tables import labels, sql, zones
from jaxflow.data.host.tables.options import Options
from jaxflow.data.host.tables.sql import Column, Table

_NUMBER_TYPES = numbers.Real, decimal.Decimal, np.bool_
_FRACTIONS, _INTEGERS = "DECIMAL(38,1)", "DECIMAL(38,0)"


@dataclasses.dataclass(frozen=True)
class _Shown:
    values: Any
    type: str | None = None
    """Set where the values are text that spells long numbers."""
    zone: Any = None
    categories: tuple[Any, ...] | None = None


def table(connection: Any, frame: Any, options: Options) -> Table:
    result = Table(connection, "The table", "frame", {})
    if hasattr(frame, "reset_index"):
        names, shown, frame = _from_pandas(frame, options)
    elif hasattr(frame, "collect_schema"):
        names, shown, frame = _from_polars(frame, options)
    elif hasattr(getattr(frame, "schema", None), "field"):
        names, shown, frame = _from_arrow(frame, options)
    else:
        connection.register("frame", frame)
        columns = sql.described(result)
        result.columns = sql.renamed(columns, [column.name for column in columns])
        return result
    unnamed = "C" if hasattr(frame, "reset_index") else "v"  # as DuckDB calls them
    columns = [Column(f"{unnamed}{number}", "NULL", "VARCHAR") for number in range(len(names))]
    if shown:
        connection.register("frame", frame)
        for (number, own), column in zip(shown.items(), sql.described(result), strict=True):
            kind = own.type or column.type
            columns[number] = Column(
                columns[number].name, column.sql, kind, zone=own.zone, categories=own.categories
            )
    else:
        result.source = "range(1)"
    result.columns = sql.renamed(columns, names)
    return result


def _named(names: list[str], wanted: list[str]) -> set[int]:
    """The places of the columns that any of `wanted` could find."""
    folded = set(map(sql.folded, wanted))
    columns = sql.renamed([Column("", "", "")] * len(names), names)
    return {
        number
        for number, column in enumerate(columns)
        if sql.folded(column.name) in folded
        or column.alias in wanted
        or (wanted and not column.name)
    }


def _to_read(names: list[str], are_numbers: list[bool], options: Options) -> list[int]:
    named = _named(names, [*options.set_aside, *(options.columns or ())])
    by_default = options.columns is None
    return [
        n for n, is_number in enumerate(are_numbers) if n in named or (is_number and by_default)
    ]


def _from_polars(frame: Any, options: Options) -> tuple[list[str], dict[int, _Shown], Any]:
    import polars

    are_numbers = [x.is_numeric() or x == polars.Boolean for x in frame.dtypes]
    shown, columns = {}, frame.get_columns()
    for number in _to_read(frame.columns, are_numbers, options):
        values = columns[number]
        if str(values.dtype).endswith("Int128"):
            shown[number] = _Shown(values.cast(polars.String), _INTEGERS)
        elif str(values.dtype) == "Float16":
            shown[number] = _Shown(values.cast(polars.Float32))
        elif values.dtype == polars.Enum:
            shown[number] = _Shown(values, categories=tuple(values.dtype.categories))
        else:
            shown[number] = _Shown(values, zone=zones.named(getattr(values.dtype, "time_zone", "")))
    return frame.columns, shown, polars.DataFrame({f"c{n}": x.values for n, x in shown.items()})


def _from_arrow(frame: Any, options: Options) -> tuple[list[str], dict[int, _Shown], Any]:
    import pyarrow

    frame = pyarrow.table(frame)
    names, are_numbers = frame.schema.names, list(map(_is_arrow_number, frame.schema.types))
    shown = {n: _arrow_column(frame.column(n)) for n in _to_read(names, are_numbers, options)}
    return names, shown, pyarrow.table({f"c{n}": x.values for n, x in shown.items()})


def _decoded(kind: Any) -> Any:
    """The Arrow type of the values, however they are stored."""
    from pyarrow import types

    kind = getattr(kind, "storage_type", kind)
    return kind.value_type if types.is_dictionary(kind) or types.is_run_end_encoded(kind) else kind


def _is_arrow_number(kind: Any) -> bool:
    from pyarrow import types

    tests = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    return any(test(_decoded(kind)) for test in tests)


def _arrow_column(values: Any) -> _Shown:
    from pyarrow import types

    kind = _decoded(values.type)
    if types.is_decimal256(kind) or (types.is_decimal(kind) and kind.scale < 0):
        return _Shown(values.cast("string"), _FRACTIONS if kind.scale > 0 else _INTEGERS)
    if types.is_float16(kind):
        return _Shown(values.cast("float32"))
    zone = zones.named(getattr(kind, "tz", ""))
    return _Shown(values, zone=zone, categories=ordered_categories(values))


def ordered_categories(values: Any) -> tuple[Any, ...] | None:
    """Those of an Arrow column, if it has any."""
    if not getattr(values.type, "ordered", False):
        return None
    found = (x for chunk in values.chunks for x in chunk.dictionary.to_pylist())
    return tuple(dict.fromkeys(map(labels.category, found)))


def _from_pandas(frame: Any, options: Options) -> tuple[list[str], dict[int, _Shown], Any]:
    import pandas

    frame = _with_index(frame, options.time).reset_index(drop=True)
    names = list(map(str, frame.columns))
    named = _named(names, [*options.set_aside, *(options.columns or ())])
    set_aside, shown = _named(names, options.set_aside), {}
    for number, (_, values) in enumerate(frame.items()):
        if number in named or options.columns is None:
            own = _pandas_column(names[number], values, number in named, number in set_aside)
            if own is not None and getattr(values.dtype, "ordered", False):
                categories = tuple(map(labels.category, values.dtype.categories.tolist()))
                own = dataclasses.replace(own, categories=categories)
            if own is not None:
                shown[number] = own
    columns = {f"c{number}": _contiguous(own.values) for number, own in shown.items()}
    return names, shown, pandas.DataFrame(columns, copy=False)


def _contiguous(values: Any) -> Any:
    """DuckDB would copy a strided column itself, but with a call that NumPy deprecates."""
    is_plain = isinstance(values.dtype, np.dtype) and values.to_numpy().flags.c_contiguous
    return values if is_plain else values.copy()


def _with_index(frame: Any, time: str | None) -> Any:
    """A named index is a column like any other, and `time="index"` names one that is not."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    has_column = any(sql.folded(str(name)) == "index" for name in frame.columns)
    if time == "index" and list(frame.index.names) == [None] and not has_column:
        frame = frame.rename_axis(time)
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named) if named else frame


def _is_text(values: Any) -> bool:
    import pandas

    return pandas.api.types.infer_dtype(values) in ("string", "bytes", "empty")


def _pandas_column(name: str, values: Any, is_named: bool, is_set_aside: bool) -> _Shown | None:
    """None for a column that holds no numbers and was not asked for."""
    import pandas

    dtype = values.dtype
    if isinstance(dtype, pandas.ArrowDtype):
        if not is_named and not _is_arrow_number(dtype.pyarrow_dtype):
            return None
        own = _arrow_column(values.array.__arrow_array__())
        array = pandas.arrays.ArrowExtensionArray(own.values)
        return dataclasses.replace(own, values=pandas.Series(array))
    if isinstance(getattr(dtype, "categories", None), pandas.IntervalIndex):  # from pandas.cut
        values = values.cat.rename_categories(str)
    elif isinstance(dtype, pandas.CategoricalDtype) and not _is_text(dtype.categories):
        # A missing value would make floats of integers.
        values = values.astype(object) if values.hasnans else pandas.Series(np.asarray(values))
    elif isinstance(dtype, pandas.SparseDtype):
        values = values.sparse.to_dense()
    elif isinstance(dtype, np.dtype) and not dtype.isnative:
        values = values.astype(dtype.newbyteorder("="))
    elif isinstance(dtype, pandas.PeriodDtype) and is_named:
        values = values.dt.to_timestamp()
    if values.dtype == object:
        return _objects(name, values, is_named, is_set_aside)
    if values.dtype.kind in "biuf":
        return _Shown(values)
    zone = getattr(values.dtype, "tz", None)
    if is_named and zone is not None:  # DuckDB would drop the nanoseconds of a time with a zone.
        values = values.dt.tz_convert(None)
    return _Shown(values, zone=zone) if is_named else None


def _objects(name: str, values: Any, is_named: bool, is_set_aside: bool) -> _Shown | None:
    """A column of Python objects, typed from every one of them."""
    if _is_text(values):
        return _Shown(values) if is_named else None
    is_present = values.notna().to_numpy()
    present = values.to_numpy()[is_present]
    types = set(map(type, present))
    if types and all(issubclass(kind, _NUMBER_TYPES) for kind in types):
        return _numbers(values, is_present, types, is_set_aside)
    if not is_set_aside and any(issubclass(kind, _NUMBER_TYPES) for kind in types):
        is_number = np.array([isinstance(value, _NUMBER_TYPES) for value in present])
        if is_number.mean() > 0.5:
            row = np.flatnonzero(is_present)[is_number.argmin()]
            raise ValueError(
                f"column {name!r}, data row {row + 1:,}, is {values[row]!r:.100}, among numbers. "
                "Convert the column with pandas.to_numeric, or leave it out of columns=."
            )
    if not is_named:
        return None
    if types and types <= {list, np.ndarray}:
        return _lists(values, is_present)
    has_zones = all(issubclass(kind, datetime.datetime) for kind in types)
    own_zones = list(map(operator.attrgetter("tzinfo"), present)) if has_zones and types else [None]
    # DuckDB would convert every value to the type of a sample, and drop their offsets.
    if len(types) > 1 or own_zones.count(own_zones[0]) < len(own_zones):
        return _Shown(_as_text(values, is_present))
    return _Shown(values, zone=own_zones[0])


def _lists(values: Any, is_present: Any) -> _Shown:
    """NumPy's empty array is of floats, and would make floats of all the others."""
    import pandas
    import pyarrow

    pairs = zip(values, is_present, strict=True)
    items: Any = [(x if len(x) else []) if is_there else None for x, is_there in pairs]
    try:
        lists = pyarrow.array(items)
    except (pyarrow.ArrowException, OverflowError):  # DuckDB joins arrays of several types.
        return _Shown(values)
    return _Shown(pandas.Series(pandas.arrays.ArrowExtensionArray(lists)))


def _as_text(values: Any, is_present: Any) -> Any:
    return values.map(str).astype(object).where(is_present, None)


def _numbers(values: Any, is_present: Any, types: set[type], is_set_aside: bool) -> _Shown:
    import pandas

    present = values.to_numpy()[is_present]

    def column(dtype: Any, container: Any) -> Any:
        filled = np.zeros(len(values), dtype)
        filled[is_present] = present
        return pandas.Series(container(filled, ~is_present))

    if types <= {bool, np.bool_}:
        return _Shown(column(bool, pandas.arrays.BooleanArray))
    if all(issubclass(kind, numbers.Integral) for kind in types):
        for dtype in np.int32, np.int64:
            try:
                return _Shown(column(dtype, pandas.arrays.IntegerArray))
            except OverflowError:
                continue
    is_whole = all(
        isinstance(x, numbers.Integral) or (isinstance(x, decimal.Decimal) and _has_no_point(x))
        for x in present
    )
    if is_whole or (is_set_aside and decimal.Decimal in types):
        return _Shown(_as_text(values, is_present), _INTEGERS if is_whole else _FRACTIONS)
    return _Shown(column(np.float64, pandas.arrays.FloatingArray))


def _has_no_point(value: decimal.Decimal) -> bool:
    return value.is_finite() and int(value.as_tuple().exponent) >= 0
