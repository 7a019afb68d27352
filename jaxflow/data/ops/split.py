"""Divides a dataset into parts whose members never change."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.data.core import hashing
from jaxflow.data.core.arguments import Key, key_words, reals, whole_number
from jaxflow.data.core.index_tables import Integers
from jaxflow.data.core.indexed import Operator, Plan, Reordering, Request, segments_for
from jaxflow.data.core.metadata import Lineage, derive
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.segments import BoundariesLost, Segments
from jaxflow.data.core.stream import Pipeline, indexed_only
from jaxflow.data.core.wide import u64
from jaxflow.data.handles import encoding
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.ops.shared.boundaries import with_segments
from jaxflow.data.ops.shared.origins import require_rows_apart
from jaxflow.data.ops.shared.placement import Placement, place
from jaxflow.data.ops.shared.slices import Slice

_REFUSALS = {
    Lineage.SHUFFLED: (
        "after shuffle, the parts would depend on the epoch and could trade rows. Split first "
        "and shuffle a part; for a random split, use split(parts, key=key)."
    ),
    Lineage.REPEATED: (
        "after repeat or sample, the same rows would land in several parts. Split first, then "
        "repeat."
    ),
    Lineage.OVERLAPS: (
        "these windows overlap, so the same rows would land in several parts. Split first, as "
        "in split(parts, context=look_back), then make each part's windows."
    ),
}


@pytree
class FixedPermutation(Reordering):
    """One permutation, the same in every epoch."""

    key: jax.Array
    grid: hashing.Grid
    varying = "key", "grid"

    def locate(self, request: Request) -> Plan:
        request = request.each()
        secret = hashing.secret(self.key, hashing.Purpose.SPLIT, request.xp.zeros((), u64))
        return self.upstream.locate(request.at(hashing.permute(secret, request.index, self.grid)))

    def segments(self) -> Segments:
        return self.segments_lost_by("a split with a key")


@pytree
class SegmentSlices(Reordering):
    """A stretch out of each segment. `with_segments` records the boundaries between them."""

    placement: Placement
    varying = ("placement",)

    def locate(self, request: Request) -> Plan:
        request = request.unbroken()
        start, _ = self.placement.find(request.index)
        return self.upstream.locate(request.at(start))

    def segments(self) -> Segments:
        return Segments.of([self.size])


class Part(NamedTuple):
    operator: Operator
    spans_gaps: bool = False
    """Whether it has other rows than it would if each piece of a series were cut by itself."""


def build(pipeline: Pipeline, parts: Any, key: Key | None, context: Any) -> list[Built]:
    words = None if key is None else key_words("split", key)
    context = whole_number("split", "context", context)
    parts = reals("split", "parts", parts, "[0.8, 0.2]")
    result: list[Built] = []
    for number, part in enumerate(_split(splittable(pipeline), parts, words, context)):
        verb = encoding.SPLIT_ACROSS_GAPS if part.spans_gaps else "split"
        settings = {"parts": tuple(parts), "part": number, "context": context, "key": words}
        result.append((part.operator, stage(verb, called="split", **settings)))
    return result


def splittable(pipeline: Pipeline) -> Operator:
    upstream = indexed_only("split", pipeline, "Split before it becomes a stream.")
    for cause, refusal in _REFUSALS.items():
        if cause in upstream.meta.lineage:
            raise ValueError(f"split: {refusal}")
    return upstream


def _split(
    upstream: Operator, parts: list[float], key: jax.Array | None, context: int
) -> list[Part]:
    if key is not None and context:
        raise ValueError(
            f"split: context={context} lends each part the rows just before it, but with a key "
            "the parts are not in order. Drop the key to split in time, or drop context."
        )
    if key is not None and Lineage.LENDS in upstream.meta.lineage:
        raise ValueError(
            "split: this dataset has look-back rows from an earlier part, and a key would deal "
            "them out as its own. Drop the key, or the context of the earlier split."
        )
    if key is not None:
        meta = derive("split", [upstream], gains=Lineage.REORDERED)
        return _cut_whole(FixedPermutation(meta, upstream, key, hashing.Grid.of(meta.size)), parts)
    try:
        segments = segments_for("split", upstream)
    except BoundariesLost:
        if context:
            raise
        return _cut_whole(upstream, parts)
    return _cut_each_series(upstream, segments, parts, context)


def _cut_each_series(
    upstream: Operator, segments: Segments, parts: list[float], context: int
) -> list[Part]:
    # Rows that are themselves on loan are not shared out, unless the counts include them.
    counted = sum(parts) == upstream.size and all(isinstance(part, int) for part in parts)
    on_loan = segments.look_back * (not counted)
    lengths = segments.lengths - on_loan
    cuts = on_loan + _cuts_across_gaps(lengths, segments.begins_series, parts)
    _require_no_empty_part(parts, cuts)
    piecewise, result = on_loan + _cuts(lengths, parts), []
    for number, part in enumerate(parts_between(upstream, segments, cuts, context)):
        bounds = (x[number : number + 2] * (x[number] < x[number + 1]) for x in (cuts, piecewise))
        result.append(Part(part, not np.array_equal(*bounds)))
    return result


def parts_between(
    upstream: Operator, segments: Segments, cuts: Integers, context: int
) -> Iterator[Operator]:
    """`cuts` has where each part's own rows begin in each segment, and then the segments' ends."""

    def part_of(positions: Integers) -> Integers:
        segment = segments.containing(positions)
        within = positions - segments.starts[segment]
        return sum((within >= cut[segment] for cut in cuts[1:-1]), np.zeros_like(positions))

    require_rows_apart(upstream, part_of, len(cuts) - 1)
    for number, (own, stop) in enumerate(itertools.pairwise(cuts)):
        borrowed = np.minimum(own, context) if number else own
        # Where a part has no rows of its own, look-back would only be counted as data.
        first = own - borrowed * (stop > own)
        layout = Segments.of(
            stop - first, np.maximum(own, segments.look_back) - first, segments.series
        )
        gains = Lineage.LENDS if layout.look_back.any() else Lineage.NONE
        meta = derive("split", [upstream], size=layout.size, gains=gains, loses=Lineage.LENDS)
        part = SegmentSlices(meta, upstream, place(segments, first, stop - first, shift=1))
        yield with_segments("split", part, layout)


def _cut_whole(upstream: Operator, parts: list[float]) -> list[Part]:
    cuts = _cuts(np.array([upstream.size]), parts)
    _require_no_empty_part(parts, cuts)
    if isinstance(upstream, FixedPermutation) and isinstance(upstream.key, jax.core.Tracer):
        # Any two elements could then be parted.
        require_rows_apart(upstream.upstream, lambda positions: positions, upstream.size)
    else:
        require_rows_apart(upstream, lambda x: np.searchsorted(cuts[1:, 0], x, "right"), len(parts))
    return [
        Part(Slice(derive("split", [upstream], size=stop - start), upstream, start))
        for start, stop in itertools.pairwise(cuts[:, 0].tolist())
    ]


def _require_no_empty_part(parts: list[float], cuts: Integers) -> None:
    sizes = np.diff(cuts, axis=0).sum(1).tolist()
    for number, (part, size) in enumerate(zip(parts, sizes, strict=True)):
        if part and not size:
            raise ValueError(
                f"split: of {sum(sizes):,} elements, {parts} would give the parts {sizes}, so part "
                f"{number} would be empty; each series is cut by itself, at the nearest row. Pass "
                "counts, which are met exactly, or a larger fraction, or more data. To hold out "
                "whole series, make a dataset of them."
            )


def _cuts_across_gaps(lengths: Integers, begins_series: Any, parts: list[float]) -> Integers:
    """Like `_cuts`, but the pieces of one series are cut as one, so its parts follow in time."""
    before, series = np.cumsum(lengths) - lengths, np.cumsum(begins_series) - 1
    starts = before[begins_series]
    cuts = starts + _cuts(np.diff(starts, append=lengths.sum()), parts)
    return np.clip(cuts[:, series] - before, 0, lengths)


def _shares(parts: list[float], size: int) -> list[float]:
    """`parts` as counts that add up to `size`, or fractions that add up to 1."""
    if not parts or not all(part >= 0 for part in parts):
        raise ValueError(f"split: parts is {parts}. Pass one or more numbers, none negative.")
    if all(isinstance(part, int) for part in parts):
        if sum(parts) != size:
            raise ValueError(
                f"split: the counts {parts} add up to {sum(parts):,} but the dataset has "
                f"{size:,} elements of its own. Add a part for the rest, or call take first."
            )
        return parts
    total = math.fsum(parts)
    if not math.isclose(total, 1, abs_tol=1e-6):
        raise ValueError(
            f"split: the fractions {parts} add up to {total:g}. "
            "Make them add up to 1, or give every part as an integer count."
        )
    return [part / total for part in parts]


def _cuts(lengths: Integers, parts: list[float]) -> Integers:
    """Where each part begins in each segment, and then where the segments end."""
    shares = _shares(parts, int(lengths.sum()))
    cuts = [np.zeros_like(lengths)]
    for number, share in enumerate(shares[:-1], start=1):
        if isinstance(share, float):
            nearest = np.floor(lengths * math.fsum(shares[:number]) + 0.5).astype(np.int64)
            cuts.append(np.minimum(nearest, lengths))
        else:
            # Rounding the running total gives each segment its due and the part its exact count.
            left = np.cumsum(lengths - cuts[-1]).astype(object)
            due = left * share // max(int((lengths - cuts[-1]).sum()), 1)
            cuts.append(cuts[-1] + np.diff(due.astype(np.int64), prepend=0))
    return np.stack([*cuts, lengths])
