"""What an eager `next` or `done` leaves for the following one."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from jaxflow.data.core.spec import Element

Steps = list[tuple[Element, Any]]
"""What `next` gives from some state on, last first."""


class Ahead(NamedTuple):
    steps: Steps
    in_order: int = 0
    """How many elements have been read one after another."""


class LookAhead:
    """A copy of it starts empty."""

    def __init__(self) -> None:
        self._left: list[tuple[Hashable, Ahead, Any]] = []

    def __reduce__(self) -> Any:
        return LookAhead, ()

    def take(self, key: Hashable) -> Ahead | None:
        """What was left under that key. It is taken out, so no two threads get one buffer."""
        try:
            expected, ahead, _ = self._left.pop()
        except IndexError:
            return None
        return ahead if key == expected else None

    def leave(self, key: Hashable, ahead: Ahead, kept_alive: Any = None) -> None:
        """A key that is made of ids holds only while their objects are `kept_alive`."""
        self._left = [(key, ahead, kept_alive)]
