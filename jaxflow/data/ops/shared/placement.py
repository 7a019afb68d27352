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
    """Item `i` starts at `first + i * shift`, in a segment that stops at `end`."""

    first: int = static()
    shift: int = static()
    end: int = static()

    def find(self, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        end = wide.namespace(item).full_like(item, u64(self.end))
        return item * u64(self.shift) + u64(self.first), end


@pytree
class PerSegment:
    """Segment `s` holds the items from `items_before[s]` on, `shift` apart from `first[s]`."""

    items_before: index_tables.Column
    first: index_tables.Column
    end: index_tables.Column
    shift: int = static()

    def find(self, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        segment = index_tables.last_at_most(self.items_before, item)
        within = item - index_tables.look_up(self.items_before, segment)
        start = index_tables.look_up(self.first, segment) + within * u64(self.shift)
        return start, index_tables.look_up(self.end, segment)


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
        start, end = self.listed.find(item - passes * u64(self.count))
        offset = passes * u64(self.period)
        return start + offset, xp.minimum(end + offset, u64(self.end))


Placement = Even | PerSegment | Cyclic
"""`find(item)` gives the position at which each item starts, and where its segment ends."""


def place(segments: Segments, skipped: Integers, counts: Integers, shift: int) -> Placement:
    """`counts[s]` items in each listed segment `s`, the first `skipped[s]` elements in."""
    listed: Even | PerSegment
    if len(counts) <= 1:
        listed = Even(int(skipped.sum()), shift, int(segments.lengths.sum()))
    else:
        starts = segments.starts
        columns = np.cumsum(counts) - counts, starts + skipped, starts + segments.lengths
        items_before, first, end = map(index_tables.store, columns)
        listed = PerSegment(items_before, first, end, shift)
    lead = int(counts[: len(counts) - segments.cycle].sum())
    recurring = int(counts.sum()) - lead
    return Cyclic(listed, lead, recurring, segments.period, segments.size) if recurring else listed
