"""A whole pass over a dataset as one compiled loop."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxflow._carry import require_unchanged
from jaxflow._tracing import AnyFunction, is_tracing, once_per_function
from jaxflow.control._ties import tie, untie
from jaxflow.data import _reading
from jaxflow.data._arguments import MAX_COUNT, function, integer_scalar
from jaxflow.data._dataset import Dataset, operator_of
from jaxflow.data._placing import placed_for, replicate
from jaxflow.data._reading import AnyState, Pipeline
from jaxflow.data._spec import Element
from jaxflow.data.indexed import reading, wide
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
    is_stream = isinstance(operator, Stream)
    if is_tracing():
        _reading.require_state("fold", operator, state)
    else:
        end = _reading.consumed("fold", operator, state) + limit
        if end > outline.size and outline.endless and not is_stream:
            raise reading.past_the_end("fold", outline)
    count = replicate(wide.words_of(limit), operator.sharding)
    carry, state = _compiled(step)(tie(carry), operator, placed_for(operator, state), count)
    result = untie(carry), state
    if is_stream and not is_tracing():
        try:
            _reading.consumed("fold", operator, state)
        except (StreamError, ReadError) as error:
            error.result = result
            raise
    return result


@once_per_function
def _compiled(step: AnyFunction) -> AnyFunction:
    def checked(carry: Any, element: Element) -> Any:
        result = tie(step(untie(carry), element))
        require_unchanged("fold", carry, result)
        return result

    def fold(
        carry: Any, operator: Pipeline, state: AnyState, steps: jax.Array
    ) -> tuple[Any, AnyState]:
        return _reading.fold_elements(checked, carry, operator, state, steps)

    return jax.jit(fold)
