"""Loads the plans of indexed host data inside a trace, by calling back to the host."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core.faults import Fault
from jaxflow.data.core.indexed import (
    Lookup,
    Operator,
    Plan,
    Unary,
    only_where,
)
from jaxflow.data.core.metadata import Lineage, map_inputs, require_decoded
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import int32, iota
from jaxflow.data.host.cache import Cache
from jaxflow.data.host.fetching import Fetch, Fetcher
from jaxflow.data.host.loader import Loader, cache_of, prepare_for_callbacks
from jaxflow.data.host.loading import (
    Computed,
    Loaded,
    fetches_of,
    from_device,
    innermost,
    read_fetches,
    shapes_of,
    with_parts,
)
from jaxflow.data.host.ports import SCALAR

_ALL = 2**31 - 1


@pytree
class CallingBack(Unary):
    """Loads the plans of its input as they are assembled."""

    cache: Cache = static()
    passes_elements, moves_rows = True, False

    def assemble(self, plan: Plan, axes: int) -> Element:
        while fetches := innermost(fetches_of(self.upstream, plan)):
            plan = with_parts(plan, fetches, _called_back(fetches, self.cache, as_fault=False))
        return self.upstream.assemble(plan, axes)


def calling_back(operator: Operator) -> Operator:
    """The operator, able to assemble its plans inside a trace."""
    if Lineage.ON_HOST not in operator.meta.lineage:
        return operator
    if operator.sharding is not None:  # Each device calls for its own rows.
        return map_inputs(calling_back, operator)
    return CallingBack(operator.meta, operator, cache_of(operator))


def load_for_stream(
    operator: Operator, plans: Plan, count: Any, fault: Any, cache: Cache
) -> tuple[Plan, Any, Any]:
    """As `PlanLoading.load`, with a fault for an error. If none occurs, `fault` stays."""
    while fetches := innermost(fetches_of(operator, plans)):
        is_wanted = iota(len(fetches[0].lookup.needed)) < count
        wanted = [Fetch(owner, only_where(is_wanted, lookup)) for owner, lookup in fetches]
        parts, readable, failure = _called_back(wanted, cache, as_fault=True)
        count, fault = jnp.minimum(count, readable), jnp.where(failure > 0, failure, fault)
        plans = with_parts(plans, fetches, parts)
    return plans, count, fault


def _called_back(fetches: Sequence[Fetch], cache: Cache, as_fault: bool) -> Any:
    """A `Loaded` for each. `as_fault` adds how many elements are good, and a fault."""
    for fetch in fetches:
        require_decoded("reading", fetch.owner.meta)
        fetch.owner.meta.spec.require_representable()
    # A callback may hold no traced array, and the plans have all that it needs of them.
    owners = jax.tree.map(lambda _: 0, [fetch.owner for fetch in fetches])
    # Devices that ask for the same rows must get the same, and a stream steps back.
    fetcher = Fetcher(as_fault or bool(jax.sharding.get_abstract_mesh().manual_axes))

    def read(lookups: list[Lookup]) -> Any:
        for owner in owners:
            prepare_for_callbacks(owner)
        own = list(map(Fetch, owners, jax.tree.map(np.asarray, lookups)))
        with Loader(cache) as loader:
            parts, count, error = read_fetches(own, _ALL, loader, fetcher)
        if as_fault:
            fault = Fault.NONE if error is None else cache.fault_for(error)
            return parts, int32(count), int32(fault)
        if error is not None:
            cache.drop_failures()
            raise error
        return parts

    shapes, lookups = [Loaded(shapes_of(x)) for x in fetches], list(map(_with_device_rows, fetches))
    if as_fault:
        return jax.pure_callback(read, (shapes, SCALAR, SCALAR), lookups, vmap_method="sequential")
    return jax.pure_callback(read, shapes, lookups, vmap_method="broadcast_all")


def _with_device_rows(fetch: Fetch) -> Lookup:
    """A callback must not run JAX itself, so what it needs of the device is computed before."""
    devices = from_device(fetch)

    def computed(owner: Any, lookup: Lookup) -> Lookup:
        rows = owner.upstream.assemble(lookup.inner, lookup.needed.ndim)
        return dataclasses.replace(lookup, inner=Computed(jax.lax.stop_gradient(rows)))

    return with_parts(fetch.lookup, devices, [computed(*each) for each in devices])
