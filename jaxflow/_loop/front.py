"""Traces a condition and a body, and runs them as one `lax.while_loop` with our derivative."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxflow._carry import promoted, require_structure, require_types
from jaxflow._jaxprs import ClosedJaxpr
from jaxflow._loop.body import Arguments, Body, LeavesByIndex, pick, put
from jaxflow._loop.convolutions import for_loops
from jaxflow._loop.groups import while_in_groups
from jaxflow._loop.result import with_derivative
from jaxflow._loop.schedule import MAX_STEPS, depth_for
from jaxflow._programs.compiling import bounded_jit
from jaxflow._programs.tracing import Closure, closure_of, trace, unshared_closure_of
from jaxflow._tracing import AnyFunction, is_debugging, is_tracing, varying_axes

Carry = TypeVar("Carry")
Condition = Callable[[Arguments], jax.Array]


def loop(
    cond: Callable[[Carry], Any],
    body: Callable[[Carry], Carry],
    init: Carry,
    bound: int | None = None,
    short_turns: bool = False,
) -> Carry:
    """`lax.while_loop`, differentiable. `bound` promises a number of steps, to save memory.

    With `short_turns`, such as one for each row, a GPU takes many between waits for the host.
    """
    most = bound if short_turns else None
    return _call(cond, body, init, bound, None, is_users=False, grouped_up_to=most)[0]


def users_loop(
    cond: Callable[[Carry], Any], body: Callable[[Carry], Carry], init: Carry, limit: int | None
) -> tuple[Carry, jax.Array | None]:
    """Takes at most `limit` steps and, if there is one, says whether the condition turned false."""
    return _call(cond, body, init, limit, limit, is_users=True)


def _call(
    cond: AnyFunction,
    body: AnyFunction,
    init: Any,
    bound: int | None,
    limit: int | None,
    is_users: bool,
    grouped_up_to: int | None = None,
) -> tuple[Any, Any]:
    if is_debugging():
        with contextlib.suppress(jax.errors.TracerBoolConversionError):
            return _in_python(cond, body, init, limit)

    def traced(function: AnyFunction) -> tuple[Any, Any]:
        if is_users:
            return trace("while_loop", function, function, init)
        return jax.make_jaxpr(function, return_shape=True)(init)

    leaves, structure = jax.tree.flatten(init)
    while True:  # Until the carry's types are those that the body gives it.
        init = jax.tree.unflatten(structure, leaves)
        stepped, after = traced(body)
        require_structure("while_loop", init, after)
        tested, answer = traced(cond)
        _require_boolean(answer)
        forwarded = set(range(len(leaves))) - set(_carried(stepped, len(leaves)))
        widened = [
            leaf if index in forwarded else _widened(leaf, result, tested.out_avals[0])
            for index, (leaf, result) in enumerate(zip(leaves, stepped.out_avals, strict=True))
        ]
        if all(new is old for new, old in zip(widened, leaves, strict=True)):
            break
        leaves = widened
    require_types("while_loop", init, stepped.out_avals, promote=False)
    if is_users:
        test, step = (closure_of(each, is_tracing()) for each in (tested, stepped))
        run = _run.jitted(step, test.program)
    else:
        test, step = map(unshared_closure_of, (tested, stepped))
        run = functools.partial(_run.function, grouped_up_to=grouped_up_to)
    leaves, finished = run(step, test, depth_for(bound), limit, leaves)
    return jax.tree.unflatten(structure, leaves), finished


def _in_python(cond: AnyFunction, body: AnyFunction, carry: Any, limit: int | None) -> Any:
    """For debugging: the body sees concrete values."""
    steps = 0
    while (more := cond(carry := jax.tree.map(jnp.asarray, carry))) and steps != limit:
        carry, steps = body(carry), steps + 1
    return carry, jnp.logical_not(more)


def _require_boolean(answer: Any) -> None:
    if getattr(answer, "shape", None) != () or answer.dtype != bool:
        described = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", answer)
        raise TypeError(
            f"while_loop: cond returned {described}. Return one boolean: compare the value, and "
            "reduce an array with any() or all()."
        )


def _widened(leaf: Any, result: Any, predicate: Any) -> Any:
    """A Python scalar takes the body's dtype; under `shard_map`, a constant starts to vary."""
    leaf = promoted(leaf, result)
    axes = result.manual_axis_type.varying | predicate.manual_axis_type.varying
    missing = tuple(axes - varying_axes(leaf))
    return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf


def _carried(stepped: Any, size: int) -> tuple[int, ...]:
    """The leaves that the body changes. The others, such as a dataset, need no checkpoints."""
    inputs, results = stepped.invars[-size:], stepped.outvars
    return tuple(index for index in range(size) if results[index] is not inputs[index])


@bounded_jit(2, 3)
def _run(
    stepped: Closure,
    tested: Closure,
    depth: int,
    limit: int | None,
    leaves: list[Any],
    grouped_up_to: int | None = None,
) -> tuple[list[Any], jax.Array | None]:
    test, plain = tested.program.jaxpr, stepped.program.jaxpr
    size, split = len(leaves), len(leaves) + len(tested.constants)
    arguments = [*leaves, *tested.constants, *stepped.constants]
    end, carried = len(arguments), _carried(plain, size)

    def cond(arguments: Arguments) -> jax.Array:
        return jaxpr_as_fun(for_loops(test))(*arguments[size:split], *arguments[:size])[0]

    def step(jaxpr: ClosedJaxpr, arguments: Arguments) -> LeavesByIndex:
        return pick(jaxpr_as_fun(jaxpr)(*arguments[split:end], *arguments[:size]), carried)

    def goes_on(arguments: Arguments) -> jax.Array:
        more = cond(arguments)
        return more if limit is None else more & (arguments[end] < limit)

    body, forward = (Body(functools.partial(step, x), carried) for x in (plain, for_loops(plain)))
    effects = test.effects | plain.effects
    replayable = all(
        isinstance(effect, _named_axis_effects() + _debug_effects()) for effect in effects
    )
    inputs = [jax.lax.stop_gradient(x) if replayable else x for x in arguments]
    counting, inputs = _counting(forward, cond, inputs)
    carry = _looped(goes_on, counting, inputs, grouped_up_to)
    count = carry.pop(end)
    finished = None if limit is None else ~cond(put(inputs, carry))
    if replayable:
        named = frozenset(x for x in plain.effects if isinstance(x, _named_axis_effects()))
        carry |= with_derivative(carry, body, named, depth, count, arguments)
    return put(arguments, carry)[:size], finished


def _looped(goes_on: Condition, body: Body, inputs: Arguments, grouped_up_to: int | None) -> Any:
    first = pick(inputs, body.carried)

    def test(carry: LeavesByIndex) -> jax.Array:
        return goes_on(put(inputs, carry))

    def step(carry: LeavesByIndex) -> LeavesByIndex:
        return body.step(put(inputs, carry))

    one_by_one = functools.partial(jax.lax.while_loop, test, step)
    if grouped_up_to is None or grouped_up_to < 2:
        return one_by_one(first)
    in_groups = functools.partial(while_in_groups, test, step, most=grouped_up_to)
    return jax.lax.platform_dependent(first, cuda=in_groups, rocm=in_groups, default=one_by_one)


@functools.cache
def _named_axis_effects() -> tuple[type, ...]:
    """A step that is recomputed may repeat these. JAX exports no types, but a trace shows them."""
    with jax.core.eval_context():
        traced = jax.make_jaxpr(lambda: jax.lax.axis_index("lanes"), axis_env=[("lanes", 2)])()
    return tuple(map(type, traced.effects))


@functools.cache
def _debug_effects() -> tuple[type, ...]:
    """Likewise."""
    with jax.core.eval_context():
        return tuple(map(type, jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects))


def _counting(body: Body, cond: Condition, arguments: Arguments) -> tuple[Body, list[jax.Array]]:
    """Adds a last argument that counts the steps, up to `MAX_STEPS`. XLA drops it if unused."""
    place = len(arguments)

    def step(arguments: Arguments) -> LeavesByIndex:
        following = jnp.minimum(arguments[place], MAX_STEPS - 1) + 1
        return {**body.step(arguments[:place]), place: following}

    zero = jnp.zeros_like(cond(arguments), jnp.int32)  # It varies between devices as cond does.
    return Body(step, (*body.carried, place)), [*arguments, zero]
