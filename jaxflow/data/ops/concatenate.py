"""One dataset after another."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import index_tables, segments
from jaxflow.data.core.faults import Fault
from jaxflow.data.core.indexed import Plan, Request, Unary
from jaxflow.data.core.metadata import derive, nodes_of
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.stream import (
    Pipeline,
    Pulled,
    Stream,
    derive_stream,
    gather,
    int32,
    iota,
    tree_select,
)
from jaxflow.data.core.wide import u64
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.host.combining import in_turns
from jaxflow.data.host.drawing import Draw, Drawn
from jaxflow.data.ops.shared.joining import Choice, Joined, common_element, of_one_kind, stacked


@pytree
class Concatenate(Choice):
    starts: index_tables.Search
    is_joined: bool = static()
    """Whether it is the rows of its stack's joined sources, as they lie."""

    def locate(self, request: Request) -> Plan:
        if self.is_joined and self.stacks:
            return request.xp.zeros_like(request.index, np.int32), [
                self.stacks[0].template.locate(request)
            ]
        request = request.unbroken()
        index = request.xp.minimum(request.index, u64(self.size - 1))
        chosen = self.starts.row(index)
        return self.planned(
            chosen, request.at(index - index_tables.look_up(self.starts.keys, chosen))
        )

    def reached(self, count: int) -> list[int]:
        starts = itertools.accumulate((each.size for each in self.inputs), initial=0)
        return [
            min(max(count - start, 0), x.size)
            for x, start in zip(self.inputs, starts, strict=False)
        ]

    def segments(self) -> Segments:
        return segments.chain([operator.segments() for operator in self.inputs], self.size)


@pytree
class StreamConcatenate(Joined):
    pulls_input_once = True

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        block, count, states, fault = self.blank(capacity), int32(), [], int32()
        for each, own in zip(self.inputs, state, strict=True):
            part = each.pull(own, epoch, jnp.where(fault == 0, requested - count, 0), capacity)
            block = tree_select(
                iota(capacity) < count, block, gather(part.block, iota(capacity) - count)
            )
            count, fault = count + part.count, jnp.maximum(fault, part.fault)
            states.append(part.state)
        return Pulled(block, count, states, fault)

    def records(self, state: Any, epoch: int) -> Draw:
        draws, states, number = self.draws(state, epoch), list(state), 0

        def draw(count: int) -> Drawn:
            nonlocal number
            drawn, before, after = draws[number](count), states[:number], states[number + 1 :]
            records = in_turns([number] * drawn.size, {number: drawn.records})
            if drawn.size:
                states[number] = drawn.state_after(drawn.size)
            if drawn.stop == Fault.NONE and after:
                drawn, number = drawn._replace(stop=None), number + 1
            return drawn._replace(records=records).within(lambda _, own: (before, own, after))

        return draw


def build(pipelines: Sequence[Pipeline]) -> Built:
    verb, inputs = "concatenate", of_one_kind(pipelines)
    changes = common_element(verb, inputs)
    for number, each in enumerate(inputs[:-1]):
        if each.meta.endless:
            raise ValueError(
                f"concatenate: input {number} is endless, so those after it would never be "
                "reached. Put it last, limit it with take, or interleave the inputs with mix."
            )
    changes |= {"size": sum(each.size for each in inputs), "endless": inputs[-1].meta.endless}
    last = stage(verb, inputs=len(inputs))
    if isinstance(inputs[0], Stream):
        fields = derive_stream(verb, inputs, has_boundaries=len(inputs) > 1, **changes)
        return StreamConcatenate(*fields, tuple(inputs)), last
    meta, inputs = derive(verb, inputs, **changes), [each for each in inputs if each.size]
    starts = index_tables.Search.of(np.cumsum([0, *(each.size for each in inputs[:-1])]), meta.size)
    branches, stacks = stacked(inputs)
    is_joined = any(
        len(stack.members) == len(branches)
        and nodes_of(stack.template)[-1].size == meta.size
        and all(type(node).locate is Unary.locate for x in branches for node in nodes_of(x)[:-1])
        for stack in stacks
    )
    return Concatenate(meta, branches, stacks, starts, is_joined), last
