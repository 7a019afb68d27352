"""Produces the blocks that `fold`, `run` and `predict` step through, when Python is in charge.

Nothing that depends on a pipeline's sizes or keys reaches the step's program: that only takes
elements out of a block. So a block's shape depends on its elements alone, and is padded to it.
"""

import abc
import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._elementwise import blank_rows, set_rows
from jaxflow.data.core.budget import power_of_two_within
from jaxflow.data.core.stream import int32

MAX_IN_FLIGHT = 2  # One block runs and one is queued, so the device never waits for the host.


class Span(NamedTuple):
    """The elements of a block from `start` to `stop`."""

    block: Any
    start: int
    stop: int


class Cursor(abc.ABC):
    """A position that moves through a dataset, one span at a time."""

    def __init__(self, verb: str, reader: Any, state: Any) -> None:
        self.verb, self.reader = verb, reader
        self.position: int = reader.position(verb, state)
        self._in_flight = collections.deque[Any]()

    @property
    @abc.abstractmethod
    def state(self) -> Any:
        """The state at `position`. It stays valid as the cursor moves on."""

    @abc.abstractmethod
    def has_more(self) -> bool:
        """False once the end has been met. Raises whatever else has stopped the reading."""

    @abc.abstractmethod
    def take(self, steps: int) -> Span:
        """Moves on by at most `steps`. Call `has_more` first."""

    @property
    def stopped_at(self) -> Any:
        """The state that belongs with an error from `has_more`."""
        return self.state

    def follow(self, result: jax.Array) -> None:
        """Notes a result of the last span. Without this, blocks pile up behind a slow step."""
        self._in_flight.append(result)
        if len(self._in_flight) > MAX_IN_FLIGHT:
            self._in_flight.popleft().block_until_ready()

    def is_device_idle(self) -> bool:
        return not self._in_flight or self._in_flight[-1].is_ready()

    def close(self) -> None:
        """Stops any reading ahead."""
        return None


class _Filling(NamedTuple):
    block: Any
    filled: jax.Array
    state: Any
    goes_on: jax.Array


def long_block(reader: Any, state: Any, requested: jax.Array, capacity: int) -> Any:
    """`reader.advance`, for a `capacity` that is a power of two.

    A read costs as much as its capacity, and is quickest while it fits the cache. So the block is
    filled in shorter pieces, and only as far as is `requested`.
    """
    piece = power_of_two_within(min(reader.loop_capacity(), capacity))
    if piece == capacity:
        return reader.advance(state, requested, capacity)
    # Jitted, so that finding the block's type and filling it share one trace.
    advance = jax.jit(lambda reader, state, asked: reader.advance(state, asked, piece))

    def add_piece(before: _Filling) -> _Filling:
        asked = jnp.minimum(requested - before.filled, piece)
        rows, count, state = advance(reader, before.state, asked)
        filled = before.filled + count
        goes_on = (count == asked) & (filled < requested)
        return _Filling(set_rows(before.block, before.filled, rows), filled, state, goes_on)

    rows = advance.eval_shape(reader, state, requested)[0]
    blank = jax.tree.map(lambda like: blank_rows(like, capacity, skip_axes=1), rows)
    first = _Filling(blank, int32(), state, requested > 0)
    last = jax.lax.while_loop(lambda each: each.goes_on, add_piece, first)
    return last.block, last.filled, last.state
