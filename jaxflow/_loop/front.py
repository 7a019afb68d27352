"""Traces a condition and a body, and runs them as one `lax.while_loop` with our derivative."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxflow._carry import require_structure, require_types
from jaxflow._loop.body import Arguments, Body, Some, pick, put
from jaxflow._loop.result import with_derivative
from jaxflow._loop.schedule import MAX_STEPS, depth_for
from jaxflow._tracing import AnyFunction, referable, varying_axes, with_constants_as_arguments

Carry = TypeVar("Carry")
Condition = Callable[[Arguments], jax.Array]

# Effects that may happen again when a step is recomputed. JAX exports no types for them.
_NAMED_AXIS = "NamedAxisEffect"
_REPEATABLE = {_NAMED_AXIS, "DebugEffect"}


def loop(
    cond: Callable[[Carry], Any],
    body: Callable[[Carry], Carry],
    init: Carry,
    bound: int | None = None,
) -> Carry:
    """`lax.while_loop`, differentiable. `bound` promises a number of steps, to save memory."""
    return _call(cond, body, init, bound, None)[0]


def limited_loop(
    cond: Callable[[Carry], Any], body: Callable[[Carry], Carry], init: Carry, limit: int
) -> tuple[Carry, jax.Array]:
    """Takes at most `limit` steps, and also says whether the condition had turned false."""
    return _call(cond, body, init, limit, limit)


class _Program(NamedTuple):
    """Both jaxprs take their constants, and then the carry."""

    cond: ClosedJaxpr
    body: ClosedJaxpr
    depth: int
    limit: int | None


def _call(
    cond: AnyFunction, body: AnyFunction, init: Any, bound: int | None, limit: int | None
) -> tuple[Any, Any]:
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        with contextlib.suppress(jax.errors.TracerBoolConversionError):
            return _in_python(cond, body, init, limit)
    cond, body = referable(cond), referable(body)
    leaves, structure = jax.tree.flatten(init)
    while True:  # Until the carry's types are those that the body gives it.
        init = jax.tree.unflatten(structure, leaves)
        stepped, after = jax.make_jaxpr(body, return_shape=True)(init)
        require_structure("while_loop", init, after)
        tested = _trace_condition(cond, init)
        forwarded = set(range(len(leaves))) - set(_carried(stepped, len(leaves)))
        widened = [
            leaf if index in forwarded else _widened(leaf, result, tested.out_avals[0])
            for index, (leaf, result) in enumerate(zip(leaves, stepped.out_avals, strict=True))
        ]
        if all(new is old for new, old in zip(widened, leaves, strict=True)):
            break
        leaves = widened
    require_types("while_loop", init, stepped.out_avals, promote=False)
    test, step = map(with_constants_as_arguments, (tested, stepped))
    program = _Program(test, step, depth_for(bound), limit)
    leaves, finished = _compiled_run(program, tested.consts, stepped.consts, leaves)
    return jax.tree.unflatten(structure, leaves), finished


def _in_python(cond: AnyFunction, body: AnyFunction, carry: Any, limit: int | None) -> Any:
    """For debugging: the body sees concrete values."""
    steps = 0
    while (more := cond(carry := jax.tree.map(jnp.asarray, carry))) and steps != limit:
        carry, steps = body(carry), steps + 1
    return carry, jnp.logical_not(more)


def _trace_condition(cond: AnyFunction, init: Any) -> Any:
    tested, answer = jax.make_jaxpr(cond, return_shape=True)(init)
    if getattr(answer, "shape", None) != () or answer.dtype != bool:
        described = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", answer)
        raise TypeError(
            f"while_loop: cond returned {described}. Return one boolean: compare the value, and "
            "reduce an array with any() or all()."
        )
    return tested


def _widened(leaf: Any, result: Any, predicate: Any) -> Any:
    """A Python scalar takes the body's dtype; under `shard_map`, a constant starts to vary."""
    if jax.typeof(leaf).weak_type and jnp.issubdtype(result.dtype, jnp.number):
        dtype = jnp.result_type(leaf, result.dtype)
        if dtype != jax.typeof(leaf).dtype:
            leaf = jax.lax.convert_element_type(leaf, dtype)
    axes = result.manual_axis_type.varying | predicate.manual_axis_type.varying
    missing = tuple(axes - varying_axes(leaf))
    return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf


def _carried(stepped: Any, size: int) -> tuple[int, ...]:
    """The leaves that the body changes. The others, such as a dataset, need no checkpoints."""
    inputs, results = stepped.jaxpr.invars[-size:], stepped.jaxpr.outvars
    return tuple(index for index in range(size) if results[index] is not inputs[index])


def _run(
    program: _Program,
    cond_constants: list[Any],
    body_constants: list[Any],
    leaves: list[Any],
) -> tuple[list[Any], jax.Array | None]:
    size, split = len(leaves), len(leaves) + len(cond_constants)
    arguments = [*leaves, *cond_constants, *body_constants]
    end, carried = len(arguments), _carried(program.body, size)

    def cond(arguments: Arguments) -> jax.Array:
        return jaxpr_as_fun(program.cond)(*arguments[size:split], *arguments[:size])[0]

    def step(arguments: Arguments) -> Some:
        return pick(jaxpr_as_fun(program.body)(*arguments[split:end], *arguments[:size]), carried)

    def goes_on(arguments: Arguments) -> jax.Array:
        more = cond(arguments)
        return more if program.limit is None else more & (arguments[end] < program.limit)

    body = Body(step, carried)
    effects = program.cond.effects | program.body.effects
    replayable = all(type(effect).__name__ in _REPEATABLE for effect in effects)
    inputs = [jax.lax.stop_gradient(x) if replayable else x for x in arguments]
    counting, inputs = _counting(body, cond, inputs)
    carry = jax.lax.while_loop(
        lambda carry: goes_on(put(inputs, carry)),
        lambda carry: counting.step(put(inputs, carry)),
        pick(inputs, counting.carried),
    )
    count = carry.pop(end)
    finished = None if program.limit is None else ~cond(put(inputs, carry))
    if replayable:
        named = frozenset(x for x in program.body.effects if type(x).__name__ == _NAMED_AXIS)
        carry |= with_derivative(carry, body, named, program.depth, count, arguments)
    return put(arguments, carry)[:size], finished


_compiled_run = jax.jit(_run, static_argnums=0)


def _counting(body: Body, cond: Condition, arguments: Arguments) -> tuple[Body, list[jax.Array]]:
    """Adds a last argument that counts the steps, up to `MAX_STEPS`. XLA drops it if unused."""
    place = len(arguments)

    def step(arguments: Arguments) -> Some:
        following = jnp.minimum(arguments[place], MAX_STEPS - 1) + 1
        return {**body.step(arguments[:place]), place: following}

    zero = jnp.zeros_like(cond(arguments), jnp.int32)  # It varies between devices as cond does.
    return Body(step, (*body.carried, place)), [*arguments, zero]
