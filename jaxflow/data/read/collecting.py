"""Every element of a finite pipeline, as NumPy arrays."""

from typing import cast

import jax
import numpy as np

from jaxflow._elementwise import is_key
from jaxflow._tracing import is_tracing
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.metadata import require_decoded
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import Pipeline
from jaxflow.data.ops.shared.in_order import as_stream
from jaxflow.data.ops.sources import stored_rows
from jaxflow.data.read.kinds import reader_for
from jaxflow.data.read.streams import StreamReader

_MAX_BLOCK = 2**15


def to_arrays(pipeline: Pipeline, sharding: jax.NamedSharding | None = None) -> Element:
    meta = pipeline.meta
    require_decoded("to_arrays", meta)
    if is_tracing():
        raise TypeError("to_arrays gives NumPy arrays. Inside jit, use ds.batch(len(ds))[0].")
    if meta.endless:
        raise ValueError("to_arrays: the dataset is endless. Limit it with take(n) or repeat(n).")
    if any(map(is_key, jax.tree.leaves(meta.spec.tree()))):
        raise TypeError(
            f"to_arrays: the elements are {meta.spec}, and NumPy cannot hold a key. Map it to "
            "its jax.random.key_data."
        )
    if (rows := stored_rows(pipeline)) is not None:
        return rows
    reader, spec, filled = (
        cast(StreamReader, reader_for(as_stream(pipeline), sharding)),
        meta.spec,
        0,
    )
    # The length of indexed data is known, so its result is never copied.
    expected = reader_for(pipeline).length or 0
    columns = [np.empty((expected, *shape), dtype) for shape, dtype in spec.leaves]
    state, count = reader.start(), (capacity := reader.capacity(BLOCK_BYTES, _MAX_BLOCK))
    while count == capacity and filled < meta.size:
        block, count, state = reader.pull(state, capacity, capacity)
        reader.raise_faults("to_arrays", state)
        for column, part in zip(columns, jax.device_get(jax.tree.leaves(block)), strict=True):
            if len(column) < filled + count:
                column.resize((2 * filled + count, *column.shape[1:]), refcheck=False)
            column[filled : filled + count] = part[:count]
        filled += count
    for column in columns:
        column.resize((filled, *column.shape[1:]), refcheck=False)
    return jax.tree.unflatten(spec.structure, columns)
