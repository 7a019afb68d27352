"""Evenly spaced selections: take, skip and shard."""

from typing import Any

from jaxflow.data.core import leaks
from jaxflow.data.core.interleaving import require_fair_shard, spaced
from jaxflow.data.core.outline import ENDLESS_REMEDY, Outline, Shard, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed.base import Operator, Plan, Request, Unary
from jaxflow.data.indexed.segments import Segments


@pytree
class Slice(Unary):
    start: int = static()
    step: int = static(default=1)

    def locate(self, request: Request) -> Plan:
        index = request.index * u64(self.step) + u64(self.start)
        stride = request.stride * self.step if (request.run or 1) > 1 else 1
        return self.upstream.locate(request.at(index, stride=stride))

    def segments(self) -> Segments:
        if self.step > 1:
            return self.segments_lost_by("shard")
        return self.upstream.segments().slice(self.start, self.start + self.size)


def take(upstream: Operator, count: int) -> Operator:
    if upstream.outline.endless and count > upstream.size:
        raise ValueError(
            f"take: {count:,} is more than the {upstream.size:,} elements that this endless "
            f"dataset can count. {ENDLESS_REMEDY}"
        )
    size = min(count, upstream.size)
    outline = derive("take", [upstream], size=size, **taken(upstream.outline, count))
    return Slice(outline, upstream, 0)


def taken(upstream: Outline, count: int) -> dict[str, Any]:
    """What `take` changes in an outline, besides its size."""
    return {"endless": False, "gains": leaks.picking(upstream, count < upstream.size)}


def skip(upstream: Operator, count: int) -> Operator:
    start = min(count, upstream.size)
    changes = skipped(upstream.outline, count)
    return Slice(derive("skip", [upstream], size=upstream.size - start, **changes), upstream, start)


def skipped(upstream: Outline, count: int) -> dict[str, Any]:
    """What `skip` changes in an outline, besides its size."""
    leaks.require_skippable(upstream, count)
    return {"gains": leaks.picking(upstream, count > 0), "cycles": spaced(upstream.cycles, count)}


def shard(upstream: Operator, num_shards: int, index: int) -> Operator:
    changes = sharded(upstream.outline, num_shards, index)
    size = len(range(index, upstream.size, num_shards))
    return Slice(derive("shard", [upstream], size=size, **changes), upstream, index, num_shards)


def sharded(upstream: Outline, num_shards: int, index: int) -> dict[str, Any]:
    """What `shard` changes in an outline, besides its size."""
    if index >= num_shards:
        raise ValueError(
            f"shard: index is {index} but there are {num_shards} shards. "
            f"Pass an index from 0 to {num_shards - 1}."
        )
    require_fair_shard(upstream.cycles, num_shards, index)
    return {
        "gains": leaks.picking(upstream, num_shards > 1),
        "cycles": spaced(upstream.cycles, index, num_shards),
        "shard": Shard(num_shards, index),
    }
