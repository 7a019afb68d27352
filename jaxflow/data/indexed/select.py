"""Elements picked by a list of their positions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import leaks
from jaxflow.data.core.arrays import MAX_ROWS
from jaxflow.data.core.masked import poison_unless
from jaxflow.data.core.outline import History, Outline, derive, require_decoded
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed import tables
from jaxflow.data.indexed.base import Operator, Plan, Request, Unary
from jaxflow.data.indexed.segments import BoundariesUnknown, Segments
from jaxflow.errors import OutOfRangeError

_USAGE = "Pass a list or array of integers, or a boolean for each element."


@pytree
class Select(Unary):
    positions: tables.Column
    is_ascending: bool = static()
    is_distinct: bool = static()

    def locate(self, request: Request) -> Plan:
        request = request.each()
        return self.upstream.locate(request.at(tables.look_up(self.positions, self.row(request))))

    def row(self, request: Request) -> jax.Array:
        return jnp.minimum(request.index, u64(self.size - 1)).astype(jnp.int32)

    def segments(self) -> Segments:
        if not self.is_ascending:
            return self.segments_lost_by("select")
        if isinstance(self.positions, jax.core.Tracer):
            raise BoundariesUnknown(
                "the indices of select are traced, so the gaps between them are unknown. Apply "
                "this step before passing the dataset into jit, or build the dataset inside."
            )
        return self.upstream.segments().select(tables.load(self.positions))


@pytree
class TracedSelect(Select):
    """Compiled code cannot refuse an index that is out of range, so that one gives poison."""

    def locate(self, request: Request) -> Plan:
        request, size = request.each(), self.upstream.size
        index = self.positions[self.row(request)].astype(jnp.int64)
        lowest = 0 if self.upstream.outline.endless else -size
        # An index below `lowest` stays negative, which as uint64 is past any end.
        index = jnp.where(index < 0, index - np.int64(lowest), index).astype(jnp.uint64)
        return self.upstream.locate(request.at(jnp.minimum(index, u64(size - 1)))), index < u64(
            size
        )

    def assemble(self, plan: Plan, axes: int) -> Element:
        rows, inside = plan
        return poison_unless(inside, self.upstream.assemble(rows, axes))


def positions_of(upstream: Outline, indices: Any) -> Any:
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


def select(upstream: Operator, positions: Any) -> Select:
    if len(positions) > MAX_ROWS:
        raise ValueError(
            f"select: got {len(positions):,} indices, and the limit is 2**31-1. Use take, skip, "
            "shard or split, which keep no list."
        )

    def outline(is_ascending: bool, distinct: int) -> Outline:
        gains = leaks.picking(upstream.outline, distinct < upstream.size)
        gains |= History.NONE if is_ascending else History.REORDERED
        return derive(
            "select", [upstream], size=len(positions), endless=False, gains=gains, cycles=()
        )

    if isinstance(positions, jax.core.Tracer):
        require_decoded("select", upstream.outline)
        if not upstream.size:
            raise _IndexOutOfRange("select: the dataset is empty. Pass one with some elements.")
        return TracedSelect(outline(False, 0), upstream, positions, False, False)
    is_ascending = bool((positions[1:] > positions[:-1]).all())
    distinct = len(positions) if is_ascending else 1 + np.count_nonzero(np.diff(np.sort(positions)))
    fields = tables.store(positions), is_ascending, bool(distinct == len(positions))
    return Select(outline(is_ascending, int(distinct)), upstream, *fields)
