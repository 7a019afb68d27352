"""Endless datasets, interleaved in fixed shares."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.arguments import MAX_COUNT, reals
from jaxflow.data.core.faults import Fault
from jaxflow.data.core.indexed import Plan, Request, lost_by
from jaxflow.data.core.interleaving import Turns, interleave
from jaxflow.data.core.metadata import derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.records import Draw, Drawn, draw_all, in_turns
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.stream import (
    Pipeline,
    Pulled,
    Stream,
    count_of,
    derive_stream,
    gather,
    int32,
    iota,
    tree_select,
)
from jaxflow.data.core.wide import u64
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.ops.shared.joining import Choice, Joined, common_element, of_one_kind

_MAX_DRAWN = 128  # The sizes of records are known only once they are drawn.
_MAX_DENOMINATOR = 2**31  # so that a product of two numbers below it fits 64 bits


@pytree
class Interleave(Choice):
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


@pytree
class StreamInterleave(Joined):
    """Two inputs in the order of `Interleave`. The state is the position, and then theirs."""

    share: Fraction = static()

    def start(self) -> Any:
        return wide.zero(), super().start()

    def reads(self, state: Any) -> jax.Array:
        return super().reads(state[1])

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        with wide.arithmetic():
            index = wide.unpack(state[0]) + jnp.arange(capacity, dtype=jnp.uint64)
            second = interleave(index, self.share, MAX_COUNT)[1]
        place = iota(capacity)
        count, blocks, states, fault = requested, [], [], int32()
        for each, own, turns in zip(self.inputs, state[1], (~second, second), strict=True):
            turns &= place < requested
            rank = jnp.cumsum(turns, dtype=jnp.int32) - 1
            part = each.pull(own, epoch, rank[-1] + 1, capacity)
            runs_out = jnp.where(turns & (rank >= part.count), place, requested).min()
            why = jnp.where(part.fault > 0, part.fault, Fault.EMPTY_MIX.value)
            count, fault = jnp.minimum(count, runs_out), jnp.where(runs_out < count, why, fault)
            blocks.append(gather(part.block, rank))
            states.append(part.state)
        block = tree_select(second, blocks[1], blocks[0])
        return Pulled(block, count, (wide.plus(state[0], count), states), fault)

    def records(self, state: Any, epoch: int) -> Draw:
        draws, states = self.draws(state[1], epoch), list(state[1])
        position, stops = count_of(state[0]), list[Any]([None, None])

        def draw(count: int) -> Drawn:
            nonlocal position
            start, before, count = position, states.copy(), min(count, _MAX_DRAWN)
            turns = interleave(np.arange(count, dtype=u64) + u64(start), self.share, MAX_COUNT)[1]
            parts, stop = [], None
            for number in 0, 1:
                own = np.flatnonzero(turns == number)
                parts.append(part := draw_all(draws[number], len(own) * (stops[number] is None)))
                stops[number] = part.stop if stops[number] is None else stops[number]
                if part.size < len(own):
                    turns, stop = turns[: own[part.size]], stops[number] or Fault.EMPTY_MIX
            inner = [part.state_after for part in parts]

            def state_after(count: int) -> Any:
                counts = np.bincount(turns[:count], minlength=2).tolist()
                return start + count, [
                    inner[n](x) if x else before[n] for n, x in enumerate(counts)
                ]

            position, states[:] = state_after(len(turns))
            records = in_turns(
                turns.astype(int).tolist(), {n: x.records for n, x in enumerate(parts)}
            )
            return Drawn(records, state_after, stop, sum(part.nbytes for part in parts))

        return draw


def _interleaved(first: Any, second: Any, share: Fraction) -> Pipeline:
    changes = common_element("mix", [first, second])
    changes["cycles"] = (Turns(share, first.meta.cycles, second.meta.cycles),)
    if isinstance(first, Stream):
        fields = derive_stream("mix", [first, second], has_boundaries=True, **changes)
        return StreamInterleave(*fields, (first, second), share)
    size = math.floor(min((first.size - 1) / (1 - share), (second.size - 1) / share))
    return Interleave(derive("mix", [first, second], size=size, **changes), (first, second), share)


def build(pipelines: Sequence[Pipeline], weights: Any) -> Built:
    weights, inputs = reals("mix", "weights", weights, "[0.7, 0.3]"), of_one_kind(pipelines)
    common_element("mix", inputs)
    for number, each in enumerate(inputs):
        if not each.size:
            raise ValueError(
                f"mix: input {number} is empty. Leave it out, or check that its series are long "
                "enough for its windows and batches."
            )
        if not each.meta.endless:
            raise ValueError(
                f"mix: input {number} ends after {each.size:,} elements at most, and "
                "the weights could not hold from there. Call repeat() on every input, and take(n) "
                "on the mix."
            )
    # Always joining the two lightest keeps each input's rounding errors under 2 in total,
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
        heapq.heappush(heap, (kept + added, number, _interleaved(first, second, share)))
    return heap[0][2], stage("mix", inputs=len(inputs), weights=tuple(weights))


def _weights(weights: list[float], count: int) -> list[Fraction]:
    if len(weights) != count:
        raise ValueError(f"mix: got {len(weights)} weights for {count} inputs. Pass one for each.")
    if not all(0 <= value < math.inf for value in weights) or not any(weights):
        raise ValueError(
            f"mix: weights is {weights}. Pass finite numbers, none negative and not all 0."
        )
    # Through the decimal spelling, [0.7, 0.3] is exactly [7, 3].
    return [Fraction(str(float(value))) for value in weights]
