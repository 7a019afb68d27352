"""Reads a pipeline, whether it is indexed or a stream."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxflow._elementwise import row
from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import is_tracing
from jaxflow.data import _handles
from jaxflow.data._recipe import Recipe
from jaxflow.data.core import wide
from jaxflow.data.core.iterator import Iterator
from jaxflow.data.core.outline import History, require_decoded
from jaxflow.data.core.placing import replicate
from jaxflow.data.core.spec import Element
from jaxflow.data.host import loading
from jaxflow.data.host.iterator import HostIterator
from jaxflow.data.indexed import blocks, distribute, loop
from jaxflow.data.indexed import reading as indexed
from jaxflow.data.indexed.base import Operator
from jaxflow.data.indexed.iterator import IndexedIterator
from jaxflow.data.streams import distribute as stream_distribute
from jaxflow.data.streams import reading as streams
from jaxflow.data.streams import stored
from jaxflow.data.streams.base import Stream, number
from jaxflow.data.streams.iterator import StreamIterator

Carry = TypeVar("Carry")
Pipeline = Operator | Stream
AnyState = Any
"""A `State` or a `StreamState`."""


def distributed(pipeline: Pipeline, sharding: jax.NamedSharding) -> Pipeline:
    if isinstance(pipeline, Stream):
        return stream_distribute.Distribute(pipeline.outline, pipeline.past, pipeline, sharding)
    return distribute.Distribute(pipeline.outline, pipeline, sharding)


def start(pipeline: Pipeline) -> AnyState:
    if isinstance(pipeline, Stream):
        return streams.start(pipeline)
    return indexed.state_at(pipeline, 0)


def require_state(verb: str, pipeline: Pipeline, state: AnyState) -> None:
    if isinstance(pipeline, Stream):
        return streams.require_state(verb, pipeline, state)
    return indexed.require_state(verb, state)


def consumed(verb: str, pipeline: Pipeline, state: AnyState) -> int:
    if isinstance(pipeline, Stream):
        return streams.consumed(verb, pipeline, state)
    return indexed.consumed(verb, pipeline.outline, state)


def next_element(pipeline: Pipeline, state: AnyState) -> tuple[Element, AnyState]:
    if isinstance(pipeline, Stream):
        return streams.next_element(pipeline, state)
    if is_on_host(pipeline) and not is_tracing():
        position = indexed.consumed("next", pipeline.outline, state)
        if position < pipeline.size:
            return loading.element_at(pipeline, position), indexed.state_at(pipeline, position + 1)
    return indexed.next_element(pipeline, state)


def first_element(pipeline: Pipeline) -> Element:
    return next_element(pipeline, start(pipeline))[0]


def element_at(operator: Operator, index: int | jax.Array) -> Element:
    lowest = 0 if operator.outline.endless else -operator.size
    inside = isinstance(index, int) and lowest <= index < operator.size
    if inside and is_on_host(operator) and not is_tracing():
        return loading.element_at(operator, int(index) % operator.size)
    return indexed.element_at(operator, index)


def element_type(pipeline: Pipeline) -> Element:
    """Like `element_spec`, with the sharding that is part of a type on an Explicit mesh."""
    require_decoded("reading", pipeline.outline)
    if pipeline.sharding is None:
        return pipeline.outline.spec.tree()
    return _laid_out.eval_shape(pipeline)


@bounded_jit()
def _laid_out(pipeline: Pipeline) -> Element:
    if isinstance(pipeline, Stream):
        return pipeline.delivered(row(pipeline.blank(1), 0))
    return blocks.element_from(pipeline, wide.zero())


def is_on_host(pipeline: Pipeline) -> bool:
    """Whether this is indexed data whose rows can be read ahead, with no callback."""
    return isinstance(pipeline, Operator) and History.ON_HOST in pipeline.outline.history


def is_done(pipeline: Pipeline, state: AnyState) -> jax.Array:
    if isinstance(pipeline, Stream):
        return streams.is_done(pipeline, state)
    return indexed.is_done(pipeline.outline, state)


def iterator(dataset: Any, pipeline: Pipeline, state: AnyState) -> Iterator:
    if isinstance(pipeline, Stream):
        return StreamIterator(dataset, pipeline, state)
    return (HostIterator if is_on_host(pipeline) else IndexedIterator)(dataset, pipeline, state)


def fold_elements(
    step: Callable[[Carry, Element], Carry],
    carry: Carry,
    pipeline: Pipeline,
    state: AnyState,
    steps: jax.Array,
) -> tuple[Carry, AnyState]:
    if isinstance(pipeline, Stream):
        return streams.fold_elements(step, carry, pipeline, state, steps)
    return loop.fold_elements(step, carry, pipeline, state, steps)


def held_bytes(pipeline: Pipeline) -> int:
    """How much a state holds beyond a position, and so how much longer its handle may be."""
    return streams.state_spec(pipeline).nbytes if isinstance(pipeline, Stream) else 0


def to_handle(pipeline: Pipeline, recipe: Recipe, state: AnyState) -> str:
    position = consumed("to_string_handle", pipeline, state)
    records = [{"held": stored.encode(state.held)}] if isinstance(pipeline, Stream) else []
    return _handles.encode(recipe, pipeline.outline, position, *records, held=held_bytes(pipeline))


def from_handle(pipeline: Pipeline, contents: _handles.Contents) -> AnyState:
    if not isinstance(pipeline, Stream):
        return indexed.state_at(pipeline, contents.position)
    held = stored.decode(contents.record.get("held"), streams.state_spec(pipeline).tree().held)
    state = streams.StreamState(wide.words_of(contents.position), number(), held)
    return replicate(state, pipeline.sharding)
