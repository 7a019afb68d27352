"""Deals a stream: each shard pulls whole rounds, which shows it how far the stream reaches."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import row
from jaxflow._interrupts import interrupts_kept
from jaxflow.data.core import ends, wide
from jaxflow.data.core.masked import pad, poison_unless
from jaxflow.data.core.placing import part_on
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.wide import u64
from jaxflow.data.shards.dealer import Dealer, by_shard, no_mesh
from jaxflow.data.shards.state import INDEX, ShardState, advance, has_overrun, known
from jaxflow.data.streams import faults, reading
from jaxflow.data.streams.base import Stream, number
from jaxflow.errors import OutOfRangeError


@pytree
class StreamDealer(Dealer[Stream]):
    def step(self, state: ShardState) -> tuple[Element, ShardState]:
        count = len(self.devices)
        block, _, after = reading.pull(self.pipeline, state.streams, number(count), count)
        with wide.arithmetic():
            # A round that a fault cuts short is withheld from all, so that none goes on alone.
            reached = jnp.where(after.fault == 0, wide.unpack(after.position), u64(0))
            own = jax.lax.rem(wide.unpack(state.words[INDEX]), u64(count)).astype(jnp.int32)
            real, live, words = advance(state.words, reached, count, endless=False)
        return poison_unless(live, pad(row(block, own), real)), ShardState(words, after)

    def finished(self, state: ShardState) -> jax.Array:
        return has_overrun(self.step_in_trace(state)[1].words)

    def round(self, verb: str, state: ShardState) -> tuple[Element, ShardState] | None:
        self.positions(verb, state)
        with interrupts_kept():
            element, after = self.fetch(state)
            _raise_for_faults(verb, after)
        return None if known(after).overrun else (element, after)

    def past_the_end(self, state: ShardState) -> OutOfRangeError:
        reached = jax.device_get(state.streams.position)
        return ends.past_the_end("next", max(map(wide.int_of, reached)))

    def overran(self, verb: str, state: ShardState) -> Exception:
        _raise_for_faults(verb, state)
        return ends.overran(
            verb, wide.int_of(jax.device_get(state.streams.position)[0]), noun="stream"
        )

    def element_at(self, state: ShardState, index: int) -> tuple[Element, Any]:
        count = len(self.devices)
        shard, device = index % count, self.devices[index % count]
        on_device = functools.partial(jax.tree.map, functools.partial(part_on, device))

        def replaced(whole: jax.Array, new: jax.Array) -> jax.Array:
            parts = [new[None] if x.device == device else x.data for x in whole.addressable_shards]
            return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, parts)

        with no_mesh():
            held = jax.device_put(state.streams, by_shard(self.devices))
            own = jax.tree.map(lambda leaf: leaf[0], on_device(held))
            block, _, own = reading.pull(on_device(self.pipeline), own, np.int32(count), count)
            faults.raise_for("get_next_from_shard", own.fault, own.position)
            self.require_within(index, wide.int_of(own.position))
            return jax.tree.map(lambda leaf: leaf[shard], block), jax.tree.map(replaced, held, own)

    def first_streams(self) -> Any:
        with no_mesh():
            start = reading.start(self.pipeline)
            return jax.tree.map(lambda x: jax.lax.broadcast(x, (len(self.local),)), start)

    def stream_spec(self) -> Spec:
        return reading.state_spec(self.pipeline)


def _raise_for_faults(verb: str, state: ShardState) -> None:
    positions, codes = jax.device_get((state.streams.position, state.streams.fault))
    for position, fault in zip(positions, codes, strict=True):
        faults.raise_for(verb, fault, position)
