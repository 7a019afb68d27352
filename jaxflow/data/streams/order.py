"""A stream's epochs, and its shuffle buffer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._loop import loop
from jaxflow.data.core import hashing, wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed import order
from jaxflow.data.streams.base import (
    Chained,
    Pulled,
    Stateful,
    Stream,
    bound,
    choose,
    following,
    gather,
    number,
    places,
    require_buffer,
    scatter,
    varies,
)

EMPTY_PASSES = 100
"""How many in a row end an endless repeat, if another pass could give other elements."""
_PASS_READS = 64  # However short, a pass takes as long as reading this many elements.
_MIN_FILL = 32


@pytree
class Repeat(Stateful):
    """The state is the pass, how many passes have ended since an element, and the input's."""

    count: int | None = static()

    def start(self) -> Any:
        return wide.zero(), number(1), self.upstream.start()

    def reads(self, state: Any) -> jax.Array:
        """Counted by whole passes, since each starts the input's count again."""
        return state[0][1] * jnp.uint32(min(max(self.past.longest, _PASS_READS), 2**31))

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        inputs = max(min(room, self.upstream.size), 1)
        # Finitely many passes that differ are all tried.
        patience = 1 if not varies(self) else EMPTY_PASSES if self.count is None else 2**31 - 2

        def goes_on(done: Pulled) -> jax.Array:
            passes, barren, _ = done.state
            more = wide.until(MAX_COUNT if self.count is None else self.count, passes) > 0
            return (done.count < want) & (done.fault == 0) & (barren <= patience) & more

        def step(done: Pulled) -> Pulled:
            (passes, barren, inner), ask = done.state, jnp.minimum(want - done.count, inputs)
            with wide.arithmetic():
                own = wide.pack(
                    order.pass_number(wide.unpack(epoch), self.count, wide.unpack(passes))
                )
            block, count, inner, fault = self.upstream.pull(inner, own, ask, inputs)
            ended = (count < ask) & (fault == 0)
            one = ended.astype(jnp.int32)
            inner = choose(ended, self.upstream.start(), inner)
            state = wide.plus(passes, one), jnp.where(count > 0, 0, barren) + one, inner
            block = scatter(done.block, done.count + places(inputs), places(inputs) < count, block)
            return Pulled(block, done.count + count, state, fault)

        return loop(goes_on, step, Pulled(self.blank(room), number(), state, number()))


@pytree
class Epoch(Chained):
    pass_number: jax.Array

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        return self.upstream.pull(state, self.pass_number, want, room)


class _Buffer(NamedTuple):
    draws: jax.Array
    """How many elements have been exchanged."""
    filled: jax.Array
    draining: jax.Array
    rows: Element
    inner: Any


@pytree
class Shuffle(Stateful):
    """Each element that arrives at a full buffer takes the place of a random one, which leaves.

    When the input ends, the rest are put in a random order, and leave from the last.
    """

    key: jax.Array
    capacity: int = static()

    def start(self) -> Any:
        rows = self.blank(self.capacity)
        return _Buffer(wide.zero(), number(), jnp.zeros((), bool), rows, self.upstream.start())

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        inputs = max(room, min(self.capacity, _MIN_FILL))

        def exchange(loop: tuple[Pulled, jax.Array]) -> tuple[Pulled, jax.Array]:
            buffer = loop[0].state
            filling = buffer.filled < self.capacity
            ask = jnp.where(filling, jnp.minimum(self.capacity - buffer.filled, inputs), want)
            block, count, inner, fault = self.upstream.pull(buffer.inner, epoch, ask, inputs)
            slots = self._slots(epoch, buffer.draws, inputs)
            slots = jnp.where(filling, buffer.filled + places(inputs), slots)
            leaving, rows = self._exchanged(buffer.rows, slots, block, count)
            left, added = jnp.where(filling, 0, count), jnp.where(filling, count, 0)
            draws = wide.plus(buffer.draws, left)
            buffer = _Buffer(draws, buffer.filled + added, buffer.draining, rows, inner)
            return Pulled(
                jax.tree.map(lambda x: x[:room], leaving), left, buffer, fault
            ), count < ask

        def goes_on(loop: tuple[Pulled, jax.Array]) -> jax.Array:
            return (loop[0].count < want) & ~loop[0].state.draining & ~loop[1]

        first = Pulled(self.blank(room), number(), state, number()), jnp.zeros((), bool)
        (block, count, buffer, fault), short = loop(goes_on, exchange, first)
        # This runs at most once. A cond would always run it under vmap.
        ended = short & (fault == 0)
        buffer = loop(lambda x: ended & ~x.draining, lambda x: self._drained(x, epoch), buffer, 1)
        taken = jnp.where(buffer.draining, jnp.minimum(want - count, buffer.filled), 0)
        last_first = gather(buffer.rows, buffer.filled - 1 - (places(room) - count))
        block = choose(places(room) < count, block, last_first)
        return Pulled(block, count + taken, buffer._replace(filled=buffer.filled - taken), fault)

    def _slots(self, epoch: jax.Array, first: jax.Array, count: int) -> jax.Array:
        words = hashing.draws(self.key, hashing.Purpose.BUFFER, epoch, first, count)
        with wide.arithmetic():
            return jax.lax.rem(wide.unpack(words), u64(self.capacity)).astype(jnp.int32)

    def _exchanged(
        self, rows: Element, slots: jax.Array, block: Element, count: jax.Array
    ) -> tuple[Element, Element]:
        """What leaves, and the new buffer. An arrival may push out an earlier one of its block."""
        place = places(len(slots))
        slots = jnp.where(place < count, slots, self.capacity)
        by_slot, arrival = jax.lax.sort((slots, place), num_keys=2)
        follows = (by_slot == jnp.roll(by_slot, 1)) & (place > 0)
        earlier = (
            jnp.zeros_like(place).at[arrival].set(jnp.where(follows, jnp.roll(arrival, 1), -1))
        )
        stays = jnp.zeros_like(follows).at[arrival].set(~jnp.roll(follows, -1))
        leaving = choose(earlier < 0, gather(rows, slots), gather(block, earlier))
        return leaving, scatter(rows, slots, stays, block)

    def _drained(self, buffer: _Buffer, epoch: jax.Array) -> _Buffer:
        words = hashing.draws(self.key, hashing.Purpose.DRAIN, epoch, wide.zero(), self.capacity)
        place = places(self.capacity)
        *_, by_chance = jax.lax.sort((place >= buffer.filled, *words.T, place), num_keys=4)
        rows = gather(buffer.rows, by_chance)
        return buffer._replace(draining=jnp.ones_like(buffer.draining), rows=rows)


def repeat(upstream: Stream, count: int | None) -> Stream:
    if upstream.outline.endless and count != 0:
        return upstream
    outline, past = following(
        "repeat",
        [upstream],
        size=MAX_COUNT if count is None else count and bound(upstream, lambda n: n * count),
        seams=count != 1,
        endless=count is None,
        **order.repeated(upstream.outline, count),
    )
    if upstream.size < MAX_COUNT:  # A later search must outlast a pass.
        past = past._replace(longest=max(past.longest, upstream.size))
    return Repeat(outline, past, upstream, count)


def epoch(upstream: Stream, number: jax.Array) -> Stream:
    fields = following("epoch", [upstream], **order.one_pass(upstream.outline))
    return Epoch(*fields, upstream, number)


def shuffle(upstream: Stream, key: jax.Array, buffer_size: int) -> Stream:
    capacity = max(min(buffer_size, upstream.size), 1)
    require_buffer("shuffle", "buffer_size", capacity)
    fields = following("shuffle", [upstream], **order.shuffled(upstream.outline))
    return Shuffle(*fields, upstream, key, capacity)
