"""Divides every series at given times, or a number of rows before its end."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import leaks
from jaxflow.data.core.arguments import whole_number
from jaxflow.data.core.index_tables import Integers
from jaxflow.data.core.indexed import segments_for
from jaxflow.data.core.metadata import nodes_of
from jaxflow.data.core.pytree import Ignored
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.stream import Pipeline
from jaxflow.data.core.timeline import Timeline
from jaxflow.data.handles.recipe import Built, Recipe, digest_of_parts, stage
from jaxflow.data.ops.shared.origins import index_arithmetic
from jaxflow.data.ops.shared.series import SeriesMap
from jaxflow.data.ops.split import parts_between, splittable
from jaxflow.data.ops.windows import Windows


def at(pipeline: Pipeline, recipe: Recipe, times: Any, context: Any) -> list[Built]:
    series, segments = _prepared(pipeline, recipe)
    if any(isinstance(node, Windows) for node in nodes_of(index_arithmetic(series.operator))):
        raise ValueError(
            "split: a window may have rows on both sides of a time. Split the rows first, as in "
            "split(at=[time], context=look_back), then make each part's windows."
        )
    times = np.asarray(times)[()] if isinstance(times, jax.Array | np.ndarray) else times
    is_one = isinstance(times, str) or not isinstance(times, Iterable)
    if not (times := [times] if is_one else list(times)):
        raise ValueError("split: at is empty. Pass the time at which each later part starts.")
    timelines = [each.times for each in series.catalogs if each.times is not None]
    if len(timelines) < len(series.catalogs):
        raise ValueError(
            "split: at needs the time of every row. Read a table with time=, or split by last= or "
            "by fractions."
        )
    thresholds = [[each.threshold("split", time) for each in timelines] for time in times]
    for (one, earlier), (other, later) in itertools.pairwise(zip(times, thresholds, strict=True)):
        if earlier >= later:
            raise ValueError(f"split: at has {one} before {other}. Pass the times in rising order.")
    cuts = _bounded(segments, [_first_from(series, segments, timelines, x) for x in thresholds])
    if len(empty := np.flatnonzero(~np.diff(cuts, axis=0).any(1))):
        bounds = [f"from {times[n]} on" for n in empty[:1] - 1 if n >= 0]
        bounds += [f"before {times[n]}" for n in empty[:1] if n < len(times)]
        raise ValueError(
            f"split: no row is {' and '.join(bounds)}, so part {empty[0]} would be empty. "
            + _extent(series, segments, timelines)
        )
    return _parts(series, segments, cuts, context, "split_at", f"at={list(map(str, times))}")


def last(pipeline: Pipeline, recipe: Recipe, count: Any, context: Any) -> list[Built]:
    count = whole_number("split", "last", count, minimum=1)
    series, segments = _prepared(pipeline, recipe)
    order, numbers = series.in_time_order(segments)
    own = (segments.lengths - segments.look_back)[order]
    ends = np.cumsum(own)
    later_in_series = ends[np.searchsorted(numbers, numbers, "right") - 1] - ends
    taken = np.empty_like(own)
    taken[order] = np.clip(count - later_in_series, 0, own)
    if taken.sum() == own.sum():
        raise ValueError(
            f"split: last is {count:,}, and no series has more rows than that, so the first part "
            "would be empty. Pass a smaller number, or more data."
        )
    cuts = _bounded(segments, [segments.lengths - taken])
    return _parts(series, segments, cuts, context, "split_last", f"last={count}")


def _prepared(pipeline: Pipeline, recipe: Recipe) -> tuple[SeriesMap, Segments]:
    upstream = splittable(pipeline)
    leaks.require_in_time_order("split", upstream.meta)
    return SeriesMap("split", upstream, recipe), segments_for("split", upstream)


def _bounded(segments: Segments, cuts: list[Integers]) -> Integers:
    """Rows that are themselves on loan are not shared out."""
    return np.maximum(np.stack([segments.look_back, *cuts, segments.lengths]), segments.look_back)


def _first_from(
    series: SeriesMap, segments: Segments, timelines: list[Timeline], thresholds: list[Any]
) -> Integers:
    """How many elements of each segment are earlier, by a binary search in all at once."""
    count, starts = np.zeros_like(segments.lengths), segments.starts
    for bit in reversed(range(int(segments.lengths.max(initial=0)).bit_length())):
        more = np.minimum(count + (1 << bit), segments.lengths)
        parts = series.by_catalog(series.rows(starts + more - 1))
        for (_, own, rows), times, threshold in zip(parts, timelines, thresholds, strict=True):
            count[own] = np.where(times.ticks[rows] < threshold, more[own], count[own])
    return count


def _extent(series: SeriesMap, segments: Segments, timelines: list[Timeline]) -> str:
    own = segments.lengths > segments.look_back
    edges = [(segments.starts + x)[own] for x in (segments.look_back, segments.lengths - 1)]
    parts = zip(series.by_catalog(series.rows(np.concatenate(edges))), timelines, strict=True)
    spans = [
        " to ".join(map(str, times.at(rows[np.argsort(times.ticks[rows])[[0, -1]]])))
        for (_, _, rows), times in parts
        if len(rows)
    ]
    within = f"Pass times within the data, which runs from {' and from '.join(spans)}."
    return within if spans else "The dataset has no rows."


def _parts(
    series: SeriesMap, segments: Segments, cuts: Integers, context: Any, verb: str, shown: str
) -> list[Built]:
    """A handle records which rows a part has, however its times were spelled."""
    context = whole_number("split", "context", context)
    result: list[Built] = []
    for number, part in enumerate(parts_between(series.operator, segments, cuts, context)):
        rows = digest_of_parts(cuts[number : number + 2])
        own = stage(verb, called="split", part=number, context=context, rows=rows)
        result.append((part, dataclasses.replace(own, shown=Ignored(shown))))
    return result
