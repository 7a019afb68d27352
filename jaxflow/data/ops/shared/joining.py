"""What the verbs with several inputs have in common."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import select
from jaxflow.data.core import index_tables
from jaxflow.data.core.indexed import Operator, Plan, Request, only_where, rows_at
from jaxflow.data.core.metadata import UNDECODED, Lineage, Node
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element, require_same
from jaxflow.data.core.stream import Pipeline, Stream
from jaxflow.data.core.wide import u64
from jaxflow.data.host.boundary import yields_records
from jaxflow.data.host.combining import Choosing, in_turns
from jaxflow.data.host.drawing import Draw
from jaxflow.data.host.nodes import (
    RecordOperator,
    RecordStream,
    decoder_of,
    records_at,
    records_from,
)
from jaxflow.data.host.steps import Records, Step
from jaxflow.data.ops.shared.in_order import as_stream
from jaxflow.data.ops.shared.stacking import Stack, stacks_of


@pytree
class Choice(RecordOperator):
    """Fetches from every branch and keeps one, since a conditional would not vectorise.

    A branch is a stack of inputs, or one that is in none. The plan is the number of the branch to
    keep, and a plan for each.
    """

    inputs: tuple[Operator, ...]
    stacks: tuple[Stack, ...]

    def with_inputs(self, inputs: tuple[Any, ...]) -> Self:
        return dataclasses.replace(self, inputs=inputs, stacks=())

    @property
    def _alone(self) -> list[int]:
        stacked = {number for stack in self.stacks for number in stack.members}
        return [number for number in range(len(self.inputs)) if number not in stacked]

    def planned(self, chosen: Any, request: Request) -> Plan:
        """The request's indices are within the chosen inputs."""
        branches, xp = [*(x.members for x in self.stacks), *([n] for n in self._alone)], request.xp
        places = np.zeros((2, len(self.inputs)), np.int32)
        for number, members in enumerate(branches):
            places[0, members], places[1, members] = number, range(len(members))
        branch, row = (_entries(x, chosen) for x in places) if self.stacks else (chosen, None)
        parts = []
        for number, members in enumerate(branches):
            is_own = branch == number
            own = request.at(xp.where(is_own, request.index, u64(0)))
            if number < len(self.stacks):
                parts.append(self.stacks[number].locate(xp.where(is_own, row, np.int32(0)), own))
            else:
                parts.append(only_where(is_own, self.inputs[members[0]].locate(own)))
        return branch, parts

    def assemble(self, plan: Plan, axes: int) -> Element:
        chosen, parts = plan

        def choose(*candidates: jax.Array) -> jax.Array:
            result = candidates[0]
            for number, candidate in enumerate(candidates[1:], start=1):
                result = select(chosen == number, candidate, result)
            return result

        branches = [*(x.template for x in self.stacks), *(self.inputs[n] for n in self._alone)]
        fetched = (x.assemble(part, axes) for x, part in zip(branches, parts, strict=True))
        return jax.tree.map(choose, *fetched)

    passes_elements = True

    def records(self, plan: Plan) -> Records:
        numbers, parts = plan
        own = {
            n: records_at(self.inputs[n], rows_at(parts[n], numbers == n))
            for n in np.unique(numbers).tolist()
        }
        return in_turns(numbers.tolist(), own)

    @property
    def decoder(self) -> Step:
        return Choosing(list(map(decoder_of, self.inputs)))


def _entries(table: Any, rows: Any) -> Any:
    return index_tables.look_up(table, rows).astype(np.int32)


def stacked(inputs: Sequence[Operator]) -> tuple[tuple[Operator, ...], tuple[Stack, ...]]:
    """The fields of a `Choice`. The host plans each of its inputs by itself."""
    on_host = any(Lineage.ON_HOST in each.meta.lineage for each in inputs)
    return tuple(inputs), () if on_host else stacks_of(inputs)


@pytree
class Joined(RecordStream):
    """By default the state is that of each input."""

    inputs: tuple[Stream, ...]

    def start(self) -> Any:
        return [each.start() for each in self.inputs]

    def element_bytes(self) -> int:
        return sum(each.element_bytes() for each in self.inputs)

    def reads(self, state: Any) -> jax.Array:
        states = self.input_states(state)
        return functools.reduce(jnp.add, map(lambda x, own: x.reads(own), self.inputs, states))

    def input_states(self, state: Any) -> Sequence[Any]:
        return state

    passes_elements = True

    @property
    def decoder(self) -> Step:
        return Choosing(list(map(decoder_of, self.inputs)))

    def draws(self, states: Any, epoch: int) -> list[Draw]:
        pairs = zip(self.inputs, states, strict=True)
        return [records_from(each, own, epoch) for each, own in pairs]


def common_element(verb: str, inputs: Sequence[Node]) -> dict[str, Any]:
    """What taking turns changes in the metadata. Records may differ until a host_map has them."""
    specs = [each.meta.spec for each in inputs]
    is_undecoded = any(Lineage.UNDECODED in each.meta.lineage for each in inputs)
    if is_undecoded or (len(set(specs)) > 1 and all(map(yields_records, inputs))):
        return {"spec": UNDECODED, "gains": Lineage.UNDECODED, "computes": False}
    require_same(verb, "input", specs)
    return {}


def of_one_kind(inputs: Sequence[Pipeline]) -> list[Any]:
    """All as streams, if any is one."""
    has_stream = any(isinstance(each, Stream) for each in inputs)
    return list(map(as_stream, inputs) if has_stream else inputs)
