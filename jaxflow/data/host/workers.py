"""Background work that leaves no thread behind."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import jax

T = TypeVar("T")

_JOIN_SECONDS = 1.0
_current = threading.local()


class Abandoned(BaseException):
    """Nobody is waiting for this work any more."""


class Task(Generic[T]):
    """Runs a function on a thread of its own, which stops early if the task is dropped."""

    def __init__(self, function: Callable[[], T]) -> None:
        outcome: list[Any] = []
        stop, x64 = threading.Event(), jax.numpy.result_type(int).itemsize == 8

        def work() -> None:
            _current.stop = stop
            try:
                with jax.enable_x64(x64):
                    outcome.extend([function(), None])
            except BaseException as error:
                outcome.extend([None, error])

        # A daemon, so that a read that never returns cannot keep the interpreter alive.
        self._thread = threading.Thread(target=work, name="jaxflow-reader", daemon=True)
        self._outcome = outcome
        self._thread.start()
        weakref.finalize(self, _end, self._thread, stop)

    def result(self) -> T:
        self._thread.join()
        value, error = self._outcome
        if error is not None:
            raise error
        return value


def _end(thread: threading.Thread, stop: threading.Event) -> None:
    stop.set()
    if thread is not threading.current_thread():
        thread.join(_JOIN_SECONDS)


def stop_signal() -> threading.Event:
    """Set once the task that this thread works for has been dropped."""
    return getattr(_current, "stop", None) or threading.Event()


def in_order(function: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """`map`, on several threads. Raises the error of the earliest item that has one."""
    stop = stop_signal()

    def run(part: Sequence[Any]) -> list[T]:
        results = []
        for item in part:
            if stop.is_set():
                raise Abandoned
            results.append(function(item))
        return results

    if threads == 1 or len(items) <= 1:
        return run(items)
    size = -(-len(items) // (4 * threads))
    parts = [items[start : start + size] for start in range(0, len(items), size)]
    with ThreadPoolExecutor(threads, "jaxflow-map") as pool:
        return [result for results in pool.map(run, parts) for result in results]
