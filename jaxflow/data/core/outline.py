"""What is known of a pipeline without reading it, and how each verb changes that."""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.interleaving import Cycles
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Spec

MAX_DEPTH = 200
MAX_OPERATORS = 4096
ENDLESS_REMEDY = (
    "Positions stop at 2**63-1, and the int32 counter of enumerate at 2**31: "
    "enumerate later in the pipeline, or turn on jax_enable_x64."
)


class History(enum.Flag):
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
    UNDECODED = enum.auto()  # the elements are not arrays yet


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

    outline: Outline = static()

    @property
    def size(self) -> int:
        return self.outline.size

    @property
    def sharding(self) -> jax.NamedSharding | None:
        """How elements are laid out over a mesh, if they are."""
        return None


def derive(
    verb: str,
    inputs: Sequence[Node],
    *,
    size: int | None = None,
    spec: Spec | None = None,
    endless: bool | None = None,
    gains: History = History.NONE,
    loses: History = History.NONE,
    marks: Any = None,
    cycles: Cycles | None = None,
    shard: Shard | None = None,
) -> Outline:
    """The outline of an operator over `inputs`; what is not given comes from those.

    `marks` is a pytree of them. Without it, each array of a new `spec` counts as computed from all
    of the old. `shard` is one that this operator takes.
    """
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
    outlines = [each.outline for each in inputs]
    if marks is None and spec is None:
        marks = list(map(max, zip(*(x.leaf_marks for x in outlines), strict=True)))
    elif marks is None and spec is not None:
        marks = [max(mark for x in outlines for mark in x.leaf_marks)] * len(spec.leaves)
    marks = tuple(jax.tree.leaves(marks))
    if cycles is None:
        cycles = tuple(dict.fromkeys(cycle for x in outlines for cycle in x.cycles))
    shards = [*dict.fromkeys(x.shard for x in outlines), shard or Shard()]
    return Outline(
        min(size, MAX_COUNT),
        first.spec if spec is None else spec,
        endless,
        history,
        depth,
        operators,
        marks if any(marks) else (),
        cycles,
        functools.reduce(Shard.then, shards),
    )


def require_decoded(verb: str, outline: Outline) -> None:
    if History.UNDECODED in outline.history:
        raise TypeError(
            f"{verb}: the source's elements hold text, bytes or other objects that are not arrays. "
            "Turn them into numbers with host_map first: on a stream, straight after the source."
        )
