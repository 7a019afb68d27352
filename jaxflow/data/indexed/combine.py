"""Operators over several inputs: zip, concatenate and mix."""

import heapq
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxflow._elementwise import select
from jaxflow.data.core import leaks
from jaxflow.data.core.interleaving import Cycles, Turns, interleave
from jaxflow.data.core.outline import ENDLESS_REMEDY, Node, Outline, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec, require_same
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed import segments, sources
from jaxflow.data.indexed.base import Operator, Plan, Request, lost_by, only_where
from jaxflow.data.indexed.segments import Segments

T = TypeVar("T", bound=Node)

_MAX_DENOMINATOR = 2**31  # so that a product of two numbers below it fits 64 bits


@pytree
class Zip(Operator):
    inputs: tuple[Operator, ...]

    def locate(self, request: Request) -> Plan:
        return [operator.locate(request) for operator in self.inputs]

    def assemble(self, plan: Plan, axes: int) -> Element:
        return tuple(x.assemble(part, axes) for x, part in zip(self.inputs, plan, strict=True))

    def segments(self) -> Segments:
        return segments.overlay([operator.segments() for operator in self.inputs], self.size)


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


@pytree
class Concatenate(Choice):
    def locate(self, request: Request) -> Plan:
        request = request.unbroken()
        chosen, parts, start = jnp.full(request.index.shape, -1, jnp.int32), [], 0
        for operator in self.inputs:
            chosen += (request.index >= u64(start)).astype(jnp.int32)
            within = jnp.maximum(request.index, u64(start)) - u64(start)
            parts.append(operator.locate(request.at(jnp.minimum(within, u64(operator.size - 1)))))
            start += operator.size
        return self.planned(chosen, parts)

    def segments(self) -> Segments:
        return segments.chain([operator.segments() for operator in self.inputs], self.size)


@pytree
class Blend(Choice):
    """Two inputs, interleaved so that `round(share * n)` of the first `n` are the second's."""

    share: Fraction = static()

    def locate(self, request: Request) -> Plan:
        request = request.each()
        drawn, is_second = interleave(request.index, self.share, self.size)
        first, second = self.inputs
        parts = [first.locate(request.at(request.index - drawn)), second.locate(request.at(drawn))]
        return self.planned(is_second.astype(jnp.int32), parts)

    def segments(self) -> Segments:
        raise lost_by("mix")


def zip_inputs(inputs: Sequence[Operator], verb: str = "zip") -> Operator:
    lengths = [operator.size for operator in inputs if not operator.outline.endless]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"zip: the lengths {lengths} differ, so some elements would be lost. "
            f"Call take({min(lengths)}) on the longer inputs, or repeat() on the shorter."
        )
    size = min(operator.size for operator in inputs)
    if lengths and size < lengths[0]:
        raise ValueError(
            f"zip: an endless input can count only {size:,} of the {lengths[0]:,} elements "
            f"needed. {ENDLESS_REMEDY}"
        )
    outline = derive(verb, inputs, size=size, endless=not lengths, **zipped(inputs))
    return Zip(outline, tuple(inputs))


def zipped(inputs: Sequence[Node]) -> dict[str, Any]:
    """What zipping changes in an outline, besides its size."""
    outlines = [each.outline for each in inputs]
    spec = Spec.of(tuple(outline.spec.tree() for outline in outlines))
    return {"spec": spec, "marks": leaks.zipped_marks(outlines)}


def turns(first: Node, second: Node, share: Fraction) -> Cycles:
    return (Turns(share, first.outline.cycles, second.outline.cycles),)


def enumerate_elements(upstream: Operator) -> Operator:
    endless = upstream.outline.endless
    size = min(upstream.size, sources.countable()) if endless else upstream.size
    return zip_inputs([sources.counter("enumerate", size, endless), upstream], "enumerate")


def require_in_sequence(inputs: Sequence[Outline]) -> None:
    require_same("concatenate", "input", [outline.spec for outline in inputs])
    for number, outline in enumerate(inputs[:-1]):
        if outline.endless:
            raise ValueError(
                f"concatenate: input {number} is endless, so those after it would never be "
                "reached. Put it last, limit it with take, or interleave the inputs with mix."
            )


def concatenate(inputs: Sequence[Operator]) -> Operator:
    require_in_sequence([operator.outline for operator in inputs])
    size = sum(operator.size for operator in inputs)
    outline = derive("concatenate", inputs, size=size, endless=inputs[-1].outline.endless)
    return Concatenate(outline, tuple(operator for operator in inputs if operator.size))


def mix(inputs: Sequence[Operator], weights: list[float]) -> Operator:
    def blend(first: Operator, second: Operator, share: Fraction) -> Operator:
        size = math.floor(min((first.size - 1) / (1 - share), (second.size - 1) / share))
        outline = derive("mix", [first, second], size=size, cycles=turns(first, second, share))
        return Blend(outline, (first, second), share)

    return blended(inputs, weights, blend)


def blended(inputs: Sequence[T], weights: list[float], blend: Callable[[T, T, Fraction], T]) -> T:
    require_same("mix", "input", [operator.outline.spec for operator in inputs])
    for number, operator in enumerate(inputs):
        if not operator.outline.size:
            raise ValueError(
                f"mix: input {number} is empty. Leave it out, or check that its series are long "
                "enough for its windows and batches."
            )
        if not operator.outline.endless:
            raise ValueError(
                f"mix: input {number} ends after {operator.outline.size:,} elements at most, and "
                "the weights could not hold from there. Call repeat() on every input, and take(n) "
                "on the mix."
            )
    # Always blending the two lightest keeps each input's rounding errors under 2 in total,
    # because the weight of its group then grows at least like the Fibonacci numbers.
    shares = _weights(weights, len(inputs))
    heap = [(share, n, inputs[n]) for n, share in enumerate(shares) if share]
    heapq.heapify(heap)
    while len(heap) > 1:
        pair = heapq.heappop(heap), heapq.heappop(heap)
        (kept, number, first), (added, _, second) = sorted(pair, key=lambda entry: entry[1])
        share = (added / (kept + added)).limit_denominator(_MAX_DENOMINATOR)
        if not 0 < share < 1:
            raise ValueError(
                f"mix: the weights {weights} differ by a factor of more than 2**31. "
                "Raise the smallest, or make it 0."
            )
        heapq.heappush(heap, (kept + added, number, blend(first, second, share)))
    return heap[0][2]


def _weights(weights: list[float], count: int) -> list[Fraction]:
    if len(weights) != count:
        raise ValueError(f"mix: got {len(weights)} weights for {count} inputs. Pass one for each.")
    if not all(0 <= value < math.inf for value in weights) or not any(weights):
        raise ValueError(
            f"mix: weights is {weights}. Pass finite numbers, none negative and not all 0."
        )
    # Through the decimal spelling, [0.7, 0.3] is exactly [7, 3].
    return [Fraction(str(float(value))) for value in weights]
