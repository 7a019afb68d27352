"""Which series each element of an indexed pipeline is in."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.data.core.catalog import Catalog
from jaxflow.data.core.index_tables import Integers
from jaxflow.data.core.indexed import Operator, segments_for
from jaxflow.data.core.metadata import nodes_of
from jaxflow.data.core.pytree import Ignored
from jaxflow.data.core.segments import BoundariesLost, Segments
from jaxflow.data.core.stream import Pipeline, Stream, indexed_only
from jaxflow.data.handles.recipe import Built, Recipe, catalogs_of
from jaxflow.data.ops.batch import Batch
from jaxflow.data.ops.shared.anchors import Anchors, traced_back
from jaxflow.data.ops.shared.origins import Probe, index_arithmetic, probes_of
from jaxflow.data.ops.windows import Windows

_BLOCK = 2**16  # The arithmetic on this many positions stays in the cache.


class Runs(NamedTuple):
    """Consecutive stretches of elements, each of one series and starting with any look-back."""

    starts: Integers
    lengths: Integers
    look_back: Integers
    series: Integers


class SeriesMap:
    """Series are numbered through the distinct sources, whose rows are laid end to end likewise."""

    def __init__(self, verb: str, pipeline: Pipeline, recipe: Recipe) -> None:
        self.verb = verb
        self.operator = indexed_only(verb, pipeline, f"Call {verb} before it becomes a stream.")
        self._arithmetic = index_arithmetic(self.operator)
        self._known = {each.source.value: each for each in catalogs_of(verb, recipe)}
        followed, sources = traced_back(self._arithmetic, lambda _: False, self._best)
        if any(isinstance(node, Batch) for node in nodes_of(followed)):
            raise ValueError(
                f"{verb}: a batch may hold several series and times. Call {verb} before batch."
            )
        zipped_in = _identities(probes_of(self._arithmetic)) - _identities(sources)
        self.catalogs = [x for identity, x in self._known.items() if identity not in zipped_in]
        lengths = np.concatenate([each.lengths for each in self.catalogs])
        self.count, self._ends = len(lengths), np.cumsum(lengths)
        self.first_rows = np.cumsum([0, *(each.lengths.sum() for each in self.catalogs)])
        """Of each catalog."""

    def _best(self, inputs: Sequence[Operator]) -> Operator:
        """The first of those that say the most about their series."""

        def rank(each: Operator) -> tuple[bool, bool, int]:
            own = [self._known[x] for x in _identities(probes_of(each)) if x in self._known]
            has_times, has_names = (any(getattr(x, k) for x in own) for k in ("times", "names"))
            return has_names, has_times, sum(len(x.lengths) for x in own)

        return max(inputs, key=rank)

    def rows(self, positions: Integers, operator: Operator | None = None) -> Integers:
        """The source row that stands for each of those elements."""
        if not len(positions):
            return positions
        followed, sources = traced_back(operator or self._arithmetic, lambda _: False, self._best)
        firsts = dict(zip((x.source.value for x in self.catalogs), self.first_rows, strict=False))
        offsets = tuple(firsts[source.identity.value] for source in sources)
        return self._at(Anchors(followed, offsets), positions)

    def _at(self, anchors: Anchors, positions: Integers) -> Integers:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(anchors)):
            raise ValueError(
                f"{self.verb}: this needs the order of the elements on the host, and a key or an "
                "index of the dataset is traced. Apply this step outside jit and vmap."
            )
        blocks = range(0, len(positions), _BLOCK)
        return np.concatenate([anchors.at(positions[n : n + _BLOCK]) for n in blocks])

    def series_of(self, rows: Integers) -> Integers:
        return np.searchsorted(self._ends, rows, "right")

    def by_catalog(self, rows: Integers) -> Iterator[tuple[Catalog, Any, Integers]]:
        """Each catalog, which of these rows are its own, and their numbers in it."""
        if len(self.catalogs) == 1:
            yield self.catalogs[0], slice(None), rows
            return
        owners = np.searchsorted(self.first_rows, rows, "right") - 1
        for number, catalog in enumerate(self.catalogs):
            own = np.flatnonzero(owners == number)
            yield catalog, own, rows[own] - self.first_rows[number]

    def in_time_order(self, segments: Segments) -> tuple[Integers, Integers]:
        """The dataset's listed segments sorted by series and then by time, and their series."""
        rows = self.rows(segments.starts + segments.lengths - 1)
        order = np.argsort(rows, kind="stable")
        return order, self.series_of(rows[order])

    @functools.cached_property
    def segmented(self) -> tuple[Anchors, Runs]:
        """Leads from the elements to the nearest operators that have segments, and lists those."""
        followed, stops = traced_back(self._arithmetic, self._has_segments, self._best)
        offsets = np.cumsum([0, *(stop.size for stop in stops[:-1])]).tolist()
        parts = []
        for stop, offset in zip(stops, offsets, strict=True):
            own = segments_for(self.verb, stop).listed()
            series = np.zeros_like(own.series)
            if self.count > 1:
                series = self.series_of(self.rows(own.starts, stop))
            parts.append(Runs(own.starts + offset, own.lengths, own.look_back, series))
        runs = Runs(*map(np.concatenate, zip(*parts, strict=True)))
        return Anchors(followed, tuple(offsets)), runs

    def _has_segments(self, operator: Operator) -> bool:
        try:
            recurs = segments_for(self.verb, operator).cycle > 0
        except BoundariesLost:
            return False
        # Only the windows themselves know which of them are look-back.
        return not operator.meta.endless and (not recurs or isinstance(operator, Windows))

    def runs(self, start: int, stop: int) -> Runs:
        """Of the elements from `start` to `stop`, which are counted from `start`."""
        anchors, all_runs = self.segmented
        if isinstance(anchors.pipeline, Probe) or start == stop:
            first, last = np.searchsorted(all_runs.starts, [start, stop - 1], "right")
            part = Runs(*(column[max(first - 1, 0) : last] for column in all_runs))
            begins, owned, ends = (
                np.clip(part.starts + x, start, stop) - start
                for x in (0, part.look_back, part.lengths)
            )
            return Runs(begins, ends - begins, owned - begins, part.series)
        places = self._at(anchors, np.arange(start, stop))
        found = np.searchsorted(all_runs.starts, places, "right") - 1
        is_lent = places < all_runs.starts[found] + all_runs.look_back[found]
        ones = np.ones(stop - start, np.int64)
        return Runs(np.arange(stop - start), ones, ones * is_lent, all_runs.series[found])

    def require_finite(self) -> int:
        """The number of elements."""
        if self.operator.meta.endless:
            raise ValueError(
                f"{self.verb}: the dataset is endless. Limit it with take(n), or call {self.verb} "
                "before repeat, mix or sample."
            )
        return self.operator.size


def _identities(sources: Sequence[Any]) -> set[Hashable]:
    """A concatenation of nothing has no inputs, but is no source."""
    return {source.identity.value for source in sources if isinstance(source, Probe)}


def noting_series_left_out(built: Built, recipe: Recipe) -> Built:
    """Adds to the display of windows how many series gave none."""
    (windows, last), note = built, ""
    catalogs = [each.catalog.value for each in recipe if each.catalog is not None]
    if sum(len(each.lengths) for each in catalogs) > 1 and not isinstance(windows, Stream):
        try:
            series = SeriesMap(last.verb, windows, recipe)
            present = np.unique(series.series_of(series.rows(windows.segments().starts)))
            if count := series.count - len(present):
                note = f"{count:,} of {series.count:,} series gave no window"
        except ValueError:  # The dataset is traced, or its rows are batches.
            pass
    return windows, dataclasses.replace(last, note=Ignored(note))
