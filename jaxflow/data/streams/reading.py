"""The state of a stream, and the pure functions that advance it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import row
from jaxflow._interrupts import interrupts_kept
from jaxflow._loop import loop
from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import is_tracing
from jaxflow.data.core import ends, wide
from jaxflow.data.core.budget import affordable
from jaxflow.data.core.masked import poison_unless
from jaxflow.data.core.placing import placed_for
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.indexed.reading import shown
from jaxflow.data.streams.base import Stream, number
from jaxflow.data.streams.faults import Fault, raise_for

Carry = TypeVar("Carry")

_FOLD_BYTES = 2**20
_MAX_FOLD_BLOCK = 1024


class StreamState(NamedTuple):
    """A position in a stream, with all that it holds there. Get one from `Dataset.init`."""

    position: jax.Array
    """How many elements have been consumed, as high and low uint32 words."""
    fault: jax.Array
    """0, or why compiled code could not go on."""
    held: Any
    """The operators' counters, carries and buffers."""

    def __repr__(self) -> str:
        arrays = [leaf for leaf in jax.tree.leaves(self.held) if hasattr(leaf, "dtype")]
        return shown(self, "failed", f", holding {Spec.of(arrays).nbytes:,} bytes")


@bounded_jit()
def _start(stream: Stream) -> StreamState:
    return StreamState(wide.zero(), number(), stream.start())


def start(stream: Stream) -> StreamState:
    return placed_for(stream, _start(stream))


def state_spec(stream: Stream) -> Spec:
    return Spec.of(_start.eval_shape(stream))


def require_state(verb: str, stream: Stream, state: Any) -> None:
    if not isinstance(state, StreamState):
        raise TypeError(
            f"{verb}: state has type {type(state).__name__}. Pass what this stream's init() "
            "returned, or the second result of next or fold; from_string_handle reads a handle."
        )
    if (given := Spec.of(state)) != (own := state_spec(stream)):
        raise ValueError(
            f"{verb}: the state is {given!s:.300}, but this stream's is {own!s:.300}. "
            "Use a state with the dataset that it came from, and a batch of them only under vmap."
        )


def consumed(verb: str, stream: Stream, state: StreamState) -> int:
    """The position of a concrete state, which must not have failed."""
    require_state(verb, stream, state)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in state[:2]):
        raise TypeError(f"{verb}: the state is traced. Return it from the compiled code first.")
    raise_for(verb, state.fault, state.position)
    return wide.int_of(state.position)


@bounded_jit(3)
def pull(
    stream: Stream, state: StreamState, want: jax.Array, room: int
) -> tuple[Element, jax.Array, StreamState]:
    """A block, how many of its elements are real, and the state after those."""
    want = jnp.where(state.fault == 0, want, 0)
    block, count, held, fault = stream.pull(state.held, wide.zero(), want, room)
    fault = jnp.where(state.fault == 0, fault, state.fault)
    return block, count, StreamState(wide.plus(state.position, count), fault, held)


@bounded_jit()
def _fetch(stream: Stream, state: StreamState) -> tuple[Element, StreamState]:
    block, count, state = pull(stream, state, number(1), 1)
    fault = jnp.where((count == 0) & (state.fault == 0), Fault.OVERRUN.value, state.fault)
    return poison_unless(count > 0, stream.delivered(row(block, 0))), state._replace(fault=fault)


def _fetch_checked(
    verb: str, stream: Stream, state: StreamState
) -> tuple[Element, StreamState, bool]:
    """Outside a trace, raises for any fault but the end, and says whether this is the end."""
    consumed(verb, stream, state)
    with interrupts_kept():
        element, following = _fetch(stream, placed_for(stream, state))
        fault = jax.device_get(following.fault)
    if fault != Fault.OVERRUN:
        raise_for(verb, fault, following.position)
    return element, following, bool(fault)


def next_element(stream: Stream, state: StreamState) -> tuple[Element, StreamState]:
    if is_tracing():
        require_state("next", stream, state)
        return _fetch(stream, placed_for(stream, state))
    element, following, ended = _fetch_checked("next", stream, state)
    if ended:
        raise ends.past_the_end("next", wide.int_of(state.position))
    return element, following


def is_done(stream: Stream, state: StreamState) -> jax.Array:
    """Only looking for the next element can tell."""
    if not is_tracing():
        return jax.device_put(np.bool_(_fetch_checked("done", stream, state)[2]))
    require_state("done", stream, state)
    return _fetch(stream, placed_for(stream, state))[1].fault != 0


def fold_elements(
    step: Callable[[Carry, Element], Carry],
    carry: Carry,
    stream: Stream,
    state: StreamState,
    steps: jax.Array,
) -> tuple[Carry, StreamState]:
    """Folds at most `steps` (two words) elements."""
    room = affordable(_FOLD_BYTES, stream.weight(), min(stream.size, _MAX_FOLD_BLOCK))

    def run_block(loop_state: Any) -> Any:
        _, taken, carry, state = loop_state
        want = jnp.minimum(wide.until(steps, taken), room)
        block, count, state = pull(stream, state, want, room)

        def run_step(inner: Any) -> Any:
            return inner[0] + 1, step(inner[1], stream.delivered(row(block, inner[0])))

        _, carry = loop(lambda inner: inner[0] < count, run_step, (number(), carry), room)
        taken = wide.plus(taken, count)
        return (count == want) & (wide.until(steps, taken) > 0), taken, carry, state

    first = steps.any(), wide.zero(), carry, state
    return loop(lambda x: x[0], run_block, first, stream.size // room + 1)[2:]
