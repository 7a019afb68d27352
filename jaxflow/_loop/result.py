"""Gives a derivative to the result of a loop that ran without one.

A `custom_jvp` would not do: JAX 0.10 drops its rule when it differentiates a surrounding scan.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow._elementwise import nan_unless
from jaxflow._loop.body import Arguments, Body, LeavesByIndex, is_inexact, pick
from jaxflow._loop.operation import COUNT, Operation, Vmap
from jaxflow._loop.repeat import Repeat
from jaxflow._loop.schedule import MAX_STEPS

Pusher = Callable[[frozenset[int], jax.Array, Arguments, LeavesByIndex], list[jax.Array | None]]
"""From the arguments already differentiated, the count, the arguments and their tangents."""


def with_derivative(
    carry: LeavesByIndex,
    body: Body,
    effects: frozenset[Any],
    depth: int,
    count: jax.Array,
    arguments: Arguments,
) -> LeavesByIndex:
    """The floating-point leaves of `carry`, which `count` steps of `body` made from `arguments`."""
    leaves, size = [index for index in carry if is_inexact(carry[index])], len(arguments)

    def push(
        earlier: frozenset[int], count: jax.Array, given: Arguments, tangents: LeavesByIndex
    ) -> Any:
        arguments = given[:size]
        step = body.differentiated(earlier) if earlier else body
        outputs = tuple(sorted(step.perturbed(arguments, tangents).intersection(leaves)))
        if not outputs:
            return [None] * len(leaves)
        exact = count < MAX_STEPS
        repeat = Repeat(outputs, effects, step, depth)
        pushed = repeat.push(jnp.where(exact, count, 0), arguments, tangents)
        return [nan_unless(exact, pushed[index]) if index in pushed else None for index in leaves]

    if not leaves:
        return {}
    result = _Result(tuple(range(size, size + len(leaves))), effects, push)
    values = result(count, [*arguments, *(carry[index] for index in leaves)]).values()
    return dict(zip(leaves, values, strict=True))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Result(Operation):
    """Takes the loop's arguments and then its results, and returns the latter.

    It needs no pullback: only tangents are transposed, and its tangents are those of a `Repeat`.
    """

    pusher: Pusher
    earlier: frozenset[int] = frozenset()

    def run(
        self, count: jax.Array, longest: jax.Array | None, arguments: Arguments
    ) -> LeavesByIndex:
        return pick(arguments, self.outputs)

    def differentiated(self, wrt: set[int]) -> Operation:
        return dataclasses.replace(self, earlier=self.earlier | wrt - set(self.outputs))

    def push(
        self, count: jax.Array, arguments: Arguments, tangents: LeavesByIndex
    ) -> LeavesByIndex:
        tangents = {index: x for index, x in tangents.items() if index not in self.outputs}
        pushed = self.pusher(self.earlier, count, list(arguments), tangents)
        return {i: x for i, x in zip(self.outputs, pushed, strict=True) if x is not None}

    def batch(
        self, vmap: Vmap, count: jax.Array, arguments: Arguments, batched: set[int]
    ) -> LeavesByIndex:
        axes, count_axis = vmap.axes(arguments, batched), 0 if COUNT in batched else None

        def push(earlier: frozenset[int], *operands: Any) -> Any:
            in_axes = count_axis, axes, {index: axes[index] for index in operands[2]}
            out_axes = [axes[index] for index in self.outputs]
            return vmap(lambda *lane: self.pusher(earlier, *lane), in_axes, out_axes)(*operands)

        effects = vmap.without_own(self.effects)
        return _Result(self.outputs, effects, push, self.earlier)(count, arguments)
