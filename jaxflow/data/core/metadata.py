"""What is known of a pipeline without reading it, and how each verb changes that."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.interleaving import Cycles
from jaxflow.data.core.placing import shares_in
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Spec

UNDECODED = Spec.of(np.zeros(0, np.uint8))
"""Stands in for the spec of records that are not yet numbers."""
MAX_DEPTH = 200
MAX_OPERATORS = 4096
ENDLESS_REMEDY = (
    "Positions stop at 2**63-1, and the int32 counter of enumerate at 2**31: "
    "enumerate later in the pipeline, or turn on jax_enable_x64."
)


class Lineage(enum.Flag):
    """What happened upstream that makes some later verb ambiguous or leaky."""

    NONE = 0
    SHUFFLED = enum.auto()
    REORDERED = enum.auto()  # by a shuffle, a split with a key, or select
    REPEATED = enum.auto()
    OVERLAPS = enum.auto()  # windows share rows
    OVERLAPS_IN_ONE_PASS = enum.auto()  # ... and they do not repeat
    LENDS = enum.auto()  # some rows are look-back from another part
    VARIES = enum.auto()  # another epoch gives other elements, or another order
    RESHUFFLES = enum.auto()  # ... because of a shuffle that no endless repeat has absorbed
    PICKS_FROM_SHUFFLE = enum.auto()  # elements were picked by their position in such a shuffle
    TIMES_REPEAT = enum.auto()  # a table that may hold several series, with no group to say so
    ON_HOST = enum.auto()  # some rows are read or computed by Python
    ONE_BY_ONE = enum.auto()  # ... and not from mapped files, so each one read may be costly
    UNDECODED = enum.auto()  # the elements are not arrays yet
    DOCUMENTS = enum.auto()  # ... but come from flat arrays and offsets


class Mark(enum.IntEnum):
    """Whether an array of an element tells where the element stands in a shuffle."""

    NONE = 0
    POSITION = 1
    POSITION_IN_EPOCH = 2  # a repeat has followed


class Shard(NamedTuple):
    """Every `count`-th element from `index`, modulo 2**64."""

    count: int = 1  # type: ignore[assignment]
    index: int = 0  # type: ignore[assignment]

    def then(self, inner: "Shard") -> "Shard":
        count, index = self.count * inner.count, inner.index * self.count + self.index
        return Shard(count % 2**64, index % 2**64)


class Metadata(NamedTuple):
    """All that is known of an operator's output without reading it.

    Endless data has a `size` too: how far its positions can be counted exactly. Treating that as
    a length lets every operator derive it, and none can wrap around.
    """

    size: int
    spec: Spec
    endless: bool = False
    lineage: Lineage = Lineage.NONE
    depth: int = 1
    operators: int = 1
    marks: tuple[Mark, ...] = ()
    """One for each array, or none if no array has one."""
    cycles: Cycles = ()
    shard: Shard = Shard()
    """All the shards taken upstream, as one."""

    @property
    def leaf_marks(self) -> tuple[Mark, ...]:
        return self.marks or (Mark.NONE,) * len(self.spec.leaves)


@pytree
class Node:
    """An indexed operator, or a stream."""

    meta: Metadata = static()
    passes_elements = False
    """Whether it hands on its inputs' elements as they are, and only picks or joins them."""
    moves_rows = True
    """False if each element is made from the one at the same position of its only input."""
    zips_inputs = False
    """Whether its inputs' elements stand side by side, so that all keep in step."""

    @property
    def size(self) -> int:
        return self.meta.size

    @property
    def sharding(self) -> jax.NamedSharding | None:
        """How elements are laid out over a mesh, if they are."""
        return None

    @functools.cached_property
    def devices(self) -> jax.NamedSharding | None:
        """Where it runs, if that is on a mesh: as it is distributed, or as a source is split."""
        return self.sharding or next((each.layout for each in shares_in(self)), None)

    def with_inputs(self, inputs: tuple[Any, ...]) -> Self:
        changes: Any = {"upstream": inputs[0]} if hasattr(self, "upstream") else {"inputs": inputs}
        return dataclasses.replace(self, **changes)


N = TypeVar("N", bound=Node)


def inputs_of(node: Node) -> tuple[Any, ...]:
    fields = vars(node)
    return (fields["upstream"],) if "upstream" in fields else fields.get("inputs", ())


def map_inputs(function: Callable[[Any], Node], node: N) -> N:
    inputs = tuple(map(function, inputs_of(node)))
    return node.with_inputs(inputs) if any(map(operator.is_not, inputs, inputs_of(node))) else node


def nodes_of(node: Node) -> list[Any]:
    """It and all before it, in the order in which their plans come."""
    return [node, *(each for upstream in inputs_of(node) for each in nodes_of(upstream))]


def derive(
    verb: str,
    inputs: Sequence[Node],
    *,
    size: int | None = None,
    spec: Spec | None = None,
    endless: bool | None = None,
    gains: Lineage = Lineage.NONE,
    loses: Lineage = Lineage.NONE,
    marks: Any = None,
    cycles: Cycles | None = None,
    shard: Shard | None = None,
    computes: bool = True,
) -> Metadata:
    """The metadata of an operator over `inputs`; what is not given comes from those.

    `marks` is a pytree of them. Without it, each array of a new `spec` counts as computed from all
    of the old. `shard` is one that this operator takes. If it `computes` a new `spec`, it needs
    arrays.
    """
    first = inputs[0].meta
    for each in inputs if spec is not None and computes else ():
        require_decoded(verb, each.meta)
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
    depth = 1 + max(x.meta.depth for x in inputs)
    operators = 1 + sum(x.meta.operators for x in inputs)
    if depth > MAX_DEPTH or operators > MAX_OPERATORS:
        raise ValueError(
            f"{verb}: the pipeline would have {operators} operators, {depth} deep; the limits are "
            f"{MAX_OPERATORS} and {MAX_DEPTH}. Merge maps into one function, and give many series "
            "to from_segments in one list."
        )
    lineage = gains
    for each in inputs:
        lineage |= each.meta.lineage & ~loses
    metas = [each.meta for each in inputs]
    if marks is None and spec is None:
        marks = list(map(max, zip(*(x.leaf_marks for x in metas), strict=True)))
    elif marks is None and spec is not None:
        marks = [max(mark for x in metas for mark in x.leaf_marks)] * len(spec.leaves)
    marks = tuple(jax.tree.leaves(marks))
    if cycles is None:
        cycles = tuple(dict.fromkeys(cycle for x in metas for cycle in x.cycles))
    shards = [*dict.fromkeys(x.shard for x in metas), shard or Shard()]
    return Metadata(
        min(size, MAX_COUNT),
        first.spec if spec is None else spec,
        endless,
        lineage,
        depth,
        operators,
        marks if any(marks) else (),
        cycles,
        functools.reduce(Shard.then, shards),
    )


def require_decoded(verb: str, meta: Metadata) -> None:
    if Lineage.DOCUMENTS in meta.lineage:
        raise TypeError(
            f"{verb}: the elements are documents of any length. Call pack or pad first, or give "
            "them to host_map."
        )
    if Lineage.UNDECODED in meta.lineage:
        raise TypeError(
            f"{verb}: the elements hold text, bytes or other objects, or arrays of several shapes. "
            "Convert them with host_map first. Return arrays or numbers from it, of one shape; for "
            "documents of tokens, call pack or pad."
        )
