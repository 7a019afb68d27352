"""SIGTERM, which a scheduler sends shortly before it kills a job."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, Self

from jaxflow._interrupts import is_main_thread

# Python does not see the handler that jax.distributed installs, and so could not put it back.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


_replaced: list[Any] = []
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if _replaced else [])


def _after_fork(is_child: bool) -> None:
    """A pool ends its workers with SIGTERM, so they must not put it off, however soon it comes."""
    if is_child and _replaced:
        signal.signal(signal.SIGTERM, _replaced[0])
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )


class Terminated(BaseException):
    """Takes the job to its last save. The process ends after that."""


class Termination:
    """Puts off SIGTERM until the block has ended."""

    def __init__(self, is_wanted: bool, is_shared: bool) -> None:
        self._previous: Any = signal.getsignal(signal.SIGTERM)
        is_ours = self._previous not in (None, signal.SIG_IGN) and is_main_thread()
        self._is_on, self.is_requested = is_wanted and is_ours, False
        # Processes must agree on a step first, and a program's own handler may let it go on.
        self._can_break_off, self._is_open = not is_shared and not self.is_handled, False

    @property
    def is_handled(self) -> bool:
        """Whether the program has a handler of its own."""
        return callable(self._previous)

    @property
    def ends_the_process(self) -> bool:
        return self.is_requested and not self.is_handled

    def __enter__(self) -> Self:
        if self._is_on:
            self._native = _get_handler(signal.SIGTERM)
            signal.signal(signal.SIGTERM, self._note)
            _replaced.append(self._previous)
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_on:
            return
        _replaced.pop()
        if signal.signal(signal.SIGTERM, self._previous) == self._note and not self.is_requested:
            _set_handler(signal.SIGTERM, self._native)
        if self.is_requested:
            self.deliver()

    def deliver(self) -> None:
        """Does what the signal would have done."""
        self.is_requested = False
        if self.is_handled:
            self._previous(signal.SIGTERM, None)
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM)  # A container's first process outlives the signal.

    @contextlib.contextmanager
    def breaking_off(self) -> Iterator[None]:
        """For waits and users' code, which may outlast the time that is left."""
        self._is_open = self._can_break_off
        try:
            if self.is_requested:
                self._note()
            yield
        finally:
            self._is_open = False

    def _note(self, *_: Any) -> None:
        self.is_requested = True
        if self._is_open:
            self._is_open = False
            raise Terminated
