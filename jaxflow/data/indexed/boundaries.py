"""Operators that change no element, and only record where the segments are."""

import jax

from jaxflow.data.core.outline import derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.indexed import tables
from jaxflow.data.indexed.base import Operator, Unary
from jaxflow.data.indexed.segments import BoundariesLost, BoundariesUnknown, Segments


@pytree
class OneSegment(Unary):
    lent: int = static()

    def segments(self) -> Segments:
        return Segments.of([self.size], [self.lent])


@pytree
class ManySegments(Unary):
    lengths: tables.Column
    lent: tables.Column
    series: tables.Column

    def segments(self) -> Segments:
        if isinstance(self.lengths, jax.core.Tracer):
            raise BoundariesUnknown(
                "this dataset's segment lengths are traced, so the length of the result is "
                "unknown. Apply this step before passing the dataset into jit, or build the "
                "dataset inside."
            )
        return Segments.of(*map(tables.load, (self.lengths, self.lent, self.series)))


@pytree
class NoSegments(Unary):
    reason: str = static()

    def segments(self) -> Segments:
        raise BoundariesLost(self.reason)


def with_segments(verb: str, upstream: Operator, segments: Segments) -> Operator:
    """`upstream`, which must be one plain segment itself, divided as given."""
    if segments.is_plain:
        return upstream
    outline, listed = derive(verb, [upstream]), segments.listed()
    if len(listed.lengths) == 1:
        return OneSegment(outline, upstream, int(listed.lent[0]))
    columns = listed.lengths, listed.lent, listed.series
    return ManySegments(outline, upstream, *map(tables.store, columns))
