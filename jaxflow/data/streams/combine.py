"""Streams over several inputs: zip, concatenate and mix."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core import wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.interleaving import interleave
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.indexed import combine
from jaxflow.data.streams.base import Pulled, Stream, choose, following, gather, number, places
from jaxflow.data.streams.faults import Fault


@pytree
class Joined(Stream):
    """By default the state is that of each input."""

    inputs: tuple[Stream, ...]

    def start(self) -> Any:
        return [each.start() for each in self.inputs]

    def weight(self) -> int:
        return sum(each.weight() for each in self.inputs)

    def reads(self, state: Any) -> jax.Array:
        return functools.reduce(jnp.add, map(lambda x, own: x.reads(own), self.inputs, state))


@pytree
class Zip(Joined):
    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        parts = [x.pull(own, epoch, want, room) for x, own in zip(self.inputs, state, strict=True)]
        count = functools.reduce(jnp.minimum, (part.count for part in parts))
        # Endless inputs follow the finite ones, and what they meet after that does not matter.
        finite = [p for p, x in zip(parts, self.inputs, strict=True) if not x.outline.endless]
        level = jnp.stack([(p.count == count) & (p.fault == 0) for p in finite or parts])
        ends = level.all() if finite else level.any()  # An endless input may prove to be empty.
        faults = jnp.stack([jnp.where(part.count == count, part.fault, 0) for part in parts]).max()
        fault = jnp.where(ends, 0, jnp.where(faults > 0, faults, Fault.UNEQUAL_LENGTHS.value))
        return Pulled(tuple(p.block for p in parts), count, [p.state for p in parts], fault)


@pytree
class Concatenate(Joined):
    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        block, count, states, fault = self.blank(room), number(), [], number()
        for each, own in zip(self.inputs, state, strict=True):
            part = each.pull(own, epoch, jnp.where(fault == 0, want - count, 0), room)
            block = choose(places(room) < count, block, gather(part.block, places(room) - count))
            count, fault = count + part.count, jnp.maximum(fault, part.fault)
            states.append(part.state)
        return Pulled(block, count, states, fault)


@pytree
class Blend(Joined):
    """Two inputs in the order of the indexed blend. The state is the position, and then theirs."""

    share: Fraction = static()

    def start(self) -> Any:
        return wide.zero(), super().start()

    def reads(self, state: Any) -> jax.Array:
        return super().reads(state[1])

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        with wide.arithmetic():
            index = wide.unpack(state[0]) + jnp.arange(room, dtype=jnp.uint64)
            second = interleave(index, self.share, MAX_COUNT)[1]
        place = places(room)
        count, blocks, states, fault = want, [], [], number()
        for each, own, turns in zip(self.inputs, state[1], (~second, second), strict=True):
            turns &= place < want
            rank = jnp.cumsum(turns, dtype=jnp.int32) - 1
            part = each.pull(own, epoch, rank[-1] + 1, room)
            runs_out = jnp.where(turns & (rank >= part.count), place, want).min()
            why = jnp.where(part.fault > 0, part.fault, Fault.EMPTY_MIX.value)
            count, fault = jnp.minimum(count, runs_out), jnp.where(runs_out < count, why, fault)
            blocks.append(gather(part.block, rank))
            states.append(part.state)
        block = choose(second, blocks[1], blocks[0])
        return Pulled(block, count, (wide.plus(state[0], count), states), fault)


def zip_inputs(inputs: Sequence[Stream], verb: str = "zip") -> Stream:
    endless = all(each.outline.endless for each in inputs)
    size = min(each.size for each in inputs)
    fields = following(verb, inputs, size=size, endless=endless, **combine.zipped(inputs))
    return Zip(*fields, tuple(inputs))


def concatenate(inputs: Sequence[Stream]) -> Stream:
    combine.require_in_sequence([each.outline for each in inputs])
    size, endless = sum(each.size for each in inputs), inputs[-1].outline.endless
    fields = following("concatenate", inputs, size=size, seams=len(inputs) > 1, endless=endless)
    return Concatenate(*fields, tuple(inputs))


def mix(inputs: Sequence[Stream], weights: list[float]) -> Stream:
    def blend(first: Stream, second: Stream, share: Fraction) -> Stream:
        cycles = combine.turns(first, second, share)
        fields = following("mix", [first, second], seams=True, cycles=cycles)
        return Blend(*fields, (first, second), share)

    return combine.blended(inputs, weights, blend)
