"""The protocol that every indexed operator follows.

Fetching has two phases. `locate` is index arithmetic alone: it turns positions into a *plan*, a
pytree of small arrays, and touches neither rows nor users' functions. `assemble` carries a plan
out: sources read their rows, and the operators above compute on them. Both work on any number
of leading axes at once, so a batch, or a thousand batches, costs one call of each.
"""

import abc
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxflow.data._arguments import MAX_COUNT
from jaxflow.data._pytree import pytree, static
from jaxflow.data._spec import Element, Spec
from jaxflow.data.indexed.segments import BoundariesLost, BoundariesUnknown, Segments
from jaxflow.data.indexed.wide import u64

MAX_DEPTH = 200
MAX_OPERATORS = 4096

Plan = Any


class History(enum.Flag):
    """What happened upstream that makes some later verb ambiguous or leaky."""

    NONE = 0
    SHUFFLED = enum.auto()
    REPEATED = enum.auto()
    OVERLAPS = enum.auto()  # windows share rows
    LENDS = enum.auto()  # some rows are look-back from another part
    VARIES = enum.auto()  # another epoch gives other elements, or another order
    RESHUFFLES = enum.auto()  # ... because of a shuffle that no endless repeat has absorbed
    CUTS_SHUFFLE = enum.auto()  # take or skip chose from such a shuffle
    ON_HOST = enum.auto()  # some rows are read or computed by Python
    UNDECODED = enum.auto()  # the elements are not arrays yet


class Outline(NamedTuple):
    """All that is known of an operator's output without reading it.

    Endless data has a `size` too: how far its positions can be counted exactly. Treating that as
    a length lets every operator derive it, and none can wrap around.
    """

    size: int
    spec: Spec
    endless: bool = False
    history: History = History.NONE
    depth: int = 1
    operators: int = 1


class Outlined(Protocol):
    """An indexed operator, or a stream."""

    @property
    def outline(self) -> Outline: ...


def derive(
    verb: str,
    inputs: Sequence[Outlined],
    *,
    size: int | None = None,
    spec: Spec | None = None,
    endless: bool | None = None,
    gains: History = History.NONE,
    loses: History = History.NONE,
) -> Outline:
    """The outline of an operator over `inputs`; what is not given is as in the first."""
    first = inputs[0].outline
    for each in inputs if spec is not None or len(inputs) > 1 else ():
        require_decoded(verb, each.outline)
    size = first.size if size is None else size
    endless = first.endless if endless is None else endless
    if size > MAX_COUNT and not endless:
        raise ValueError(
            f"{verb}: the result would have {size:,} elements, and the limit is 2**63-1. "
            "For data that never runs out, use repeat() with no count."
        )
    if endless and size <= 0:
        raise ValueError(
            f"{verb}: this reaches past element {first.size:,}, which is as far as this endless "
            f"dataset can count. {ENDLESS_REMEDY}"
        )
    depth = 1 + max(x.outline.depth for x in inputs)
    operators = 1 + sum(x.outline.operators for x in inputs)
    if depth > MAX_DEPTH or operators > MAX_OPERATORS:
        raise ValueError(
            f"{verb}: the pipeline would have {operators} operators, {depth} deep; the limits are "
            f"{MAX_OPERATORS} and {MAX_DEPTH}. Merge maps into one function, and give many series "
            "to from_segments in one list."
        )
    history = gains
    for operator in inputs:
        history |= operator.outline.history & ~loses
    spec = first.spec if spec is None else spec
    return Outline(min(size, MAX_COUNT), spec, endless, history, depth, operators)


def require_decoded(verb: str, outline: Outline) -> None:
    if History.UNDECODED in outline.history:
        raise TypeError(
            f"{verb}: the source's elements hold text, bytes or other objects that are not arrays. "
            "Turn them into numbers with host_map first."
        )


ENDLESS_REMEDY = (
    "Positions stop at 2**63-1, and the int32 counter of enumerate at 2**31: "
    "enumerate later in the pipeline, or turn on jax_enable_x64."
)


@dataclasses.dataclass(frozen=True)
class Request:
    """Which elements to fetch, and in which epoch; both are uint64 arrays of one shape.

    With `run`, each index stands for that many elements, `stride` apart, along a new last axis.
    Operators that keep neighbours together pass a run on whole, so that the source can read it
    as one slice. `in_one_segment` promises that no run crosses a boundary.
    """

    index: jax.Array
    epoch: jax.Array
    run: int | None = None
    stride: int = 1
    in_one_segment: bool = False

    def each(self) -> "Request":
        """The same request with an index for every element."""
        if self.run is None:
            return self
        steps = jax.lax.broadcasted_iota(jnp.uint64, (*self.index.shape, self.run), self.index.ndim)
        index = self.index[..., None] + steps * u64(self.stride)
        return Request(index, jnp.broadcast_to(self.epoch[..., None], index.shape))

    def unbroken(self) -> "Request":
        """The same request with no run that could cross a boundary."""
        return self if self.in_one_segment else self.each()

    def at(self, index: jax.Array, **changes: Any) -> "Request":
        return dataclasses.replace(self, index=index, **changes)


@pytree
class Lookup:
    """The part of a plan that the host carries out."""

    index: jax.Array
    """As words."""
    needed: jax.Array
    inner: Plan
    owner: Any = static()
    run: int | None = static()


def is_lookup(plan: Plan) -> bool:
    return isinstance(plan, Lookup)


def only_where(wanted: jax.Array, plan: Plan) -> Plan:
    """Spares the host the rows that would be discarded. `wanted` covers the plan's leading axes."""

    def narrowed(part: Any) -> Any:
        if not isinstance(part, Lookup):
            return part
        needed = part.needed & jnp.expand_dims(wanted, range(wanted.ndim, part.needed.ndim))
        return dataclasses.replace(part, needed=needed, inner=only_where(wanted, part.inner))

    return jax.tree.map(narrowed, plan, is_leaf=is_lookup)


@pytree
class Operator(abc.ABC):
    outline: Outline = static()

    @property
    def size(self) -> int:
        return self.outline.size

    @property
    def sharding(self) -> jax.NamedSharding | None:
        """How elements are laid out over a mesh, if they are."""
        return None

    @abc.abstractmethod
    def locate(self, request: Request) -> Plan:
        """Plans a fetch. Runs under `wide.arithmetic`, and never on an empty operator."""

    @abc.abstractmethod
    def assemble(self, plan: Plan, axes: int) -> Element:
        """The planned elements, stacked along `axes` leading axes (a run counts as one)."""

    @abc.abstractmethod
    def segments(self) -> Segments:
        """The boundaries that windows must respect; raises `BoundariesUnknown` without them."""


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

    def segments_lost_by(self, verb: str) -> Segments:
        """`segments` for an operator that reorders or regroups its input."""
        if not self.upstream.segments().is_plain:
            raise lost_by(verb)
        return Segments.of([self.size])


def inputs_of(operator: Operator) -> list[Operator]:
    fields = [getattr(operator, name, ()) for name in ("upstream", "inputs")]
    parts = jax.tree.leaves(fields, is_leaf=lambda x: isinstance(x, Operator))
    return [part for part in parts if isinstance(part, Operator)]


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
