"""Datasets from CSV files, Parquet files and data frames."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from jaxflow.data._dataset import Dataset, assembled
from jaxflow.data._ragged import documents
from jaxflow.data.core.metadata import Lineage
from jaxflow.data.core.segments import Segments
from jaxflow.data.handles.recipe import source_stage, with_catalog
from jaxflow.data.host.paths import Paths, common_folder, files
from jaxflow.data.host.tables import frames, layout, lists, parquet, series, sql
from jaxflow.data.host.tables.calendar import FEATURES
from jaxflow.data.host.tables.options import Options
from jaxflow.data.ops import array_sources

Names = str | Sequence[str]
Categorical = Names | Mapping[str, Sequence[Any]]


def from_csv(
    path: Paths,
    *,
    columns: Names | None = None,
    time: str | None = None,
    group: Names | None = None,
    max_gap: Any = None,
    categorical: Categorical = (),
    date_format: str | None = None,
    freq: Any = None,
    calendar: Names = (),
    missing: Names = (),
    decimal: str = ".",
    thousands: str = "",
    skip_rows: Sequence[int | Literal["empty"]] | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8",
) -> Dataset:
    """The rows of CSV files (a path, a list or a glob), as dicts of numeric and boolean columns.

    Empty cells and NA are NaN. `from_table` says more of the options up to `calendar`. The rest
    settle what a file leaves open, and the error for such a file names the one to use.

    Args:
        path: A path, a list or a glob.
        columns: The columns to read. By default, all that hold numbers, except `time` and `group`.
        time: The column of dates or numbers to order the rows by.
        group: The column or columns whose values name a series, or "filename".
        max_gap: Cuts a series where time jumps by more than this, such as "1 day".
        categorical: The columns to give as int32 codes, or a vocabulary for them.
        date_format: How `time` is spelled, as for `strptime`.
        freq: The step of a grid to put each series on, with NaN rows where times are missing.
        calendar: Features of the time to add as columns, such as "weekday".
        missing: More spellings of a missing value, such as "?".
        decimal: The decimal mark.
        thousands: The mark between groups of digits.
        skip_rows: The data rows to leave out, counted from 1, or from -1 for the last. An empty
            list says that every row is data. "empty" in the list passes over all rows of empty
            cells, without counting them.
        header: The row of names, counting from 1 the rows that are not blank, or 0 for none.
        delimiter: What parts the cells. By default DuckDB works it out.
        encoding: "utf-8", "utf-16" or "latin-1".

    Raises:
        FileNotFoundError: If a path matches no local file.
        ValueError: If a file is damaged or ambiguous, or lacks a column that is named.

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
    skipped = [] if skip_rows is None else [skip_rows] if isinstance(skip_rows, str) else skip_rows
    numbered = [operator.index(row) for row in skipped if not isinstance(row, str)]
    if words := {row for row in skipped if isinstance(row, str)} - {"empty"}:
        raise ValueError(f"from_csv: skip_rows has {min(words)!r}. Pass row numbers, or 'empty'.")
    skip_empty = len(numbered) < len(skipped)
    options = _options(
        "from_csv",
        (columns, time, group, max_gap, categorical, date_format, freq, calendar),
        missing=_names(missing),
        decimal=decimal,
        thousands=thousands,
        skip_rows=None if skip_rows is None or (skip_empty and not numbered) else numbered,
        skip_empty=skip_empty,
        header=header,
        delimiter=delimiter,
        encoding=encoding,
    )
    return _dataset(
        "from_csv",
        options,
        lambda database: [layout.csv_table(database, x, options) for x in paths],
    )


def from_parquet(
    path: Paths,
    *,
    columns: Names | None = None,
    time: str | None = None,
    group: Names | None = None,
    max_gap: Any = None,
    categorical: Categorical = (),
    date_format: str | None = None,
    freq: Any = None,
    calendar: Names = (),
) -> Dataset:
    """The rows of Parquet files (a path, a folder, a list or a glob).

    A folder named `key=value` gives the files in it a column `key`. An unnamed pandas index is left
    out. `from_table` says more of each option.

    Args:
        path: A path, a folder, a list or a glob.
        columns: The columns to read. By default, all that hold numbers, except `time` and `group`.
        time: The column of dates or numbers to order the rows by.
        group: The column or columns whose values name a series, or "filename".
        max_gap: Cuts a series where time jumps by more than this, such as "1 day".
        categorical: The columns to give as int32 codes, or a vocabulary for them.
        date_format: How `time` is spelled, as for `strptime`.
        freq: The step of a grid to put each series on, with NaN rows where times are missing.
        calendar: Features of the time to add as columns, such as "weekday".

    Raises:
        FileNotFoundError: If a path matches no local file.
        ValueError: If a file is damaged, or lacks a column that is named.

    >>> import pandas as pd, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pd.DataFrame({"day": [2, 1], "sold": [5, 3]}).to_parquet(f"{folder}/sales.parquet")
    ...     jf.data.from_parquet(folder, time="day").to_arrays()["sold"].tolist()
    [3, 5]
    """
    paths, root = files("from_parquet", path, folders=True), common_folder(path)
    options = _options(
        "from_parquet", (columns, time, group, max_gap, categorical, date_format, freq, calendar)
    )
    return _dataset(
        "from_parquet", options, lambda database: parquet.tables(database, paths, root, options)
    )


def from_table(
    frame: Any,
    *,
    columns: Names | None = None,
    time: str | None = None,
    group: Names | None = None,
    max_gap: Any = None,
    categorical: Categorical = (),
    date_format: str | None = None,
    freq: Any = None,
    calendar: Names = (),
) -> Dataset:
    """The rows of a pandas, Polars or Arrow table, as dicts of its numeric and boolean columns.

    Args:
        frame: The table.
        columns: The columns to read. By default, all that hold numbers, except `time` and `group`.
            Columns of lists make each row a document, for `pack` or `pad`.
        time: The column of dates or numbers to order the rows by.
        group: The column or columns whose values name a series. "filename" names one for each
            file, and an empty list says that the table is one series though its times repeat.
        max_gap: Cuts a series where time jumps by more. Text such as "1 day" or "3 months" follows
            the calendar. A timedelta is a fixed duration, and a number is for a numeric column.
        categorical: The columns to give as int32 codes into `ds.vocabulary`. Pass another
            dataset's vocabulary to get the same codes. In it, `...` stands for any other value.
        date_format: How `time` is spelled, as for `strptime`.
        freq: Puts each series on a grid with this step, spelled like `max_gap`, with NaN rows where
            times are missing. A row off the grid is refused.
        calendar: Features of the local time to add as int32 columns: "year", "month", "day",
            "weekday" (Monday is 0), "dayofyear", "hour" and "minute".

    Raises:
        ValueError: If a column that is named is absent, a category is not in its vocabulary, or a
            value would be changed by reading it.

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
    options = _options(
        "from_table", (columns, time, group, max_gap, categorical, date_format, freq, calendar)
    )
    return _dataset(
        "from_table", options, lambda database: [frames.table(database, frame, options)]
    )


def _names(names: Any) -> list[str]:
    """A frame's columns may be named by numbers."""
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    return [str(names)] if is_one else list(map(str, names))


def _vocabularies(verb: str, categorical: Categorical) -> Mapping[str, Sequence[Any] | None]:
    if not isinstance(categorical, Mapping):
        return dict.fromkeys(_names(categorical))
    for name, values in categorical.items():
        if not isinstance(values, list | tuple) or len(set(values)) < len(values):
            raise ValueError(
                f"{verb}: the vocabulary of {name!r} is {values!r:.100}. Pass a list of distinct "
                "values, in the order of their codes."
            )
    return {str(name): values for name, values in categorical.items()}


def _options(verb: str, shared: tuple[Any, ...], **own: Any) -> Options:
    columns, time, group, max_gap, categorical, date_format, freq, calendar = shared
    features = [] if calendar is None else _names(calendar)
    timed = {
        "max_gap": max_gap,
        "date_format": date_format,
        "freq": freq,
        "calendar": features or None,
    }
    if time is None and (given := [name for name, value in timed.items() if value is not None]):
        raise ValueError(f"{verb}: {given[0]} needs a time column. Name it with time=.")
    if unknown := [name for name in features if name not in FEATURES]:
        raise ValueError(f"{verb}: calendar has {unknown[0]!r}. Choose from {FEATURES}.")
    columns, group = (None if names is None else _names(names) for names in (columns, group))
    time, vocabularies = None if time is None else str(time), _vocabularies(verb, categorical)
    return Options(columns, time, group, max_gap, vocabularies, date_format, freq, features, **own)


def _dataset(verb: str, options: Options, tables: Callable[[Any], list[sql.Table]]) -> Dataset:
    with contextlib.closing(sql.connect(verb)) as connection:
        import duckdb

        try:
            if lists.are_asked_for(opened := tables(connection), options):
                return documents(verb, *lists.read(opened, options))
            result = series.arranged(opened, options)
        except duckdb.Error as error:
            raise _unreadable(verb, str(error)) from None
        except ValueError as error:
            raise ValueError(f"{verb}: {str(error).removeprefix(f'{verb}: ')}") from None
    rows = result.arrangement
    segments = Segments.of(rows.lengths, series=rows.series)
    lineage = Lineage.TIMES_REPEAT if rows.times_repeat else Lineage.NONE
    source, catalog = array_sources.build(verb, [result.columns], None, segments, lineage)
    catalog = dataclasses.replace(
        catalog, lengths=result.lengths, names=result.names, times=rows.times
    )
    stage = source_stage(
        verb, source, result.vocabulary, left_out=result.left_out, calendar_gaps=rows.calendar_gaps
    )
    return assembled(source, (with_catalog(stage, catalog),))


def _unreadable(verb: str, message: str) -> ValueError:
    cause = " ".join(message.partition("Possible")[0].split())
    remedy = "Check that the file is whole, and of that format."
    if "Not implemented" in message:
        remedy = "Convert the columns of that type, or leave them out of columns=."
    if "unicode" in message:
        remedy = "Pass encoding='latin-1' or 'utf-16', or save the file as UTF-8."
    return ValueError(f"{verb}: {cause:.500} {remedy}")
