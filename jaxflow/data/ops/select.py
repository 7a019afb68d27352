"""Elements picked by a list of their positions."""

from typing import Any

import jax
import numpy as np

from jaxflow.data.core import index_tables, leaks
from jaxflow.data.core.arrays import MAX_ROWS
from jaxflow.data.core.indexed import Operator, Plan, Reordering, Request
from jaxflow.data.core.masked import poison_unless
from jaxflow.data.core.metadata import Lineage, Metadata, derive, require_decoded
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import BoundariesUnknown, Segments
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import Pipeline, indexed_only
from jaxflow.data.core.wide import u64
from jaxflow.data.handles.recipe import Built, digest_of, stage
from jaxflow.errors import OutOfRangeError

_USAGE = "Pass a list or array of integers, or a boolean for each element."


@pytree
class Select(Reordering):
    positions: index_tables.Column
    is_ascending: bool = static()
    is_distinct: bool = static()

    def locate(self, request: Request) -> Plan:
        request = request.each()
        return self.upstream.locate(
            request.at(index_tables.look_up(self.positions, self.row(request)))
        )

    def row(self, request: Request) -> jax.Array:
        return request.xp.minimum(request.index, u64(self.size - 1)).astype(np.int32)

    def segments(self) -> Segments:
        if not self.is_ascending:
            return self.segments_lost_by("select")
        if isinstance(self.positions, jax.core.Tracer):
            raise BoundariesUnknown(
                "the indices of select are traced, so the gaps between them are unknown. Apply "
                "this step before passing the dataset into jit, or build the dataset inside."
            )
        return self.upstream.segments().select(index_tables.load(self.positions))


@pytree
class TracedSelect(Select):
    """Compiled code cannot refuse an index that is out of range, so that one gives poison."""

    passes_elements = False

    def locate(self, request: Request) -> Plan:
        request, size, xp = request.each(), self.upstream.size, request.xp
        index = xp.asarray(self.positions)[self.row(request)].astype(np.int64)
        lowest = 0 if self.upstream.meta.endless else -size
        # An index below `lowest` stays negative, which as uint64 is past any end.
        index = xp.where(index < 0, index - np.int64(lowest), index).astype(u64)
        inside = index < u64(size)
        return self.upstream.locate(request.at(xp.minimum(index, u64(size - 1)))), inside

    def assemble(self, plan: Plan, axes: int) -> Element:
        rows, inside = plan
        return poison_unless(inside, self.upstream.assemble(rows, axes))


def _positions(upstream: Metadata, indices: Any) -> Any:
    """The user's indices or mask as int64 positions from 0, unless they are traced."""
    is_traced = isinstance(indices, jax.core.Tracer)
    if isinstance(indices, range):
        indices = np.arange(indices.start, indices.stop, indices.step)
    if np.ma.is_masked(indices):
        raise TypeError(f"select: indices is a NumPy masked array. {_USAGE}")
    array = indices if is_traced else np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in ("iu" if is_traced else "iub")):
        raise TypeError(
            f"select: indices is {'a traced ' * is_traced}{array.dtype}{list(array.shape)}. "
            + ("Pass a traced array of integers." if is_traced else _USAGE)
        )
    if is_traced:
        return array
    if array.dtype == bool:
        if upstream.endless or len(array) != upstream.size:
            count = "endlessly many" if upstream.endless else f"{upstream.size:,}"
            raise ValueError(
                f"select: the mask has {len(array):,} entries, but the dataset has {count} "
                f"elements. {_USAGE}"
            )
        return np.flatnonzero(array)
    lowest = 0 if upstream.endless else -upstream.size
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not lowest <= extreme < upstream.size:
            raise _IndexOutOfRange(
                f"select: there is no element {extreme:,}. Pass indices from {lowest:,} to "
                f"{upstream.size - 1:,}."
            )
    positions = array.astype(np.int64)
    positions[positions < 0] += upstream.size
    return positions


class _IndexOutOfRange(OutOfRangeError, ValueError):
    """`ds[array]` fails as `ds[i]` does, and `select` as any verb with a bad argument."""


def build(pipeline: Pipeline, indices: Any) -> Built:
    remedy = "Select before it becomes a stream, or use take, skip, shard or filter."
    upstream = indexed_only("select", pipeline, remedy)
    positions = _positions(upstream.meta, indices)
    digest = positions if isinstance(positions, jax.core.Tracer) else digest_of(positions)
    return _select(upstream, positions), stage("select", count=len(positions), indices=digest)


def _select(upstream: Operator, positions: Any) -> Select:
    if len(positions) > MAX_ROWS:
        raise ValueError(
            f"select: got {len(positions):,} indices, and the limit is 2**31-1. Use take, skip, "
            "shard or split, which keep no list."
        )

    def meta(is_ascending: bool, distinct: int) -> Metadata:
        gains = leaks.picking(upstream.meta, distinct < upstream.size)
        gains |= Lineage.NONE if is_ascending else Lineage.REORDERED
        return derive(
            "select", [upstream], size=len(positions), endless=False, gains=gains, cycles=()
        )

    if isinstance(positions, jax.core.Tracer):
        require_decoded("select", upstream.meta)
        if not upstream.size:
            raise _IndexOutOfRange("select: the dataset is empty. Pass one with some elements.")
        return TracedSelect(meta(False, 0), upstream, positions, False, False)
    is_ascending = bool((positions[1:] > positions[:-1]).all())
    distinct = len(positions) if is_ascending else 1 + np.count_nonzero(np.diff(np.sort(positions)))
    fields = index_tables.store(positions), is_ascending, bool(distinct == len(positions))
    return Select(meta(is_ascending, int(distinct)), upstream, *fields)
