"""Operators that change no element, and only record where the segments are."""

import jax

from jaxflow.data.core import index_tables
from jaxflow.data.core.indexed import Operator, Reordering
from jaxflow.data.core.metadata import derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import BoundariesLost, BoundariesUnknown, Segments


@pytree
class _Dividing(Reordering):
    moves_rows = False


@pytree
class OneSegment(_Dividing):
    look_back: int = static()

    def segments(self) -> Segments:
        return Segments.of([self.size], [self.look_back])


@pytree
class ManySegments(_Dividing):
    lengths: index_tables.Column
    look_back: index_tables.Column
    series: index_tables.Column

    def segments(self) -> Segments:
        if isinstance(self.lengths, jax.core.Tracer):
            raise BoundariesUnknown(
                "this dataset's segment lengths are traced, so the length of the result is "
                "unknown. Apply this step before passing the dataset into jit, or build the "
                "dataset inside."
            )
        return Segments.of(*map(index_tables.load, (self.lengths, self.look_back, self.series)))


@pytree
class NoSegments(_Dividing):
    reason: str = static()

    def segments(self) -> Segments:
        raise BoundariesLost(self.reason)


def with_segments(verb: str, upstream: Operator, segments: Segments) -> Operator:
    """`upstream`, which must be one plain segment itself, divided as given."""
    if segments.is_plain:
        return upstream
    meta, listed = derive(verb, [upstream]), segments.listed()
    if len(listed.lengths) == 1:
        return OneSegment(meta, upstream, int(listed.look_back[0]))
    columns = listed.lengths, listed.look_back, listed.series
    return ManySegments(meta, upstream, *map(index_tables.store, columns))
