"""Indexed operators whose rows come from the host.

Their plan is a `Lookup`. Assembling one calls back to the host. A reader that works ahead
replaces it by the `Loaded` rows first, and assembling then calls nothing.
"""

import abc
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._programs.compiling import bounded_jit
from jaxflow._programs.fingerprint import Pinned
from jaxflow._tracing import AnyFunction
from jaxflow.data.core import wide
from jaxflow.data.core.outline import History, Outline, derive, require_decoded
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.wide import u64
from jaxflow.data.host import elements, readers
from jaxflow.data.indexed import blocks
from jaxflow.data.indexed.base import (
    Lookup,
    Operator,
    Plan,
    Request,
    Source,
    Unary,
    inputs_of,
    only_reorders,
)

UNDECODED = Spec.of(np.zeros(0, np.uint8))
"""Stands in for the spec of records that are not yet numbers."""


@pytree
class Loaded:
    rows: Element


@pytree
class Computed:
    """Stands for the plan of a host_map's input, once that has been assembled."""

    elements: Element


class OnHost(abc.ABC):
    outline: Outline

    @property
    @abc.abstractmethod
    def owner(self) -> Any:
        """What this operator's lookups name it by."""

    @abc.abstractmethod
    def from_device(self, lookup: Lookup) -> Element:
        """What the host needs from the device besides the indices."""

    @abc.abstractmethod
    def rows(self, indices: Any, run: int, inputs: Element) -> list[Any]:
        """For each leaf, an array of shape `(len(indices), run, ...)`."""

    def fetch(self, run: int | None, words: Any, needed: Any, inputs: Element) -> Element:
        """Runs on the host, over any leading axes. What is not needed is not read, and is zero."""
        spec, words, needed = self.outline.spec, np.asarray(words), np.asarray(needed)
        wanted = words[needed].astype(np.int64)
        inputs = jax.tree.map(lambda x: np.asarray(x)[needed], inputs)
        if not len(wanted):
            columns = elements.blank(spec, needed.size, run or 1)
        else:
            columns = self.rows(wanted[:, 0] << 32 | wanted[:, 1], run or 1, inputs)
        if 0 < len(wanted) < needed.size:
            some, columns = columns, elements.blank(spec, needed.size, run or 1)
            for whole, part in zip(columns, some, strict=True):
                whole[needed.ravel()] = part
        leading = (*needed.shape, *[run] * (run is not None))
        return jax.tree.unflatten(
            spec.structure, [x.reshape(leading + x.shape[2:]) for x in columns]
        )

    def assemble(self, plan: Plan, axes: int) -> Element:
        require_decoded("reading", self.outline)
        self.outline.spec.require_representable()
        if isinstance(plan, Loaded):
            return plan.rows
        fetch = functools.partial(self.without_arrays().fetch, plan.run)
        inputs = jax.lax.stop_gradient(self.from_device(plan))
        return jax.pure_callback(
            fetch, self.shapes(plan), plan.index, plan.needed, inputs, vmap_method="broadcast_all"
        )

    def shapes(self, lookup: Lookup) -> Element:
        run = () if lookup.run is None else (lookup.run,)
        return self.outline.spec.tree(*lookup.needed.shape, *run)

    def without_arrays(self) -> "OnHost":
        """A callback must not keep traced arrays."""
        return self


def owners_in(operator: Operator) -> dict[Any, OnHost]:
    found: dict[Any, OnHost] = {}
    pending = [operator]
    while pending:
        if isinstance(each := pending.pop(), OnHost):
            found[each.owner] = each
        pending += inputs_of(each)
    return found


@pytree
class HostRows(OnHost, Source):
    reader: readers.Reader = static()

    @property
    def owner(self) -> Any:
        return self.reader

    def locate(self, request: Request) -> Plan:
        if request.run is None or request.stride > 1 or request.run > self.size:
            request = request.each()
        start = jnp.minimum(request.index, u64(self.size - (request.run or 1)))
        return Lookup(wide.pack(start), jnp.ones_like(start, bool), None, self.owner, request.run)

    def from_device(self, lookup: Lookup) -> Element:
        return None

    def rows(self, indices: Any, run: int, inputs: Element) -> list[Any]:
        return self.reader.read(indices, run, self.outline.spec)


@pytree
class HostMap(OnHost, Unary):
    """A Python function of elements that compiled code makes."""

    function: Pinned = static()
    threads: int = static()
    token: object = static()

    @property
    def owner(self) -> Any:
        return self.token

    def locate(self, request: Request) -> Plan:
        each = request.each()
        needed = jnp.ones_like(each.index, bool)
        return Lookup(wide.pack(each.index), needed, self.upstream.locate(each), self.owner, None)

    def from_device(self, lookup: Lookup) -> Element:
        if isinstance(lookup.inner, Computed):
            return lookup.inner.elements
        return _assembled(self.upstream, lookup.inner, lookup.needed.ndim)

    def rows(self, indices: Any, run: int, inputs: Element) -> list[Any]:
        columns = mapped(
            self.function.value, inputs, indices.tolist(), self.threads, self.outline.spec
        )
        return [column[:, None] for column in columns]

    def without_arrays(self) -> OnHost:
        return dataclasses.replace(self, upstream=None)  # type: ignore[arg-type]


@bounded_jit(2)
def _assembled(operator: Operator, plan: Plan, axes: int) -> Element:
    return operator.assemble(plan, axes)


_first_plan = bounded_jit()(blocks.plan_from)


def mapped(
    f: AnyFunction, block: Element, numbers: list[int], threads: int, spec: Spec
) -> list[Any]:
    leaves, structure = jax.tree.flatten(block)
    items = [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]
    return elements.stacked(readers.decoded(f, items, numbers, threads), numbers, spec, "host_map")


def described(first: Any, history: History = History.NONE) -> tuple[Spec, History]:
    """The spec and history of host data whose first item is this."""
    spec, history = elements.spec_of(first), history & ~History.UNDECODED | History.ON_HOST
    return (UNDECODED, history | History.UNDECODED) if spec is None else (spec, history)


def result_spec(f: AnyFunction, first: Element) -> Spec:
    (result,) = readers.decoded(f, [jax.tree.map(np.array, first)], [0], 1)
    if (spec := elements.spec_of(result)) is None:
        raise TypeError(f"host_map: f returned {result!r:.100}. Return arrays or numbers.")
    return spec


def require_an_element(verb: str, size: int) -> None:
    if not size:
        raise ValueError(f"{verb}: there is no first element to take shapes from. Pass some data.")


def host_map(upstream: Operator, f: AnyFunction, threads: int, first: AnyFunction) -> Operator:
    """`first(operator)` reads an operator's first element."""
    require_an_element("host_map", upstream.size)
    chain: list[Unary] = []
    source = upstream
    while only_reorders(source):
        chain.append(source)
        source = source.upstream
    if not isinstance(source, HostRows):
        spec = result_spec(f, first(upstream))
        outline = derive("host_map", [upstream], spec=spec, gains=History.ON_HOST)
        return HostMap(outline, upstream, Pinned(f), threads, object())
    # With only index arithmetic in between, `f` can have the source's own Python objects.
    reader = readers.Decoded(source.reader, f, threads)
    words = np.asarray(_first_plan(upstream, wide.zero()).index)
    (item,) = reader.items([wide.int_of(words)])

    def retyped(operator: Operator, **changes: Any) -> Any:
        spec, history = described(item, operator.outline.history)
        outline = operator.outline._replace(spec=spec, history=history)
        return dataclasses.replace(operator, outline=outline, **changes)

    result = retyped(source, reader=reader)
    for link in reversed(chain):
        result = retyped(link, upstream=result)
    return result
