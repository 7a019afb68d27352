"""Every element of a finite pipeline, as NumPy arrays."""

from collections.abc import Iterator
from typing import cast

import jax
import numpy as np

from jaxflow._elementwise import is_key
from jaxflow._tracing import is_tracing
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.metadata import Metadata, require_decoded
from jaxflow.data.core.spec import Array, Element
from jaxflow.data.core.stream import Pipeline
from jaxflow.data.ops.shared.in_order import as_stream
from jaxflow.data.ops.sources import stored_rows
from jaxflow.data.read.kinds import reader_for
from jaxflow.data.read.streams import StreamReader

_MAX_BLOCK = 2**15


def to_arrays(pipeline: Pipeline, sharding: jax.NamedSharding | None = None) -> Element:
    require_collectable("to_arrays", pipeline.meta, " Inside jit, use ds.batch(len(ds))[0].")
    if (rows := stored_rows(pipeline)) is not None:
        return rows
    # The length of indexed data is known, so its result is never copied.
    spec, expected, filled = pipeline.meta.spec, reader_for(pipeline).length or 0, 0
    columns = [np.empty((expected, *shape), dtype) for shape, dtype in spec.leaves]
    for count, parts in blocks("to_arrays", pipeline, sharding):
        for column, part in zip(columns, parts, strict=True):
            if len(column) < filled + count:
                column.resize((2 * filled + count, *column.shape[1:]), refcheck=False)
            column[filled : filled + count] = part
        filled += count
    for column in columns:
        column.resize((filled, *column.shape[1:]), refcheck=False)
    return jax.tree.unflatten(spec.structure, columns)


def require_collectable(verb: str, meta: Metadata, inside_jit: str) -> None:
    require_decoded(verb, meta)
    if is_tracing():
        raise TypeError(f"{verb} gives NumPy arrays.{inside_jit}")
    if meta.endless:
        raise ValueError(f"{verb}: the dataset is endless. Limit it with take(n) or repeat(n).")
    if any(map(is_key, jax.tree.leaves(meta.spec.tree()))):
        raise TypeError(
            f"{verb}: the elements are {meta.spec}, and NumPy cannot hold a key. Map it to "
            "its jax.random.key_data."
        )


def blocks(
    verb: str, pipeline: Pipeline, sharding: jax.NamedSharding | None
) -> Iterator[tuple[int, list[Array]]]:
    """How many elements each block has, and its leaves."""
    reader, done = cast(StreamReader, reader_for(as_stream(pipeline), sharding)), 0
    state, count = reader.start(), (capacity := reader.capacity(BLOCK_BYTES, _MAX_BLOCK))
    reader.begin(state.position)
    while count == capacity and done < pipeline.size:
        block, count, state = reader.pull(state, capacity, capacity)
        reader.raise_faults(verb, state)
        yield count, [part[:count] for part in jax.device_get(jax.tree.leaves(block))]
        done += count
