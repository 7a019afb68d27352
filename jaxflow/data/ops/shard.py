"""One worker's share of the elements."""

from typing import Any

from jaxflow.data.core import leaks
from jaxflow.data.core.arguments import whole_number
from jaxflow.data.core.interleaving import require_fair_shard, spaced
from jaxflow.data.core.metadata import Shard
from jaxflow.data.core.stream import Pipeline
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.ops.shared.slices import every


def build(upstream: Pipeline, num_shards: Any, index: Any) -> Built:
    num_shards = whole_number("shard", "num_shards", num_shards, minimum=1)
    index = whole_number("shard", "index", index)
    if index >= num_shards:
        raise ValueError(
            f"shard: index is {index} but there are {num_shards} shards. "
            f"Pass an index from 0 to {num_shards - 1}."
        )
    require_fair_shard(upstream.meta.cycles, num_shards, index)
    changes = {
        "gains": leaks.picking(upstream.meta, num_shards > 1),
        "cycles": spaced(upstream.meta.cycles, index, num_shards),
        "shard": Shard(num_shards, index),
    }
    last = stage("shard", num_shards=num_shards, index=index)
    return every("shard", upstream, index, num_shards, **changes), last
