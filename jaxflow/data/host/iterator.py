"""Python iteration over host data, which is read a block ahead."""

from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import row
from jaxflow._programs.compiling import bounded_jit
from jaxflow.data.core.spec import Element
from jaxflow.data.host.loading import Loader, element_of
from jaxflow.data.indexed.base import Operator, Plan
from jaxflow.data.indexed.iterator import IndexedIterator
from jaxflow.data.indexed.reading import State


class HostIterator(IndexedIterator):
    def __init__(self, dataset: Any, operator: Operator, state: State) -> None:
        super().__init__(dataset, operator, state)
        self._loader: Loader | None = None

    def _read_ahead(self) -> bool:
        """The loader works ahead. It is asked only when nothing is left, so errors keep order."""
        operator = self._operator
        if self._ready or self._consumed == operator.size:
            return False
        self._loader = self._loader or Loader(operator)
        plans, start, stop = self._loader.block_from(self._consumed)
        if stop - start == self._loader.room:
            self._ready.extend(_all_of(operator, plans))
        else:
            self._ready.extend(
                element_of(operator, plans, np.int32(n)) for n in range(stop - start)
            )
        return True


@bounded_jit()
def _all_of(operator: Operator, plans: Plan) -> list[Element]:
    room = len(jax.tree.leaves(plans)[0])
    return [operator.assemble(row(plans, number), 0) for number in range(room)]
