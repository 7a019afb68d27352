"""What every Python iterator over a dataset offers."""

import abc
import threading
from typing import Any, Self

from jaxflow._tracing import is_tracing
from jaxflow.data.core.spec import Element


class Iterator(abc.ABC):
    """A Python iterator over a dataset, from `iter(ds)`, `ds.iterate(state)` or `resume`.

    It reads a few blocks ahead, each of at most 16 MiB or one element. Only host data uses threads.
    Several threads may share it, and each element then goes to one of them.
    """

    def __init__(self, dataset: Any) -> None:
        refuse_in_trace()
        self._lock = threading.RLock()  # A signal handler may ask for the state.
        self.dataset = dataset
        """The `Dataset`, or `MultiDeviceIterator`, being read."""

    @property
    def state(self) -> Any:
        """The position after the last element handed out, however far reading has run ahead."""
        with self._lock:
            return self._current_state()

    def __next__(self) -> Element:
        refuse_in_trace()
        with self._lock:
            return self._next()

    @abc.abstractmethod
    def _current_state(self) -> Any: ...

    @property
    @abc.abstractmethod
    def _position(self) -> int: ...

    @abc.abstractmethod
    def _next(self) -> Element: ...

    def __iter__(self) -> Self:
        return self

    def __reduce__(self) -> Any:
        return type(self.dataset).iterate, (self.dataset, self.state)

    def __repr__(self) -> str:
        return f"<Iterator: {self._position:,} consumed>"


def refuse_in_trace() -> None:
    if is_tracing():
        raise TypeError(
            "A dataset cannot be iterated from Python inside jit, scan, vmap or grad: the body is "
            "traced once, and would see the same batch forever. Carry a state and call "
            "ds.next(state), or use jaxflow.control.fold."
        )
