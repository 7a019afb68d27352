"""Computes every element once, and keeps the results as a new source."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxflow._elementwise import is_key
from jaxflow._loop.convolutions import call_for_loops
from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import is_tracing
from jaxflow.data.core import planning, sampling, wide
from jaxflow.data.core.arrays import require_row_count
from jaxflow.data.core.indexed import Operator, Source
from jaxflow.data.core.metadata import Lineage, derive, nodes_of, require_decoded
from jaxflow.data.core.segments import BoundariesLost
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import Pipeline, indexed_only
from jaxflow.data.handles.rebatching import one_for_one
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.host.callbacks import calling_back
from jaxflow.data.ops.shared.boundaries import NoSegments, with_segments
from jaxflow.data.ops.shared.origins import Cached, index_arithmetic
from jaxflow.data.ops.sources import Arrays, OnDevice, digest_words

_MAX_BLOCK = 2**16


def build(pipeline: Pipeline, to_arrays: Callable[[Operator], Element]) -> Built:
    """`to_arrays` reads host data, which then needs no callback."""
    upstream = indexed_only("cache", pipeline, "Cache before it becomes a stream.")
    require_decoded("cache", upstream.meta)
    return _cache(upstream, to_arrays), stage("cache")


def _cache(upstream: Operator, to_arrays: Callable[[Operator], Element]) -> Operator:
    if upstream.meta.endless:
        raise ValueError("cache: endless data does not fit in memory. Put cache before repeat.")
    if Lineage.VARIES in upstream.meta.lineage:
        raise ValueError(
            "cache: after shuffle or random_map, it would replay one epoch's randomness in every "
            "epoch. Put cache first; to freeze one pass on purpose, use epoch(n).cache()."
        )
    if isinstance(upstream, OnDevice) or not upstream.size:
        return upstream
    require_row_count("cache", upstream.size)

    def stored() -> Operator:
        meta = derive("cache", [upstream], loses=Lineage.ON_HOST | Lineage.ONE_BY_ONE)
        has_keys = any(map(is_key, jax.tree.leaves(meta.spec.tree())))
        if Lineage.ON_HOST not in upstream.meta.lineage or is_tracing() or has_keys:
            rows = _compute_all(calling_back(upstream))
        else:
            rows = jax.device_put(to_arrays(upstream))
        digest = digest_words(_fingerprint(upstream, Arrays(meta, rows)))
        return Cached(meta, digest, rows, index_arithmetic(upstream))

    try:
        segments = upstream.segments()
    except BoundariesLost as error:
        source = stored()
        return NoSegments(derive("cache", [source]), source, str(error))
    return with_segments("cache", stored(), segments)


def _fingerprint(upstream: Operator, result: Arrays) -> str | None:
    """That of its sources if they are cheap to read, since maps round differently by device."""
    if Lineage.ONE_BY_ONE in upstream.meta.lineage:
        return result.fingerprint()
    sources = (node for node in nodes_of(upstream) if isinstance(node, Source))
    digests = [digest for source in sources if (digest := source.fingerprint())]
    return sampling.digest(map(str.encode, digests)) if digests[1:] else next(iter(digests), None)


@bounded_jit()
def _compute_all(operator: Operator) -> Element:
    size, count = operator.size, planning.capacity(operator, _MAX_BLOCK)

    def block(start: jax.Array) -> Element:
        return operator.assemble(planning.plan_from(operator, wide.words_of(start), count), 1)

    def fill(number: jax.Array, stored: Element) -> Element:
        start = jnp.minimum(number * count, size - count)  # the last block overlaps its neighbour
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            stored,
            block(start),
        )

    # Made from the first block, so that under shard_map it varies over the same axes.
    blank = jax.tree.map(
        lambda part: jnp.broadcast_to(part[0], (size, *part.shape[1:])), block(jnp.int32(0))
    )
    return call_for_loops(jax.lax.fori_loop, 0, -(-size // count), fill, blank)


declare("cache", Trait.MAP, one_for_one)
