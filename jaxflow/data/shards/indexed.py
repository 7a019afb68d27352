"""Deals indexed data: each shard reads its own element and no other."""

import functools

import jax
import numpy as np

from jaxflow.data.core import ends, wide
from jaxflow.data.core.masked import pad, poison_unless
from jaxflow.data.core.placing import part_on
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed import blocks, reading
from jaxflow.data.indexed.base import Operator
from jaxflow.data.shards.dealer import Dealer, no_mesh
from jaxflow.data.shards.state import INDEX, LOWEST, ShardState, advance, has_overrun, remember
from jaxflow.errors import OutOfRangeError


@pytree
class IndexedDealer(Dealer[Operator]):
    def step(self, state: ShardState) -> tuple[Element, ShardState]:
        size, endless = self.pipeline.size, self.pipeline.outline.endless
        element = blocks.element_from(self.pipeline, state.words[INDEX])
        with wide.arithmetic():
            real, live, words = advance(state.words, u64(size), len(self.devices), endless)
        return poison_unless(live, pad(element, real)), ShardState(words)

    def finished(self, state: ShardState) -> jax.Array:
        overrun = has_overrun(state.words)
        if self.pipeline.outline.endless:
            return overrun
        with wide.arithmetic():
            return overrun | (wide.unpack(state.words[..., LOWEST]) >= u64(self.pipeline.size))

    def round(self, verb: str, state: ShardState) -> tuple[Element, ShardState] | None:
        before, outline = self.positions(verb, state), self.pipeline.outline
        if outline.endless and max(before.indices) >= outline.size:
            raise ends.past_the_end(verb, outline.size, outline.endless)
        if before.lowest >= outline.size:
            return None
        element, after = self.fetch(state)
        return element, remember(after, before.advanced(outline.size, len(self.devices)))

    def has_ended(self, state: ShardState) -> bool:
        outline = self.pipeline.outline
        return self.positions("done", state).lowest >= outline.size and not outline.endless

    def past_the_end(self, state: ShardState) -> OutOfRangeError:
        return ends.past_the_end("next", self.pipeline.outline.size, self.pipeline.outline.endless)

    def element_at(self, state: ShardState, index: int) -> tuple[Element, None]:
        self.require_within(index, self.pipeline.size)
        device = self.devices[index % len(self.devices)]
        operator = jax.tree.map(functools.partial(part_on, device), self.pipeline)
        start = reading.State(*jax.device_put((wide.words_of(index), np.False_), device))
        with no_mesh():
            return reading.fetch(operator, start)[0], None
