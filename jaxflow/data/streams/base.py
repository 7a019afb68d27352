"""The protocol that every stream follows.

A stream is pulled a block at a time, but consumes exactly what was asked for and no more. Its state
therefore never holds a block, and each reader picks the block size that suits it.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._elementwise import select
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.outline import History, Node, Outline, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec

MAX_BUFFER = 2**27
"""The most elements in a batch, a window's span or a shuffle buffer."""


class Pulled(NamedTuple):
    block: Element
    """Elements along a leading axis. Those from `count` on are arbitrary."""
    count: jax.Array  # type: ignore[assignment]
    """Below what was wanted only at the end, after which it stays 0, or at a fault."""
    state: Any
    fault: jax.Array


class Past(NamedTuple):
    """What later verbs must know of a stream's inputs."""

    seams: bool = False
    """Whether neighbours may come from different series, passes or parts."""
    longest: int = 0
    """The length of the longest finite indexed data upstream."""


@pytree
class Stream(Node, abc.ABC):
    """Its `size` is an upper bound, and `MAX_COUNT` if there is none."""

    past: Past = static()

    @abc.abstractmethod
    def start(self) -> Any:
        """The first state. Handles store its leaves, so their order and types are a format."""

    @abc.abstractmethod
    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        """The next `want` (an int32) elements, in a block with `room` for at least that many."""

    def weight(self) -> int:
        """The bytes that one more element of room takes, in the largest block on the way here."""
        return self.outline.spec.nbytes

    def reads(self, state: Any) -> jax.Array:
        """A uint32 that grows, and wraps, with the elements read anywhere on the way here."""
        return jnp.zeros((), jnp.uint32)

    def skipped(self, state: Any, count: jax.Array) -> Any:
        """The state `count` elements on if that needs no pulling, and otherwise None."""
        return None

    def delivered(self, element: Element) -> Element:
        """An element as the user gets it."""
        return element

    def blank(self, room: int) -> Element:
        return zeros(self.outline.spec, room)


@pytree
class Chained(Stream):
    """A stream with one input, whose state it shares."""

    upstream: Stream

    def start(self) -> Any:
        return self.upstream.start()

    def weight(self) -> int:
        return max(self.outline.spec.nbytes, self.upstream.weight())

    def reads(self, state: Any) -> jax.Array:
        return self.upstream.reads(state)


@pytree
class Stateful(Chained):
    """A stream with one input, whose state is the last entry of its own."""

    @abc.abstractmethod
    def start(self) -> tuple[Any, ...]: ...

    def reads(self, state: Any) -> jax.Array:
        return self.upstream.reads(state[-1])


def following(
    verb: str,
    inputs: Sequence[Stream],
    *,
    size: int | None = None,
    seams: bool = False,
    **changes: Any,
) -> tuple[Outline, Past]:
    """The static fields of a stream over `inputs`. An unbounded input leaves it unbounded."""
    size = None if size is None else min(size, MAX_COUNT)
    outline = derive(verb, inputs, size=size, **changes)
    seams = seams or any(each.past.seams for each in inputs)
    return outline, Past(seams, max(each.past.longest for each in inputs))


def bound(stream: Stream, change: Callable[[int], int]) -> int:
    """A size worked out from a stream's, if it has one."""
    return MAX_COUNT if stream.size == MAX_COUNT else change(stream.size)


def varies(stream: Stream) -> bool:
    return History.VARIES in stream.outline.history


def require_buffer(verb: str, name: str, size: int) -> None:
    if size > MAX_BUFFER:
        raise ValueError(
            f"{verb}: {name} is {size:,} elements, and a stream holds at most {MAX_BUFFER:,} at "
            "once. Use fewer, or do this before the dataset becomes a stream."
        )


def zeros(spec: Spec, room: int) -> Element:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), spec.tree(room))


def places(room: int) -> jax.Array:
    return jnp.arange(room, dtype=jnp.int32)


def number(value: int = 0) -> jax.Array:
    return jnp.asarray(int(value), jnp.int32)


def choose(choice: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda x, y: select(choice, x, y), if_true, if_false)


def gather(block: Element, index: jax.Array) -> Element:
    return jax.tree.map(lambda x: x.at[index].get(mode="clip", wrap_negative_indices=False), block)


def scatter(block: Element, index: jax.Array, chosen: jax.Array, rows: Element) -> Element:
    """Writes the chosen rows, whose indices must differ. Any beyond the block are dropped."""
    index = jnp.where(chosen, index, -1)
    return jax.tree.map(
        lambda x, y: x.at[index].set(y, mode="drop", wrap_negative_indices=False), block, rows
    )
