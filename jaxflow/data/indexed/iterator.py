"""Python iteration, with many elements fetched by each compiled call."""

from collections import deque
from typing import Any

import jax

from jaxflow._elementwise import row
from jaxflow._programs.compiling import bounded_jit
from jaxflow.data.core import ends, wide
from jaxflow.data.core.budget import BLOCK_BYTES, MAX_BLOCK, affordable
from jaxflow.data.core.iterator import Iterator
from jaxflow.data.core.placing import replicate
from jaxflow.data.core.spec import Element
from jaxflow.data.indexed import blocks, reading
from jaxflow.data.indexed.base import Operator
from jaxflow.data.indexed.reading import State

_BLOCK_OPERATIONS = 128  # A block is unrolled, and this bounds its compile time.


class IndexedIterator(Iterator):
    def __init__(self, dataset: Any, operator: Operator, state: State) -> None:
        super().__init__(dataset)
        self._operator = operator
        self._start = self._consumed = reading.consumed("iterate", operator.outline, state)
        self._ready: deque[Element] = deque()
        self._block_size = 0

    def _current_state(self) -> State:
        return reading.state_at(self._operator, self._consumed)

    @property
    def _position(self) -> int:
        return self._consumed

    def _next(self) -> Element:
        # Keeping a whole block in hand lets the device fill the next while this one is used.
        while len(self._ready) <= self._block_size and self._read_ahead():
            pass
        if not self._ready:
            if self._operator.outline.endless:
                raise ends.past_the_end(
                    "iterate", self._operator.outline.size, self._operator.outline.endless
                )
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


@bounded_jit()
def _fetch_block(operator: Operator, position: jax.Array) -> list[Element]:
    cost = blocks.cost(operator)
    count = affordable(_BLOCK_OPERATIONS, cost.operations, min(operator.size, MAX_BLOCK))
    count = affordable(BLOCK_BYTES, cost.nbytes, count)
    plans = blocks.plan_from(operator, position, count)
    return [operator.assemble(row(plans, number), 0) for number in range(count)]
