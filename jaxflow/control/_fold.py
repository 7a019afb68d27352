"""A whole pass over a dataset as one compiled loop."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from jaxflow._carry import require_unchanged
from jaxflow._interrupts import interrupts_kept
from jaxflow._tracing import AnyFunction, is_tracing, once_per_function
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
    jit, vmap and pmap, and another `state`, `steps` or data of the same shape never recompiles.

    >>> ds = jf.data.range(10)
    >>> total, state = jf.control.fold(jnp.add, 0, ds, steps=4)
    >>> int(total), int(jf.control.fold(jnp.add, total, ds, state=state)[0])
    (6, 45)
    """
    step = function("fold", "step", step)
    operator = operator_of("fold", ds)
    outline = operator.outline
    if steps is None and outline.endless:
        raise ValueError("fold: the dataset is endless. Pass steps=n, or limit it with take(n).")
    limit = MAX_COUNT if steps is None else integer_scalar("fold", "steps", steps)
    state = ds.init() if state is None else state
    if is_tracing():
        _reading.require_state("fold", operator, state)
        return _in_one_call(step, carry, operator, state, limit)
    start = _reading.consumed("fold", operator, state)
    if isinstance(operator, Stream):
        return _over_stream(step, carry, operator, state, limit)
    if start + limit > outline.size and outline.endless:
        raise ends.past_the_end("fold", outline.size, outline.endless)
    if _reading.is_on_host(operator) and start < (end := min(start + int(limit), outline.size)):
        return _reading_ahead(step, carry, operator, start, end)
    return _in_one_call(step, carry, operator, state, limit)


def _in_one_call(
    step: AnyFunction, carry: Any, operator: Pipeline, state: AnyState, limit: int | jax.Array
) -> tuple[Any, AnyState]:
    count = replicate(wide.words_of(limit), operator.sharding)
    carry, state = _compiled(step).whole(tie(carry), operator, placed_for(operator, state), count)
    return untie(carry), state


def _over_stream(
    step: AnyFunction, carry: Any, stream: Stream, state: AnyState, limit: int | jax.Array
) -> tuple[Any, AnyState]:
    with interrupts_kept():
        result = _in_one_call(step, carry, stream, state, limit)
        try:
            _reading.consumed("fold", stream, result[1])
        except (StreamError, ReadError) as error:
            error.result = result
            raise
    return result


def _reading_ahead(
    step: AnyFunction, carry: Any, operator: Operator, position: int, end: int
) -> tuple[Any, AnyState]:
    """Outside a trace, host data needs no callback: each block is read while the last is used."""
    loader, carry = Loader(operator, end), tie(carry)
    while position < end:
        try:
            block = loader.block_from(position)
        except ReadError as error:
            error.result = untie(carry), reading.state_at(operator, position)
            raise
        span = block.span(operator, position, block.stop)
        # Waiting keeps blocks from piling up behind a slow step.
        carry = jax.block_until_ready(_compiled(step).loaded(carry, operator, block.plans, span))
        position = block.stop
    return untie(carry), reading.state_at(operator, end)


class _Compiled(NamedTuple):
    whole: AnyFunction
    loaded: AnyFunction


@once_per_function
def _compiled(step: AnyFunction) -> _Compiled:
    def checked(carry: Any, element: Element) -> Any:
        result = tie(step(untie(carry), element))
        require_unchanged("fold", carry, result)
        return result

    def fold(carry: Any, operator: Pipeline, state: AnyState, steps: jax.Array) -> Any:
        return _reading.fold_elements(checked, carry, operator, state, steps)

    def fold_block(carry: Any, operator: Operator, plans: Plan, span: jax.Array) -> Any:
        return fold_loaded(checked, carry, operator, plans, span)

    return _Compiled(jax.jit(fold), jax.jit(fold_block))
