"""How far a position has taken each source and each mix of a pipeline."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.indexed import Operator
from jaxflow.data.core.metadata import Node, inputs_of
from jaxflow.data.host.iterable import FromIterable
from jaxflow.data.ops.distribute import Distribute
from jaxflow.data.ops.host_map import StreamHostMap
from jaxflow.data.ops.mix import StreamMix
from jaxflow.data.ops.pack.rule import Pack
from jaxflow.data.ops.random_map import StreamRandomMap
from jaxflow.data.ops.scan import Scan
from jaxflow.data.ops.shared.in_order import InOrder
from jaxflow.data.ops.shared.slices import Stride
from jaxflow.data.ops.shuffle import RecordBuffer
from jaxflow.data.ops.take import Take
from jaxflow.data.ops.unbatch import Unbatch
from jaxflow.data.ops.unfold import Unfold
from jaxflow.data.ops.zip_datasets import StreamZip


def reached(pipeline: Node, position: int, held: Any) -> Iterator[tuple[Any, int]]:
    """Each indexed operator, iterable and mix, with how many of its elements the state rests on.

    `held` is that of a stream's state, or the states of all shards.
    """
    if isinstance(pipeline, Operator):
        return _indexed(
            pipeline.upstream if isinstance(pipeline, Distribute) else pipeline, position
        )
    return _streamed(pipeline, getattr(held, "held", held), 0)


def _indexed(operator: Any, count: int) -> Iterator[tuple[Any, int]]:
    yield operator, count
    for upstream, own in zip(inputs_of(operator), operator.reached(count), strict=True):
        yield from _indexed(upstream, own)


def _streamed(stream: Any, state: Any, ahead: int) -> Iterator[tuple[Any, int]]:
    """`ahead` counts the elements that a later verb has used, but will read again."""
    if isinstance(stream, InOrder):
        yield from _indexed(stream.upstream, _count(state) + ahead)
        return
    if isinstance(stream, FromIterable):
        # Checking past where reading goes on takes a pass of its own, which is short only early on.
        count = _count(state)
        yield stream, count + ahead * (count < ahead)
    elif isinstance(stream, StreamMix):
        yield stream, _count(state[0]) + ahead
    elif isinstance(stream, RecordBuffer):
        given = _count(state[0]) + ahead
        ahead = given and given + stream.buffer_size - _count(state[1])
    elif isinstance(stream, Pack | Unbatch):
        offset = stream.place_in(state).offset if isinstance(stream, Pack) else state[1]
        ahead += bool(np.any(offset))
    elif isinstance(stream, Stride):
        ahead *= stream.spacing
    for upstream, own in zip(inputs_of(stream), stream.input_states(state), strict=True):
        yield from _streamed(upstream, own, ahead)


def counters(stream: Any, state: Any) -> Iterator[Any]:
    """The counts that place a stream among its rows, which no change of maps or batches alters."""
    states = stream.input_states(state)
    theirs = set(map(id, jax.tree.leaves(states)))
    if not isinstance(stream, StreamRandomMap | StreamHostMap | Take | Stride | Scan | Unfold):
        own = (leaf for leaf in jax.tree.leaves(state) if id(leaf) not in theirs)
        yield from (x for x in own if (x.shape, x.dtype) in [((), np.int32), ((2,), np.uint32)])
    inputs = list(zip(inputs_of(stream), states, strict=False))
    # The inputs of a zip keep in step, and the first of enumerate may count batches.
    for upstream, inner in inputs[-1:] if isinstance(stream, StreamZip) else inputs:
        yield from counters(upstream, inner)


def _count(words: Any) -> int:
    return max(map(wide.int_of, np.asarray(words).reshape(-1, 2)))
