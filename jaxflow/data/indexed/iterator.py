"""Python iteration, with many elements fetched by each compiled call."""

from collections import deque
from typing import Any, Self

import jax

from jaxflow._elementwise import row
from jaxflow._tracing import is_tracing
from jaxflow.data._placing import replicate
from jaxflow.data._spec import Element
from jaxflow.data.indexed import blocks, reading, wide
from jaxflow.data.indexed.base import Operator
from jaxflow.data.indexed.reading import State

BLOCK_BYTES = 16 * 2**20
# A block is unrolled, so that no element is copied out of a stack; these bound its compile time.
_BLOCK_OPERATIONS = 128
MAX_BLOCK = 32


class Iterator:
    """A Python iterator over a dataset, from `iter(ds)` or `ds.iterate(state)`.

    It reads up to two blocks ahead, each at most 16 MiB or one element, and starts no thread.
    """

    def __init__(self, dataset: Any, operator: Operator, state: State) -> None:
        refuse_in_trace()
        self.dataset = dataset
        """The `Dataset` being read."""
        self._operator = operator
        self._start = self._consumed = reading.consumed("iterate", operator.outline, state)
        self._ready: deque[Element] = deque()
        self._block_size = 0

    @property
    def state(self) -> Any:
        """The position after the last element handed out, however far reading has run ahead."""
        return reading.state_at(self._operator, self._consumed)

    def __copy__(self) -> "Iterator":
        return type(self)(self.dataset, self._operator, self.state)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Element:
        refuse_in_trace()
        # Keeping a whole block in hand lets the device fill the next while this one is used.
        while len(self._ready) <= self._block_size and self._read_ahead():
            pass
        if not self._ready:
            if self._operator.outline.endless:
                raise reading.past_the_end("iterate", self._operator.outline)
            raise StopIteration
        self._consumed += 1
        return self._ready.popleft()

    def _read_ahead(self) -> bool:
        """Fetches more elements, if there are any."""
        operator = self._operator
        position = self._consumed + len(self._ready)
        if position == operator.size:
            return False
        if position == self._start:
            # One element compiles and computes much sooner than a block, and may be all we need.
            self._ready.append(reading.fetch(operator, reading.state_at(operator, position))[0])
        else:
            block = _fetch_block(operator, replicate(wide.words_of(position), operator.sharding))
            self._ready.extend(block[: operator.size - position])
            self._block_size = len(block)
        return True


@jax.jit
def _fetch_block(operator: Operator, position: jax.Array) -> list[Element]:
    cost = blocks.cost(operator)
    count = blocks.affordable(_BLOCK_OPERATIONS, cost.operations, min(operator.size, MAX_BLOCK))
    count = blocks.affordable(BLOCK_BYTES, max(cost.nbytes, blocks.plan_bytes(operator)), count)
    plans = blocks.plan_from(operator, position, count)
    return [operator.assemble(row(plans, number), 0) for number in range(count)]


def refuse_in_trace() -> None:
    if is_tracing():
        raise TypeError(
            "A dataset cannot be iterated from Python inside jit, scan, vmap or grad: the body is "
            "traced once, and would see the same batch forever. Carry a state and call "
            "ds.next(state), or use jaxflow.control.fold."
        )
