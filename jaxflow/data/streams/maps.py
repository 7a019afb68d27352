"""Streams that give one element for each that they take, until they stop."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow._elementwise import row, set_row
from jaxflow._loop import loop
from jaxflow._tracing import AnyFunction
from jaxflow.data.core import hashing, leaks, wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.function import Function
from jaxflow.data.core.outline import History, Mark, Outline
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.indexed import maps, slicing, sources
from jaxflow.data.streams import combine
from jaxflow.data.streams.base import Chained, Pulled, Stateful, Stream, following, number, places
from jaxflow.data.streams.functions import trace_predicate, trace_step
from jaxflow.data.streams.sources import in_order


@pytree
class Map(Chained):
    function: Function

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        pulled = self.upstream.pull(state, epoch, want, room)
        return pulled._replace(block=self.function.over(1, pulled.block))

    def skipped(self, state: Any, count: jax.Array) -> Any:
        return self.upstream.skipped(state, count)


@pytree
class RandomMap(Stateful):
    """The state is the position, and then the input's."""

    function: Function
    key: jax.Array

    def start(self) -> Any:
        return wide.zero(), self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        block, count, inner, fault = self.upstream.pull(state[1], epoch, want, room)
        words = hashing.draws(
            self.key, hashing.Purpose.RANDOM_MAP, epoch, state[0], room, self.outline.shard
        )
        block = self.function.over(1, block, maps.as_key(words))
        return Pulled(block, count, (wide.plus(state[0], count), inner), fault)


@pytree
class Scan(Stateful):
    """The state is the function's carry, and then the input's."""

    function: Function
    first: Any

    def start(self) -> Any:
        return self.first, self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        inputs, count, inner, fault = self.upstream.pull(state[1], epoch, want, room)

        def step(loop: Any) -> Any:
            place, carry, block = loop
            carry, element = self.function.over(0, carry, row(inputs, place))
            return place + 1, carry, set_row(block, place, element)

        start = number(), state[0], self.blank(room)
        _, carry, block = loop(lambda x: x[0] < count, step, start, room)
        return Pulled(block, count, (carry, inner), fault)


@pytree
class Take(Stateful):
    """The state is the position, and then the input's."""

    count: int = static()

    def start(self) -> Any:
        return wide.zero(), self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        want = jnp.minimum(want, wide.until(self.count, state[0]))
        pulled = self.upstream.pull(state[1], epoch, want, room)
        return pulled._replace(state=(wide.plus(state[0], pulled.count), pulled.state))


@pytree
class TakeWhile(Stateful):
    """The state is whether the predicate has failed, and then the input's."""

    predicate: Function

    def start(self) -> Any:
        return jnp.zeros((), bool), self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        want = jnp.where(state[0], 0, want)
        block, count, inner, fault = self.upstream.pull(state[1], epoch, want, room)
        passed = jnp.where(self.predicate.over(1, block), count, places(room)).min()
        stops = passed < count
        fault = jnp.where(stops, 0, fault)
        return Pulled(block, jnp.minimum(passed, count), (state[0] | stops, inner), fault)


def map_elements(upstream: Stream, f: AnyFunction, verb: str = "map") -> Stream:
    function = maps.trace_map(verb, f, upstream.outline.spec)
    fields = following(verb, [upstream], **maps.mapped(upstream.outline, function))
    return Map(*fields, upstream, function)


def random_map(upstream: Stream, f: AnyFunction, key: jax.Array) -> Stream:
    function = maps.trace_random_map(f, upstream.outline.spec)
    changes = maps.mapped(upstream.outline, function)
    fields = following("random_map", [upstream], gains=History.VARIES, **changes)
    return RandomMap(*fields, upstream, function, key)


def enumerate_elements(upstream: Stream) -> Stream:
    size = min(sources.countable(), MAX_COUNT)
    counter = in_order(sources.counter("enumerate", size, endless=True))
    return combine.zip_inputs([counter, upstream], "enumerate")


def scan(upstream: Stream, f: AnyFunction, init: Any) -> Scan:
    function, first, spec = trace_step("scan", f, init, upstream.outline.spec)
    marks = _scanned_marks(function, len(jax.tree.leaves(first)), upstream.outline)
    return Scan(*following("scan", [upstream], spec=spec, marks=marks), upstream, function, first)


def _scanned_marks(function: Function, carried: int, upstream: Outline) -> list[Mark]:
    """A part of the carry that moves on whatever the elements are is a position, like a counter."""
    reshuffles = History.RESHUFFLES in upstream.history
    if not reshuffles and not upstream.marks:
        return []
    jaxpr, depends = function.closure.program.jaxpr.jaxpr, function.depends_on()
    inputs = jaxpr.invars[len(function.closure.constants) :]

    def spread(carry: list[Any], element: Sequence[Any]) -> list[Any]:
        """Hands values on from step to step, and gives those of the results."""
        for _ in range(carried + 1):
            results = [max(compress([*carry, *element], used), default=0) for used in depends]
            carry = list(map(max, carry, results))
        return results

    from_elements = spread([0] * carried, [1] * len(upstream.spec.leaves))
    counters = [
        Mark(reshuffles and not from_elements[n] and jaxpr.outvars[n] is not inputs[n])
        for n in range(carried)
    ]
    return list(map(Mark, spread(counters, upstream.leaf_marks)[carried:]))


def take(upstream: Stream, count: int) -> Stream:
    changes = slicing.taken(upstream.outline, count)
    fields = following("take", [upstream], size=min(count, upstream.size), **changes)
    return Take(*fields, upstream, count)


def take_while(upstream: Stream, predicate: AnyFunction) -> Stream:
    function = trace_predicate("take_while", predicate, upstream.outline.spec)
    gains = leaks.picking(upstream.outline, any(function.marks(upstream.outline.marks)))
    fields = following("take_while", [upstream], endless=False, gains=gains)
    return TakeWhile(*fields, upstream, function)
