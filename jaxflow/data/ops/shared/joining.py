"""What the verbs with several inputs have in common."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import select
from jaxflow.data.core.indexed import Operator, Plan, only_where, rows_at
from jaxflow.data.core.metadata import UNDECODED, Lineage, Node, yields_records
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.records import Choosing, Draw, Records, Step, in_turns
from jaxflow.data.core.spec import Element, require_same
from jaxflow.data.core.stream import Pipeline, Stream
from jaxflow.data.ops.shared.in_order import as_stream


@pytree
class Choice(Operator):
    """Fetches from every input and keeps one, since a branch would not vectorise.

    Its plan is the number of the input to keep, and a plan for each.
    """

    inputs: tuple[Operator, ...]

    def planned(self, chosen: jax.Array, parts: list[Plan]) -> Plan:
        return chosen, [only_where(chosen == number, part) for number, part in enumerate(parts)]

    def assemble(self, plan: Plan, axes: int) -> Element:
        chosen, parts = plan

        def choose(*candidates: jax.Array) -> jax.Array:
            result = candidates[0]
            for number, candidate in enumerate(candidates[1:], start=1):
                result = select(chosen == number, candidate, result)
            return result

        fetched = (x.assemble(part, axes) for x, part in zip(self.inputs, parts, strict=True))
        return jax.tree.map(choose, *fetched)

    passes_records = True

    def records(self, plan: Plan) -> Records:
        numbers, parts = plan
        own = {
            n: self.inputs[n].records(rows_at(parts[n], numbers == n))
            for n in np.unique(numbers).tolist()
        }
        return in_turns(numbers.tolist(), own)

    @property
    def decoder(self) -> Step:
        return Choosing([each.decoder for each in self.inputs])


@pytree
class Joined(Stream):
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

    passes_records = True

    @property
    def decoder(self) -> Step:
        return Choosing([each.decoder for each in self.inputs])

    def draws(self, states: Any, epoch: int) -> list[Draw]:
        return [each.records(own, epoch) for each, own in zip(self.inputs, states, strict=True)]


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
