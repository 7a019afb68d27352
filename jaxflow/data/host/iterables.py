"""Streams that call Python: one over an iterable, and one that maps a function."""

import collections
import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._programs.fingerprint import Pinned
from jaxflow._tracing import AnyFunction
from jaxflow.data.core import wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.outline import History, Outline, require_decoded
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Spec
from jaxflow.data.host import elements, operators, readers, workers
from jaxflow.data.streams.base import Past, Pulled, Stateful, Stream, following
from jaxflow.data.streams.faults import Fault, call_back, remembered
from jaxflow.errors import ReadError

_KEPT_BYTES = 64 * 2**20
_MAX_KEPT = 2**17
_MAX_CURSORS = 4


@dataclasses.dataclass(eq=False)
class _Cursor:
    """One pass over the iterable. Recent items are kept, because readers step back."""

    epoch: int
    items: Iterator[Any]
    recent: collections.deque[Any]
    position: int = 0
    ended: bool = False
    error: ReadError | None = None

    def advance(self, to: int) -> None:
        with workers.users_code() as stop:
            self._advance(to, stop)

    def _advance(self, to: int, stop: threading.Event) -> None:
        while self.position < to and not (self.ended or self.error or stop.is_set()):
            try:
                # Copied, since a generator may fill the same buffer again.
                self.recent.append(elements.own_copy(next(self.items)))
                self.position += 1
            except StopIteration:
                self.ended = True
            except Exception as error:
                self.error = elements.failure("the iterable", self.position, error)
            except (
                BaseException
            ) as error:  # Ctrl-C ends a generator, and must not pass for its end.
                self.error = elements.failure("the iterable", self.position, error)
                raise


class Replay:
    """Random access to an iterable, by starting it again where need be."""

    def __init__(self, make: Callable[[], Iterable[Any]]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._cursors: list[_Cursor] = []
        self._ahead: workers.Task[None] | None = None

    def __deepcopy__(self, memo: Any) -> "Replay":
        return self

    def items(self, epoch: int, start: int, count: int, kept: int) -> tuple[list[Any], Any]:
        """Up to `count` items, and the error that came in place of the next, if one did."""
        with self._lock:
            if self._ahead is not None:
                self._ahead.wait()  # What it met is in its cursor.
            # An error met while reading ahead may be stale by now, so that pass starts anew.
            usable = (
                x
                for x in self._cursors
                if x.position - len(x.recent) <= start
                and not (x.error and x.position < start + count)
            )
            cursor = max(
                (x for x in usable if x.epoch == epoch), key=lambda x: x.position, default=None
            )
            cursor = cursor or _Cursor(epoch, iter(self._make()), collections.deque())
            others = [x for x in self._cursors if x is not cursor][: _MAX_CURSORS - 1]
            if inspect.isgenerator(cursor.items) and any(x.items is cursor.items for x in others):
                return [], _spent(start)
            if (cursor.recent.maxlen or 0) < (room := max(kept, 4 * count)):
                cursor.recent = collections.deque(cursor.recent, room)
            cursor.advance(start + count)
            if others and cursor.ended and not cursor.position:
                return [], _spent(start)
            later = max(cursor.position - start, 0)
            items = list(itertools.islice(reversed(cursor.recent), later))[::-1][:count]
            error = cursor.error if len(items) < count else None
            # Some loaders rewind one iterator for each pass, which ends the passes before.
            self._cursors = [cursor, *(x for x in others if x.items is not cursor.items)]
            self._ahead = (
                workers.Task(functools.partial(cursor.advance, start + 2 * count))
                if count > 1
                else None
            )
            return items, error


def _spent(position: int) -> ReadError:
    return elements.unreadable(
        f"Element {position:,} of the iterable: it did not start again from its beginning. Pass "
        "from_iterable a function that makes a new iterator each time, and opens any file anew.",
        position,
    )


def _filled(
    spec: Spec, room: int, start: int, count: int, compute: Callable[[int], Any], error: Any
) -> Any:
    """A block of as many of `count` elements as can be computed, their number, and any fault."""
    columns = elements.blank(spec, room)
    while count:
        try:
            for whole, part in zip(columns, compute(count), strict=True):
                whole[:count] = part
            break
        except ReadError as problem:
            count, error = problem.index - start, problem
    fault = Fault.NONE if error is None else remembered(error)
    return jax.tree.unflatten(spec.structure, columns), np.int32(count), np.int32(fault)


@pytree
class FromIterable(Stream):
    """The state is the position."""

    replay: Replay = static()
    item_bytes: int = static()
    """Of the first item as it was yielded, which is how items are kept."""
    decoders: tuple[tuple[Pinned, int], ...] = static(default=())

    def start(self) -> Any:
        return wide.zero()

    def decoded(self, items: list[Any], start: int) -> list[Any]:
        for function, threads in self.decoders:
            items = readers.decoded(
                function.value, items, range(start, start + len(items)), threads
            )
        return items

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        require_decoded("reading", self.outline)
        spec = self.outline.spec
        kept = min(_KEPT_BYTES // max(self.item_bytes, 1), _MAX_KEPT)

        def read(position: Any, epoch: Any, want: Any) -> Any:
            start, count = wide.int_of(position), int(want)
            items, error = (
                self.replay.items(wide.int_of(epoch), start, count, kept) if count else ([], None)
            )

            def compute(count: int) -> Any:
                numbers = range(start, start + count)
                return elements.stacked(
                    self.decoded(items[:count], start), numbers, spec, "the iterable"
                )

            return _filled(spec, room, start, len(items), compute, error)

        block, count, fault = call_back(read, spec.tree(room), state, epoch, want)
        return Pulled(block, count, wide.plus(state, count), fault)


@pytree
class HostMap(Stateful):
    """The state is the position, and then the input's."""

    function: Pinned = static()
    threads: int = static()

    def start(self) -> Any:
        return wide.zero(), self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        spec, f, threads = self.outline.spec, self.function.value, self.threads

        def apply(position: Any, block: Any, count: Any) -> Any:
            start = wide.int_of(position)

            def compute(count: int) -> Any:
                rows = jax.tree.map(lambda x: np.array(x)[:count], block)
                return operators.mapped(f, rows, list(range(start, start + count)), threads, spec)

            return _filled(spec, room, start, int(count), compute, None)

        inputs, count, inner, fault = self.upstream.pull(state[1], epoch, want, room)
        inputs = jax.lax.stop_gradient(inputs)
        block, count, failed = call_back(apply, spec.tree(room), state[0], inputs, count)
        fault = jnp.where(failed > 0, failed, fault)
        return Pulled(block, count, (wide.plus(state[0], count), inner), fault)


def _first_item(replay: Replay, verb: str) -> Any:
    items, error = replay.items(0, 0, 1, 1)
    if error is not None:
        raise error
    operators.require_an_element(verb, len(items))
    return items[0]


def from_iterable(make: Callable[[], Iterable[Any]]) -> Stream:
    replay = Replay(make)
    first = _first_item(replay, "from_iterable")
    spec, history = operators.described(first)
    outline = Outline(MAX_COUNT, spec, history=history)
    return FromIterable(outline, Past(), replay, elements.size_of(first))


def host_map(upstream: Stream, f: AnyFunction, threads: int, first: AnyFunction) -> Stream:
    if not isinstance(upstream, FromIterable):
        spec = operators.result_spec(f, first(upstream))
        fields = following("host_map", [upstream], spec=spec, gains=History.ON_HOST)
        return HostMap(*fields, upstream, Pinned(f), threads)
    source = dataclasses.replace(upstream, decoders=(*upstream.decoders, (Pinned(f), threads)))
    (item,) = source.decoded([_first_item(source.replay, "host_map")], 0)
    spec, history = operators.described(item, source.outline.history)
    return dataclasses.replace(source, outline=source.outline._replace(spec=spec, history=history))
