"""Walker's alias method, which draws by weight at a constant cost.

Each of `n` columns is equally likely. A coin then keeps the column, or passes to its alias. The
table decides the order of users' data, so it is built in integers and is part of the stored format.
"""

from typing import Any

import numpy as np

from jaxflow.data.core import index_tables, wide
from jaxflow.data.core.index_tables import Integers
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Array
from jaxflow.data.core.wide import u64


@pytree
class AliasTable:
    chances: index_tables.Column
    """Of keeping each column, out of 2**32."""
    aliases: index_tables.Column

    def pick(self, column: Any, coin: Any) -> Any:
        """Both are uint64, and the coin is any 64 random bits."""
        row = column.astype(np.int32)
        keeps = coin >> u64(32) < index_tables.look_up(self.chances, row)
        return wide.namespace(column).where(keeps, column, index_tables.look_up(self.aliases, row))


def columns(weights: Array) -> tuple[Integers, Integers]:
    """The chances and aliases for float64 weights, of which some are above zero."""
    count, weights = len(weights), weights / weights.max()
    # Unlike that of a sum, the rounding of a running total is the same everywhere.
    mass = (weights * (2.0**61 / np.cumsum(weights)[-1])).astype(np.int64)
    mass[mass.argmax()] += -int(mass.sum()) % count
    full = int(mass.sum()) // count
    light, heavy = np.flatnonzero(mass < full), np.flatnonzero(mass >= full)
    # Heavy columns fill the light ones in turn. One that gives too much is filled by the next.
    needed, spare = np.cumsum(np.append(0, full - mass[light])), np.cumsum(mass[heavy] - full)
    aliases = np.empty(count, np.int64)
    aliases[light] = heavy[np.searchsorted(spare, needed[:-1], "right")]
    aliases[heavy] = np.append(heavy[1:], heavy[-1])
    mass[heavy] = full - (needed[np.searchsorted(needed, spare)] - spare)
    return np.minimum(np.rint(mass / full * 2**32), 2**32 - 1).astype(np.int64), aliases
