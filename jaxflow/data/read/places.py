"""The counts that place a stream among its rows, by which a replay is checked against a handle."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import sampling
from jaxflow.data.core.metadata import inputs_of
from jaxflow.data.core.stream import Stream

_COUNTERS = ((), np.int32), ((2,), np.uint32)
_MAX_LAYOUTS = 64


def place(stream: Stream, held: Any) -> str:
    """A digest of the counts, which no change of maps or batches alters while the layout stays."""
    return next(places(stream, held))


def places(stream: Stream, held: Any) -> Iterator[str]:
    """That, and then what it would be in each other layout that a change of maps can give."""
    for counters in itertools.islice(_counters(stream, held, 0), _MAX_LAYOUTS):
        yield sampling.digest(np.asarray(count).tobytes() for count in jax.device_get(counters))


def _counters(stream: Stream, state: Any, epoch: int) -> Iterator[list[Any]]:
    yield from _in_this_layout(stream, state, epoch)
    if (other := stream.in_other_layout(state, epoch)) is not None:
        yield from _in_this_layout(*other, epoch)


def _in_this_layout(stream: Stream, state: Any, epoch: int) -> Iterator[list[Any]]:
    states, own = stream.input_states(state), []
    if stream.has_row_counters:
        theirs = set(map(id, jax.tree.leaves(states)))
        leaves = (leaf for leaf in jax.tree.leaves(state) if id(leaf) not in theirs)
        own = [leaf for leaf in leaves if (leaf.shape, leaf.dtype) in _COUNTERS]
    inputs = list(zip(inputs_of(stream), states, strict=False))
    if stream.zips_inputs:  # They keep in step, and the first of `enumerate` may count batches.
        inputs = inputs[-1:]
    for inner in _of_all(inputs, stream.input_epoch(state, epoch)):
        yield own + inner


def _of_all(inputs: list[tuple[Stream, Any]], epoch: int) -> Iterator[list[Any]]:
    """Unlike `itertools.product`, it works out another layout only once that is asked for."""
    if len(inputs) <= 1:
        yield from _counters(*inputs[0], epoch) if inputs else [[]]
        return
    half = len(inputs) // 2
    for first in _of_all(inputs[:half], epoch):
        for second in _of_all(inputs[half:], epoch):
            yield first + second
