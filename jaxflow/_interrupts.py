"""Keeps Ctrl-C from tearing work, and from being lost inside a callback."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


def interrupts_deferred() -> contextlib.AbstractContextManager[Callable[[], bool]]:
    """A first Ctrl-C is raised when the block ends, and a second at once.

    Yields a function that says whether the first has come.
    """
    return _watching(defer=True)


def interrupts_kept() -> contextlib.AbstractContextManager[Any]:
    """Ctrl-C leaves the block as itself, even if a host callback or a finalizer swallows it."""
    return _watching(defer=False)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Python's signal handlers, any of which may raise, wait until the block has ended."""
    numbers = signal.valid_signals() if is_main_thread() else ()
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    pending: list[Any] = []
    for number in handlers:
        signal.signal(number, lambda number, _: pending.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in pending:
            signal.raise_signal(number)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _watching(defer: bool) -> Iterator[Callable[[], bool]]:
    if not is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: False  # No signal arrives here, or the program handles it in its own way.
        return
    pressed = False

    def note(*_: Any) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if not defer:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, note)
    try:
        yield lambda: pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed and not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt from None
