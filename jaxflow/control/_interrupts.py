"""Holds Ctrl-C back while work that must not be torn is under way."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[Callable[[], bool]]:
    """A first Ctrl-C is raised when the block ends, and a second at once.

    Yields a function that says whether the first has come.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: False  # No signal arrives here, or the program handles it in its own way.
        return
    pressed = False

    def note(*_: Any) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield lambda: pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Also replaces the error that JAX makes of an interrupt inside a host callback.
        if pressed and not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt
