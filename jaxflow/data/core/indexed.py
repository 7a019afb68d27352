"""The protocol that every indexed operator follows.

Fetching has two phases. `locate` is index arithmetic alone: it turns positions into a *plan*, a
pytree of small arrays, and touches neither rows nor users' functions. `assemble` carries a plan
out: sources read their rows, and the operators above compute on them. Both work on any number
of leading axes at once, so a batch, or a thousand batches, costs one call of each.

`locate` runs in NumPy too, so that Python can plan a read without waiting for the device.
"""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.data.core import hashing, wide
from jaxflow.data.core.identity import Identity
from jaxflow.data.core.metadata import Node, inputs_of
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import BoundariesLost, BoundariesUnknown, Segments
from jaxflow.data.core.spec import Element
from jaxflow.data.core.wide import u64

Plan = Any


class Padding(NamedTuple):
    """The places of a run that are real, as int32. The others repeat the nearest real element."""

    first: Any
    last: Any

    def steps(self, places: Any) -> Any:
        """How many elements after the first real one each place reads."""
        first, last = (bound[..., None].astype(places.dtype) for bound in self)
        xp = wide.namespace(first)
        return xp.maximum(xp.minimum(places, last), first) - first

    def mask(self, run: int) -> jax.Array:
        places = jax.lax.broadcasted_iota(np.int32, (*self.first.shape, run), self.first.ndim)
        return (places >= self.first[..., None]) & (places <= self.last[..., None])


@dataclasses.dataclass(frozen=True)
class Request:
    """Which elements to fetch, and in which epoch; both are uint64 arrays of one shape.

    With `run`, each index stands for that many elements, `stride` apart, along a new last axis.
    Operators that keep neighbours together pass a run on whole, so that the source can read it
    as one slice. `in_one_segment` promises that no run crosses a boundary. With `padding`, the
    index is that of the run's first real element.
    """

    index: Any
    epoch: Any
    run: int | None = None
    stride: int = 1
    in_one_segment: bool = False
    padding: Padding | None = None

    @property
    def xp(self) -> Any:
        return wide.namespace(self.index)

    def each(self) -> "Request":
        """The same request with an index for every element."""
        if self.run is None:
            return self
        index = self.of_run(self.xp.arange(self.run, dtype=np.int64))
        return Request(index, self.xp.broadcast_to(self.epoch[..., None], index.shape))

    def of_run(self, places: Any) -> Any:
        """The indices at those places of each run, along a new last axis."""
        steps = places.reshape(*[1] * self.index.ndim, -1)
        if self.padding is not None:
            steps = self.padding.steps(steps)
        return self.index[..., None] + steps.astype(u64) * u64(self.stride)

    def within(self, size: int) -> "Request":
        """For a source of that size, with runs only where they are plain slices of it."""
        is_slice = self.stride == 1 and (self.run or 1) <= size and self.padding is None
        request = self if is_slice else self.each()
        # Operators that choose between inputs ask all of them, so discarded indices can be stray.
        return request.at(self.xp.minimum(request.index, u64(size - (request.run or 1))))

    def unbroken(self) -> "Request":
        """The same request with no run that could cross a boundary."""
        return self if self.in_one_segment else self.each()

    def at(self, index: jax.Array, **changes: Any) -> "Request":
        return dataclasses.replace(self, index=index, **changes)


@pytree
class Lookup:
    """The part of a plan that the host carries out."""

    index: Any
    """As words."""
    identity: Any
    """Likewise. It differs for each index and epoch, and counts up along a run."""
    needed: Any
    inner: Plan
    run: int | None = static()

    @classmethod
    def of(cls, request: Request, inner: Plan = None) -> "Lookup":
        identity = wide.pack(request.index + request.epoch * u64(hashing.GOLDEN))
        needed = request.xp.ones_like(request.index, bool)
        return cls(wide.pack(request.index), identity, needed, inner, request.run)


def is_lookup(plan: Plan) -> bool:
    return isinstance(plan, Lookup)


def only_where(wanted: Any, plan: Plan) -> Plan:
    """Spares the host the rows that would be discarded. `wanted` covers the plan's leading axes."""

    def narrowed(part: Any) -> Any:
        if not isinstance(part, Lookup):
            return part
        needed = part.needed & wanted[(..., *[None] * (part.needed.ndim - wanted.ndim))]
        return dataclasses.replace(part, needed=needed, inner=only_where(wanted, part.inner))

    return jax.tree.map(narrowed, plan, is_leaf=is_lookup)


@pytree
class Operator(Node, abc.ABC):
    varying = None  # type: tuple[str, ...] | None
    """The fields that `locate` can take as traced values, like its sizes. None if it can take none.

    Inputs of a `concatenate` or `mix` that differ only in those are planned as one.
    """

    @abc.abstractmethod
    def locate(self, request: Request) -> Plan:
        """Plans a fetch. Runs under `wide.arithmetic`, and never on an empty operator."""

    @abc.abstractmethod
    def assemble(self, plan: Plan, axes: int) -> Element:
        """The planned elements, stacked along `axes` leading axes (a run counts as one)."""

    @abc.abstractmethod
    def segments(self) -> Segments:
        """The boundaries that windows must respect; raises `BoundariesUnknown` without them."""

    def reached(self, count: int) -> list[int]:
        """How far into each input its first `count` elements may lie."""
        return [each.size * (count > 0) for each in inputs_of(self)]


@pytree
class Source(Operator):
    """An operator with no input, whose rows are one series."""

    identity: Identity = static(default_factory=Identity, kw_only=True)

    @property
    def reads_in_numpy(self) -> bool:
        """Whether it assembles a NumPy plan with nothing compiled."""
        return True

    def segments(self) -> Segments:
        return Segments.of([self.size])

    def fingerprint(self) -> str | None:
        """The digest of its sampled rows, if it has rows and they can be read now."""
        return None


@pytree
class Unary(Operator):
    """An operator with one input, which by default it passes through."""

    upstream: Operator

    def locate(self, request: Request) -> Plan:
        return self.upstream.locate(request)

    def assemble(self, plan: Plan, axes: int) -> Element:
        return self.upstream.assemble(plan, axes)

    def segments(self) -> Segments:
        return self.upstream.segments()

    def reached(self, count: int) -> list[int]:
        return super().reached(count) if self.moves_rows else [count]

    def segments_lost_by(self, verb: str) -> Segments:
        """`segments` for an operator that reorders or regroups its input."""
        if not self.upstream.segments().is_plain:
            raise lost_by(verb)
        return Segments.of([self.size])


@pytree
class Reordering(Unary):
    """Index arithmetic alone. Its plan is that of its input."""

    passes_elements = True


def lost_by(verb: str) -> BoundariesLost:
    return BoundariesLost(
        f"{verb} has lost the segment boundaries or look-back rows of its input, so neighbouring "
        f"elements may come from different series. Move this step before {verb}."
    )


def segments_for(verb: str, operator: Operator) -> Segments:
    """The operator's segments, with the verb that needs them named in any error."""
    try:
        return operator.segments() if operator.size else Segments.of([0])
    except BoundariesUnknown as error:
        raise type(error)(f"{verb}: {error}") from None


def rows_at(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], tree)
