"""What every Python iterator over a dataset offers."""

import abc
from typing import Any, Self

from jaxflow._tracing import is_tracing
from jaxflow.data.core.spec import Element


class Iterator(abc.ABC):
    """A Python iterator over a dataset, from `iter(ds)`, `ds.iterate(state)` or `resume`.

    It reads a few blocks ahead, each of at most 16 MiB or one element. Only host data uses threads.
    """

    def __init__(self, dataset: Any) -> None:
        refuse_in_trace()
        self.dataset = dataset
        """The `Dataset`, or `MultiDeviceIterator`, being read."""

    @property
    @abc.abstractmethod
    def state(self) -> Any:
        """The position after the last element handed out, however far reading has run ahead."""

    @property
    @abc.abstractmethod
    def _position(self) -> int: ...

    @abc.abstractmethod
    def __next__(self) -> Element: ...

    def __iter__(self) -> Self:
        return self

    def __copy__(self) -> "Iterator":
        return self.dataset.iterate(self.state)

    def __repr__(self) -> str:
        return f"<Iterator: {self._position:,} consumed>"


def refuse_in_trace() -> None:
    if is_tracing():
        raise TypeError(
            "A dataset cannot be iterated from Python inside jit, scan, vmap or grad: the body is "
            "traced once, and would see the same batch forever. Carry a state and call "
            "ds.next(state), or use jaxflow.control.fold."
        )
