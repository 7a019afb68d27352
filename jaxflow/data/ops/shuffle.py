"""A permutation of indexed data, and a buffer for streams."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._loop import loop
from jaxflow.data.core import hashing, wide
from jaxflow.data.core.arguments import Key, key_words, whole_number
from jaxflow.data.core.indexed import Operator, Plan, Request, Unary
from jaxflow.data.core.metadata import Lineage, Node, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.records import Record
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import (
    Pipeline,
    Pulled,
    Records,
    Stateful,
    count_of,
    derive_stream,
    gather,
    indexed_only,
    int32,
    iota,
    require_buffer,
    scatter,
    tree_select,
)
from jaxflow.data.core.wide import u64
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.ops.shared.in_order import as_stream

_MIN_FILL = 32


@pytree
class Shuffle(Unary):
    key: jax.Array

    def locate(self, request: Request) -> Plan:
        request = request.each()
        secret = hashing.secret(self.key, hashing.Purpose.SHUFFLE, request.epoch)
        return self.upstream.locate(request.at(hashing.permute(secret, request.index, self.size)))

    def segments(self) -> Segments:
        return self.segments_lost_by("shuffle")


@pytree
class Buffered(Stateful):
    """Each element that arrives at a full buffer takes the place of a random one, which leaves.

    When the input ends, the rest are put in a random order, and leave from the last.
    """

    key: jax.Array
    buffer_size: int = static()
    passes_records = True

    def over_records(self) -> Node:
        return RecordBuffer(self.meta, self.source_info, self.upstream, self.key, self.buffer_size)

    def slots(self, epoch: Any, first: Any, count: int, xp: Any = jnp) -> Any:
        """Where that many arrivals go, once `first` have been exchanged."""
        words = hashing.draws(self.key, hashing.Purpose.BUFFER, epoch, first, count, xp=xp)
        with wide.arithmetic():
            return (wide.unpack(words, xp) % u64(self.buffer_size)).astype(np.int32)

    def last_order(self, epoch: Any, filled: Any, xp: Any = jnp) -> Any:
        """The slots in their order at the end of the input, with the empty ones last."""
        size = self.buffer_size
        high, low = hashing.draws(
            self.key, hashing.Purpose.DRAIN, epoch, wide.zero(), size, xp=xp
        ).T
        return xp.lexsort((low, high, xp.arange(size, dtype=np.int32) >= filled))


class _Buffer(NamedTuple):
    draws: jax.Array
    """How many elements have been exchanged."""
    filled: jax.Array
    draining: jax.Array
    rows: Element
    inner: Any


class _Exchange(NamedTuple):
    pulled: Pulled
    is_short: jax.Array
    """Whether the input gave less than it was asked for."""


@pytree
class ArrayBuffer(Buffered):
    """The state holds the elements."""

    def start(self) -> Any:
        rows = self.blank(self.buffer_size)
        return _Buffer(wide.zero(), int32(), jnp.zeros((), bool), rows, self.upstream.start())

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        size = self.buffer_size
        inputs = max(capacity, min(size, _MIN_FILL))

        def exchange(before: _Exchange) -> _Exchange:
            buffer = before.pulled.state
            filling = buffer.filled < size
            ask = jnp.where(filling, jnp.minimum(size - buffer.filled, inputs), requested)
            block, count, inner, fault = self.upstream.pull(buffer.inner, epoch, ask, inputs)
            slots = self.slots(epoch, buffer.draws, inputs)
            slots = jnp.where(filling, buffer.filled + iota(inputs), slots)
            leaving, rows = self._exchanged(buffer.rows, slots, block, count)
            left, added = jnp.where(filling, 0, count), jnp.where(filling, count, 0)
            draws = wide.plus(buffer.draws, left)
            buffer = _Buffer(draws, buffer.filled + added, buffer.draining, rows, inner)
            leaving = jax.tree.map(lambda x: x[:capacity], leaving)
            return _Exchange(Pulled(leaving, left, buffer, fault), count < ask)

        def goes_on(x: _Exchange) -> jax.Array:
            return (x.pulled.count < requested) & ~x.pulled.state.draining & ~x.is_short

        def drained(buffer: _Buffer) -> _Buffer:
            rows = gather(buffer.rows, self.last_order(epoch, buffer.filled))
            return buffer._replace(draining=jnp.ones_like(buffer.draining), rows=rows)

        nothing = Pulled(self.blank(capacity), int32(), state, int32())
        last = loop(goes_on, exchange, _Exchange(nothing, jnp.zeros((), bool)))
        block, count, buffer, fault = last.pulled
        ended = last.is_short & (fault == 0)
        # This runs at most once. A cond would always run it under vmap.
        buffer = loop(lambda x: ended & ~x.draining, drained, buffer, 1)
        taken = jnp.where(buffer.draining, jnp.minimum(requested - count, buffer.filled), 0)
        last_first = gather(buffer.rows, buffer.filled - 1 - (iota(capacity) - count))
        block = tree_select(iota(capacity) < count, block, last_first)
        return Pulled(block, count + taken, buffer._replace(filled=buffer.filled - taken), fault)

    def _exchanged(
        self, rows: Element, slots: jax.Array, block: Element, count: jax.Array
    ) -> tuple[Element, Element]:
        """What leaves, and the new buffer. An arrival may push out an earlier one of its block."""
        place = iota(len(slots))
        slots = jnp.where(place < count, slots, self.buffer_size)
        by_slot, arrival = jax.lax.sort((slots, place), num_keys=2)
        follows = (by_slot == jnp.roll(by_slot, 1)) & (place > 0)
        earlier = (
            jnp.zeros_like(place).at[arrival].set(jnp.where(follows, jnp.roll(arrival, 1), -1))
        )
        stays = jnp.zeros_like(follows).at[arrival].set(~jnp.roll(follows, -1))
        leaving = tree_select(earlier < 0, gather(rows, slots), gather(block, earlier))
        return leaving, scatter(rows, slots, stays, block)


@pytree
class RecordBuffer(Buffered):
    """Holds undecoded records on the host, and only positions in its state.

    That is the count given, and then a point in the input since which every slot has been filled:
    its count and its state. Reading again from there rebuilds the buffer.
    """

    def start(self) -> Any:
        return wide.zero(), wide.zero(), self.upstream.start()

    def over_records(self) -> Node:
        return self

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        raise NotImplementedError("only a host_map reads it")

    def records(self, state: Any, epoch: int) -> Records:
        size, given, words = self.buffer_size, count_of(state[0]), wide.words_of(epoch)
        replay_from = next_replay_from = count_of(state[1]), state[2]
        arrived, buffer, stale = count_of(state[1]), dict[int, Record](), set(range(size))
        later = (
            self.slots(words, wide.words_of(first), 1024, np).tolist()
            for first in itertools.count(max(arrived - size, 0), 1024)
        )
        slots = itertools.chain(range(arrived, size), itertools.chain.from_iterable(later))
        for (record, inner), slot in zip(
            self.upstream.records(state[2], epoch), slots, strict=False
        ):
            leaving, buffer[slot], arrived = buffer.get(slot, record), record, arrived + 1
            stale.discard(slot)
            if not stale:
                replay_from, next_replay_from = next_replay_from, (arrived, inner)
                stale.update(range(size))
            if arrived - size > given:
                yield leaving, (given := given + 1, replay_from)
        for slot in self.last_order(words, len(buffer), np)[: arrived - given][::-1].tolist():
            yield buffer.pop(slot), (given := given + 1, replay_from)


def build(upstream: Pipeline, key: Key, buffer_size: Any) -> Built:
    words, gains = key_words("shuffle", key), Lineage.SHUFFLED | Lineage.REORDERED | Lineage.VARIES
    gains |= Lineage.NONE if upstream.meta.endless else Lineage.RESHUFFLES
    if buffer_size is None:
        remedy = "Pass buffer_size, or shuffle before it becomes a stream, which needs no buffer."
        upstream = indexed_only("shuffle", upstream, remedy)
        if upstream.meta.endless:
            raise ValueError(
                "shuffle: endless data has no permutation. Shuffle first, as in "
                "ds.shuffle(key).repeat(), which gives a new order in every epoch; or pass "
                "buffer_size."
            )
        meta = derive("shuffle", [upstream], gains=gains, cycles=())
        return Shuffle(meta, upstream, words), stage("shuffle", key=words)
    buffer_size = whole_number("shuffle", "buffer_size", buffer_size, minimum=1)
    if isinstance(upstream, Operator) and not upstream.meta.endless:
        raise ValueError(
            f"shuffle: buffer_size is {buffer_size}, but this dataset is indexed, and is shuffled "
            "whole with no buffer. Leave buffer_size out."
        )
    upstream = as_stream(upstream)
    size = max(min(buffer_size, upstream.size), 1)
    require_buffer("shuffle", "buffer_size", size)
    fields = derive_stream("shuffle", [upstream], gains=gains, cycles=())
    last = stage("buffered_shuffle", called="shuffle", key=words, buffer_size=buffer_size)
    return ArrayBuffer(*fields, upstream, words, size), last
