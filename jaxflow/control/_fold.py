"""A whole pass over a dataset as one compiled loop."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxflow._carry import promoted, require_unchanged
from jaxflow._interrupts import interrupts_kept
from jaxflow._programs.compiling import bounded_jit
from jaxflow._programs.tracing import closure_of, trace
from jaxflow._tracing import AnyFunction, is_debugging, is_tracing
from jaxflow.control._ties import tie, untie
from jaxflow.data import _reading
from jaxflow.data._dataset import Dataset, operator_of
from jaxflow.data._reading import AnyState, Pipeline
from jaxflow.data.core import ends, wide
from jaxflow.data.core.arguments import MAX_COUNT, function, integer_scalar
from jaxflow.data.core.placing import placed_for, replicate
from jaxflow.data.core.spec import Element
from jaxflow.data.host.loading import Loader, fold_loaded
from jaxflow.data.indexed import reading
from jaxflow.data.indexed.base import Operator, Plan
from jaxflow.data.streams.base import Stream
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

    Starts from `state`, or the beginning, and takes at most `steps` steps, which endless data
    requires. Returns the last carry, and the state to continue from. It is pure, so it runs under
    jit, vmap and pmap. Each call traces `step`, and compiles only if that computes something new:
    another `state`, `steps` or data of the same shape never recompiles.

    >>> ds = jf.data.range(10)
    >>> total, state = jf.control.fold(jnp.add, 0, ds, steps=4)
    >>> int(total), int(jf.control.fold(jnp.add, total, ds, state=state)[0])
    (6, 45)
    """
    step = function("fold", "step", step)
    pipeline = operator_of("fold", ds)
    outline = pipeline.outline
    if steps is None and outline.endless:
        raise ValueError("fold: the dataset is endless. Pass steps=n, or limit it with take(n).")
    limit = MAX_COUNT if steps is None else integer_scalar("fold", "steps", steps)
    state = ds.init() if state is None else state
    if is_tracing():
        _reading.require_state("fold", pipeline, state)
        return _Fold(step, carry, pipeline).in_one_call(state, limit)
    start = _reading.consumed("fold", pipeline, state)
    if isinstance(pipeline, Stream):
        return _Fold(step, carry, pipeline).over_stream(state, limit)
    if start + limit > outline.size and outline.endless:
        raise ends.past_the_end("fold", outline.size, outline.endless)
    if _reading.is_on_host(pipeline) and start < (end := min(start + int(limit), outline.size)):
        return _Fold(step, carry, pipeline).reading_ahead(pipeline, start, end)
    return _Fold(step, carry, pipeline).in_one_call(state, limit)


class _Fold:
    """One call. Compiled code sees only the carry's leaves, so only the step's trace matters."""

    def __init__(self, step: AnyFunction, carry: Any, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._leaves, self._structure = jax.tree.flatten(tie(carry))

        def checked(carry: Any, element: Element) -> list[Any]:
            result = tie(step(untie(carry), element))
            require_unchanged("fold", carry, result)
            return jax.tree.leaves(result)

        # Under shard_map and pmap, only the loop can tell which leaves come to vary by device.
        if is_debugging() or jax.sharding.get_abstract_mesh().manual_axes:
            self._step: Any = jax.tree_util.Partial(lambda x, y: checked(self._tied(x), y))
            self._program: Any = self._step
            return
        element = _reading.element_type(pipeline)
        while True:
            closed, after = trace("fold", step, checked, self._tied(self._leaves), element)
            before, self._leaves = self._leaves, list(map(promoted, self._leaves, after))
            if all(map(operator.is_, before, self._leaves)):
                break
        self._step = closure_of(closed, differentiable=is_tracing())
        self._program = self._step.program

    def in_one_call(self, state: AnyState, limit: int | jax.Array) -> tuple[Any, AnyState]:
        pipeline = self._pipeline
        count = replicate(wide.words_of(limit), pipeline.sharding)
        leaves, state = _fold.jitted(pipeline, self._program)(
            pipeline, self._step, self._leaves, placed_for(pipeline, state), count
        )
        return untie(self._tied(leaves)), state

    def over_stream(self, state: AnyState, limit: int | jax.Array) -> tuple[Any, AnyState]:
        with interrupts_kept():
            result = self.in_one_call(state, limit)
            try:
                _reading.consumed("fold", self._pipeline, result[1])
            except (StreamError, ReadError) as error:
                error.result = result
                raise
        return result

    def reading_ahead(self, host: Operator, position: int, end: int) -> tuple[Any, AnyState]:
        """Outside a trace, host data needs no callback: a block is read while the last is used."""
        loader, leaves = Loader(host, end), self._leaves
        fold_block = _fold_block.jitted(host, self._program)
        while position < end:
            try:
                block = loader.block_from(position)
            except ReadError as error:
                error.result = untie(self._tied(leaves)), reading.state_at(host, position)
                raise
            span = block.span(host, position, block.stop)
            # Waiting keeps blocks from piling up behind a slow step.
            leaves = jax.block_until_ready(fold_block(host, self._step, leaves, block.plans, span))
            position = block.stop
        return untie(self._tied(leaves)), reading.state_at(host, end)

    def _tied(self, leaves: list[Any]) -> Any:
        return jax.tree.unflatten(self._structure, leaves)


@bounded_jit()
def _fold(pipeline: Pipeline, step: AnyFunction, leaves: Any, state: AnyState, steps: Any) -> Any:
    return _reading.fold_elements(step, leaves, pipeline, state, steps)


@bounded_jit()
def _fold_block(host: Operator, step: AnyFunction, leaves: Any, plans: Plan, span: Any) -> Any:
    return fold_loaded(step, leaves, host, plans, span)
