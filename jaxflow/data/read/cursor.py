"""Produces the blocks that `fold`, `run` and `predict` step through, when Python is in charge.

Nothing that depends on a pipeline's sizes or keys reaches the step's program: that only takes
elements out of a block. So a block's shape depends on its elements alone, and is padded to it.
"""

import abc
import collections
from typing import Any, NamedTuple

import jax

MAX_IN_FLIGHT = 2
"""One block runs and one is queued, so the device never waits for the host."""


class Span(NamedTuple):
    """The elements of a block from `start` to `stop`."""

    block: Any
    start: int
    stop: Any
    """An int, or an int32 that the device may still be working out."""


class Cursor(abc.ABC):
    """A position that moves through a dataset. Call `has_more`, `peek` and `move_past` in turn."""

    def __init__(self, verb: str, reader: Any, state: Any) -> None:
        self.verb, self.reader = verb, reader
        self.position: int = 0 if state is None else reader.position(verb, state)
        self.step_seconds = 0.0
        """Roughly how long each element will be worked on."""
        self._in_flight = collections.deque[jax.Array]()

    @property
    @abc.abstractmethod
    def state(self) -> Any:
        """The state at `position`. It stays valid as the cursor moves on."""

    @property
    def stopped_at(self) -> Any:
        """The state that belongs with an error from `has_more`."""
        return self.state

    @abc.abstractmethod
    def has_more(self) -> bool:
        """False once the end has been met. Raises whatever else has stopped the reading."""

    @abc.abstractmethod
    def peek(self, steps: int) -> Span:
        """The next elements, up to that many."""

    def move_past(self, span: Span) -> int:
        """Once the work on the span has been launched. Says how many elements it had."""
        count = span.stop - span.start
        self.position += count
        return count

    def follow(self, result: jax.Array) -> None:
        """Notes a result of that work. Without this, blocks would pile up behind a slow step."""
        self._in_flight.append(result)
        if len(self._in_flight) > MAX_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()

    def close(self) -> None:
        """Stops any reading ahead."""
        return None
