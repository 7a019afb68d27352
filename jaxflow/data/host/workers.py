"""Background work that leaves no thread behind."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import jax

T = TypeVar("T")

_JOIN_SECONDS = 1.0
_current = threading.local()


class Abandoned(BaseException):
    """Nobody is waiting for this work any more."""


class _Signal(threading.Event):
    """Set once a task has been dropped."""

    in_users_code = False


class Task(Generic[T]):
    """Runs a function on a thread of its own, which stops early if the task is dropped."""

    def __init__(self, function: Callable[[], T]) -> None:
        outcome: list[Any] = []
        self._finished = finished = threading.Event()
        stop, x64 = _Signal(), jax.numpy.result_type(int).itemsize == 8

        def work() -> None:
            _current.stop = stop
            try:
                with jax.enable_x64(x64):
                    outcome.extend([function(), None])
            except BaseException as error:
                outcome.extend([None, error])
            finished.set()

        # A daemon, so that a read that never returns cannot keep the interpreter alive.
        self._thread = threading.Thread(target=work, name="jaxflow-reader", daemon=True)
        self._outcome = outcome
        self._thread.start()
        # At exit, waiting for the task that started this one is enough.
        weakref.finalize(self, _end, self._thread, stop).atexit = not hasattr(_current, "stop")

    def wait(self) -> None:
        # At exit Python 3.11 wakes threads that are in `join`, and one that has used JAX aborts.
        self._finished.wait()
        self._thread.join()

    def result(self) -> T:
        self.wait()
        value, error = self._outcome
        if error is not None:
            raise error
        return value


def _end(thread: threading.Thread, stop: _Signal) -> None:
    """Users' code may never return. Ours must: a thread that exit finds inside JAX aborts it."""
    stop.set()
    while thread.is_alive() and thread is not threading.current_thread():
        thread.join(_JOIN_SECONDS)
        if stop.in_users_code:
            return


@contextlib.contextmanager
def users_code() -> Iterator[threading.Event]:
    """Marks work that may be slow, and yields an event that says when to give it up."""
    stop = getattr(_current, "stop", None) or _Signal()
    stop.in_users_code = True
    try:
        yield stop
    finally:
        stop.in_users_code = False
        if stop.is_set():
            raise Abandoned


def in_order(function: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """`map`, on several threads. Raises the error of the earliest item that has one."""
    with users_code() as stop:
        return _in_order(function, items, threads, stop)


def _in_order(
    function: Callable[[Any], T], items: Sequence[Any], threads: int, stop: threading.Event
) -> list[T]:
    def run(part: Sequence[Any]) -> list[T]:
        results = []
        for item in part:
            if stop.is_set():
                raise Abandoned
            results.append(function(item))
        return results

    if threads == 1 or len(items) <= 1:
        return run(items)
    # Not a ThreadPoolExecutor, whose threads the interpreter waits for when it exits.
    size = -(-len(items) // (4 * threads))
    parts = collections.deque(enumerate(items[n : n + size] for n in range(0, len(items), size)))
    done: dict[int, list[T] | BaseException] = {}

    def work() -> None:
        with users_code(), contextlib.suppress(IndexError):  # No part is left.
            while True:
                number, part = parts.popleft()
                try:
                    done[number] = run(part)
                except BaseException as error:
                    done[number] = error
                    parts.clear()

    try:
        for task in [Task(work) for _ in range(min(threads, len(parts)))]:
            task.result()
    finally:
        parts.clear()
    results: list[T] = []
    for number in sorted(done):
        if isinstance(outcome := done[number], BaseException):
            raise outcome
        results += outcome
    return results
