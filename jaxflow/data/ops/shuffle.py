"""A permutation of indexed data, and a buffer for streams."""

import bisect
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._loop import loop
from jaxflow.data.core import hashing, wide
from jaxflow.data.core.arguments import Key, key_words, whole_number
from jaxflow.data.core.faults import Fault
from jaxflow.data.core.indexed import Operator, Plan, Reordering, Request
from jaxflow.data.core.metadata import Lineage, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.spec import Array, Element
from jaxflow.data.core.stream import (
    Pipeline,
    Pulled,
    Reached,
    Stateful,
    Stream,
    changed_if,
    count_of,
    derive_stream,
    furthest,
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
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.host.boundary import HostStream, as_records
from jaxflow.data.host.drawing import Draw, Drawn, passed_over
from jaxflow.data.host.nodes import HasHostForm, records_from
from jaxflow.data.host.steps import Records
from jaxflow.data.ops.shared.in_order import as_stream
from jaxflow.data.ops.shared.permuting import permuted

_MIN_FILL = 32
_MAX_DRAWN = 4096


@pytree
class Shuffle(Reordering):
    key: jax.Array
    grid: hashing.Grid
    varying = "key", "grid"

    def locate(self, request: Request) -> Plan:
        request = request.each()
        secret = hashing.secret(self.key, hashing.Purpose.SHUFFLE, request.epoch)
        return self.upstream.locate(request.at(hashing.permute(secret, request.index, self.grid)))

    def segments(self) -> Segments:
        return self.segments_lost_by("shuffle")


@pytree
class Buffered(Stateful):
    """Each element that arrives at a full buffer takes the place of a random one, which leaves.

    When the input ends, the rest are put in a random order, and leave from the last.
    """

    key: jax.Array
    buffer_size: int = static()
    passes_elements = True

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


class _Writes(NamedTuple):
    """Arrivals that are yet to be put into the buffer."""

    slots: jax.Array
    stays: jax.Array
    """False for one that a later arrival has already pushed out."""
    block: Element


class _Exchange(NamedTuple):
    pulled: Pulled
    is_short: jax.Array
    """Whether the input gave less than it was asked for."""
    writes: _Writes


@pytree
class ArrayBuffer(HasHostForm, Buffered):
    """The state holds the elements.

    XLA copies an array for a read that could come after a write to it. So the buffer is read only
    at the end of a loop's turn, and written at the start of the next or after the loop.
    """

    def on_host(self) -> Stream:
        return RecordBuffer(self.meta, self.source_info, self.upstream, self.key, self.buffer_size)

    def in_other_layout(self, state: Any, epoch: int) -> tuple[Stream, Any] | None:
        if Lineage.ON_HOST not in self.meta.lineage:
            return None
        records = as_records(self.upstream)
        other = RecordBuffer(self.meta, self.source_info, records, self.key, self.buffer_size)
        given = count_of(state.draws)
        if state.draining:
            first = records.start()
            length, _ = passed_over(records_from(records, first, epoch), first, math.inf)
            given = length - int(state.filled)
        return other, passed_over(other.records(other.start(), epoch), other.start(), given)[1]

    def start(self) -> Any:
        rows = self.blank(self.buffer_size)
        return _Buffer(wide.zero(), int32(), jnp.zeros((), bool), rows, self.upstream.start())

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        size = self.buffer_size
        inputs = max(capacity, min(size, _MIN_FILL))

        def exchange(before: _Exchange) -> _Exchange:
            buffer = before.pulled.state
            rows, filling = scatter(buffer.rows, *before.writes), buffer.filled < size
            ask = jnp.where(filling, jnp.minimum(size - buffer.filled, inputs), requested)
            block, count, inner, fault = self.upstream.pull(buffer.inner, epoch, ask, inputs)
            slots = self.slots(epoch, buffer.draws, inputs)
            slots = jnp.where(filling, buffer.filled + iota(inputs), slots)
            leaving, writes = self._exchanged(rows, slots, block, count)
            left, added = jnp.where(filling, 0, count), jnp.where(filling, count, 0)
            draws = wide.plus(buffer.draws, left)
            buffer = _Buffer(draws, buffer.filled + added, buffer.draining, rows, inner)
            leaving = jax.tree.map(lambda x: x[:capacity], leaving)
            return _Exchange(Pulled(leaving, left, buffer, fault), count < ask, writes)

        def goes_on(x: _Exchange) -> jax.Array:
            return (x.pulled.count < requested) & ~x.pulled.state.draining & ~x.is_short

        def reordered(buffer: _Buffer) -> _Buffer:
            rows = permuted(buffer.rows, self.last_order(epoch, buffer.filled))
            return buffer._replace(draining=jnp.ones_like(buffer.draining), rows=rows)

        def drained(pulled: Pulled) -> Pulled:
            block, count, buffer, fault = pulled
            buffer = changed_if(~buffer.draining, reordered, buffer)
            taken = jnp.minimum(requested - count, buffer.filled)
            last_first = gather(buffer.rows, buffer.filled - 1 - (iota(capacity) - count))
            block = tree_select(iota(capacity) < count, block, last_first)
            buffer = buffer._replace(filled=buffer.filled - taken)
            return Pulled(block, count + taken, buffer, fault)

        nothing = Pulled(self.blank(capacity), int32(), state, int32())
        no_writes = _Writes(iota(inputs), jnp.zeros(inputs, bool), self.blank(inputs))
        last = loop(goes_on, exchange, _Exchange(nothing, jnp.zeros((), bool), no_writes))
        buffer = last.pulled.state
        buffer = buffer._replace(rows=scatter(buffer.rows, *last.writes))
        has_ended = buffer.draining | (last.is_short & (last.pulled.fault == 0))
        return changed_if(has_ended, drained, last.pulled._replace(state=buffer))

    def _exchanged(
        self, rows: Element, slots: jax.Array, block: Element, count: jax.Array
    ) -> tuple[Element, _Writes]:
        """What leaves, and what comes in. An arrival may push out an earlier one of its block."""
        place = iota(len(slots))
        slots = jnp.where(place < count, slots, self.buffer_size)
        by_slot, arrival = jax.lax.sort((slots, place), num_keys=2)
        follows = (by_slot == jnp.roll(by_slot, 1)) & (place > 0)

        def by_arrival(values: jax.Array) -> jax.Array:
            return jnp.zeros_like(values).at[arrival].set(values, unique_indices=True)

        earlier = by_arrival(jnp.where(follows, jnp.roll(arrival, 1), -1))
        stays = by_arrival(~jnp.roll(follows, -1))
        leaving = tree_select(earlier < 0, gather(rows, slots), gather(block, earlier))
        return leaving, _Writes(slots, stays, block)


@pytree
class RecordBuffer(HostStream, Buffered):
    """Holds undecoded records on the host, and only positions in its state.

    That is the count given, and then a point in the input since which every slot has been filled:
    its count and its state. Reading again from there rebuilds the buffer.
    """

    def start(self) -> Any:
        return wide.zero(), wide.zero(), self.upstream.start()

    def records(self, state: Any, epoch: int) -> Draw:
        return _Shuffling(self, state, epoch).draw

    def in_other_layout(self, state: Any, epoch: int) -> tuple[Stream, Any] | None:
        given, arrived, size = count_of(state[0]), count_of(state[1]), self.buffer_size
        wanted = given + size - arrived if given else 0
        more, inner = passed_over(records_from(self.upstream, state[2], epoch), state[2], wanted)
        draws, filled = max(arrived + more - size, 0), arrived + more - given
        other = ArrayBuffer(self.meta, self.source_info, self.upstream, self.key, size)
        return other, _Buffer(wide.words_of(draws), int32(filled), np.False_, None, inner)  # type: ignore[arg-type]

    def reached(self, state: Any, ahead: int) -> Reached:
        given, replayed_from = furthest(state[0]) + ahead, furthest(state[1])
        return super().reached(state, given + self.buffer_size - replayed_from if given else 0)

    def fits_handle(self, version: int, fields: Collection[str]) -> bool:
        """Without this field, it holds the buffer's elements."""
        return "buffers" in fields

    def handle_fields(self) -> dict[str, Any]:
        return {"buffers": "positions"}

    def other_form_bytes(self) -> int:
        return self.buffer_size * self.meta.spec.nbytes


class _Shuffling:
    """One reading of a `RecordBuffer`."""

    def __init__(self, buffer: RecordBuffer, state: Any, epoch: int) -> None:
        self._buffer, self._size, self._epoch = buffer, buffer.buffer_size, wide.words_of(epoch)
        self._given, self._arrived = count_of(state[0]), count_of(state[1])
        self._replay_from = self._next_replay_from = self._arrived, state[2]
        self._inner: Draw | None = records_from(buffer.upstream, state[2], epoch)
        self._payloads, self._positions = list[Any]([None] * self._size), [0] * self._size
        self._is_stale = np.ones(self._size, bool)
        """Whether each slot is still as it was at the next point to replay from."""
        self._last: list[int] = []

    def draw(self, count: int) -> Drawn:
        given, payloads, positions = self._given, self._payloads, self._positions
        if self._inner is None:
            last = [self._last.pop() for _ in range(min(count, len(self._last)))]
            records, point = Records(payloads, positions).at(last), self._replay_from
            self._given += len(last)
            return Drawn(records, lambda n: (given + n, point), None if self._last else Fault.NONE)
        early = max(given + self._size - self._arrived, 0)  # These push out nothing that is due.
        drawn = self._inner(min(early + count, _MAX_DRAWN))
        filling = np.arange(min(self._arrived, self._size), self._size)[: drawn.size]
        exchanged = wide.words_of(max(self._arrived - self._size, 0))
        slots = np.append(
            filling, self._buffer.slots(self._epoch, exchanged, drawn.size - len(filling), np)
        )
        starts, points = self._replay_points(slots, drawn)
        leaving: Any = Records([], [])
        for held, arriving, left in zip((payloads, positions), drawn.records, leaving, strict=True):
            for slot, entry in zip(slots.tolist(), arriving, strict=True):
                left.append(held[slot])
                held[slot] = entry
        self._arrived, self._given = self._arrived + drawn.size, given + max(drawn.size - early, 0)
        if drawn.stop == Fault.NONE:
            order = self._buffer.last_order(self._epoch, min(self._arrived, self._size), np)
            self._inner, self._last = None, order[: self._arrived - self._given].tolist()

        def state_after(count: int) -> Any:
            return given + count, points[bisect.bisect_right(starts, early + count) - 1]

        records = leaving.at(slice(early, None))
        nbytes = drawn.nbytes * len(records.payloads) // max(drawn.size, 1)
        return Drawn(records, state_after, drawn.stop or None, nbytes)

    def _replay_points(self, slots: Array, drawn: Drawn) -> tuple[list[int], list[Any]]:
        """After how many of these arrivals each point takes over, and the points."""
        starts, points = [0], [self._replay_from]
        while len(rest := slots[starts[-1] :]):
            fresh = np.flatnonzero(self._is_stale[rest])
            self._is_stale[rest] = False
            if self._is_stale.any():
                break
            starts.append(starts[-1] + 1 + int(fresh[np.unique(rest[fresh], True)[1]].max()))
            points.append(self._next_replay_from)
            self._next_replay_from = self._arrived + starts[-1], drawn.state_after(starts[-1])
            self._is_stale[:] = True
        self._replay_from = points[-1]
        return starts, points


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
        return Shuffle(meta, upstream, words, hashing.Grid.of(meta.size)), stage(
            "shuffle", key=words
        )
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


declare("buffered_shuffle", Trait.HOLDS_ELEMENTS)
