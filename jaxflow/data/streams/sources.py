"""Streams with no stream before them."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflow._elementwise import set_row
from jaxflow._loop import loop
from jaxflow._tracing import AnyFunction
from jaxflow.data.core import wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.function import Function
from jaxflow.data.core.outline import Outline
from jaxflow.data.core.pytree import pytree
from jaxflow.data.indexed import blocks
from jaxflow.data.indexed.base import Operator, Plan, inputs_of, only_where
from jaxflow.data.indexed.segments import BoundariesUnknown
from jaxflow.data.streams.base import Past, Pulled, Stream, number, places
from jaxflow.data.streams.faults import Fault
from jaxflow.data.streams.functions import trace_step


@pytree
class InOrder(Stream):
    """Indexed data, from first to last. The state is the position."""

    operator: Operator

    def start(self) -> Any:
        return wide.zero()

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        operator = self.operator
        if not operator.size:
            return Pulled(self.blank(room), number(), state, number())
        count = jnp.minimum(want, wide.until(operator.size, state))
        plans = only_where(places(room) < count, blocks.plan_from(operator, state, room, epoch))
        fault = jnp.where((count < want) & self.outline.endless, number(Fault.UNCOUNTABLE), 0)
        plans, count, fault = self.prepared(plans, count, fault)
        return Pulled(operator.assemble(plans, 1), count, wide.plus(state, count), fault)

    def prepared(self, plans: Plan, count: jax.Array, fault: jax.Array) -> tuple[Plan, Any, Any]:
        """Plans ready to assemble, how many of them are good, and why there are no more."""
        return plans, count, fault

    def weight(self) -> int:
        return blocks.cost(self.operator).nbytes if self.operator.size else 1

    def reads(self, state: Any) -> jax.Array:
        return state[1]

    def skipped(self, state: Any, count: jax.Array) -> Any:
        return wide.plus(state, count)


def in_order(operator: Operator, kind: type[InOrder] = InOrder) -> Stream:
    try:
        seams = bool(operator.size) and not operator.segments().is_plain
    except BoundariesUnknown:
        seams = True
    size = MAX_COUNT if operator.outline.endless else operator.size
    return kind(operator.outline._replace(size=size), Past(seams, _longest(operator)), operator)


def _longest(operator: Operator) -> int:
    if not operator.outline.endless:
        return operator.size
    return max(map(_longest, inputs_of(operator)), default=0)


@pytree
class Unfold(Stream):
    """The state is the function's carry."""

    function: Function
    first: Any

    def start(self) -> Any:
        return self.first

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        def step(loop: Any) -> Any:
            place, carry, block = loop
            carry, element = self.function.over(0, carry)
            return place + 1, carry, set_row(block, place, element)

        _, state, block = loop(
            lambda x: x[0] < want, step, (number(), state, self.blank(room)), room
        )
        return Pulled(block, want, state, number())


def unfold(f: AnyFunction, init: Any) -> Unfold:
    function, first, spec = trace_step("unfold", f, init)
    return Unfold(Outline(MAX_COUNT, spec, endless=True), Past(), function, first)
