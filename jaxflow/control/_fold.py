"""A whole pass over a dataset as a compiled loop."""

import contextlib
import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from jaxflow._carry import as_strong_as, promoted, require_unchanged
from jaxflow._interrupts import interrupts_kept
from jaxflow._jaxprs import ClosedJaxpr
from jaxflow._programs.compiling import bounded_jit
from jaxflow._programs.tracing import closure_of, trace
from jaxflow._tracing import AnyFunction, is_debugging, is_tracing
from jaxflow.control._stepping import AnyStepper, PythonStepper, TracedStep
from jaxflow.control._ties import tie, untie
from jaxflow.data._dataset import Dataset, reader_of
from jaxflow.data.core import ends, wide
from jaxflow.data.core.arguments import MAX_COUNT, function, integer_scalar
from jaxflow.data.core.placing import copied, home_of, placed_at, placed_for, replicate
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import is_large
from jaxflow.data.read.base import AnyState, Reader
from jaxflow.data.read.cursor import Cursor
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
    """Runs `carry = step(carry, element)` over the dataset, in a compiled loop.

    It returns the last carry, and the state to continue from. It is pure, so it runs under jit,
    vmap, pmap and grad. Each call traces `step`, and compiles it only if it computes something new.
    Another `state` or `steps`, data of the same shape, and other keys, counts or splits reuse it.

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
    if is_tracing():
        state = ds.init() if state is None else state
        reader.require_state("fold", state)
        call = _Fold(step, tie(carry), reader)
        state = call.in_trace(state, limit)
        return call.carry(), state
    end = int(limit) + (0 if state is None else reader.position("fold", state))
    if meta.endless and end > (reader.length or end):
        raise ends.past_the_end("fold", meta.size, meta.endless)
    call = _Fold(step, placed_at(tie(carry), home_of((carry, reader, state))), reader)
    with interrupts_kept(), contextlib.closing(reader.cursor("fold", state, end)) as cursor:
        try:
            call.step_through(cursor, end, state)
        except (StreamError, ReadError) as error:
            error.result = call.carry(), cursor.stopped_at
            raise
        return call.carry(), cursor.state


class _Fold:
    """One call. Compiled code sees only the carry's leaves, so only the step's trace matters."""

    def __init__(self, step: AnyFunction, tied_carry: Any, reader: Reader) -> None:
        self._leaves, self._structure = jax.tree.flatten(tied_carry)
        self._step, self._reader = step, reader

    def in_trace(self, state: AnyState, limit: int | jax.Array) -> AnyState:
        """One pure program, which reads the data too."""
        pipeline, (step, program) = self._reader.pipeline, self._for_trace()
        state, count = (
            placed_for(pipeline, state),
            replicate(wide.words_of(limit), pipeline.sharding),
        )
        bound = (limit,) if isinstance(limit, int) else ()
        jitted = _fold.jitted(self._reader, program)
        self._leaves, state = jitted(self._reader, step, self._leaves, state, count, bound)
        return state

    def _for_trace(self) -> tuple[AnyFunction, Hashable]:
        # Under shard_map and pmap, only the loop can tell which leaves come to vary by device.
        if is_debugging() or jax.sharding.get_abstract_mesh().manual_axes:
            step = jax.tree_util.Partial(self._in_python)
            return step, step
        closure = closure_of(self._traced(), differentiable=True)
        return closure, closure.program

    def step_through(self, cursor: Cursor, end: int, state: AnyState) -> None:
        """From Python, a block at a time."""
        stepper = self._stepper(cursor, state)
        while cursor.position < end and cursor.has_more():
            self._leaves = stepper.advance(self._leaves, end - cursor.position).arrays

    def _stepper(self, cursor: Cursor, state: AnyState) -> AnyStepper:
        if is_debugging():
            return PythonStepper(self._in_python, (), cursor)
        closed = self._traced()
        step = TracedStep(closure_of(closed, differentiable=False), (), self._in_python)
        home = home_of((self._leaves, self._reader, state, step.closure))
        leaves = placed_at(list(map(as_strong_as, self._leaves, closed.out_avals)), home)
        # Otherwise a large carry is copied for every block, and several are alive at once.
        donates = is_large(leaves)
        self._leaves = copied(leaves) if donates else leaves
        return step.over(cursor, home, donates)

    def carry(self) -> Any:
        return untie(self._tied(self._leaves))

    def _traced(self) -> ClosedJaxpr:
        """The step, once the carry has the dtypes that it returns."""
        element = self._reader.element_type()
        while True:
            before = self._leaves
            closed, _ = trace("fold", self._step, self._checked, self._tied(before), element)
            self._leaves = list(map(promoted, before, closed.out_avals))
            if all(map(operator.is_, before, self._leaves)):
                return closed

    def _checked(self, carry: Any, element: Element) -> list[Any]:
        result = tie(self._step(untie(carry), element))
        require_unchanged("fold", carry, result)
        return jax.tree.leaves(result)

    def _in_python(self, leaves: list[Any], element: Element) -> list[Any]:
        return self._checked(self._tied(leaves), element)

    def _tied(self, leaves: list[Any]) -> Any:
        return jax.tree.unflatten(self._structure, leaves)


@bounded_jit(5)
def _fold(source: Any, step: AnyFunction, leaves: Any, start: Any, steps: Any, bound: Any) -> Any:
    return source.fold(step, leaves, start, steps, *bound)
