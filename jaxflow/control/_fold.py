"""A whole pass over a dataset as one compiled loop."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxflow._carry import promoted, require_unchanged
from jaxflow._interrupts import interrupts_kept
from jaxflow._programs.compiling import bounded_jit
from jaxflow._programs.tracing import closure_of, trace
from jaxflow._tracing import AnyFunction, is_debugging, is_tracing
from jaxflow.control._ties import tie, untie
from jaxflow.data._dataset import Dataset, reader_of
from jaxflow.data.core import ends, wide
from jaxflow.data.core.arguments import MAX_COUNT, function, integer_scalar
from jaxflow.data.core.placing import placed_for, replicate
from jaxflow.data.core.spec import Element
from jaxflow.data.read.base import AnyState, Reader
from jaxflow.errors import ReadError, StreamError

Carry = TypeVar("Carry")


def fold(
    step: Callable[[Carry, Element], Carry],
    carry: Carry,
    ds: Dataset,
    *,
    state: AnyState | None = None,
    steps: int | jax.Array | None = None,
) -> tuple[Carry, AnyState]:
    """Runs `carry = step(carry, element)` over the dataset, in one compiled loop.

    It returns the last carry, and the state to continue from. It is pure, so it runs under jit,
    vmap, pmap and grad. Each call traces `step`, and compiles only if that computes something new:
    another `state`, `steps` or data of the same shape never recompiles.

    Args:
        step: A pure JAX function of the carry and an element.
        carry: The first carry, which may be any pytree of arrays.
        ds: The data.
        state: Where to start in it. By default, at the first element.
        steps: The most steps to take. If it is not traced, it also limits the carries that a
            gradient stores.

    Raises:
        TypeError: If `step` changes the structure, shapes or dtypes of the carry.
        ValueError: If the dataset is endless, and `steps` is None.
        ReadError: If an element on the host cannot be read. Its `.result` holds the work done.
        StreamError: If a stream cannot go on. It has the same `.result`.

    >>> ds = jf.data.range(10)
    >>> total, state = jf.control.fold(jnp.add, 0, ds, steps=4)
    >>> int(total), int(jf.control.fold(jnp.add, total, ds, state=state)[0])
    (6, 45)
    """
    step = function("fold", "step", step)
    reader = reader_of("fold", ds)
    meta = reader.pipeline.meta
    if steps is None and meta.endless:
        raise ValueError("fold: the dataset is endless. Pass steps=n, or limit it with take(n).")
    limit = MAX_COUNT if steps is None else integer_scalar("fold", "steps", steps)
    state = ds.init() if state is None else state
    if is_tracing():
        reader.require_state("fold", state)
        call, count = _Fold(step, carry, reader), wide.words_of(limit)
        state, count = (
            placed_for(reader.pipeline, state),
            replicate(count, reader.pipeline.sharding),
        )
        bounds = (limit,) if isinstance(limit, int) else ()
        call.leaves, state = call.loop(reader, state, count, *bounds)
        return call.carry(), state
    end = reader.position("fold", state) + int(limit)
    if meta.endless and end > (reader.length or end):
        raise ends.past_the_end("fold", meta.size, meta.endless)
    call = _Fold(step, carry, reader)
    with interrupts_kept(), contextlib.closing(reader.cursor("fold", state, end)) as cursor:
        try:
            while cursor.position < end and cursor.has_more():
                call.leaves = cursor.fold(call.loop, end - cursor.position)
        except (StreamError, ReadError) as error:
            error.result = call.carry(), cursor.stopped_at or cursor.state
            raise
    return call.carry(), cursor.state


class _Fold:
    """One call. Compiled code sees only the carry's leaves, so only the step's trace matters."""

    def __init__(self, step: AnyFunction, carry: Any, reader: Reader) -> None:
        self.leaves, self._structure = jax.tree.flatten(tie(carry))

        def checked(carry: Any, element: Element) -> list[Any]:
            result = tie(step(untie(carry), element))
            require_unchanged("fold", carry, result)
            return jax.tree.leaves(result)

        # Under shard_map and pmap, only the loop can tell which leaves come to vary by device.
        if is_debugging() or jax.sharding.get_abstract_mesh().manual_axes:
            self._step: Any = jax.tree_util.Partial(lambda x, y: checked(self._tied(x), y))
            self._program: Any = self._step
            return
        element = reader.element_type()
        while True:
            closed, after = trace("fold", step, checked, self._tied(self.leaves), element)
            before, self.leaves = self.leaves, list(map(promoted, self.leaves, after))
            if all(map(operator.is_, before, self.leaves)):
                break
        self._step = closure_of(closed, differentiable=is_tracing())
        self._program = self._step.program

    def loop(self, source: Any, start: Any, steps: Any, *bound: int) -> tuple[list[Any], Any]:
        jitted = _fold.jitted(source, self._program)
        return jitted(source, self._step, self.leaves, start, steps, bound)

    def carry(self) -> Any:
        # With no step taken, these are still what the user gave.
        return untie(
            self._tied([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in self.leaves])
        )

    def _tied(self, leaves: list[Any]) -> Any:
        return jax.tree.unflatten(self._structure, leaves)


@bounded_jit(5)
def _fold(source: Any, step: AnyFunction, leaves: Any, start: Any, steps: Any, bound: Any) -> Any:
    return source.fold(step, leaves, start, steps, *bound)
