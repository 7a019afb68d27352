"""Divides a dataset into parts whose members never change."""

import itertools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.indexed import hashing
from jaxflow.data.indexed.base import (
    History,
    Operator,
    Plan,
    Request,
    Unary,
    derive,
    pytree,
    segments_for,
)
from jaxflow.data.indexed.boundaries import with_segments
from jaxflow.data.indexed.placement import Placement, place
from jaxflow.data.indexed.segments import BoundariesLost, Segments
from jaxflow.data.indexed.slicing import Slice
from jaxflow.data.indexed.tables import Integers

_REFUSALS = {
    History.SHUFFLED: (
        "after shuffle, the parts would trade rows in every epoch. Split first and shuffle a "
        "part; for a random split, use split(parts, key=key)."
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


def split(upstream: Operator, parts: Any, key: jax.Array | None, context: int) -> list[Operator]:
    if key is not None and context:
        raise ValueError(
            f"split: context={context} lends each part the rows just before it, but with a key "
            "the parts are not in order. Drop the key to split in time, or drop context."
        )
    for history, refusal in _REFUSALS.items():
        if history in upstream.outline.history:
            raise ValueError(f"split: {refusal}")
    shares = _shares(parts, upstream.size)

    if key is not None:
        return _cut_whole(Deal(derive("split", [upstream]), upstream, key), shares)
    try:
        segments = segments_for("split", upstream)
    except BoundariesLost:
        if context:
            raise
        return _cut_whole(upstream, shares)

    cuts = _cuts(segments.lengths, shares)
    result = []
    for own, stop in itertools.pairwise(cuts):
        # Where a part has no rows of its own, look-back would only be counted as data.
        first = np.where(stop > own, np.maximum(own - context, 0), own)
        outline = derive("split", [upstream], size=int((stop - first).sum()))
        part = Stretches(outline, upstream, place(segments, first, stop - first, shift=1))
        lent = np.maximum(own, segments.lent) - first
        result.append(with_segments("split", part, Segments.of(stop - first, lent)))
    return result


def _cut_whole(upstream: Operator, shares: list[int] | list[float]) -> list[Operator]:
    cuts = [int(cut[0]) for cut in _cuts(np.array([upstream.size]), shares)]
    return [
        Slice(derive("split", [upstream], size=stop - start), upstream, start)
        for start, stop in itertools.pairwise(cuts)
    ]


def _shares(parts: Any, size: int) -> list[int] | list[float]:
    """`parts` as counts that add up to `size`, or fractions that add up to 1."""
    values = parts.tolist() if isinstance(parts, np.ndarray | jax.Array) else parts
    if not isinstance(values, list | tuple) or not all(
        isinstance(value, numbers.Real) and not isinstance(value, bool) for value in values
    ):
        raise TypeError(
            f"split: parts is {parts!r}. Pass a list of fractions, such as [0.8, 0.2], or counts."
        )
    if not values or not all(value >= 0 for value in values):
        raise ValueError(f"split: parts is {parts!r}. Pass one or more numbers, none negative.")
    if all(isinstance(value, numbers.Integral) for value in values):
        counts = [int(value) for value in values]
        if sum(counts) != size:
            raise ValueError(
                f"split: the counts {counts} add up to {sum(counts):,} but the dataset has "
                f"{size:,} elements. Add a part for the rest, or call take first."
            )
        return counts
    total = math.fsum(values)
    if not math.isclose(total, 1, abs_tol=1e-6):
        raise ValueError(
            f"split: the fractions {list(values)} add up to {total:g}. "
            "Make them add up to 1, or give every part as an integer count."
        )
    return [float(value) / total for value in values]


def _cuts(lengths: Integers, shares: list[int] | list[float]) -> list[Integers]:
    """Where each part begins in each segment, and then where the segments end."""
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
