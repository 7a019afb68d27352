"""A position that `fold` and `run` move through a dataset, one compiled call at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.placing import placed_for, replicate

T = TypeVar("T")
Loop = Callable[[Any, Any, Any], tuple[T, Any]]
"""Calls `source.fold(step, carry, start, steps)` under jit, given `source`, `start` and `steps`."""


class Cursor:
    def __init__(self, verb: str, reader: Any, state: Any) -> None:
        self.verb, self.reader = verb, reader
        self.position: int = reader.position(verb, state)
        self.state = placed_for(reader.pipeline, state)
        self.stopped_at = self.state if self.position == reader.length else None
        """The state at which reading stopped, once it has."""

    def has_more(self) -> bool:
        """False once the end has been met. Raises whatever else has stopped the reading."""
        if self.stopped_at is not None:
            self.reader.require_end(self.verb, self.stopped_at)
        return self.stopped_at is None

    def fold(self, loop: Loop[T], steps: int) -> T:
        """Moves on by at most `steps`. Call `has_more` first."""
        reader, before = self.reader, self.state
        steps = steps if reader.length is None else min(steps, reader.length - self.position)
        result, after = loop(
            reader, before, replicate(wide.words_of(steps), reader.pipeline.sharding)
        )
        taken = reader.counted(self.verb, self.position, steps, after)
        if taken < steps or self.position + taken == reader.length:
            self.stopped_at = after
        if taken < steps and np.asarray(after.fault):  # A state that has failed cannot be resumed.
            after = reader.moved(before, self.position, taken)
        self.state, self.position = after, self.position + taken
        return result

    def close(self) -> None:
        """Stops any reading ahead."""
