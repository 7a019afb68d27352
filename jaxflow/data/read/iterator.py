"""Python iteration over any dataset."""

import threading
from collections.abc import Callable
from typing import Any, Self

from jaxflow._interrupts import interrupts_kept
from jaxflow._tracing import is_tracing
from jaxflow.data.core.spec import Element


class Iterator:
    """A Python iterator over a dataset, from `iter(ds)`, `ds.iterate(state)` or `resume`.

    It reads a few blocks ahead, each of at most 16 MiB or one element. Only host data uses threads.
    Several threads may share it, and each element then goes to one of them.

    >>> it = iter(jf.data.range(3))
    >>> int(next(it)), int(it.dataset.next(it.state)[0])
    (0, 1)
    """

    def __init__(self, dataset: Any, read: Callable[[Any], Any], state: Any, position: int) -> None:
        refuse_in_trace()
        self._lock = threading.RLock()  # A signal handler may ask for the state.
        self.dataset = dataset
        """The `Dataset`, or `MultiDeviceIterator`, being read."""
        self._read, self._position = read, position
        self._blocks: Any = None
        self._block = _Block([], lambda _: state)

    @property
    def state(self) -> Any:
        """The position after the last element handed out, however far reading has run ahead."""
        with self._lock:
            return self._block.state_after(self._block.handed_out)

    def __next__(self) -> Element:
        refuse_in_trace()
        with self._lock:
            while not (block := self._block).elements:
                # An error or Ctrl-C ends the reading, and the next call starts it again from here.
                blocks, self._blocks = self._blocks or self._read(self.state), None
                try:
                    with interrupts_kept():
                        self._block = _Block(*next(blocks))
                except StopIteration:
                    self._blocks = blocks
                    raise
                self._blocks = blocks
            block.handed_out += 1
            self._position += 1
            return block.elements.pop()

    def __iter__(self) -> Self:
        return self

    def __reduce__(self) -> Any:
        return type(self.dataset).iterate, (self.dataset, self.state)

    def __repr__(self) -> str:
        return f"<Iterator: {self._position:,} consumed>"


class _Block:
    def __init__(self, elements: list[Element], state_after: Callable[[int], Any]) -> None:
        self.elements, self.state_after, self.handed_out = elements[::-1], state_after, 0


def refuse_in_trace() -> None:
    if is_tracing():
        raise TypeError(
            "A dataset cannot be iterated from Python inside jit, scan, vmap or grad: the body is "
            "traced once, and would see the same batch forever. Carry a state and call "
            "ds.next(state), or use jaxflow.control.fold."
        )
