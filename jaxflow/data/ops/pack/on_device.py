"""Packs documents that are on the device: it plans pieces, and then gathers each token once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._elementwise import row, select, set_row
from jaxflow._loop import loop
from jaxflow._programs.compiling import bounded_jit
from jaxflow.data.core import planning, wide
from jaxflow.data.core.documents import kept_lengths
from jaxflow.data.core.faults import Fault
from jaxflow.data.core.placing import no_mesh, on_one_device
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import Pulled, Stream, gather, int32, iota, scatter, zeros
from jaxflow.data.ops import ragged
from jaxflow.data.ops.pack import other_place, rule
from jaxflow.data.ops.pack.open_rows import ListsOpenRows
from jaxflow.data.ops.pack.rule import OPEN_ROWS, OpenRows, Pack, Place
from jaxflow.data.ops.ragged import Documents
from jaxflow.data.ops.shared import bits
from jaxflow.data.ops.shared.consuming import Progress, Search, consume, search_limit


class _Pieces(NamedTuple):
    document: jax.Array
    offset: jax.Array
    size: jax.Array
    target: jax.Array
    """Among the tokens of all slots."""


class _Slots(NamedTuple):
    """Rows, end to end along one axis. Each row stays in the slot in which it was begun."""

    tokens: Element
    starts: jax.Array
    origins: jax.Array | None


class _Plan(NamedTuple):
    finished: jax.Array
    """The rows that have left or, end to end, the tokens that have been placed."""
    left: Any = None
    """For each row that has left, its slot and its fill."""
    open: Any = None
    """Likewise for each open row."""


class _Work(NamedTuple):
    slots: _Slots
    plan: _Plan
    count: jax.Array  # type: ignore[assignment]
    offset: jax.Array
    search: Search
    fault: jax.Array


class _Fitting(NamedTuple):
    plan: _Plan
    document: jax.Array
    offset: jax.Array
    pieces: jax.Array
    count: jax.Array  # type: ignore[assignment]


@pytree
class DevicePack(ListsOpenRows, Pack):
    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        place, upstream, limit = self.place_in(state), self.upstream, search_limit(self.upstream)
        inputs = min(ragged.documents_for(upstream, capacity * self.length), max(upstream.size, 1))
        wanted = requested if self.whole_documents else requested * self.length

        def progress(work: _Work) -> Progress:
            goes_on = (work.plan.finished < wanted) & (work.fault == 0)
            return Progress(work, jnp.where(goes_on, work.search.ask(limit, inputs), 0))

        def use(work: _Work, block: Element, count: jax.Array, reads: Any) -> tuple[Progress, Any]:
            work, used = self._use(work, ragged.documents(upstream, block), count, wanted, reads)
            return progress(work), used

        slots, plan = self._begun(state, capacity)
        first = progress(_Work(slots, plan, place.count, place.offset, Search.new(), int32()))
        work, inner, fault = consume(upstream, place.inner, epoch, inputs, first, use, requested)
        is_short = work.plan.finished < wanted
        fault = jnp.where(work.fault > 0, work.fault, fault)
        fault = work.search.fault(limit, is_short, fault)
        place = Place(work.count, work.offset, inner)
        rows = jax.tree.map(lambda x: x.reshape(-1, self.length, *x.shape[1:]), work.slots)
        if not self.whole_documents:
            filled = jnp.clip(work.plan.finished - iota(capacity) * self.length, 0, self.length)
            count = ((filled == self.length) | ((filled > 0) & (fault == 0))).sum(dtype=jnp.int32)
            return Pulled(_labelled(rows.tokens, rows.starts, filled), count, place, fault)
        plan = _flushed(work.plan, jnp.where(fault == 0, requested - work.plan.finished, 0))
        tokens, starts = gather(rows[:2], plan.left[:, 0])
        block = _labelled(tokens, starts, plan.left[:, 1])
        still_open = self._open_rows(gather(rows, plan.open[:, 0]), plan.open[:, 1], epoch)
        return Pulled(block, plan.finished, (still_open, place), fault)

    def in_other_layout(self, state: Any, epoch: int) -> tuple[Stream, Any] | None:
        return other_place.in_other_layout_on_device(self, state, epoch)

    def _begun(self, state: Any, capacity: int) -> tuple[_Slots, _Plan]:
        size = capacity * self.length
        origins = jnp.zeros((size, 2), jnp.uint32) if self.is_planned else None
        if not self.whole_documents:
            return _Slots(zeros(self.token, size), jnp.zeros(size, bool), None), _Plan(int32())

        def joined(carried: jax.Array, blank: jax.Array) -> jax.Array:
            return jnp.concatenate([carried[:, : self.length].reshape(-1, *blank.shape[1:]), blank])

        rows, blank = state[0], _Slots(zeros(self.token, size), jnp.zeros(size, bool), origins)
        slots = jax.tree.map(joined, _Slots(rows.tokens, rows.starts, rows.origins), blank)
        carried = jnp.stack([iota(OPEN_ROWS), rows.filled], 1)
        return slots, _Plan(int32(), jnp.zeros((capacity, 2), jnp.int32), carried)

    def _open_rows(self, rows: _Slots, filled: jax.Array, epoch: jax.Array) -> OpenRows:
        def stored(array: jax.Array) -> jax.Array:
            array = select(filled > 0, array, jnp.zeros_like(array))
            return jnp.pad(array, [(0, self.spare * (axis == 1)) for axis in range(array.ndim)])

        tokens, starts, origins = jax.tree.map(stored, rows)
        return OpenRows(tokens, starts, filled, origins, epoch if self.is_planned else None)

    def _use(
        self, work: _Work, documents: Documents, count: jax.Array, wanted: jax.Array, reads: Any
    ) -> tuple[_Work, jax.Array]:
        """Places what is wanted of `count` documents, and says how many it has finished with."""
        place, usable, length = iota(len(documents.lengths)), count, self.length
        if self.too_long == "raise":
            usable = jnp.min(place, where=documents.lengths > length, initial=len(place))
            usable = jnp.minimum(usable, count)
        sizes = jnp.where(place < usable, kept_lengths(documents.lengths, length, self.too_long), 0)
        if self.whole_documents:
            plan, pieces, last, used = self._fitted(work, sizes, usable, wanted)
            offset, end = -(-used // length), -(-documents.width // length)
        else:
            plan, pieces, last, used = _end_to_end(
                work.plan, sizes, documents.tokens_before(work.offset), wanted
            )
            offset, end = documents.entry_after(last, used), documents.width
        has_enough, has_found = plan.finished >= wanted, pieces.size.any()
        stays = has_enough & (offset != end)
        finished = jnp.where(count == 0, 0, jnp.where(has_enough, last + ~stays * int32(1), usable))
        slots = _written(work.slots, pieces, documents)
        if slots.origins is not None:
            origins = jax.vmap(wide.plus, (None, 0))(work.count, pieces.document)
            slots = slots._replace(origins=_marked(slots.origins, pieces, origins))
        return _Work(
            slots,
            plan,
            wide.plus(work.count, finished),
            jnp.where(usable == 0, work.offset, jnp.where(stays, offset, 0)),
            work.search.after(
                self.upstream,
                search_limit(self.upstream),
                has_found,
                jnp.where(has_found, 0, count),
                reads,
            ),
            jnp.where(~has_enough & (usable < count), int32(Fault.TOO_LONG), work.fault),
        ), finished

    def _fitted(self, work: _Work, sizes: jax.Array, count: jax.Array, wanted: jax.Array) -> Any:
        """The plan, its new pieces, the last document touched, and its tokens that are used."""
        length = self.length

        def add(before: _Fitting) -> _Fitting:
            (finished, left, rows), document, offset, pieces, count = before
            rest = jnp.maximum(row(sizes, document) - offset, 0)
            size, fresh = jnp.minimum(rest, length), finished + OPEN_ROWS
            number, _, passes, completes, replaces = rule.first_fit(list(rows[:, 1]), size, length)
            old = row(rows, number)
            is_alone = passes | replaces
            slot, column = jnp.where(is_alone, jnp.stack([fresh, int32()]), old)
            new = jnp.stack([slot, column + size])
            staying = jnp.where(passes, old, jnp.where(completes, jnp.stack([fresh, int32()]), new))
            plan = _Plan(
                finished + (is_alone | completes).astype(jnp.int32),
                set_row(left, finished, jnp.where(replaces, old, new)),
                set_row(rows, number, staying),
            )
            piece = jnp.stack([document, offset, size, slot * length + column])
            moves_on = (size == rest) & (plan.finished < wanted)
            return _Fitting(
                plan,
                document + moves_on.astype(jnp.int32),
                jnp.where(moves_on, 0, offset + size),
                set_row(pieces, count, piece),
                count + 1,
            )

        def goes_on(fitting: _Fitting) -> jax.Array:
            return (fitting.document < count) & (fitting.plan.finished < wanted)

        most = len(sizes) + len(work.plan.left)
        offset = jnp.minimum(work.offset, (2**31 - 1) // length) * length
        first = _Fitting(work.plan, int32(), offset, jnp.zeros((most, 4), jnp.int32), int32())
        last = loop(goes_on, add, first, most, short_turns=True)
        return last.plan, _Pieces(*last.pieces.T), last.document, last.offset

    def reopened(self, listed: OpenRows) -> OpenRows:
        with no_mesh():
            return _reopened(on_one_device(self), listed)


@bounded_jit()
def _reopened(pack: DevicePack, listed: OpenRows) -> OpenRows:
    """Only the last piece of a document can be waiting in a row."""
    operator: Any = pack.upstream.upstream  # type: ignore[attr-defined]
    length, size = pack.length, OPEN_ROWS * pack.length
    with wide.arithmetic():
        plan = planning.plan_at(operator, wide.unpack(listed.origins).ravel(), listed.epoch)
    documents = ragged.documents(operator, operator.assemble(plan, 1))
    lengths = kept_lengths(documents.lengths, length, pack.too_long)
    sizes = jnp.where(listed.starts, lengths.reshape(OPEN_ROWS, length) % length, 0)
    targets = jnp.cumsum(sizes, 1, jnp.int32) - sizes + iota(OPEN_ROWS)[:, None] * length
    pieces = _Pieces(iota(size), lengths - sizes.ravel(), sizes.ravel(), targets.ravel())
    origins = _marked(jnp.zeros((size, 2), jnp.uint32), pieces, listed.origins.reshape(size, 2))
    slots = _written(
        _Slots(zeros(pack.token, size), jnp.zeros(size, bool), origins), pieces, documents
    )
    rows = jax.tree.map(lambda x: x.reshape(OPEN_ROWS, length, *x.shape[1:]), slots)
    return OpenRows(rows.tokens, rows.starts, sizes.sum(1, jnp.int32), rows.origins, listed.epoch)


def _end_to_end(plan: _Plan, sizes: jax.Array, offset: jax.Array, wanted: jax.Array) -> Any:
    """As `_fitted`. A document is one piece here, and `_labelled` cuts it where a row ends."""
    place, room = iota(len(sizes)), wanted - plan.finished
    offsets = jnp.where(place == 0, offset, 0)
    rests = jnp.maximum(sizes - offsets, 0)
    with wide.arithmetic():
        ends = jnp.cumsum(rests, dtype=jnp.int64)
        begins, ends = (
            jnp.minimum(x, room.astype(x.dtype)).astype(jnp.int32)
            for x in (ends - rests.astype(jnp.int64), ends)
        )
    last = (ends < room).sum(dtype=jnp.int32)
    pieces = _Pieces(place, offsets, ends - begins, plan.finished + begins)
    return _Plan(plan.finished + ends[-1]), pieces, last, row(offsets + pieces.size, last)


def _flushed(plan: _Plan, wanted: jax.Array) -> _Plan:
    """Up to that many of the open rows leave, since no document is left for them."""
    order = rule.last_rows(plan.open[:, 1]).astype(jnp.int32)
    rows, place = gather(plan.open, order), iota(OPEN_ROWS)
    leaves = (place < wanted) & (rows[:, 1] > 0)
    left = scatter(plan.left, plan.finished + place, leaves, rows)
    still_open = scatter(plan.open, order, leaves, rows.at[:, 1].set(0))
    return _Plan(plan.finished + leaves.sum(dtype=jnp.int32), left, still_open)


def _marked(marks: jax.Array, pieces: _Pieces, values: Any) -> jax.Array:
    return scatter(marks, pieces.target, pieces.size > 0, values)


def _written(slots: _Slots, pieces: _Pieces, documents: Documents) -> _Slots:
    """Each token finds its piece by counting the pieces that start at or before it."""
    size, is_real = len(slots.starts), pieces.size > 0
    counts = bits.Counts.at(pieces.target, is_real, size)
    first = gather(documents.starts, pieces.document) + pieces.offset
    table = (
        first - pieces.target,
        pieces.target + pieces.size,
        gather(documents.sources, pieces.document),
    )
    table = scatter(
        jax.tree.map(jnp.zeros_like, table), counts.before(pieces.target), is_real, table
    )
    rank = counts.up_to_each()[:size] - 1
    shift, end, sources = gather(table, rank)
    tokens, is_new = (
        documents.read(iota(size) + shift, sources, Spec.of(slots.tokens, 1)),
        (rank >= 0) & (iota(size) < end),
    )
    tokens = jax.tree.map(lambda new, old: select(is_new, new, old), tokens, slots.tokens)
    return _Slots(tokens, _marked(slots.starts, pieces, True), slots.origins)


def _labelled(tokens: Element, starts: jax.Array, filled: jax.Array) -> Element:
    def labels(starts: jax.Array, filled: jax.Array) -> tuple[jax.Array, jax.Array]:
        place = iota(len(starts))
        counts = bits.Counts.of(starts | (place == 0))  # What continues a row is a segment too.
        ids, latest = (x[: len(starts)] for x in (counts.up_to_each(), counts.latest()))
        return jnp.where(place < filled, ids, 0), jnp.where(place < filled, place - latest, 0)

    return rule.labelled(tokens, *jax.vmap(labels)(starts, filled))
