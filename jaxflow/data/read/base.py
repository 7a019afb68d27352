"""What it takes to read a pipeline, and all the ways of reading that are built on that."""

import abc
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._loop import loop
from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import is_tracing
from jaxflow.data.core import ends, wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.arrays import is_concrete
from jaxflow.data.core.masked import poison_unless
from jaxflow.data.core.metadata import require_decoded
from jaxflow.data.core.placing import no_mesh, placed_for
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import count_up, int32
from jaxflow.data.handles import encoding
from jaxflow.data.read.cursor import Cursor

Carry = TypeVar("Carry")
AnyState = Any
"""A `State` or a `StreamState`."""
Block = Any
"""Consecutive elements, or their plans, along a leading axis."""
Ready = tuple[list[Element], Callable[[int], AnyState]]
"""Some elements, and what gives the state after any number of them."""


class _Folding(NamedTuple):
    goes_on: jax.Array
    taken: jax.Array
    carry: Any
    state: AnyState


@pytree
class Reader(abc.ABC):
    """`Dataset`, `fold`, `run` and the shards use nothing else of a pipeline."""

    pipeline: Any

    # What each kind of pipeline defines. These work inside a trace too.

    @abc.abstractmethod
    def start(self) -> AnyState: ...

    @abc.abstractmethod
    def require_state(self, verb: str, state: AnyState) -> None: ...

    @abc.abstractmethod
    def advance(
        self, state: AnyState, requested: Any, capacity: int
    ) -> tuple[Block, Any, AnyState]:
        """A block, how many of its elements are real, and the state after those."""

    @abc.abstractmethod
    def element(self, block: Block, place: Any) -> Element: ...

    @abc.abstractmethod
    def overrun(self, state: AnyState, is_past_end: jax.Array) -> AnyState:
        """The state, marked if an element past the end was asked for."""

    @abc.abstractmethod
    def is_done(self, state: AnyState) -> jax.Array: ...

    @abc.abstractmethod
    def loop_capacity(self) -> int:
        """The elements in a block of a compiled loop."""

    @abc.abstractmethod
    def unrolled_capacity(self) -> int:
        """How many elements one compiled call hands to Python, each in a buffer of its own."""

    @abc.abstractmethod
    def locate_shard(self, held: Any, index: jax.Array, shards: int) -> tuple[Block, Any, Any]:
        """A block of the element at `index`, how far the data is known to reach, and `held` anew.

        That is what each shard holds besides its index.
        """

    # Likewise, from Python only.

    @property
    @abc.abstractmethod
    def length(self) -> int | None:
        """How far positions go, or None if only reading tells."""

    @abc.abstractmethod
    def position(self, verb: str, state: AnyState) -> int:
        """Of a concrete state. Raises if that has failed, or run past the end."""

    @abc.abstractmethod
    def peek(self, verb: str, state: AnyState) -> tuple[Element, AnyState] | None:
        """The next element and the state after it, or None at the end."""

    @abc.abstractmethod
    def counted(self, verb: str, position: int, requested: int, after: AnyState) -> int:
        """How many elements a compiled call took, from `position` to `after`."""

    @abc.abstractmethod
    def moved(self, state: AnyState, position: int, count: int) -> AnyState:
        """The state `count` elements after one at `position`."""

    @abc.abstractmethod
    def cursor(self, verb: str, state: AnyState | None, end: int | None) -> Cursor:
        """For `fold`, `run` or `predict`: from a state or the start, up to the position `end`."""

    @abc.abstractmethod
    def restore(self, contents: encoding.Contents) -> AnyState: ...

    def save(self, held: Any) -> dict[str, Any]:
        """What a handle stores of a state, or of all shards' `held`, besides a position."""
        return {}

    def stored_bytes(self) -> int:
        """The most that `save` stores for one state."""
        return 0

    def held_spec(self) -> Spec | None:
        """What each shard holds besides its index."""
        return None

    def restore_shards(self, contents: encoding.Contents, positions: Sequence[int]) -> Any:
        return None

    def raise_faults(self, verb: str, held: Any) -> None:
        """For a state, or the states of all shards."""
        return None

    # What host data changes.

    is_private = False
    """Whether it holds users' sources, which no cache may keep alive."""

    @property
    def compiled(self) -> "Reader":
        """The part that the device runs, when Python is in charge."""
        return self

    def begin(self, first_state: Any) -> None:
        """Python is about to read an element from this array of a state that is at the start.

        That begins a new pass, unless the last one began from the very same state: `done` and the
        `next` that follows must see one element.
        """
        return None

    def load_shards(self, held: Any, indices: Sequence[int], shards: int, shared: bool) -> Any:
        """Each shard's `locate_shard`, stacked, if compiled code cannot do that by itself."""
        return None

    def ready(self, state: AnyState) -> Generator[Ready, None, None]:
        """For Python iteration. The device fills the next block while this one is used."""
        position, state = self.position("iterate", state), placed_for(self.pipeline, state)
        coming = None if position == self.length else fetch_block(self, state)
        while coming is not None:
            before, (elements, state) = state, coming
            count = self.counted("iterate", position, len(elements), state)
            is_last = count < len(elements) or position + count == self.length
            coming = None if is_last else fetch_block(self, state)
            yield elements[:count], functools.partial(self.moved, before, position)
            position += count
        self.require_end("iterate", state)

    # The same for every kind.

    def require_end(self, verb: str, state: AnyState) -> None:
        """Raises if reading has stopped at this state for any reason but the end of the data."""
        self.raise_faults(verb, state)
        if self.length is not None and self.pipeline.meta.endless:
            raise ends.past_the_end(verb, self.length, endless=True)

    def next(self, state: AnyState) -> tuple[Element, AnyState]:
        if is_tracing():
            self.require_state("next", state)
            return fetch(self, placed_for(self.pipeline, state))
        if (found := self.peek("next", state)) is None:
            self.require_end("next", state)
            raise ends.past_the_end("next", self.position("next", state))
        return found

    def done(self, state: AnyState) -> jax.Array:
        if is_tracing():
            self.require_state("done", state)
            return self.is_done(placed_for(self.pipeline, state))
        if self.length is None:
            return answer(self.peek("done", state) is None)
        is_at_end = self.position("done", state) == self.length
        return answer(is_at_end and not self.pipeline.meta.endless)

    def fold(
        self,
        step: Callable[[Carry, Element], Carry],
        carry: Carry,
        state: AnyState,
        steps: Any,
        bound: int = MAX_COUNT,
    ) -> tuple[Carry, AnyState]:
        """Folds at most `steps` (two words) elements. `step` is traced once.

        `bound` promises that `steps` is no more, so that a gradient stores fewer carries.
        """
        capacity = min(self.loop_capacity(), max(bound, 1))

        def fold_block(before: _Folding) -> _Folding:
            requested = jnp.minimum(wide.until(steps, before.taken), capacity)
            block, count, state = self.advance(before.state, requested, capacity)

            def step_at(place: jax.Array, carry: Carry) -> Carry:
                return step(carry, self.element(block, place))

            carry = count_up(step_at, before.carry, count, capacity, short_turns=True)
            taken = wide.plus(before.taken, count)
            return _Folding(
                (count == requested) & (wide.until(steps, taken) > 0), taken, carry, state
            )

        first = _Folding(steps.any(), wide.zero(), carry, state)
        if bound <= capacity:
            last = fold_block(first)
        else:
            blocks = min(self.pipeline.size, bound) // capacity + 1
            last = loop(lambda x: x.goes_on, fold_block, first, blocks)
        return last.carry, last.state

    def element_type(self) -> Element:
        """Like `element_spec`, with the sharding that is part of a type on an Explicit mesh."""
        require_decoded("reading", self.pipeline.meta)
        if self.pipeline.sharding is None:
            return self.pipeline.meta.spec.tree()
        return _first_element.eval_shape(self.compiled)


@bounded_jit()
def _first_element(reader: Reader) -> Element:
    return reader.element(reader.advance(reader.start(), int32(1), 1)[0], 0)


@bounded_jit()
def fetch(reader: Reader, state: AnyState) -> tuple[Element, AnyState]:
    """`next` with no check on the host: past the end it gives poison."""
    block, count, state = reader.advance(state, int32(1), 1)
    return poison_unless(count > 0, reader.element(block, 0)), reader.overrun(state, count == 0)


@bounded_jit()
def fetch_block(reader: Reader, state: AnyState) -> tuple[list[Element], AnyState]:
    capacity = reader.unrolled_capacity()
    block, _, state = reader.advance(state, int32(capacity), capacity)
    return [reader.element(block, place) for place in range(capacity)], state


@bounded_jit()
def element_of(reader: Reader, block: Block, place: Any) -> Element:
    return reader.element(block, place)


@bounded_jit(3)
def elements_of(reader: Reader, block: Block, start: jax.Array, count: int) -> list[Element]:
    return [reader.element(block, start + n) for n in range(count)]


_ANSWERS: dict[bool, jax.Array] = {}


def answer(truth: bool) -> jax.Array:
    """A boolean array. Making one takes longer than fetching a batch, so two are kept."""
    found = _ANSWERS.get(truth)
    if found is None or found.is_deleted():
        with no_mesh():
            found = _ANSWERS[truth] = jax.device_put(np.bool_(truth))
    return found


def shown(state: Any, failure: str, more: str = "") -> str:
    """A state by its position or, if it is traced, batched or a skeleton, by its fields."""
    name, position = type(state).__name__, state.position
    if not all(map(is_concrete, state[:2])) or position.shape != (2,):
        return f"{name}({', '.join(f'{k}={x!r}' for k, x in state._asdict().items())})"
    return f"<{name}: {wide.int_of(position):,} consumed{more}{f', {failure}' * bool(state[1])}>"
