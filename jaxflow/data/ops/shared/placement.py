"""Finds evenly spaced items, such as windows, that are numbered through many segments."""

import jax
import numpy as np

from jaxflow.data.core import index_tables, wide
from jaxflow.data.core.index_tables import Integers
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.wide import u64


@pytree
class Even:
    """Item `i` is at `first + i * shift`."""

    first: int = static()
    shift: int = static()
    edge: int = static()
    varying = "first", "edge"

    def find(self, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        edge = wide.namespace(item).full_like(item, wide.number(self.edge))
        return item * u64(self.shift) + wide.number(self.first), edge


@pytree
class PerSegment:
    """Segment `s` holds the items from `items_before.keys[s]` on, `shift` apart from `first[s]`."""

    items_before: index_tables.Search
    first: index_tables.Column
    edge: index_tables.Column
    shift: int = static()

    def find(self, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        segment = self.items_before.row(item)
        within = item - index_tables.look_up(self.items_before.keys, segment)
        start = index_tables.look_up(self.first, segment) + within * u64(self.shift)
        return start, index_tables.look_up(self.edge, segment)


@pytree
class Cyclic:
    """After `lead` items, every `count` more lie `period` elements further on."""

    listed: Even | PerSegment
    lead: int = static()
    count: int = static()
    period: int = static()
    end: int = static()

    def find(self, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        xp = wide.namespace(item)
        past_lead = xp.maximum(item, u64(self.lead)) - u64(self.lead)
        passes, _ = wide.divide(past_lead, self.count, below=self.end)
        start, edge = self.listed.find(item - passes * u64(self.count))
        offset = passes * u64(self.period)
        return start + offset, xp.minimum(edge + offset, u64(self.end))


Placement = Even | PerSegment | Cyclic
"""`find(item)` gives the position of each item, and one edge of its segment."""


def spaced(first: Integers, counts: Integers, shift: int, edges: Integers) -> Even | PerSegment:
    """`counts[s]` items from each position `first[s]`."""
    first, counts, edges = (column[counts > 0] for column in (first, counts, edges))
    if len(counts) <= 1:
        return Even(int(first.sum()), shift, int(edges.sum()))
    items_before = index_tables.Search.of(np.cumsum(counts) - counts, int(counts.sum()))
    return PerSegment(items_before, index_tables.store(first), index_tables.store(edges), shift)


def place(
    segments: Segments, skipped: Integers, counts: Integers, shift: int, gives_start: bool = False
) -> Placement:
    """`counts[s]` items in each listed segment `s`, the first `skipped[s]` elements in.

    The edge that it gives is the segment's end, or its start.
    """
    starts = segments.starts
    listed = spaced(starts + skipped, counts, shift, starts + segments.lengths * (not gives_start))
    lead = int(counts[: len(counts) - segments.cycle].sum())
    recurring = int(counts.sum()) - lead
    return Cyclic(listed, lead, recurring, segments.period, segments.size) if recurring else listed
