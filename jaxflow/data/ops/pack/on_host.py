"""Packs documents on the host. A row is a list of pieces until it is collated."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.documents import MAX_LENGTH, kept_lengths, too_long_for
from jaxflow.data.core.faults import Fault, unreadable
from jaxflow.data.core.planning import plan_at
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Array, Spec
from jaxflow.data.core.stream import Stream, count_of
from jaxflow.data.host import documents, elements
from jaxflow.data.host.boundary import HostStream
from jaxflow.data.host.collating import Collator
from jaxflow.data.host.drawing import Draw, Drawn, draw_all
from jaxflow.data.host.loader import cache_of
from jaxflow.data.host.nodes import decoder_of, records_at, records_from
from jaxflow.data.host.steps import Collated, Evaluation, Records, Step, Values
from jaxflow.data.ops.pack import other_place, rule
from jaxflow.data.ops.pack.open_rows import ListsOpenRows
from jaxflow.data.ops.pack.rule import OPEN_ROWS, OpenRows, Pack, Place
from jaxflow.data.ops.shared.consuming import search_limit
from jaxflow.errors import ReadError

Row = list[Any]
"""For each field, a list with an array for each piece."""
Pieces = tuple[tuple[Any, ...], ...]
"""An open row. Each piece is an array for each field, and then its document's position."""

_MAX_DRAWN, _MAX_EMPTY = 4096, 2**20


class Packing(Step):
    """A payload is a `Row`."""

    def __init__(self, token: Spec, length: int, spec: Spec) -> None:
        super().__init__("pack")
        self.token, self._length, self._spec = token, length, spec
        places, zeros = np.arange(length, dtype=np.int32), np.zeros(length, np.int32)
        # Those of a piece of `n` tokens, or of `-n` of padding. Copying them beats computing them.
        self._positions = functools.lru_cache(2**14)(lambda n: places[:n] if n > 0 else zeros[:-n])
        self._padding = elements.blank(token, length)
        own = jax.tree.unflatten(token.structure, range(len(token.leaves)))
        self._order = np.argsort(
            jax.tree.leaves(rule.labelled(own, len(token.leaves), len(token.leaves) + 1))
        )

    def __reduce__(self) -> Any:
        return Packing, (self.token, self._length, self._spec)

    def fill(self, records: Records, columns: list[Array], evaluation: Evaluation) -> Collated:
        return self._fill(records, columns)

    def _fill(self, records: Records, columns: list[Array]) -> Collated:
        rows = records.payloads
        try:
            self.write(rows, *(columns[number] for number in self._order))
        except ValueError as problem:
            if len(rows) == 1:
                return Collated(0, self.failure(records.positions[0], problem, str(problem)))
            for row in range(len(rows)):
                _, error = self._fill(records.at([row]), [x[row : row + 1] for x in columns])
                if error is not None:
                    return Collated(row, error)
        return Collated(len(rows), None)

    def write(self, rows: Sequence[Row], *columns: Array) -> None:
        """Fills the fields, the segment ids and the positions."""
        *fields, segment_ids, positions = (x.reshape(-1, *x.shape[2:]) for x in columns)
        pieces: list[list[Array]] = [[] for _ in fields]
        ids: list[int] = []
        for row in rows:
            own = row[0] if row else ()
            ids += range(1, len(own) + 1)
            for whole, part in zip(pieces, row, strict=False):
                whole += part
            if room := self._length - sum(map(len, own)):
                ids.append(0)
                for whole, padding in zip(pieces, self._padding, strict=True):
                    whole.append(padding[:room])
        for own, field in zip(pieces, fields, strict=True):
            documents.join_into(own, field)
        sizes = list(map(len, pieces[0]))
        numbers, counts = np.array(ids, np.int32), np.array(sizes)
        segment_ids[:] = np.repeat(numbers, counts)
        keys = np.where(numbers > 0, counts, -counts).tolist()
        np.concatenate(list(map(self._positions, keys)), out=positions)

    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        for number in range(len(records.payloads)):
            yield documents.filled_row(
                self._spec, functools.partial(self._fill, records.at([number]))
            )

    @property
    def filling(self) -> Step:
        return self

    def label(self, position: int) -> str:
        return f"The packed row that ends in or before document {position:,} of its input"


@pytree
class HostPack(HostStream, ListsOpenRows, Pack):
    step: Packing = static()

    def records(self, state: Any, epoch: int) -> Draw:
        return _Packer(self, state, epoch).draw

    def in_other_layout(self, state: Any, epoch: int) -> tuple[Stream, Any] | None:
        return other_place.in_other_layout(self, self.upstream, state, epoch)

    def no_rows(self) -> OpenRows:
        return self.listing([[]] * OPEN_ROWS, 0) if self.is_planned else super().no_rows()

    def reopened(self, listed: OpenRows) -> OpenRows:
        return listed


class _Batch(NamedTuple):
    """Documents in a row."""

    first: int
    fields: list[list[Array]]
    sizes: list[int]
    state_before: Callable[[int], Any]


class _Documents(NamedTuple):
    fields: list[list[Array]]
    sizes: list[int]
    """How many tokens of each are kept."""
    error: ReadError | None


def _state_within(state_after: Callable[[int], Any], start: int, first: Any, count: int) -> Any:
    """The input's state `count` documents after `first`, which is `start` into some drawn ones."""
    return state_after(start + count) if count else first


class _Packer:
    """One reading of a `HostPack`."""

    def __init__(self, pack: HostPack, state: Any, epoch: int) -> None:
        self._pack, self._epoch, self._collator = pack, epoch, Collator([pack.upstream])
        count, offset, self._inner = pack.place_in(state)
        self._count, self._offset = count_of(count), int(offset)
        self._stop: Any = None
        self._wanted, self._mean = 0, float(pack.length)
        self._rows = self._whole(state[0]) if pack.whole_documents else self._end_to_end()

    def draw(self, count: int) -> Drawn:
        self._wanted = count
        found = []
        for each in itertools.islice(self._rows, count):
            found.append(each)
            self._wanted -= 1
        marks = [mark for _, mark in found]
        records = Records([row for row, _ in found], [mark[0].first + mark[1] for mark in marks])
        stop = self._stop if len(found) < count else None
        nbytes = len(found) * self._pack.meta.spec.nbytes
        return Drawn(records, lambda count: self._state(*marks[count - 1]), stop, nbytes)

    def _end_to_end(self) -> Iterator[tuple[Row, Any]]:
        """Whole documents join a row together, and only the two at its ends are cut."""
        length, start = self._pack.length, self._offset
        row, room = [[] for _ in self._pack.token.leaves], length  # type: ignore[var-annotated]
        for batch in self._batches():
            kept = [index for index, size in enumerate(batch.sizes) if size]
            fields = batch.fields
            if len(kept) < len(batch.sizes):
                fields = [[field[index] for index in kept] for field in fields]
            edges = list(itertools.accumulate(filter(None, batch.sizes), initial=0))
            start = min(start, batch.sizes[0]) if batch.sizes else start
            while start < edges[-1]:
                stop = min(start + room, edges[-1])
                first, last = (
                    bisect.bisect_right(edges, start) - 1,
                    bisect.bisect_left(edges, stop) - 1,
                )
                for pieces, field in zip(row, fields, strict=True):
                    own = field[first : last + 1]
                    own[-1] = own[-1][: stop - edges[last]]
                    own[0] = own[0][start - edges[first] :]
                    pieces += own
                room, start = room - (stop - start), stop
                if not room:
                    yield row, (batch, kept[last], stop - edges[last])
                    row, room = [[] for _ in row], length
            start = 0 if batch.sizes else start
        if room < length and not self._stop:
            yield row, (self._end(), 0, 0)

    def _whole(self, stored: OpenRows) -> Iterator[tuple[Row, Any]]:
        length, offset, first_fit = (
            self._pack.length,
            self._offset * self._pack.length,
            rule.first_fit,
        )
        rows = self._listed(stored) if self._pack.is_planned else self._held(stored)
        fills = [sum(len(piece[0]) for piece in row) for row in rows]
        for batch in self._batches():
            positions = itertools.count(batch.first)
            for size, document in zip(
                batch.sizes, zip(*batch.fields, positions, strict=False), strict=False
            ):
                for start in range(offset, size, length):
                    piece, part = document, size
                    if size > length:
                        part = min(size - start, length)
                        piece = (*[x[start : start + part] for x in document[:-1]], document[-1])
                    number, fill, passes, completes, replaces = first_fit(fills, part, length)
                    leaving = (piece,) if passes else rows[number]
                    if replaces:
                        rows[number], fills[number] = (piece,), part
                    elif completes:
                        leaving, rows[number], fills[number] = (*leaving, piece), (), 0
                    elif not passes:
                        rows[number], fills[number] = (*leaving, piece), fill + part
                        continue
                    mark = batch, document[-1] - batch.first, start // length + 1, rows.copy()
                    yield _by_field(leaving), mark
                offset = 0
        for number in () if self._stop else rule.last_rows(np.array(fills)):
            if leaving := rows[number]:
                rows[number] = ()
                yield _by_field(leaving), (self._end(), 0, 0, rows.copy())

    def _batches(self) -> Iterator[_Batch]:
        """Only about as many documents as are needed, since a live source may have no more yet."""
        pack, first, empty = self._pack, self._count, 0
        draw = records_from(pack.upstream, self._inner, self._epoch)
        limit = search_limit(pack.upstream)
        while self._stop is None:
            wanted = max(int(self._wanted * pack.length / self._mean), empty, 1)
            if pack.is_planned and self._collator.is_free:
                wanted = max(wanted, 2 * (self._count - first))
            drawn = draw_all(draw, min(wanted, _MAX_DRAWN), BLOCK_BYTES)
            drawn_from, error = self._count, None
            for fields, sizes, error in self._read(drawn.records):  # noqa: B007
                done = self._count - drawn_from
                state_before = functools.partial(
                    _state_within, drawn.state_after, done, self._inner
                )
                yield _Batch(self._count, fields, sizes, state_before)
                if sizes:
                    self._count, self._inner = self._count + len(sizes), state_before(len(sizes))
                    self._mean = max((self._mean + sum(sizes) / len(sizes)) / 2, 1)
                empty = 0 if any(sizes) else empty + len(sizes)
            self._stop = error or drawn.stop
            if limit is not None and empty >= min(
                limit, max(_MAX_EMPTY, 2 * pack.source_info.longest)
            ):
                self._stop = Fault.NOTHING_FOUND

    def _read(self, records: Records) -> Iterator[_Documents]:
        """Those documents a block at a time, up to the first that is faulty."""
        start = 0
        for items in self._collator.values(records, cache_of(self._pack.upstream)):
            yield (found := self._kept(items, records.at(slice(start, start + len(items)))))
            if found.error is not None:
                return
            start += len(items)

    def _kept(self, items: list[Any], records: Records) -> _Documents:
        pack, decoder = self._pack, decoder_of(self._pack.upstream)
        fields, lengths, error = documents.checked(items, pack.token, decoder, records, pack.step)
        sizes = kept_lengths(lengths, pack.length, pack.too_long)
        most = pack.length if pack.too_long == "raise" else MAX_LENGTH
        if sizes.max(initial=0) > most:
            count = int(np.argmax(sizes > most))
            problem = too_long_for("pack", sizes[count], pack.length)
            if most == MAX_LENGTH:
                problem = f"has {sizes[count]:,} tokens, and the limit is 2**31-1. Cut it in parts."
            step, position = decoder.last_step(records.payloads[count]), records.positions[count]
            error = unreadable(f"{step.label(position)} {problem}", position)
            fields, sizes = [field[:count] for field in fields], sizes[:count]
        for index in np.flatnonzero(sizes < lengths[: len(sizes)]).tolist():
            for field in fields:
                kept = field[index][: sizes[index]]
                # A view would keep the whole document alive.
                field[index] = kept if self._collator.is_free else kept.copy()
        return _Documents(fields, sizes.tolist(), error)

    def _end(self) -> _Batch:
        inner = self._inner
        return _Batch(self._count, [], [], lambda _: inner)

    def _state(
        self, batch: _Batch, index: int, offset: int, rows: list[Pieces] | None = None
    ) -> Any:
        pack, place = self._pack, Place(batch.first + index, offset, batch.state_before(index))
        if rows is None:
            return place
        if pack.is_planned:
            return pack.listing([[piece[-1] for piece in row] for row in rows], self._epoch), place
        fields = elements.blank(pack.token, OPEN_ROWS, pack.length)
        ids, positions = np.empty((2, OPEN_ROWS, pack.length), np.int32)
        try:
            pack.step.write(list(map(_by_field, rows)), *fields, ids, positions)
        except ValueError as problem:
            raise unreadable(f"pack: {problem}", place.count) from None
        stored = pack.no_rows()
        for whole, part in zip(
            jax.tree.leaves(stored[:2]), [*fields, (ids > 0) & (positions == 0)], strict=True
        ):
            whole[:, : pack.length] = part
        return stored._replace(filled=(ids > 0).sum(1, np.int32)), place

    def _held(self, stored: OpenRows) -> list[Pieces]:
        rows, fields = list[Pieces](), [np.array(field) for field in jax.tree.leaves(stored.tokens)]
        for number, (starts, filled) in enumerate(zip(*map(np.asarray, stored[1:3]), strict=True)):
            edges = itertools.pairwise([*np.flatnonzero(starts).tolist(), int(filled)])
            rows.append(tuple((*(x[number, a:b] for x in fields), 0) for a, b in edges))
        return rows

    def _listed(self, stored: OpenRows) -> list[Pieces]:
        """Only the last piece of a document can be waiting in a row."""
        starts, length = np.asarray(stored.starts), self._pack.length
        positions = wide.unpack(stored.origins, np)[starts]
        if not len(positions):
            return [()] * OPEN_ROWS
        operator: Any = self._pack.upstream.upstream  # type: ignore[attr-defined]
        plan = plan_at(operator, positions, wide.words_of(self._epoch))
        found: list[tuple[Any, ...]] = []
        for fields, sizes, error in self._read(records_at(operator, plan)):
            self._stop = error
            for own, size in zip(zip(*fields, strict=True), sizes, strict=True):
                found.append(tuple(x[size - size % length :] for x in own))
        pieces = ((*own, n) for own, n in zip(found, positions.tolist(), strict=False))
        return [tuple(itertools.islice(pieces, count)) for count in starts.sum(1)]


def _by_field(pieces: Pieces) -> Row:
    return list(zip(*pieces, strict=True))[:-1]
