"""Background threads that last as long as a reading."""

import atexit
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

import jax

T = TypeVar("T")

_JOIN_SECONDS = 1.0


class Abandoned(BaseException):
    """Nobody is waiting for this work any more."""


class Pool:
    """Starts a thread whenever none is idle, so that a task may wait for another.

    They are daemons, since a read that never returns must not keep the interpreter alive.
    """

    def __init__(self) -> None:
        self.is_closed = False
        self.latency = 0.0
        """The seconds that one record took, when threads last shared some."""
        self._tasks = queue.SimpleQueue[Any]()
        self._threads: list[threading.Thread] = []
        self._lanes: dict[Hashable, Pool] = {}
        self._outside_jax: set[threading.Thread] = set()
        self._idle, self._lock = 0, threading.RLock()
        self._x64 = jax.dtypes.canonicalize_dtype(int).itemsize == 8

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T] | None:
        """None once it is closed."""
        device = jax.default_device.value  # JAX keeps it for each thread.
        with self._lock:
            if self.is_closed:
                return None
            self._tasks.put((future := Future[T](), device, function, arguments))
            if self._idle:
                self._idle -= 1
                return future
            if not self._threads:
                atexit.register(self.close)
            thread = threading.Thread(target=self._work, name="jaxflow-reader", daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def lane(self, owner: Hashable) -> "Pool":
        """A pool that closes with this one. Tasks that follow each other there share one thread."""
        with self._lock:
            lane = self._lanes.get(owner) or self._lanes.setdefault(owner, Pool())
            lane.is_closed |= self.is_closed
        return lane

    def _work(self) -> None:
        with jax.enable_x64(self._x64):
            while self._run(self._tasks.get()):
                pass

    def _run(self, task: Any) -> bool:
        if task is None:
            return False
        future, device, function, arguments = task
        finish = None
        if future.set_running_or_notify_cancel():
            try:
                with jax.default_device(device):
                    finish = functools.partial(future.set_result, function(*arguments))
            except BaseException as error:
                finish = functools.partial(future.set_exception, error)
        with self._lock:  # Before anyone is woken, who might start another thread.
            self._idle += 1
        if finish:
            finish()
        return True

    @contextlib.contextmanager
    def outside_jax(self) -> Iterator[None]:
        """Marks work that may never end, because it runs users' code or waits for it."""
        thread = threading.current_thread()
        is_outermost = thread not in self._outside_jax
        self._outside_jax.add(thread)
        try:
            yield
        finally:
            if is_outermost:
                self._outside_jax.remove(thread)

    def require_open(self) -> None:
        if self.is_closed:
            raise Abandoned

    def close(self, deadline: float = 0) -> None:
        """Waits for whatever is in JAX, since a thread that exit finds there aborts the process."""
        with self._lock:
            self.is_closed, threads, self._threads = True, self._threads, []
            lanes, self._lanes = self._lanes, {}
        deadline = deadline or time.monotonic() + _JOIN_SECONDS
        for _ in threads:
            self._tasks.put(None)
        for thread in threads:
            while thread.is_alive() and thread is not threading.current_thread():
                if time.monotonic() > deadline and thread in self._outside_jax:
                    break
                thread.join(0.01)
        for lane in lanes.values():
            lane.close(deadline)
        if threads:
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def turns_for(threads: int) -> "threading.Lock | threading.Semaphore":
    """Lets that many in at once. It is taken for each record, and a lock is ten times as quick."""
    return threading.Lock() if threads == 1 else threading.Semaphore(threads)


class _Reading(threading.local):
    pool = Pool()
    """The one that this thread is collating for, if closing it should stop the work."""

    @contextlib.contextmanager
    def for_pool(self, pool: Pool) -> Iterator[None]:
        outer, self.pool = self.pool, pool
        try:
            yield
        finally:
            self.pool = outer


reading = _Reading()
