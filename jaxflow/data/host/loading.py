"""Indexed data on the host, and the reading of the rows that a plan needs.

The plan of a host operator is a `Lookup`. Loading replaces it by its rows, so that assembling then
calls nothing. Python loads a plan before it hands that to the device. A trace uses `callbacks`.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._programs.compiling import bounded_jit, per_structure
from jaxflow.data.core import planning, sampling
from jaxflow.data.core.budget import MAX_BLOCK
from jaxflow.data.core.indexed import (
    Lookup,
    Operator,
    Plan,
    Request,
    Source,
    Unary,
    is_lookup,
    only_where,
    rows_at,
)
from jaxflow.data.core.metadata import Lineage, inputs_of, map_inputs, nodes_of, require_decoded
from jaxflow.data.core.placing import no_mesh, on_one_device
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.handles.fingerprints import SampledSource
from jaxflow.data.host.fetching import Fetch, Fetcher, numbers, planned, without_runs
from jaxflow.data.host.loader import Loader, cache_of
from jaxflow.data.host.nodes import RecordOperator, steps_of
from jaxflow.data.host.steps import Given, Records, Step
from jaxflow.errors import ReadError


@pytree
class Loaded:
    """In place of a lookup, its rows."""

    rows: Element


class HostOperator(RecordOperator):
    """An operator whose elements come from its `records`."""

    def assemble(self, plan: Plan, axes: int) -> Element:
        require_decoded("reading", self.meta)
        self.meta.spec.require_representable()
        if isinstance(plan, Loaded):
            return plan.rows
        assert self.step is None, "only a `detached` one, whose shapes are wanted, is not loaded"
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes_of(Fetch(self, plan)))


def shapes_of(fetch: Fetch) -> Element:
    owner, lookup = fetch
    run = () if lookup.run is None else (lookup.run,)
    return owner.meta.spec.tree(*lookup.needed.shape, *run)


@pytree
class HostSource(HostOperator, SampledSource):
    step: Any = static()

    def locate(self, request: Request) -> Plan:
        return Lookup.of(request.within(self.size))

    def records(self, plan: Plan) -> Records:
        return Records(indices := numbers(plan.index), indices)

    def fingerprint(self) -> str | None:
        digests = self.digests()
        return None if digests is None else digests.plain

    def digests(self, reread: bool = False) -> sampling.Digests | None:
        step = self.step
        if reread or not step.is_sampled:
            rows = sampling.sampled_rows(self.meta)
            items = step.evaluate(Records(rows, rows))
            step.digests, step.is_sampled = None, True
            if ReadError not in map(type, items):
                step.digests = sampling.digests_of_items(items, sampling.paths_of(items[:1]))
        return step.digests


# Arrays from the device, as records


class _FromDevice(Given):
    is_free = True


FROM_DEVICE = _FromDevice("the input of host_map")


@pytree
class Computed:
    """In place of the plan of a `FromDevice`'s input, that input's elements."""

    rows: Element


@pytree
class FromDevice(HostOperator, Unary):
    """Arrays as records, for a `host_map` that follows."""

    moves_rows, decoder = False, FROM_DEVICE

    def locate(self, request: Request) -> Plan:
        return Lookup.of(request := request.each(), self.upstream.locate(request))

    def records(self, plan: Plan) -> Records:
        indices = numbers(plan.index)
        if isinstance(plan.inner, Computed):
            values = unstacked(plan.inner.rows)
        elif isinstance(self.upstream, Source) and self.upstream.reads_in_numpy:
            values = unstacked(self.upstream.assemble(plan.inner, 1))
        else:
            values = self._computed(plan.inner, len(indices))
        return Records(values, indices)

    def _computed(self, plans: Plan, count: int) -> list[Any]:
        """One that cannot be read is an error in its place, since a `host_map` may mask that."""
        device, values = on_one_device(detached(self.upstream)), list[Any]()
        capacity = _capacity(device)
        if count <= MAX_BLOCK:  # Only a few sizes, so that few programs are compiled.
            capacity = min(capacity, 1 if count == 1 else MAX_BLOCK)
        loading = PlanLoading(self.upstream)
        with Loader(cache_of(self.upstream)) as loader, no_mesh():
            while (start := len(values)) < count:
                part = rows_at(plans, np.minimum(np.arange(start, start + capacity), count - 1))
                wanted = min(count - start, capacity)
                part, good, error = loading.load(part, wanted, loader)
                values += unstacked(jax.device_get(_assembled(device, part)))[:good]
                if error is not None:
                    values.append(error)
        return values


@bounded_jit()
def _assembled(operator: Operator, plans: Plan) -> Element:
    return operator.assemble(plans, 1)


@per_structure
def _capacity(operator: Operator) -> int:
    return planning.capacity(operator, 256)


def unstacked(block: Element) -> list[Any]:
    leaves, structure = jax.tree.flatten(jax.tree.map(np.array, block))
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]


def detached(operator: Any) -> Any:
    """What is left for the device to do. No source or function is in it, so no cache holds one."""
    if isinstance(operator, HostOperator):
        return HostSource(operator.meta, None)
    return map_inputs(detached, operator) if Lineage.ON_HOST in operator.meta.lineage else operator


# The lookups of a plan


def _owners(operator: Operator) -> list[HostOperator]:
    """Of a plan's outermost lookups, in their order."""
    if isinstance(operator, HostOperator):
        return [operator]
    return [owner for upstream in inputs_of(operator) for owner in _owners(upstream)]


def _is_host_plan(plan: Plan) -> bool:
    return isinstance(plan, Lookup | Loaded)


def fetches_of(operator: Operator, plan: Plan) -> list[Fetch]:
    """The outermost lookups that are not loaded yet."""
    parts = filter(_is_host_plan, jax.tree.leaves(plan, _is_host_plan))
    pairs = zip(_owners(operator), parts, strict=False)
    return [Fetch(owner, part) for owner, part in pairs if isinstance(part, Lookup)]


def _inner(fetch: Fetch) -> list[Fetch]:
    owner, lookup = fetch
    return fetches_of(owner.upstream, lookup.inner) if isinstance(owner, Unary) else []


def _on_its_way(fetch: Fetch) -> Iterator[Fetch]:
    """It, and those whose records it takes as they are."""
    yield fetch
    if not isinstance(fetch.owner, FromDevice):
        for inner in _inner(fetch):
            yield from _on_its_way(inner)


def from_device(fetch: Fetch) -> list[Fetch]:
    """Those on its way whose records the device computes."""
    return [each for each in _on_its_way(fetch) if isinstance(each.owner, FromDevice)]


def innermost(fetches: Sequence[Fetch]) -> list[Fetch]:
    """These, but for any that needs the device to compute on host data: for that, the data."""
    found = []
    for fetch in fetches:
        devices = from_device(fetch)
        found += innermost([inner for each in devices for inner in _inner(each)]) or [fetch]
    return found


def with_parts(plan: Plan, fetches: Sequence[Fetch], parts: Sequence[Plan]) -> Plan:
    """The plan with a part in place of each of these lookups, at whatever depth."""
    by_lookup = {id(fetch.lookup): part for fetch, part in zip(fetches, parts, strict=True)}
    return _replaced(plan, by_lookup)


def _replaced(plan: Plan, by_lookup: dict[int, Plan]) -> Plan:
    def replaced(part: Plan) -> Plan:
        if id(part) in by_lookup:
            return by_lookup[id(part)]
        if isinstance(part, Lookup):
            return dataclasses.replace(part, inner=_replaced(part.inner, by_lookup))
        return part

    return jax.tree.map(replaced, plan, is_leaf=_is_host_plan)


def _grouped_into_views(fetches: Sequence[Fetch]) -> list[dict[int, Fetch]]:
    """Those that ask one step for the same records, place by place, by their numbers."""
    steps = [set(steps_of(fetch.owner)) for fetch in fetches] if fetches[1:] else []
    if sum(map(len, steps)) == len(set().union(*steps)):
        return [{number: fetch} for number, fetch in enumerate(fetches)]
    groups: list[dict[int, Fetch]] = []
    by_request: dict[tuple[Step, Any, bytes], dict[int, Fetch]] = {}
    for number, fetch in enumerate(fetches):
        if fetch.owner.step.reads_arrays:  # Its rows cannot differ, and it has a quicker way.
            groups.append({number: fetch})
            continue
        fetch = Fetch(fetch.owner, without_runs(fetch.lookup))
        needed = fetch.lookup.needed
        requests = [
            (owner.step, needed.shape, needed.tobytes() + lookup.identity.tobytes())
            for owner, lookup in _on_its_way(fetch)
            if owner.step is not None and not owner.step.is_free
        ]
        group = next((by_request[each] for each in requests if each in by_request), {})
        if not group:
            groups.append(group)
        group[number] = fetch
        by_request |= dict.fromkeys(requests, group)
    return groups


class Load(NamedTuple):
    plans: Plan
    count: int  # type: ignore[assignment]
    """How many elements precede the first failure."""
    error: ReadError | None


def read_fetches(
    fetches: Sequence[Fetch], count: int, loader: Loader, fetcher: Fetcher, zeros: bool = True
) -> Load:
    """For the first `count` entries of their first axis. The plans are a `Loaded` for each."""
    parts: list[Any] = [None] * len(fetches)
    first_error = None
    for group in _grouped_into_views(fetches):
        views = [Fetch(owner, _first(count, lookup)) for owner, lookup in group.values()]
        rows, good, error = fetcher.rows(views, loader, zeros)
        if error is not None:
            count, first_error = good, error
        for number, own in zip(group, rows, strict=True):
            parts[number] = Loaded(own)
    return Load(parts, count, first_error)


def _first(count: int, lookup: Lookup) -> Lookup:
    if not lookup.needed.ndim or count >= len(lookup.needed):
        return lookup
    return only_where(np.arange(len(lookup.needed)) < count, lookup)


class PlanLoading:
    """For the plans of one pipeline."""

    def __init__(self, operator: Operator) -> None:
        self._operator, self._owners = operator, _owners(operator)
        steps = [owner.step for owner in self._owners]
        reads_rows_again = Lineage.OVERLAPS in operator.meta.lineage or len(set(steps)) < len(steps)
        self._fetcher = Fetcher(remembers=reads_rows_again)
        self._is_nested = _has_views_through_device(operator)

    def __reduce__(self) -> Any:
        return PlanLoading, (self._operator,)

    def load(self, plans: Plan, count: int, loader: Loader, zeros: bool = True) -> Load:
        """Reads for the first `count` elements."""
        if self._is_nested:
            return self._load_from_within(plans, count, loader)
        # Each `FromDevice` then loads its own input, a few elements at a time. Every `next` comes
        # here, so the plan is walked once, and not by `fetches_of` and again by `with_parts`.
        parts, structure = jax.tree.flatten(plans, _is_host_plan)
        places = [place for place, part in enumerate(parts) if _is_host_plan(part)]
        pairs = zip(self._owners, places, strict=False)
        pending = {place: Fetch(x, parts[place]) for x, place in pairs if is_lookup(parts[place])}
        loaded, count, error = read_fetches(
            list(pending.values()), count, loader, self._fetcher, zeros
        )
        for place, part in zip(pending, loaded, strict=True):
            parts[place] = part
        return Load(jax.tree.unflatten(structure, parts), count, error)

    def _load_from_within(self, plans: Plan, count: int, loader: Loader) -> Load:
        first_error = None
        while fetches := innermost(fetches_of(self._operator, plans)):
            parts, count, error = read_fetches(fetches, count, loader, self._fetcher)
            plans, first_error = with_parts(plans, fetches, parts), error or first_error
        return Load(plans, count, first_error)


def _has_views_through_device(operator: Operator) -> bool:
    """Whether a step is read for a `FromDevice`, and also for something else."""
    devices = [node for node in nodes_of(operator) if isinstance(node, FromDevice)]
    if not any(map(steps_of, devices)):
        return False
    steps = steps_of(operator)
    return any(
        steps.count(step) > own.count(step)
        for own in map(steps_of, devices)
        for step in own
        if not (step.is_free or step.reads_arrays)
    )


def loaded_type(operator: Operator) -> tuple[Spec, int]:
    """One element's plan with its rows loaded, and how many records those are."""
    bare = detached(operator)
    fetches = fetches_of(bare, plan := planning.plan_type(bare))
    records = sum(math.prod(x.lookup.needed.shape) * (x.lookup.run or 1) for x in fetches)
    return Spec.of(with_parts(plan, fetches, [Loaded(shapes_of(x)) for x in fetches])), records


def passing_bytes(operator: Operator) -> int:
    """For one element, the arrays that pass between host and device before it is made."""
    if not operator.size or not any(isinstance(x, FromDevice) for x in nodes_of(operator)):
        return 0
    nbytes, pending = 0, fetches_of(operator, planned(operator, 0, 1))
    while pending:
        fetch = pending.pop()
        pending += (inner := _inner(fetch))
        if isinstance(fetch.owner, FromDevice):
            nbytes += Spec.of([shapes_of(each) for each in (fetch, *inner)]).nbytes
    return nbytes
