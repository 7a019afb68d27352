"""How the records of a stream are drawn on the host."""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.host.steps import Records
from jaxflow.errors import ReadError

_MAX_PASSED = 4096


class Drawn(NamedTuple):
    """The next records of a stream. There may be fewer than were asked for, or none."""

    records: Records
    state_after: Callable[[int], Any]
    """One or more of them. A count in that state may be an int."""
    stop: int | ReadError | None = None
    """None if more may follow. Otherwise a fault, which is 0 at the end, or an error."""
    nbytes: int = 0
    """What their payloads hold."""

    @property
    def size(self) -> int:
        return len(self.records.payloads)

    def within(self, state: Callable[[int, Any], Any]) -> "Drawn":
        """For a verb that makes its own `state(count, its input's state)`."""
        inner = self.state_after  # Not `self`, or a state would keep the records alive.
        return self._replace(state_after=lambda count: state(count, inner(count)))


Draw = Callable[[int], Drawn]
"""Draws up to that many. It is not called again after a stop."""


def counting_from(start: int) -> Callable[[int], int]:
    """`state_after`, where a state is a position."""
    return lambda count: start + count


def draw_all(draw: Draw, count: int, max_bytes: float = math.inf) -> Drawn:
    """That many, unless the stream stops or the records hold too much."""
    payloads: list[Any] = []
    positions: list[int] = []
    starts: list[int] = []
    states: list[Callable[[int], Any]] = []
    stop, nbytes = None, 0
    while len(payloads) < count and stop is None and nbytes < max_bytes:
        part = draw(count - len(payloads))
        if not payloads and part.size == count:
            return part
        if part.size:
            starts.append(len(payloads))
            states.append(part.state_after)
            payloads += part.records.payloads
            positions += part.records.positions
        stop, nbytes = part.stop, nbytes + part.nbytes

    def state_after(count: int) -> Any:
        number = bisect.bisect_left(starts, count) - 1
        return states[number](count - starts[number])

    return Drawn(Records(payloads, positions), state_after, stop, nbytes)


def as_arrays(state: Any, like: Any) -> Any:
    """A state from `state_after`, with the structure and the types of `like`."""

    def as_array(leaf: Any, other: Any) -> Any:
        if type(leaf) is not int:
            return leaf
        return wide.words_of(leaf) if other.shape else np.array(leaf, other.dtype)

    others, structure = jax.tree.flatten(like)
    pairs = zip(jax.tree.leaves(state), others, strict=True)
    return jax.tree.unflatten(structure, [as_array(*pair) for pair in pairs])


def passed_over(draw: Draw, state: Any, count: float) -> tuple[int, Any]:
    """Draws up to that many from `state`. Gives how many there were, and the state after them."""
    passed, last = 0, None
    while passed < count:
        drawn = draw(int(min(count - passed, _MAX_PASSED)))
        if drawn.size:
            passed, last = passed + drawn.size, (drawn.state_after, drawn.size)
        if drawn.stop is not None:
            break
    return passed, state if last is None else as_arrays(last[0](last[1]), state)
