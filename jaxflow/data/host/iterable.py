"""A stream over a Python iterable, which resumes by starting again."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from jaxflow.data.core import sampling, wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.faults import Fault, unreadable
from jaxflow.data.core.metadata import Lineage, Metadata, N, Node, map_inputs
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.stream import Reached, SourceInfo, Stream, count_of, furthest
from jaxflow.data.handles.fingerprints import Fingerprint, HoldsRows, matches
from jaxflow.data.host import copying, elements
from jaxflow.data.host.boundary import HostStream
from jaxflow.data.host.cache import KEPT_BYTES
from jaxflow.data.host.drawing import Draw, Drawn, counting_from
from jaxflow.data.host.nodes import steps_of
from jaxflow.data.host.steps import Given, Records
from jaxflow.data.host.trail import (
    VARIES,
    VIEWS_REMEDY,
    OtherItems,
    Role,
    Sample,
    Seen,
    Trail,
    Use,
    sampled_position,
)
from jaxflow.data.host.workers import Pool
from jaxflow.errors import ReadError

_MEASURED_EVERY = 32
_SPENT = (
    "it did not start again from its beginning. Pass from_iterable a function that makes a new "
    "iterator each time, and opens any file anew."
)
_OTHER_ITEMS = (
    "is not what it was when it was read before, so {}. Make each start yield the same elements, "
    "and shuffle with jaxflow."
)
_OTHER_VIEWS = (
    "differs from start to start, and the inputs of a zip have each started it, so they would "
    f"disagree. {VIEWS_REMEDY}"
)
_NO_COPY = (
    "cannot be copied for each input of zip, as an open file cannot. Yield what it is opened from, "
    "such as its path, and open it in host_map."
)
_LOSES_ROWS = "going on from a position would lose some rows and repeat others"
_SHARES_ROWS = "the parts that take, skip and shard make of it would share rows"


class Restartable(Given):
    """The first pass is kept open while shapes are taken, since some iterables allow only one."""

    def __init__(self, make: Callable[[], Iterable[Any]]) -> None:
        super().__init__("the iterable")
        self._make, self._lock = make, threading.RLock()
        self._latest: _Pass | None = None
        self._head: list[Any] | None = []
        """All that has been drawn from the first pass, until a reader takes that over."""
        self._head_bytes, self.is_probed = 0, False
        self.has_functions = False
        """If so its items may be far larger than the elements, and are measured."""
        self.trail = Trail()
        self._parked: _Pass | None = None
        """One that `replays` has taken to where reading will go on."""

    def begin_pass(self) -> None:
        self.trail.begin_pass()

    def value_again(self, record: Records) -> Any:
        return unreadable(f"{self.label(record.positions[0])} {_NO_COPY}", record.positions[0])

    def replayed(self, count: int) -> Seen:
        """Its first `count` items as they are now, or fewer if it has no more."""
        with self._lock:
            if self._head is None or len(self._head) < count:
                self.trail.expect_changes()
                opened = self._open(0, Use.WHOLE, 0)
                try:
                    opened.draw(count, 0, [], measure=False)
                except Exception as error:
                    raise self.failure(opened.drawn, error) from error
                if opened.drawn < count:
                    return self.trail.seen(opened.drawn)
                self._parked = opened
            return self.trail.seen(count)

    def draw_from(self, position: int, use: Use = Use.WHOLE, epoch: int = 0) -> Draw:
        opened: _Pass | None = None

        def draw(count: int) -> Drawn:
            nonlocal position, opened
            start, items, nbytes = position, list[Any](), 0
            stop: int | ReadError | None = None
            try:
                with self._lock:
                    head = self._head_from(start, count)
                if head is not None:
                    items, stop = head, None if head else Fault.NONE
                else:
                    opened, nbytes = self._continued(opened, start, count, items, use, epoch)
                    if len(items) < count and nbytes < BLOCK_BYTES:
                        self.length, stop = opened.require_started(), Fault.NONE
            except OtherItems as error:
                harm = _LOSES_ROWS if error.is_replay else _SHARES_ROWS
                message = f"{self.label(error.position)} {_OTHER_ITEMS.format(harm)}"
                if Use.VIEW in use:
                    message = f"{self.label(error.position)} {_OTHER_VIEWS}"
                # The pass was drawn in a block, and none of that may be handed out.
                items, stop = [], unreadable(message, error.position)
            except _Spent:
                stop = unreadable(f"{self.label(start)}: {_SPENT}", start)
            except Exception as error:
                stop = self.failure(start + len(items), error)
            position += len(items)
            return Drawn(Records(items, range(start, position)), counting_from(start), stop, nbytes)

        return draw

    def _continued(
        self, opened: "_Pass | None", start: int, count: int, items: list[Any], use: Use, epoch: int
    ) -> tuple["_Pass", int]:
        """Draws into `items`. Gives the pass that it used, and their bytes."""
        # Some loaders rewind one iterator for each pass, which ends those before. No generator
        # does, and one that waits for input must not hold up another.
        is_own = opened is not None and inspect.isgenerator(opened.iterator)
        with contextlib.nullcontext() if is_own else self._lock:
            if opened is None or opened.is_rewound:
                opened = self._open(start, use, epoch)
            try:
                return opened, opened.draw(start, count, items, self.has_functions)
            except Exception as error:
                if not opened.is_tied_to_its_thread(error, self._make):
                    raise
                first_error = error
        items.clear()
        try:
            return self._continued(None, start, count, items, use, epoch)
        except (_Spent, OtherItems):
            raise first_error from first_error.__cause__

    def _head_from(self, start: int, count: int) -> list[Any] | None:
        """Copies from the head, or None if that does not reach so far."""
        head = self._head
        if (
            head is not None
            and self.is_probed
            and start == len(head)
            and self._head_bytes < KEPT_BYTES
        ):
            self._head, self._latest = None, self._latest or self._begin()
            self._head_bytes += self._latest.draw(start, count, head, True)
            self._head = head  # Unless it has raised, which ends a generator.
        elif head is None or start >= len(head):
            return None
        items = head[start : start + count]
        if self.is_probed and self.has_functions:  # They may use up an item, such as an open file.
            try:
                return list(map(copying.expendable_copy, items))
            except Exception:
                # So the iterable is started again, also for each input of a zip.
                self._head, self.can_be_shared = None, False
        return list(map(copying.own_copy, items))

    def _open(self, start: int, use: Use, epoch: int) -> "_Pass":
        parked, self._parked = self._parked, None
        if parked is not None and parked.drawn <= start and not parked.is_rewound:
            return parked
        head, self._head, latest = self._head, None, self._latest
        if head is None or latest is None:
            self._latest = opened = self._begin()
            if latest is not None and opened.iterator is latest.iterator:
                if inspect.isgenerator(opened.iterator):
                    raise _Spent
                latest.is_rewound = True
            latest = opened
        latest.role = self.trail.role()
        latest.is_part = self.trail.is_part(use, latest.role, epoch)
        return latest

    def _begin(self) -> "_Pass":
        return _Pass(iter(self._make()), self.trail)


class _Pass:
    def __init__(self, iterator: Iterator[Any], trail: Trail) -> None:
        self.iterator, self.drawn, self.is_rewound = iterator, 0, False
        self.role = Role.NEW_DATA
        self._first_thread = self._thread = threading.current_thread()
        self._drawn_when_moved = 0
        """How many items it had given when it came to the thread that it is on."""
        self.is_part, self._first_paths = False, list[PurePath]()
        self._items = map(next, itertools.repeat(iterator))  # Calling iter on it may rewind it.
        self._trail, self._sampled = trail, 0

    def draw(self, start: int, count: int, items: list[Any], measure: bool) -> int:
        """Appends copies, since it may fill one buffer again. Gives roughly their bytes."""
        if self._thread is not threading.current_thread():
            self._thread, self._drawn_when_moved = threading.current_thread(), self.drawn
        self._pass_over(start)
        before = len(items)
        try:
            coming = itertools.islice(self._items, count if self.drawn == start else 0)
            if measure:
                nbytes = copying.copy_into(items, coming, BLOCK_BYTES)
            else:
                nbytes = _copy_elements_into(items, coming)
        finally:
            self.drawn += len(items) - before
            while (position := sampled_position(self._sampled)) < self.drawn:
                self._sample(items[before + position - start], is_replay=False)
            self._trail.reach = max(self._trail.reach, self.drawn)
        return nbytes

    def is_tied_to_its_thread(self, error: Exception, make: Callable[[], Iterable[Any]]) -> bool:
        """Whether the error came of going on here, so that a new start on this thread will do.

        What it has opened may refuse any thread but the first. SQLite has a type of error for that.
        Another counts if it comes straight after a move, and a new pass fails alike when moved.
        """
        if self._thread is self._first_thread:
            return False
        sqlite = sys.modules.get("sqlite3")
        # SQLAlchemy and pandas raise errors of their own from it.
        causes = error, error.__cause__, error.__context__
        if sqlite is not None and any(isinstance(x, sqlite.ProgrammingError) for x in causes):
            return True
        if self.drawn != self._drawn_when_moved:
            return False

        def begun_elsewhere() -> Iterator[Any]:
            items = map(next, itertools.repeat(iter(make())))
            collections.deque(itertools.islice(items, self.drawn), 0)
            return items

        try:
            with Pool() as pool:
                future = pool.submit(begun_elsewhere)
                next(future.result() if future else iter(()))
        except Exception as again:
            return type(again) is type(error)
        return False

    def _pass_over(self, stop: int) -> None:
        while self.drawn < stop:
            sampled = sampled_position(self._sampled)
            passed = itertools.islice(self._items, min(sampled + 1, stop) - self.drawn)
            if not (last := collections.deque(enumerate(passed, self.drawn + 1), 1)):
                return
            self.drawn, item = last[0]
            if self.drawn > sampled:
                self._sample(item, is_replay=True)

    def _sample(self, item: Any, is_replay: bool) -> None:
        number, self._sampled = self._sampled, self._sampled + 1
        if not number:
            self._first_paths = sampling.paths_of(item)
        digests = sampling.digests_of_items([item], self._first_paths)
        self._trail.note(
            number,
            Sample(digests, sampling.digest_of_contents(item)),
            self.role,
            self.is_part,
            is_replay,
        )

    def require_started(self) -> int:
        """Its length, once it has ended."""
        if not self.drawn:
            raise _Spent
        return self.drawn


def _copy_elements_into(copies: list[Any], items: Iterator[Any]) -> int:
    """A quicker `copy_into`, for items that no function gets, and so must all be like the first."""
    nbytes, array = 0, np.ndarray
    while nbytes < BLOCK_BYTES:
        before = len(copies)
        for item in itertools.islice(items, _MEASURED_EVERY):
            # The call of `own_copy` would cost half as much as an array's copy.
            copies.append(item.copy() if type(item) is array else copying.own_copy(item))
        if len(copies) < before + _MEASURED_EVERY:
            break
        nbytes += _MEASURED_EVERY * elements.rough_bytes(copies[-1])
    return nbytes


class _Spent(Exception):
    pass


@pytree
class FromIterable(HostStream, HoldsRows):
    """The state is the position."""

    step: Restartable = static()
    use: Use = static(default=Use.WHOLE)

    def start(self) -> Any:
        return wide.zero()

    def records(self, state: Any, epoch: int) -> Draw:
        return self.step.draw_from(count_of(state), self.use, epoch)

    def reached(self, state: Any, ahead: int) -> Reached:
        # Checking past where reading goes on takes a pass of its own, which is short only early on.
        count = furthest(state)
        yield self, count + ahead if count < ahead else count

    def stored_fingerprint(self, count: int | None) -> Fingerprint:
        if count is None:
            return Fingerprint()
        seen, digests = self.step.trail.seen(max(count, 1))
        return Fingerprint.of(digests, [seen, digests.plain])

    def difference(self, stored: Fingerprint) -> str | None:
        if isinstance(stored.entry, list):
            count, plain = stored.entry
            now = None if plain == VARIES else self.step.replayed(count)
            if now and now.count == count and matches(now.digests, plain, stored.detail):
                return None
        return (
            "does not yield the elements that it yielded before, so going on would lose some rows "
            "and repeat others. Make each start of the iterable yield the same elements, and "
            "shuffle with jaxflow."
        )

    def accept_changes(self) -> None:
        self.step.trail.expect_changes()


def used_as(use: Use, pipeline: N) -> N:
    """The input of a verb that picks by position, with its iterables knowing that."""
    if not isinstance(pipeline, Stream) or Lineage.ON_HOST not in pipeline.meta.lineage:
        return pipeline
    if isinstance(pipeline, FromIterable):
        return dataclasses.replace(pipeline, use=use | pipeline.use)
    if Lineage.REPEATED in pipeline.meta.lineage and use is Use.PART:
        use = Use.PART_OF_PASSES
    return map_inputs(functools.partial(used_as, use), pipeline)


def expect_any_size(node: Node) -> None:
    """For a verb whose elements say nothing of how large its input's records are."""
    for step in steps_of(node):
        if isinstance(step, Restartable):
            step.has_functions = True


@contextlib.contextmanager
def probing(node: Node) -> Iterator[None]:
    """While a host_map takes its shapes, what it reads from an iterable is kept to read again."""
    iterables = [step for step in steps_of(node) if isinstance(step, Restartable)]
    for step in iterables:
        step.is_probed = step.has_functions = True
    try:
        yield
    finally:
        for step in iterables:
            step.is_probed = False


def from_iterable(make: Callable[[], Iterable[Any]]) -> Stream:
    step = Restartable(make)
    step.is_probed = True
    (first, _), _, stop, _ = step.draw_from(0)(1)
    step.is_probed = False
    if isinstance(stop, ReadError):
        raise stop
    elements.require_an_element("from_iterable", len(first))
    spec, lineage = elements.described(first[0])
    return FromIterable(Metadata(MAX_COUNT, spec, lineage=lineage), SourceInfo(), step)
