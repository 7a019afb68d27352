"""Divides a dataset into parts whose members never change."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import hashing
from jaxflow.data.core.outline import History, derive
from jaxflow.data.core.pytree import pytree
from jaxflow.data.indexed.base import Operator, Plan, Request, Unary, segments_for
from jaxflow.data.indexed.boundaries import with_segments
from jaxflow.data.indexed.placement import Placement, place
from jaxflow.data.indexed.segments import BoundariesLost, Segments
from jaxflow.data.indexed.slicing import Slice
from jaxflow.data.indexed.tables import Integers

_REFUSALS = {
    History.SHUFFLED: (
        "after shuffle, the parts would depend on the epoch and could trade rows. Split first "
        "and shuffle a part; for a random split, use split(parts, key=key)."
    ),
    History.REPEATED: (
        "after repeat, the same rows would land in several parts. Split first, then repeat."
    ),
    History.OVERLAPS: (
        "these windows overlap, so the same rows would land in several parts. Split first, as "
        "in split(parts, context=look_back), then make each part's windows."
    ),
}


@pytree
class Deal(Unary):
    """One permutation, the same in every epoch."""

    key: jax.Array

    def locate(self, request: Request) -> Plan:
        request = request.each()
        secret = hashing.secret(self.key, hashing.Purpose.SPLIT, jnp.zeros((), jnp.uint64))
        return self.upstream.locate(request.at(hashing.permute(secret, request.index, self.size)))

    def segments(self) -> Segments:
        return self.segments_lost_by("a split with a key")


@pytree
class Stretches(Unary):
    """A stretch out of each segment. `with_segments` records the boundaries between them."""

    placement: Placement

    def locate(self, request: Request) -> Plan:
        request = request.unbroken()
        start, _ = self.placement.find(request.index)
        return self.upstream.locate(request.at(start))

    def segments(self) -> Segments:
        return Segments.of([self.size])


def split(
    upstream: Operator, parts: list[float], key: jax.Array | None, context: int
) -> list[Operator]:
    history = upstream.outline.history
    if key is not None and context:
        raise ValueError(
            f"split: context={context} lends each part the rows just before it, but with a key "
            "the parts are not in order. Drop the key to split in time, or drop context."
        )
    if key is not None and History.LENDS in history:
        raise ValueError(
            "split: this dataset has look-back rows from an earlier part, and a key would deal "
            "them out as its own. Drop the key, or the context of the earlier split."
        )
    for cause, refusal in _REFUSALS.items():
        if cause in history:
            raise ValueError(f"split: {refusal}")

    if key is not None:
        return _cut_whole(Deal(derive("split", [upstream]), upstream, key), parts)
    try:
        segments = segments_for("split", upstream)
    except BoundariesLost:
        if context:
            raise
        return _cut_whole(upstream, parts)

    # Rows that are themselves on loan are not shared out, unless the counts include them.
    counted = sum(parts) == upstream.size and all(isinstance(part, int) for part in parts)
    on_loan = segments.lent * (not counted)
    cuts = [on_loan + cut for cut in _cuts(segments.lengths - on_loan, parts)]
    result = []
    for number, (own, stop) in enumerate(itertools.pairwise(cuts)):
        borrowed = np.minimum(own, context) if number else own
        # Where a part has no rows of its own, look-back would only be counted as data.
        first = own - borrowed * (stop > own)
        layout = Segments.of(stop - first, np.maximum(own, segments.lent) - first)
        gains = History.LENDS if layout.lent.any() else History.NONE
        outline = derive("split", [upstream], size=layout.size, gains=gains, loses=History.LENDS)
        part = Stretches(outline, upstream, place(segments, first, stop - first, shift=1))
        result.append(with_segments("split", part, layout))
    return result


def _cut_whole(upstream: Operator, parts: list[float]) -> list[Operator]:
    cuts = [int(cut[0]) for cut in _cuts(np.array([upstream.size]), parts)]
    return [
        Slice(derive("split", [upstream], size=stop - start), upstream, start)
        for start, stop in itertools.pairwise(cuts)
    ]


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


def _cuts(lengths: Integers, parts: list[float]) -> list[Integers]:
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
    return [*cuts, lengths]
