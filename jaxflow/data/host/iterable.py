"""A stream over a Python iterable, which resumes by starting again."""

import contextlib
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxflow.data.core import wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.metadata import Metadata, Node
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.records import Given, Record, unreadable
from jaxflow.data.core.stream import Records, SourceInfo, Stream, count_of
from jaxflow.data.host import elements
from jaxflow.data.host.collating import KEPT_BYTES, steps_of
from jaxflow.data.host.streams import HostStream

_END = object()


class Restartable(Given):
    """The first pass is kept open while shapes are taken, since some iterables allow only one."""

    def __init__(self, make: Callable[[], Iterable[Any]]) -> None:
        super().__init__("the iterable")
        self._make, self._lock = make, threading.RLock()
        self._latest: Iterator[Any] | None = None
        self._opened = 0
        self._head: list[Any] | None = []
        """All that has been drawn from the first pass, until a reader takes that over."""
        self.is_probed = False

    def first(self) -> Any:
        self.is_probed = True
        try:
            return self._from_head(0)
        except Exception as error:
            raise self.failure(0, error) from error
        finally:
            self.is_probed = False

    def items(self, start: int) -> Iterator[Record]:
        """Raises a `ReadError` where the iterable fails."""
        position = start
        try:
            while (item := self._from_head(position)) is not _END:
                yield Record(self, item, position)
                position += 1
            while True:
                iterator, drawn, ticket = self._open(position)
                while True:
                    with self._lock:
                        # Some loaders rewind one iterator for each pass, which ends those before.
                        if self._opened != ticket and self._latest is iterator:
                            break
                        if (item := next(iterator, _END)) is _END:
                            if not drawn:
                                raise _Spent
                            self.length = drawn
                            return
                        drawn += 1
                        if drawn <= position:
                            continue
                        item = elements.own_copy(item)  # It may fill the same buffer again.
                    yield Record(self, item, position)
                    position += 1
        except _Spent:
            raise unreadable(
                f"{self.label(position)}: it did not start again from its beginning. Pass "
                "from_iterable a function that makes a new iterator each time, and opens any file "
                "anew.",
                position,
            ) from None
        except Exception as error:
            raise self.failure(position, error) from error

    def _from_head(self, position: int) -> Any:
        with self._lock:
            head = self._head
            if head is not None and self.is_probed and position == len(head):
                if position.bit_count() == 1 and elements.size_of(head) > KEPT_BYTES:
                    return _END
                self._head, self._latest = None, self._latest or iter(self._make())
                if (item := next(self._latest, _END)) is not _END:
                    head.append(elements.own_copy(item))
                self._head = head  # Unless it has raised, which ends a generator.
            return elements.own_copy(head[position]) if head and position < len(head) else _END

    def _open(self, position: int) -> tuple[Iterator[Any], int, int]:
        """An iterator, how much has been drawn from it, and its number."""
        with self._lock:
            head, self._head, self._opened = self._head, None, self._opened + 1
            if head is not None and self._latest is not None:
                return self._latest, len(head), self._opened
            iterator = iter(self._make())
            if iterator is self._latest and inspect.isgenerator(iterator):
                raise _Spent
            self._latest = iterator
            return iterator, 0, self._opened


class _Spent(Exception):
    pass


@pytree
class FromIterable(HostStream):
    """The state is the position."""

    step: Restartable = static()

    def start(self) -> Any:
        return wide.zero()

    def records(self, state: Any, epoch: int) -> Records:
        start = count_of(state)
        return zip(self.step.items(start), itertools.count(start + 1))


@contextlib.contextmanager
def probing(node: Node) -> Iterator[None]:
    """Within this, what is read from an iterable is read again from memory."""
    iterables = [step for step in steps_of(node) if isinstance(step, Restartable)]
    for step in iterables:
        step.is_probed = True
    try:
        yield
    finally:
        for step in iterables:
            step.is_probed = False


def from_iterable(make: Callable[[], Iterable[Any]]) -> Stream:
    step = Restartable(make)
    elements.require_an_element("from_iterable", (first := step.first()) is not _END)
    spec, lineage = elements.described(first)
    return FromIterable(Metadata(MAX_COUNT, spec, lineage=lineage), SourceInfo(), step)
