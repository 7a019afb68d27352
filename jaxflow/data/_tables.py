"""Datasets from CSV files, Parquet files and data frames."""

import contextlib
import glob
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxflow.data._dataset import Dataset, assembled
from jaxflow.data._recipe import source_stage
from jaxflow.data.host.paths import Paths, files
from jaxflow.data.host.tables import frames, layout, series, sql
from jaxflow.data.host.tables.columns import Options
from jaxflow.data.indexed import sources
from jaxflow.data.indexed.segments import Segments

Names = str | Sequence[str]
Categorical = Names | Mapping[str, Sequence[Any]]


def from_csv(
    path: Paths,
    *,
    columns: Names | None = None,
    time: str | None = None,
    group: str | None = None,
    max_gap: Any = None,
    categorical: Categorical = (),
    date_format: str | None = None,
    missing: Names = (),
    decimal: str = ".",
    thousands: str = "",
    skip_rows: Sequence[int] | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """The rows of CSV files (a path, a list or a glob), as dicts of numeric and boolean columns.

    The first five options are those of `from_table`. The rest settle what a file leaves open, and
    the error for such a file names the one to use. Empty cells and NA are NaN.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "sales.csv")
    ...     _ = path.write_text("Sales;\\nday;sold\\n2024-01-02;5\\n2024-01-01;3\\n")
    ...     [int(row["sold"]) for row in jf.data.from_csv(path, time="day")]
    [3, 5]
    """
    if decimal == thousands or len(decimal) != 1:
        raise ValueError(
            f"from_csv: decimal is {decimal!r} and thousands is {thousands!r}. Pass two different "
            "characters, such as decimal=',' and thousands='.'."
        )
    paths = files("from_csv", path)
    return _dataset(
        "from_csv",
        lambda connection: [
            layout.csv_table(connection, x, delimiter, encoding, header) for x in paths
        ],
        (columns, time, group, max_gap, categorical, date_format),
        missing=_names(missing),
        decimal=decimal,
        thousands=thousands,
        skip_rows=None if skip_rows is None else list(map(operator.index, skip_rows)),
    )


def from_parquet(
    path: Paths,
    *,
    columns: Names | None = None,
    time: str | None = None,
    group: str | None = None,
    max_gap: Any = None,
    categorical: Categorical = (),
    date_format: str | None = None,
) -> Dataset:
    """The rows of Parquet files (a path, a list or a glob), with the options of `from_table`."""
    paths, source = files("from_parquet", path), "read_parquet($path, hive_partitioning=false)"

    def tables(connection: Any) -> list[sql.Table]:
        return [
            sql.typed(connection, str(x), source, path=glob.escape(str(x.resolve()))) for x in paths
        ]

    return _dataset(
        "from_parquet", tables, (columns, time, group, max_gap, categorical, date_format)
    )


def from_table(
    frame: Any,
    *,
    columns: Names | None = None,
    time: str | None = None,
    group: str | None = None,
    max_gap: Any = None,
    categorical: Categorical = (),
    date_format: str | None = None,
) -> Dataset:
    """The rows of a pandas, Polars or Arrow table, as dicts of its numeric and boolean columns.

    `columns` chooses some. `time` orders the rows by a column, `group` makes a segment for each
    value of one, and `max_gap` cuts segments where time jumps by more. `categorical` columns become
    int32 codes into `ds.vocabulary`; pass another dataset's vocabulary to get the same codes.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"shop": ["b", "a", "b"], "sold": [1.0, 2.0, 3.0]})
    >>> ds = jf.data.from_table(frame, group="shop", categorical="shop")
    >>> ds.vocabulary, [window["sold"].tolist() for window in ds.sliding_window(2)]
    ({'shop': ('a', 'b')}, [[1.0, 3.0]])
    """
    if not (hasattr(frame, "__arrow_c_stream__") or hasattr(frame, "reset_index")):
        raise TypeError(
            f"from_table: got {type(frame).__name__}. Pass a pandas, Polars or Arrow table; "
            "from_arrays takes a dict of arrays."
        )
    is_pandas = hasattr(frame, "reset_index")
    frame = frames.with_index(frame, time) if is_pandas else frame

    def tables(connection: Any) -> list[sql.Table]:
        if is_pandas and columns is None:
            frames.require_unmixed(frame, [time, group, *_names(categorical)])
        connection.register("frame", frame)
        return [sql.typed(connection, "The table", "frame")]

    return _dataset("from_table", tables, (columns, time, group, max_gap, categorical, date_format))


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def _vocabularies(categorical: Categorical) -> Mapping[str, Sequence[Any] | None]:
    if not isinstance(categorical, Mapping):
        return dict.fromkeys(_names(categorical))
    for name, values in categorical.items():
        if not isinstance(values, list | tuple) or len(set(values)) < len(values):
            raise ValueError(
                f"the vocabulary of {name!r} is {values!r:.100}. Pass a list of distinct values, "
                "in the order of their codes."
            )
    return {str(name): values for name, values in categorical.items()}


def _dataset(
    verb: str, tables: Callable[[Any], list[sql.Table]], shared: tuple[Any, ...], **own: Any
) -> Dataset:
    columns, time, group, max_gap, categorical, date_format = shared
    time, group = (None if name is None else str(name) for name in (time, group))
    if time is None and (max_gap is not None or date_format is not None):
        raise ValueError(f"{verb}: max_gap and date_format need a time column. Name it with time=.")
    with contextlib.closing(sql.connect(verb)) as connection:
        import duckdb

        try:
            opened = tables(connection)
            by_file = group == "filename" and all(x.name != group for x in opened[0].columns)
            chosen = None if columns is None else _names(columns)
            group = None if by_file else group
            options = Options(chosen, time, group, _vocabularies(categorical), date_format, **own)
            result = series.arranged(opened, options, max_gap, by_file)
        except duckdb.Error as error:
            raise _unreadable(verb, str(error)) from None
        except ValueError as error:
            raise ValueError(f"{verb}: {error}") from None
    source = sources.arrays(verb, [result.columns], Segments.of(result.lengths))
    return assembled(source, (source_stage(verb, source, result.vocabulary),))


def _unreadable(verb: str, message: str) -> ValueError:
    cause = " ".join(message.partition("Possible")[0].split())
    remedy = "Check that the file is whole, and of that format."
    if message.startswith("Not implemented"):
        remedy = "Convert the columns of that type, such as float16 or periods, or drop them."
    if "unicode" in message:
        remedy = "Pass encoding='latin-1' or 'utf-16', or save the file as UTF-8."
    return ValueError(f"{verb}: {cause:.500} {remedy}")
