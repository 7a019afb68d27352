"""`lax.while_loop` with derivatives in both modes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflow._elementwise import nan_unless, poison, select
from jaxflow._loop import MAX_STEPS, users_loop
from jaxflow.data.core.arguments import whole_number

Carry = TypeVar("Carry")


def while_loop(
    cond: Callable[[Carry], ArrayLike],
    body: Callable[[Carry], Carry],
    init: Carry,
    max_steps: int | None = None,
) -> Carry:
    """`lax.while_loop`, differentiable in both modes and to any order, however long it runs.

    It returns the last carry. A gradient recomputes steps from at most 64 stored carries, and from
    fewer if they are large.

    Args:
        cond: Takes the carry, and returns whether to go on.
        body: Takes the carry, and returns the next.
        init: The first carry, which may be any pytree of arrays.
        max_steps: A bound on the steps, which lowers the number of stored carries. It never cuts a
            loop short: compiled code that exceeds it returns poison (NaN, or the integer extreme).

    Raises:
        TypeError: If `body` changes the structure, shapes or dtypes of the carry.
        ValueError: If an eager call needs more than `max_steps`.

    >>> def grow(w):
    ...     return jf.control.while_loop(lambda x: x < 100, lambda x: x * w, 1.0)
    >>> float(grow(3.0)), float(jax.grad(grow)(3.0)), float(jax.hessian(grow)(3.0))
    (243.0, 405.0, 540.0)
    """
    for name, function in ("cond", cond), ("body", body):
        if not callable(function):
            raise TypeError(
                f"while_loop: {name} is {function!r:.80}. Pass the functions first, as in "
                "while_loop(cond, body, init)."
            )
    if max_steps is None:
        return users_loop(cond, body, init, None)[0]
    limit = whole_number("while_loop", "max_steps", max_steps)
    if limit >= MAX_STEPS:
        raise ValueError(
            f"while_loop: max_steps is {limit:,}, and the limit is {MAX_STEPS - 1:,}. Leave it out."
        )
    carry, finished = users_loop(cond, body, init, limit)
    if isinstance(finished, jax.core.Tracer):
        return _poisoned_unless(finished, carry)
    if not finished:
        raise ValueError(
            f"while_loop: cond is still true after max_steps={limit:,} steps. Raise max_steps, or "
            "leave it out; to stop early on purpose, count the steps in cond."
        )
    return carry


@jax.jit
def _poisoned_unless(finished: jax.Array, carry: Any) -> Any:
    def poisoned(leaf: jax.Array) -> jax.Array:
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return nan_unless(finished, leaf)
        return select(finished, leaf, poison(leaf))

    return jax.tree.map(poisoned, carry)
