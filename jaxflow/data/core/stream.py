"""The protocol that every stream follows.

A stream is pulled a block at a time, but consumes exactly what was asked for and no more. Its state
therefore never holds a block, and each reader picks the block size that suits it.
"""

import abc
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, Union

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import select
from jaxflow._loop import loop
from jaxflow.data.core import wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.budget import IN_PLACE_BYTES
from jaxflow.data.core.indexed import Operator
from jaxflow.data.core.metadata import Lineage, Metadata, Node, derive, inputs_of
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec

T = TypeVar("T")
Pipeline = Union[Operator, "Stream"]
Reached = Iterator[tuple[Node, int]]

MAX_BUFFER = 2**27
"""The most elements in a batch, a window's span or a shuffle buffer."""


class Pulled(NamedTuple):
    block: Element
    """Elements along a leading axis. Those from `count` on are arbitrary."""
    count: jax.Array  # type: ignore[assignment]
    """Below what was wanted only at the end, after which it stays 0, or at a fault."""
    state: Any
    fault: jax.Array


class SourceInfo(NamedTuple):
    """What later verbs must know of a stream's inputs."""

    has_boundaries: bool = False
    """Whether neighbours may come from different series, passes or parts."""
    longest: int = 0
    """The length of the longest finite indexed data upstream."""


@pytree
class Stream(Node, abc.ABC):
    """Its `size` is an upper bound, and `MAX_COUNT` if there is none."""

    source_info: SourceInfo = static()
    has_row_counters = True
    """False if its own state comes and goes with a map, counts batches, or is the user's."""
    pulls_input_once = False
    """True if a pull takes one run of each input's elements, and never searches or fills up."""

    @abc.abstractmethod
    def start(self) -> Any:
        """The first state. Handles store its leaves, so their order and types are a format."""

    @abc.abstractmethod
    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        """The next `requested` (an int32) elements, in a block of `capacity`, which is no less."""

    def element_bytes(self) -> int:
        """The bytes that each element takes, in the largest block on the way here."""
        return self.meta.spec.nbytes

    def reads(self, state: Any) -> jax.Array:
        """A uint32 that grows, and wraps, with the elements read anywhere on the way here."""
        return jnp.zeros((), jnp.uint32)

    def input_states(self, state: Any) -> Sequence[Any]:
        """The part of its state that belongs to each input that is a stream."""
        return []

    def reached(self, state: Any, ahead: int) -> Reached:
        """Each indexed input, iterable and mix, with how many of its elements the state rests on.

        `ahead` counts the elements that a later verb has used, but will read again.
        """
        for upstream, own in zip(inputs_of(self), self.input_states(state), strict=True):
            yield from upstream.reached(own, ahead)

    def input_epoch(self, state: Any, epoch: int) -> int:
        """The epoch that its inputs are in, when it is in that one."""
        return epoch

    def in_other_layout(self, state: Any, epoch: int) -> "tuple[Stream, Any] | None":
        """If a change of maps can give its state another layout, it and the state in that one.

        Only the counts of the result are looked at.
        """
        return None

    def fits_handle(self, version: int, fields: Collection[str]) -> bool:
        """Whether a handle of that version, with those fields, holds a state of this form."""
        return True

    def handle_fields(self) -> dict[str, Any]:
        """What a handle says of the form of its state."""
        return {}

    def other_form_bytes(self) -> int:
        """How much more a handle may hold, if it has the state in another form."""
        return 0

    def skipped(self, state: Any, count: jax.Array) -> Any:
        """The state `count` elements on if that needs no pulling, and otherwise None."""
        return None

    def delivered(self, element: Element) -> Element:
        """An element as the user gets it."""
        return element

    def blank(self, capacity: int) -> Element:
        return zeros(self.meta.spec, capacity)


@pytree
class Chained(Stream):
    """A stream with one input, whose state it shares."""

    upstream: Stream

    def start(self) -> Any:
        return self.upstream.start()

    def element_bytes(self) -> int:
        return max(self.meta.spec.nbytes, self.upstream.element_bytes())

    def reads(self, state: Any) -> jax.Array:
        return self.upstream.reads(*self.input_states(state))

    def input_states(self, state: Any) -> Sequence[Any]:
        return [state]


@pytree
class Stateful(Chained):
    """A stream with one input, whose state is the last entry of its own."""

    @abc.abstractmethod
    def start(self) -> tuple[Any, ...]: ...

    def input_states(self, state: Any) -> Sequence[Any]:
        return [state[-1]]


def derive_stream(
    verb: str,
    inputs: Sequence[Stream],
    *,
    size: int | None = None,
    has_boundaries: bool = False,
    **changes: Any,
) -> tuple[Metadata, SourceInfo]:
    """The static fields of a stream over `inputs`. An unbounded input leaves it unbounded."""
    size = None if size is None else min(size, MAX_COUNT)
    meta = derive(verb, inputs, size=size, **changes)
    has_boundaries = has_boundaries or any(each.source_info.has_boundaries for each in inputs)
    return meta, SourceInfo(has_boundaries, max(each.source_info.longest for each in inputs))


def bound(stream: Stream, change: Callable[[int], int]) -> int:
    """A size worked out from a stream's, if it has one."""
    return MAX_COUNT if stream.size == MAX_COUNT else change(stream.size)


def varies(stream: Stream) -> bool:
    return Lineage.VARIES in stream.meta.lineage


def require_buffer(verb: str, name: str, size: int) -> None:
    if size > MAX_BUFFER:
        raise ValueError(
            f"{verb}: {name} is {size:,} elements, and a stream holds at most {MAX_BUFFER:,} at "
            "once. Use fewer, or do this before the dataset becomes a stream."
        )


def zeros(spec: Spec, capacity: int) -> Element:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), spec.tree(capacity))


def iota(capacity: int) -> jax.Array:
    return jnp.arange(capacity, dtype=jnp.int32)


def int32(value: int = 0) -> Any:
    return np.int32(value)


def tree_select(choice: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda x, y: select(choice, x, y), if_true, if_false)


def is_large(state: Any) -> bool:
    """Whether a loop must avoid copying it, or selecting between two of its kind."""
    return Spec.of(state).nbytes > IN_PLACE_BYTES


def changed_if(condition: jax.Array, change: Callable[[T], T], state: T) -> T:
    """A loop of at most one step. Under vmap, a `lax.cond` would make the change at every call."""
    return count_up(lambda _, x: change(x), state, condition.astype(jnp.int32), 1)


def gather(block: Element, index: jax.Array) -> Element:
    return jax.tree.map(lambda x: x.at[index].get(mode="clip", wrap_negative_indices=False), block)


def scatter(block: Element, index: jax.Array, chosen: jax.Array, rows: Element) -> Element:
    """Writes the chosen rows, whose indices must differ. Any beyond the block are dropped."""
    # Unless it knows that indices are unique, a GPU in deterministic mode writes row after row. So
    # each row that is not chosen gets an index of its own too, outside the block.
    index = jnp.where(chosen, index, -1 - iota(len(index)))

    def written(array: jax.Array, values: jax.Array) -> jax.Array:
        places = array.at[index]
        return places.set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return jax.tree.map(written, block, rows)


def count_up(
    body: Callable[[jax.Array, T], T],
    carry: T,
    stop: jax.Array,
    bound: int,
    short_turns: bool = False,
) -> T:
    """A differentiable `lax.fori_loop` from 0. The last two arguments are those of `loop`."""
    last = loop(
        lambda x: x.index < stop,
        lambda x: _Counting(x.index + 1, body(x.index, x.carry)),
        _Counting(jnp.zeros_like(stop), carry),
        bound,
        short_turns,
    )
    return last.carry


class _Counting(NamedTuple):
    index: jax.Array  # type: ignore[assignment]
    carry: Any


def indexed_only(verb: str, pipeline: Pipeline, remedy: str, error: Any = ValueError) -> Operator:
    if isinstance(pipeline, Stream):
        raise error(
            f"{verb}: this dataset is a stream, so its length and the place of each element are "
            f"known only by reading it in order. {remedy}"
        )
    return pipeline


def numbered(state: Any) -> Any:
    """A state with each leaf replaced by its number, which shows where each verb's part lies."""
    leaves, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, range(len(leaves)))


def count_of(held: Any) -> int:
    """A count in a state, which drawing records may have left as an int."""
    return held if isinstance(held, int) else wide.int_of(held)


def furthest(words: Any) -> int:
    """A count in a state, or the greatest among the states of all shards."""
    return max(map(wide.int_of, np.asarray(words).reshape(-1, 2)))
