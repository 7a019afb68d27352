"""The names and times of a dataset's series and elements, as NumPy columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxflow.data.core.catalog import Catalog
from jaxflow.data.core.spec import Array
from jaxflow.data.core.stream import Pipeline
from jaxflow.data.handles.recipe import Recipe
from jaxflow.data.ops.shared.series import SeriesMap


def series_table(pipeline: Pipeline, recipe: Recipe) -> dict[str, Array]:
    series = SeriesMap("series", pipeline, recipe)
    runs, lengths = series.runs(0, series.require_finite()), np.zeros(series.count, np.int64)
    np.add.at(lengths, runs.series, runs.lengths - runs.look_back)
    if "length" in (names := _names(series.catalogs)):
        raise ValueError("series: a group column is named 'length', like the count. Rename it.")
    return names | {"length": lengths}


def index(pipeline: Pipeline, recipe: Recipe) -> dict[str, Array]:
    series = SeriesMap("index", pipeline, recipe)
    rows, names = series.rows(np.arange(series.require_finite())), _names(series.catalogs)
    times = _times(series, rows)
    if not names and (series.count > 1 or not times):
        names = {"series": np.arange(series.count)}
    numbers = series.series_of(rows)
    return {name: column[numbers] for name, column in names.items()} | times


def _names(catalogs: Sequence[Catalog]) -> dict[str, Array]:
    """The series of a source that lacks a column have None there."""
    return {
        name: _joined([x.names.get(name, np.full(len(x.lengths), None)) for x in catalogs])
        for name in dict.fromkeys(name for each in catalogs for name in each.names)
    }


def _times(series: SeriesMap, rows: Array) -> dict[str, Array]:
    result, parts = {}, list(series.by_catalog(rows))
    for name in dict.fromkeys(x.times.name for x in series.catalogs if x.times):
        columns = []
        for catalog, _, own in parts:
            if catalog.times is None or catalog.times.name != name:
                columns.append(np.full(len(own), None))
                continue
            catalog.times.require_certain("index")
            columns.append(catalog.times.at(own))
        result[name] = column = _joined(columns)
        if len(parts) > 1:
            column[np.concatenate([places for _, places, _ in parts])] = column.copy()
    return result


def _joined(columns: list[Any]) -> Array:
    """NumPy would make floats of mixed numbers."""
    is_mixed = len({column.dtype.kind for column in columns}) > 1
    return np.concatenate([x.astype(object) if is_mixed else x for x in columns])
