"""Python iteration over rounds of shards."""

from typing import Any

from jaxflow.data.core.iterator import Iterator
from jaxflow.data.core.spec import Element
from jaxflow.data.shards.dealer import Dealer
from jaxflow.data.shards.state import ShardState, known


class ShardIterator(Iterator):
    def __init__(self, dataset: Any, dealer: Dealer[Any], state: ShardState) -> None:
        super().__init__(dataset)
        dealer.positions("iterate", state)
        self._dealer, self._state = dealer, state

    def _current_state(self) -> ShardState:
        return self._state

    @property
    def _position(self) -> int:
        return min(known(self._state).lowest, self._dealer.pipeline.size)

    def _next(self) -> Element:
        if (dealt := self._dealer.round("iterate", self._state)) is None:
            raise StopIteration
        element, self._state = dealt
        return element
