"""Every element of a finite pipeline, as NumPy arrays."""

import jax
import numpy as np

from jaxflow._elementwise import is_key
from jaxflow._interrupts import interrupts_kept
from jaxflow._tracing import is_tracing
from jaxflow.data._reading import Pipeline, distributed
from jaxflow.data._verbs import as_stream
from jaxflow.data.core.budget import BLOCK_BYTES, affordable
from jaxflow.data.core.outline import require_decoded
from jaxflow.data.core.spec import Element
from jaxflow.data.indexed.base import Operator
from jaxflow.data.indexed.sources import stored_rows
from jaxflow.data.streams import reading
from jaxflow.data.streams.base import Stream

_MAX_BLOCK = 2**15


def to_arrays(pipeline: Pipeline, sharding: jax.NamedSharding | None) -> Element:
    outline = pipeline.outline
    require_decoded("to_arrays", outline)
    if is_tracing():
        raise TypeError("to_arrays gives NumPy arrays. Inside jit, use ds.batch(len(ds))[0].")
    if outline.endless:
        raise ValueError("to_arrays: the dataset is endless. Limit it with take(n) or repeat(n).")
    if any(map(is_key, jax.tree.leaves(outline.spec.tree()))):
        raise TypeError(
            f"to_arrays: the elements are {outline.spec}, and NumPy cannot hold a key. Map it to "
            "its jax.random.key_data."
        )
    if isinstance(pipeline, Operator) and (rows := stored_rows(pipeline)) is not None:
        return rows
    stream = as_stream(pipeline)
    spread = stream if sharding is None else distributed(stream, sharding)
    assert isinstance(spread, Stream)
    # The length of indexed data is known, so its result is never copied.
    return _gathered(spread, 0 if isinstance(pipeline, Stream) else pipeline.size)


def _gathered(stream: Stream, expected: int) -> Element:
    spec, filled = stream.outline.spec, 0
    columns = [np.empty((expected, *shape), dtype) for shape, dtype in spec.leaves]
    room = affordable(BLOCK_BYTES, stream.weight(), min(stream.size, _MAX_BLOCK))
    state, count = reading.start(stream), room
    while count == room and filled < stream.size:
        with interrupts_kept():
            block, _, state = reading.pull(stream, state, jax.device_put(np.int32(room)), room)
            count = reading.consumed("to_arrays", stream, state) - filled
        for column, part in zip(columns, jax.device_get(jax.tree.leaves(block)), strict=True):
            if len(column) < filled + count:
                column.resize((2 * filled + count, *column.shape[1:]), refcheck=False)
            column[filled : filled + count] = part[:count]
        filled += count
    for column in columns:
        column.resize((filled, *column.shape[1:]), refcheck=False)
    return jax.tree.unflatten(spec.structure, columns)
