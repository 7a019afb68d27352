"""Reads the host's part of a stream in order and ahead, for the verbs on the device to pull from.

Those verbs are pure: they hand over a state, and ask for the elements after it. But the host holds
an open iterator, which only goes forward. A `Feed` joins the two. It is one open pass, and notes
the place of every state that it hands out. When such a state comes back, the feed goes on from
there. If the state is an earlier one, as when a `filter` steps back, it first fetches the chunks
since then from the cache. Only a state that no feed knows opens a new pass.
"""

import abc
import collections
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow._elementwise import without_key_type
from jaxflow._programs.fingerprint import array_token
from jaxflow.data.core import wide
from jaxflow.data.core.budget import BLOCK_BYTES, MAX_BLOCK, block_length
from jaxflow.data.core.metadata import Lineage
from jaxflow.data.core.spec import Array, Spec
from jaxflow.data.core.stream import Pulled, Stream, int32
from jaxflow.data.host import elements
from jaxflow.data.host.cache import KEPT_BYTES, Cache
from jaxflow.data.host.drawing import as_arrays, counting_from
from jaxflow.data.host.loader import Loader, Pace
from jaxflow.data.host.nodes import steps_of
from jaxflow.data.host.ports import HostPart
from jaxflow.data.host.steps import Given
from jaxflow.data.host.workers import Abandoned

_MAX_OPEN, _MAX_ENDED = 4, 60
_MIN_AHEAD, _MIN_ROW_BYTES = 64, 64
FIXED_RECORDS = 256
"""How many are read together where users' code sees that number."""


class Chunk(NamedTuple):
    """Elements that were read together."""

    columns: list[Array]
    """An array for each leaf, with a row for each element or more."""
    size: int
    state_after: Callable[[int], Any]
    fault: int | None
    """None if more may follow. Otherwise why not, which is 0 at the end."""


Decode = Callable[[Loader], Chunk]
Produce = Callable[[int], Decode]
"""Takes up to that many elements from the source, and returns what decodes them."""


def _nothing(count: int) -> Decode:
    return lambda loader: Chunk([], 0, counting_from(0), None)


class Bookmark(NamedTuple):
    """Where a state is: that many elements after some mark."""

    mark: bytes
    distance: int = 0


class Feed:
    """One pass, from one state on. An *offset* counts its elements from there."""

    def __init__(self, stage: "HostStage", produce: Produce, start: Bookmark) -> None:
        self.fault: int | None = None
        self.is_of_an_old_pass = False
        """If so it goes on for those who have begun it, but nobody else may begin it."""
        self.reader: object = None
        """The name of the loop that last read it."""
        self._stage, self._produce = stage, produce
        self._offsets = {start.mark: -start.distance}
        self._name = object()  # In the cache, whose keys must not keep the feed open.
        self._chunks = collections.deque[Chunk]()
        self._first = self._end = 0
        """The offsets between which `_chunks` lie. Earlier ones are in the cache, or gone."""
        self._handed_out = self._read_exactly = 0
        self._pace, self._seconds_each = Pace(1, stage.fixed_length), 0.0
        self._drawing: Future[Decode] | None = None
        self._decoding: Future[Chunk] | None = None

    def note(self, bookmark: Bookmark, offset: int) -> None:
        self._offsets[bookmark.mark] = offset - bookmark.distance

    def drop_old_marks(self) -> None:
        too_old = self._first - self._stage.kept_bytes // self._stage.row_bytes
        while len(self._offsets) > 1:
            oldest = next(iter(self._offsets))
            if self._offsets[oldest] >= too_old:
                break
            del self._offsets[oldest]

    def is_at(self, bookmark: Bookmark) -> bool:
        """Whether the state is the furthest that it has handed out."""
        return self._offsets.get(bookmark.mark) == self._handed_out - bookmark.distance

    def seek(self, bookmark: Bookmark, cache: Cache) -> int | None:
        """The offset of a state, if it can go on from there."""
        if bookmark.mark not in self._offsets:
            return None
        offset, first = self._offsets[bookmark.mark] + bookmark.distance, self._first
        if offset > self._end or (offset == 0 and self.is_of_an_old_pass):
            return None
        while offset < self._first:
            if (chunk := cache.take((self._name, self._first))) is None:
                self.release(first, cache)
                return None
            self._chunks.appendleft(chunk)
            self._first -= chunk.size
        return offset

    def release(self, offset: int, cache: Cache) -> None:
        """Leaves the chunks before `offset` to the cache, each under the offset of its end."""
        while self._chunks and self._first + self._chunks[0].size <= offset:
            chunk = self._chunks.popleft()
            self._first += chunk.size
            if self._stage.kept_bytes:
                nbytes = chunk.size * self._stage.row_bytes
                cache.keep({(self._name, self._first): chunk}, nbytes, is_chunk=True)

    def release_all(self, cache: Cache) -> None:
        self.release(self._end, cache)

    def read(self, offset: int, count: int, columns: list[Array], loader: Loader) -> "Reading":
        """Fills `columns` with up to `count` elements."""
        if loader.reads_ahead:
            self.reader = loader.name
        longest = max(len(columns[0]), _MIN_AHEAD)
        self._pace.limit = block_length(BLOCK_BYTES, self._stage.reading_bytes, longest)
        self._read_exactly = self._read_exactly or MAX_BLOCK * count
        self._extend(offset + count, loader)
        stop = min(offset + count, self._end)
        is_running_low = self._end - stop <= self._pace.length
        if loader.reads_ahead and self._may_read_ahead and is_running_low and self.fault is None:
            self._decoding = self._decoding or loader.pool.submit(self._next_chunk, loader, 0)
        # The last chunk stays even at the end, where a state within it may still be wanted.
        self.release(min(offset, self._end - 1), loader.cache)
        state = self._copy(offset, stop, columns)
        seconds = max(stop - self._handed_out, 0) * self._seconds_each
        self._handed_out = max(stop, self._handed_out)
        return Reading(stop - offset, state, seconds)

    def _extend(self, stop: int, loader: Loader) -> None:
        while self._end < stop and self.fault is None:
            loader.pool.require_open()
            decoding, self._decoding = self._decoding, None
            chunk = decoding.result() if decoding else self._next_chunk(loader, stop - self._end)
            if chunk.size:
                self._chunks.append(chunk)
            self._end, self.fault = self._end + chunk.size, chunk.fault
        if self.fault is not None:  # Its iterator, and any buffer of records, can go.
            self._produce = _nothing

    def _copy(self, offset: int, stop: int, columns: list[Array]) -> Any:
        """Gives the state after those elements, if there are any."""
        start = self._first
        for chunk in self._chunks if offset < stop else ():
            first, last = max(offset, start), min(stop, start + chunk.size)
            for whole, part in zip(columns, chunk.columns, strict=True):
                whole[first - offset : last - offset] = part[first - start : last - start]
            if last == stop:
                return chunk.state_after(stop - start)
            start += chunk.size
        return None

    def _next_chunk(self, loader: Loader, needed: int) -> Chunk:
        stage, began, is_ahead = self._stage, time.perf_counter(), self._may_read_ahead
        wanted = max(needed, self._pace.length) if is_ahead else needed
        length = stage.fixed_length or block_length(BLOCK_BYTES, stage.reading_bytes, wanted)
        drawing, self._drawing = self._drawing or self._begin_drawing(loader, length), None
        with loader.pool.outside_jax():
            decode = drawing.result() if drawing else self._produce(length)
        if is_ahead and stage.decodes:  # Drawing the next may wait for a disk meanwhile.
            self._drawing = self._begin_drawing(loader, length)
        chunk = decode(loader)
        seconds = time.perf_counter() - began
        self._pace.update(loader, chunk.size, seconds)
        if chunk.size:
            self._seconds_each = seconds / chunk.size
        return chunk

    def _begin_drawing(self, loader: Loader, length: int) -> Future[Decode] | None:
        """On one thread for the whole reading, since an iterable may be tied to it."""
        if not (loader.reads_ahead and self._stage.has_iterables):
            return None
        lane = loader.pool.lane(self._stage)

        def draw() -> Decode:
            with lane.outside_jax():
                return self._produce(length)

        return lane.submit(draw)

    @property
    def _may_read_ahead(self) -> bool:
        """A live iterable may have no more than a short loop needs, so that gets just those."""
        return not self._stage.has_iterables or self._handed_out >= self._read_exactly


class Reading(NamedTuple):
    count: int  # type: ignore[assignment]
    state: Any
    seconds: float
    """What it took to make those of the elements that are handed out for the first time."""


class Feeds:
    """The passes over one stage, the most recently used first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._feeds: list[Feed] = []

    def seek(self, bookmark: Bookmark, loader: Loader) -> tuple[Feed, int] | None:
        """Passes may differ, so a loop keeps to its own, and a state to the one that it ends."""
        feeds = self._feeds
        if len(feeds) > 1:
            feeds = sorted(
                feeds, key=lambda x: (x.reader is not loader.name, not x.is_at(bookmark))
            )
        for feed in feeds:
            if (offset := feed.seek(bookmark, loader.cache)) is not None:
                return feed, offset
        return None

    def put_first(self, feed: Feed, cache: Cache) -> None:
        """A block may span many short passes, so those that have ended are kept too."""
        others = [other for other in self._feeds if other is not feed]
        still_open = [other for other in others if other.fault is None][: _MAX_OPEN - 1]
        ended = [other for other in others if other.fault is not None][:_MAX_ENDED]
        for other in ended:
            if other is not others[0]:
                other.release_all(cache)
        self._feeds = [feed, *(other for other in others if other in still_open or other in ended)]

    def drop(self, feed: Feed) -> None:
        self._feeds = [other for other in self._feeds if other is not feed]

    def drop_failures(self) -> None:
        if any(feed.fault for feed in self._feeds):
            self._feeds = [feed for feed in self._feeds if not feed.fault]

    def begin_pass(self) -> None:
        for feed in self._feeds:
            feed.is_of_an_old_pass = True


class HostStage(HostPart):
    """The part of a stream that runs on the host, as the verbs after it see it."""

    decodes = False
    """Whether drawing elements and decoding them are worth a thread each."""

    def __init__(self, stream: Stream, row: Spec, records_each: int = 1) -> None:
        self.stream, self.row, self.row_bytes = stream, row, max(row.nbytes, _MIN_ROW_BYTES)
        self.reading_bytes = self.row_bytes
        """What an element takes while it is being made."""
        self._steps = steps = steps_of(stream)
        self.has_iterables = any(isinstance(step, Given) for step in steps)
        sees_batches = any(step.sees_batches for step in steps)
        self.fixed_length = max(FIXED_RECORDS // records_each, 1) if sees_batches else None
        # Mapped files cost less to read again than fresh memory does to fill.
        self.kept_bytes = KEPT_BYTES if Lineage.ONE_BY_ONE in stream.meta.lineage else 0
        self._start = stream.start()
        leaves, structure = jax.tree.flatten(stream)
        # Equal stages share their feeds, since a callback builds its stage anew at each call.
        self._key = structure, *map(array_token, leaves)
        self._known_feeds: dict[Cache, Feeds] = {}

    @abc.abstractmethod
    def open(self, state: Any, epoch: int) -> Produce: ...

    def bookmark(self, state: Any, epoch: Any) -> Bookmark:
        """Each state that has been handed out is a mark."""
        leaves = jax.tree.leaves((state, epoch))
        return Bookmark(b"".join(np.asarray(without_key_type(x)).tobytes() for x in leaves))

    def answer(self, loader: Loader, *arguments: Any) -> Pulled:
        """As `Stream.pull`, on NumPy arrays."""
        state, epoch, requested, capacity = arguments
        columns = elements.blank(self.row, int(capacity), filled=int(requested))
        rows = jax.tree.unflatten(self.row.structure, columns)
        if not requested:
            return Pulled(rows, int32(), state, int32())
        feeds = self._feeds(loader.cache)
        with loader.pool.outside_jax(), feeds.lock:
            start = self.bookmark(state, epoch)
            found = feeds.seek(start, loader)
            feed, offset = found or (Feed(self, self.open(state, wide.int_of(epoch)), start), 0)
            feeds.put_first(feed, loader.cache)
            try:
                count, after, seconds = feed.read(offset, int(requested), columns, loader)
            except Abandoned:
                raise
            except BaseException:  # Such as Ctrl-C, which may have ended a generator.
                feeds.drop(feed)
                raise
            if count:
                state = as_arrays(after, self._start)
                feed.note(self.bookmark(state, epoch), offset + count)
                if not loader.cache.is_held:
                    feed.drop_old_marks()
        self.seconds += seconds
        for column in columns:
            column[count : int(requested)] = 0
        fault = feed.fault if count < requested else 0
        return Pulled(rows, int32(count), state, int32(fault or 0))

    def _feeds(self, cache: Cache) -> Feeds:
        if cache not in self._known_feeds:
            self._known_feeds[cache] = cache.feeds_of(self._key, self._steps[0], Feeds)
        return self._known_feeds[cache]
