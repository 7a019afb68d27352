"""The state of an indexed dataset, and the pure functions that advance it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import is_tracing
from jaxflow.data.core import ends, wide
from jaxflow.data.core.arrays import is_concrete
from jaxflow.data.core.masked import poison_unless
from jaxflow.data.core.outline import Outline
from jaxflow.data.core.placing import placed_for, replicate
from jaxflow.data.core.spec import Element
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed import blocks
from jaxflow.data.indexed.base import Operator
from jaxflow.errors import OutOfRangeError


class State(NamedTuple):
    """A position in a dataset: nine bytes, and no data. Get one from `Dataset.init`."""

    position: jax.Array
    """How many elements have been consumed, as high and low uint32 words."""
    overrun: jax.Array
    """Whether compiled code asked for an element past the end."""

    def __repr__(self) -> str:
        return shown(self, "overrun")


def shown(state: Any, failure: str, more: str = "") -> str:
    """A state by its position or, if it is traced, batched or a skeleton, by its fields."""
    name, position = type(state).__name__, state.position
    if not all(map(is_concrete, state[:2])) or position.shape != (2,):
        return f"{name}({', '.join(f'{k}={x!r}' for k, x in state._asdict().items())})"
    return f"<{name}: {wide.int_of(position):,} consumed{more}{f', {failure}' * bool(state[1])}>"


def state_at(operator: Operator, position: int) -> State:
    return State(*replicate((wide.words_of(position), np.False_), operator.sharding))


def require_state(verb: str, state: Any) -> None:
    if not isinstance(state, State):
        raise TypeError(
            f"{verb}: state has type {type(state).__name__}. Pass what init() returned, or the "
            "second result of next or fold; from_string_handle turns a handle into one."
        )
    if np.shape(state.position) != (2,) or state.position.dtype != np.uint32:
        raise ValueError(
            f"{verb}: the state's position is {jax.typeof(state.position)}, where uint32[2] was "
            "expected. Use a batch of states only under vmap or pmap."
        )


def consumed(verb: str, outline: Outline, state: State) -> int:
    """The position of a concrete state, which must not have run past the end."""
    require_state(verb, state)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in state):
        raise TypeError(f"{verb}: the state is traced. Return it from the compiled code first.")
    position = wide.int_of(state.position)
    if jax.device_get(state.overrun):
        raise ends.overran(verb, outline.size, outline.endless)
    if position > outline.size:
        raise OutOfRangeError(
            f"{verb}: the state is at element {position:,}, but this dataset has "
            f"{outline.size:,}. Use a state with the dataset that it came from."
        )
    return position


def next_element(operator: Operator, state: State) -> tuple[Element, State]:
    if is_tracing():
        require_state("next", state)
    elif consumed("next", operator.outline, state) == operator.size:
        raise ends.past_the_end("next", operator.outline.size, operator.outline.endless)
    return fetch(operator, placed_for(operator, state))


@bounded_jit()
def fetch(operator: Operator, state: State) -> tuple[Element, State]:
    """`next` with no check on the host: past the end it gives poison."""
    with wide.arithmetic():
        position = wide.unpack(state.position)
        real = (position < u64(operator.size)) & ~state.overrun
        following = State(wide.pack(position + real.astype(jnp.uint64)), ~real)
    return poison_unless(real, blocks.element_from(operator, state.position)), following


def is_done(outline: Outline, state: State) -> jax.Array:
    if not is_tracing():
        finished = consumed("done", outline, state) == outline.size and not outline.endless
        return jax.device_put(np.bool_(finished))
    require_state("done", state)
    if outline.endless:
        return jnp.asarray(state.overrun)
    with wide.arithmetic():
        return (wide.unpack(state.position) >= u64(outline.size)) | state.overrun


def element_at(operator: Operator, index: int | jax.Array) -> Element:
    size, endless = operator.size, operator.outline.endless
    lowest = 0 if endless else -size
    if not isinstance(index, int):
        return fetch(operator, _state_at_traced(index, lowest))[0]
    if not lowest <= index < size:
        extent = f"only the first {size:,} can be counted" if endless else f"it has {size:,}"
        raise OutOfRangeError(f"This dataset has no element {index:,}: {extent}.")
    return fetch(operator, state_at(operator, index % size))[0]


@functools.partial(jax.jit, static_argnums=1)
def _state_at_traced(index: jax.Array, lowest: int) -> State:
    with wide.arithmetic():
        signed = index.astype(jnp.int64)
        # An index below `lowest` stays negative, which as uint64 is past any end.
        position = jnp.where(index < 0, signed - np.int64(lowest), signed).astype(jnp.uint64)
        return State(wide.pack(position), jnp.zeros((), bool))
