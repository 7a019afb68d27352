"""Reads indexed data, whose state is a position alone."""

import functools
from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import row
from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import is_debugging
from jaxflow.data.core import ends, planning, wide
from jaxflow.data.core.budget import (
    BLOCK_BYTES,
    EARLY_ELEMENTS,
    MAX_BLOCK,
    block_length,
    for_device,
    is_on_accelerator,
)
from jaxflow.data.core.indexed import Operator, only_where, rows_at
from jaxflow.data.core.placing import placed_for, replicate
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import int32, iota, zeros
from jaxflow.data.handles import encoding
from jaxflow.data.host.fetching import Planner
from jaxflow.data.read.base import (
    Block,
    Reader,
    Ready,
    element_of,
    elements_of,
    fetch,
    fetch_block,
    shown,
)
from jaxflow.data.read.cursor import Cursor
from jaxflow.data.read.look_ahead import Ahead, LookAhead, Steps
from jaxflow.data.read.plan_cursor import PlanCursor
from jaxflow.errors import OutOfRangeError

# Enough steps to make planning vectorise, and few enough that their plans stay in cache.
_PLAN_BYTES, _MAX_LOOP_BLOCK = 2**16, 256
_LARGE_BYTES = 2**20
_NUMPY_BLOCK_BYTES = 2**23  # It stays in the last cache, beside the block before.
_BLOCK_OPERATIONS = 128  # A block for Python is unrolled, and this bounds its compile time.


class State(NamedTuple):
    """A position in a dataset: nine bytes, and no data. Get one from `Dataset.init`.

    >>> sum(leaf.nbytes for leaf in jf.data.range(10**9).shuffle(0).init())
    9
    """

    position: jax.Array
    """How many elements have been consumed, as high and low uint32 words."""
    overrun: jax.Array
    """Whether compiled code asked for an element past the end."""

    def __repr__(self) -> str:
        return shown(self, "overrun")


class _Eager:
    """What reading from Python keeps between calls. A copy of the reader starts afresh."""

    latest: tuple[State | None, int] = None, 0
    """The state that `next` last gave, and its position, which is slow to read from the device."""

    def __init__(self, operator: Operator) -> None:
        self.operator, self.planner, self.count = operator, Planner(operator), 0
        self.look_ahead = LookAhead()
        self.is_large = operator.meta.spec.nbytes >= _LARGE_BYTES

    def __reduce__(self) -> Any:
        return _Eager, (self.operator,)


@pytree
class IndexedReader(Reader):
    def start(self) -> State:
        return self.state_at(0)

    def state_at(self, position: int) -> State:
        return State(*replicate((wide.words_of(position), np.False_), self.pipeline.devices))

    def require_state(self, verb: str, state: Any) -> None:
        if not isinstance(state, State):
            raise TypeError(
                f"{verb}: state has type {type(state).__name__}. Pass what init() returned, or the "
                "second result of next or fold; from_string_handle turns a handle into one."
            )
        if np.shape(state.position) != (2,) or state.position.dtype != np.uint32:
            raise ValueError(
                f"{verb}: the state's position is {jax.typeof(state.position)}, where uint32[2] "
                "was expected. Use a batch of states only under vmap or pmap."
            )

    def advance(self, state: State, requested: Any, capacity: int) -> tuple[Block, Any, State]:
        meta = self.pipeline.meta
        left = jnp.where(state.overrun, int32(), wide.until(meta.size, state.position))
        count, plans = jnp.minimum(requested, left), None
        if meta.size:
            plans = planning.plan_from(self.pipeline, state.position, capacity)
            plans = only_where(iota(capacity) < count, plans)
        overrun = state.overrun | ((count < requested) & meta.endless)
        return plans, count, State(wide.plus(state.position, count), overrun)

    def element(self, block: Block, place: Any) -> Element:
        if not self.pipeline.size:  # A stand-in, for the caller to hide.
            return row(zeros(self.pipeline.meta.spec, 1), 0)
        return self.pipeline.assemble(row(block, place), 0)

    def overrun(self, state: State, is_past_end: jax.Array) -> State:
        return State(state.position, is_past_end)

    def is_done(self, state: State) -> jax.Array:
        if self.pipeline.meta.endless:
            return jnp.asarray(state.overrun)
        return (wide.until(self.pipeline.size, state.position) == 0) | state.overrun

    def loop_capacity(self) -> int:
        size = self.pipeline.size
        nbytes = planning.plan_bytes(self.compiled.pipeline) if size else 0
        return block_length(for_device(_PLAN_BYTES), nbytes, min(size, for_device(_MAX_LOOP_BLOCK)))

    def unrolled_capacity(self) -> int:
        cost, size = planning.cost(self.compiled.pipeline), self.pipeline.size
        count = block_length(_BLOCK_OPERATIONS, cost.operations, min(size, MAX_BLOCK))
        return block_length(BLOCK_BYTES, cost.nbytes, count)

    def locate_shard(self, held: None, index: jax.Array, shards: int) -> tuple[Block, Any, None]:
        block = self.advance(State(index, jnp.zeros((), bool)), int32(1), 1)[0]
        return block, wide.words_of(self.pipeline.size), None

    @property
    def length(self) -> int:
        return self.pipeline.size

    def position(self, verb: str, state: State) -> int:
        latest, position = self._eager.latest
        if state is latest is not None:
            return position
        self.require_state(verb, state)
        if isinstance(state[0], jax.core.Tracer) or isinstance(state[1], jax.core.Tracer):
            raise TypeError(f"{verb}: the state is traced. Return it from the compiled code first.")
        position, meta = wide.int_of(state.position), self.pipeline.meta
        if np.asarray(state.overrun):
            raise ends.overran(verb, meta.size, meta.endless)
        if position > meta.size:
            raise OutOfRangeError(
                f"{verb}: the state is at element {position:,}, but this dataset has "
                f"{meta.size:,}. Use a state with the dataset that it came from."
            )
        return position

    def peek(self, verb: str, state: State) -> tuple[Element, State] | None:
        if (position := self.position(verb, state)) == self.length:
            return None
        self.pipeline.meta.spec.require_representable()
        eager, state = self._eager, placed_for(self.pipeline, state)
        ahead = eager.look_ahead.take(position)
        steps: Steps
        if self._plans_in_numpy:
            after = State(wide.words_of(position + 1), np.False_)  # type: ignore[arg-type]
            plan = self._numpy_plans(position, 1)
            with jax.transfer_guard("allow"):
                steps = [_element_and_state(self, plan, after)]
        elif ahead is None or is_debugging():
            steps = [fetch(self, state)]
        else:
            steps = ahead.steps or _fetch_steps(self, state)[::-1]
        element, after = steps.pop()
        eager.look_ahead.leave(position + 1, Ahead(steps))
        eager.latest = after, position + 1
        return element, after

    def ready(self, state: State) -> Generator[Ready, None, None]:
        position = self.position("iterate", state)
        moved = functools.partial(self.moved, state)
        # One element computes much sooner than a block, and may be all that is needed.
        if position < self.length:
            if self._plans_in_numpy:
                first = self._one_by_one(position, 1)
            else:
                first = [fetch(self, placed_for(self.pipeline, state))[0]]
            yield [first.pop()], functools.partial(moved, position)
            position += 1
        most = block_length(_NUMPY_BLOCK_BYTES, self.pipeline.meta.spec.nbytes, MAX_BLOCK)
        while self._plans_in_numpy and (count := min(most, self.length - position)):
            yield self._numpy_block(position, count, most), functools.partial(moved, position)
            position += count
        yield from super().ready(self.state_at(position))

    @functools.cached_property
    def _eager(self) -> "_Eager":
        return _Eager(self.pipeline)

    @property
    def _plans_in_numpy(self) -> bool:
        """Index arithmetic is slow to compile, so NumPy plans the first elements.

        It plans them all if each takes a CPU so long to gather that compiling would gain little.
        """
        if self.pipeline.devices is not None:
            return False
        eager = self._eager
        return eager.count < EARLY_ELEMENTS or (eager.is_large and not is_on_accelerator())

    def _numpy_plans(self, position: int, count: int) -> Block:
        self._eager.count += count
        return self._eager.planner.plans(position, count)

    def _numpy_block(self, position: int, count: int, capacity: int) -> list[Element]:
        if self._eager.count < EARLY_ELEMENTS or capacity == 1:
            return self._one_by_one(position, count)
        plans = self._numpy_plans(position, capacity)
        with jax.transfer_guard("allow"):
            return elements_of(self, plans, int32(), capacity)[:count]

    def _one_by_one(self, position: int, count: int) -> list[Element]:
        plans = self._numpy_plans(position, count)
        with jax.transfer_guard("allow"):
            return [element_of(self, rows_at(plans, slice(n, n + 1)), 0) for n in range(count)]

    def counted(self, verb: str, position: int, requested: int, after: State) -> int:
        return min(requested, self.length - position)

    def moved(self, state: State, position: int, count: int) -> State:
        return self.state_at(position + count)

    def cursor(self, verb: str, state: State | None, end: int | None) -> Cursor:
        return PlanCursor(verb, self, state, end, self._eager.planner)

    def restore(self, contents: encoding.Contents) -> State:
        return self.state_at(contents.position)

    def element_at(self, index: int | jax.Array) -> Element:
        size, endless = self.length, self.pipeline.meta.endless
        lowest = 0 if endless else -size
        if not isinstance(index, int):
            return fetch(self, _state_at_traced(index, lowest))[0]
        if not lowest <= index < size:
            extent = f"only the first {size:,} can be counted" if endless else f"it has {size:,}"
            raise OutOfRangeError(f"This dataset has no element {index:,}: {extent}.")
        return self.next(State(wide.words_of(index % size), np.False_))[0]  # type: ignore[arg-type]


@bounded_jit()
def _element_and_state(reader: IndexedReader, block: Block, after: State) -> tuple[Element, State]:
    """The state only passes through, which is quicker than putting it on the device by itself."""
    return reader.element(block, 0), jax.tree.map(jnp.asarray, after)


@bounded_jit()
def _fetch_steps(reader: IndexedReader, state: State) -> list[tuple[Element, State]]:
    """What `next` gives for each element of a block."""
    elements, _ = fetch_block.function(reader, state)
    positions = (wide.plus(state.position, int32(n + 1)) for n in range(len(elements)))
    return [(x, State(after, state.overrun)) for x, after in zip(elements, positions, strict=True)]


@functools.partial(jax.jit, static_argnums=1)
def _state_at_traced(index: jax.Array, lowest: int) -> State:
    with wide.arithmetic():
        signed = index.astype(jnp.int64)
        # An index below `lowest` stays negative, which as uint64 is past any end.
        position = jnp.where(index < 0, signed - np.int64(lowest), signed).astype(jnp.uint64)
        return State(wide.pack(position), jnp.zeros((), bool))
