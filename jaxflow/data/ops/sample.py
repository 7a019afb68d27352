"""Endless draws with replacement."""

from typing import Any

import jax
import numpy as np

from jaxflow.data.core import alias_table, hashing, index_tables, wide
from jaxflow.data.core.alias_table import AliasTable
from jaxflow.data.core.arguments import MAX_COUNT, Key, flag, key_words
from jaxflow.data.core.arrays import require_row_count
from jaxflow.data.core.indexed import Operator, Plan, Reordering, Request, lost_by
from jaxflow.data.core.metadata import Lineage, Mark, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.spec import Array
from jaxflow.data.core.stream import Pipeline, indexed_only
from jaxflow.data.core.wide import u64
from jaxflow.data.handles.recipe import Built, Recipe, digest_of_parts, stage
from jaxflow.data.ops.repeat import pass_number
from jaxflow.data.ops.shared.placement import Placement, spaced
from jaxflow.data.ops.shared.series import SeriesMap


@pytree
class Members:
    """The elements of each series that has some, numbered series by series."""

    before: index_tables.Column
    counts: index_tables.Column
    positions: Placement

    def pick(self, series: Any, bits: Any) -> Any:
        row = series.astype(np.int32)
        before, count = (index_tables.look_up(x, row) for x in (self.before, self.counts))
        return self.positions.find(before + bits % count)[0]


@pytree
class Sample(Reordering):
    key: jax.Array
    table: AliasTable | None
    members: Members | None
    renews: bool = static()
    """Whether each draw is an epoch of its own, so that an element is augmented anew each time."""
    varying = ("key",)

    def locate(self, request: Request) -> Plan:
        request = request.each()
        secret = hashing.secret(self.key, hashing.Purpose.SAMPLE, request.epoch)
        first = hashing.bits(secret, hashing.unsharded(request.index, self.meta.shard))
        coin, third = (hashing.bits(first, u64(n)) for n in (1, 2))
        index = first % wide.number(
            self.upstream.size if self.members is None else len(self.members.counts)
        )
        if self.table is not None:
            index = self.table.pick(index, coin)
        if self.members is not None:
            index = self.members.pick(index, third)
        epoch = pass_number(request.epoch, None, request.index) * u64(self.renews)
        return self.upstream.locate(Request(index, epoch))

    def segments(self) -> Segments:
        raise lost_by("sample")


def build(pipeline: Pipeline, recipe: Recipe, key: Key, weights: Any, per_series: Any) -> Built:
    words, per_series = key_words("sample", key), flag("sample", "per_series", per_series)
    upstream = indexed_only("sample", pipeline, "Sample before it becomes a stream.")
    _require_drawable(upstream, recipe)
    members, table, decisive = None, None, []
    if per_series:
        series = SeriesMap("sample", upstream, recipe)
        runs = series.runs(0, upstream.size)
        order, counts = np.argsort(runs.series, kind="stable"), np.zeros(series.count, np.int64)
        np.add.at(counts, runs.series, runs.lengths)
        if weights is not None:
            weights = _checked(weights, series.count, "series")[counts > 0]
        starts, lengths, counts = runs.starts[order], runs.lengths[order], counts[counts > 0]
        if (order[1:] > order[:-1]).all():
            starts, lengths = np.array([0]), np.array([upstream.size])
        columns = map(index_tables.store, (np.cumsum(counts) - counts, counts))
        members, decisive = Members(*columns, spaced(starts, lengths, 1, starts)), [counts, starts]  # type: ignore[call-arg]
    elif weights is not None:
        require_row_count("sample", upstream.size)
        weights = _checked(weights, upstream.size, "elements")
    if weights is not None:
        if not weights.any():
            whose = " of the series that have elements" * per_series
            raise ValueError(f"sample: the weights{whose} are all zero. Make some positive.")
        chances, aliases = alias_table.columns(weights)
        table = AliasTable(index_tables.store(chances), index_tables.store(aliases))
        decisive += [chances, aliases]
    meta = derive(
        "sample",
        [upstream],
        size=MAX_COUNT,
        endless=True,
        gains=Lineage.SHUFFLED | Lineage.REORDERED | Lineage.REPEATED | Lineage.VARIES,
        loses=Lineage.RESHUFFLES | Lineage.PICKS_FROM_SHUFFLE | Lineage.OVERLAPS_IN_ONE_PASS,
        marks=[Mark.NONE] * len(upstream.meta.spec.leaves),
        cycles=(),
    )
    renews = Lineage.SHUFFLED not in upstream.meta.lineage
    digest = digest_of_parts(decisive) if decisive else None
    last = stage("sample", key=words, per_series=per_series, shares=digest)
    return Sample(meta, upstream, words, table, members, renews), last


def _require_drawable(upstream: Operator, recipe: Recipe) -> None:
    if upstream.meta.endless:
        raise ValueError("sample: the dataset is endless already. Call sample in place of repeat.")
    if not upstream.size:
        raise ValueError(
            "sample: the dataset is empty. Check that its series are long enough for its windows."
        )
    # A weight belongs to a position, so a shuffle is held at its first epoch.
    if Lineage.SHUFFLED in upstream.meta.lineage and any(x.key is not None for x in recipe):
        raise ValueError(
            "sample: after a shuffle, a function with a key would give an element the same numbers "
            "at every draw. Leave the shuffle out, or apply the function after sample."
        )


def _checked(weights: Any, count: int, noun: str) -> Array:
    usage = f"Pass a number for each of the {count:,} {noun}, none negative."
    if isinstance(weights, jax.core.Tracer):
        raise TypeError(
            "sample: the weights are traced. Call sample outside jit, or close over them."
        )
    array = np.asarray(weights)
    if np.ma.is_masked(weights) or not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"sample: weights is {weights!r:.100}. {usage}")
    if array.shape != (count,):
        hint = " For one weight for each series, pass per_series=True." * (noun == "elements")
        raise ValueError(f"sample: weights has shape {array.shape}. {usage}{hint}")
    array = array.astype(np.float64)
    if len(wrong := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise ValueError(f"sample: weights[{wrong[0]}] is {array[wrong[0]]}. {usage}")
    return array
