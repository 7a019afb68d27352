"""Indexed host data as the input of a stream, where an unreadable element becomes a fault."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core.pytree import pytree
from jaxflow.data.host.operators import Loaded, OnHost, owners_in
from jaxflow.data.indexed.base import Lookup, Plan, is_lookup, only_where
from jaxflow.data.streams.base import places
from jaxflow.data.streams.faults import Fault, call_back, remembered
from jaxflow.data.streams.sources import InOrder
from jaxflow.errors import ReadError


@pytree
class HostInOrder(InOrder):
    def prepared(self, plans: Plan, count: jax.Array, fault: jax.Array) -> tuple[Plan, Any, Any]:
        owners = owners_in(self.operator)

        def loaded(lookup: Any) -> Any:
            nonlocal count, fault
            if not is_lookup(lookup):
                return lookup
            inner = jax.tree.map(loaded, lookup.inner, is_leaf=is_lookup)
            lookup = Lookup(lookup.index, lookup.needed, inner, lookup.owner, lookup.run)
            lookup = only_where(places(len(lookup.needed)) < count, lookup)
            rows, readable, failure = _read(owners[lookup.owner], lookup)
            count, fault = jnp.minimum(count, readable), jnp.where(failure > 0, failure, fault)
            return Loaded(rows)

        plans = jax.tree.map(loaded, plans, is_leaf=is_lookup)
        return plans, count, fault


def _read(owner: OnHost, lookup: Lookup) -> Any:
    """The rows, how many along the first axis precede one that cannot be read, and its fault."""
    fetch, run = owner.without_arrays().fetch, lookup.run

    def longest_prefix(words: Any, needed: Any, inputs: Any) -> Any:
        needed = np.asarray(needed)
        place = np.arange(len(needed)).reshape(-1, *[1] * (needed.ndim - 1))
        try:
            return fetch(run, words, needed, inputs), np.int32(len(needed)), np.int32(Fault.NONE)
        except ReadError as first:
            error = first
        rows = fetch(run, words, np.zeros_like(needed), inputs)
        # All of it may be tried once more, since an error that does not recur has no place.
        end = int(np.argwhere(needed)[-1, 0]) + 1
        good, bad = 0, end + 1
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                rows, good = fetch(run, words, needed & (place < middle), inputs), middle
            except ReadError as earlier:
                error, bad = earlier, middle
        if good == end:
            return rows, np.int32(len(needed)), np.int32(Fault.NONE)
        return rows, np.int32(good), np.int32(remembered(error))

    inputs = jax.lax.stop_gradient(owner.from_device(lookup))
    return call_back(longest_prefix, owner.shapes(lookup), lookup.index, lookup.needed, inputs)
