"""Traces a condition and a body, and runs them as one `lax.while_loop` with our derivative."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import jaxpr_as_fun

from jaxflow._carry import require_structure, require_types
from jaxflow._elementwise import nan_unless
from jaxflow._loop.body import Arguments, Body, Some, is_inexact, pick, put
from jaxflow._loop.repeat import Repeat
from jaxflow._loop.schedule import MAX_STEPS, depth_for
from jaxflow._tracing import AnyFunction, referable, varying_axes

__all__ = ["MAX_STEPS", "limited_loop", "loop"]

Carry = TypeVar("Carry")
Condition = Callable[[Arguments], jax.Array]

# Effects that may happen again when a step is recomputed. JAX exports no types for them.
_NAMED_AXIS = "NamedAxisEffect"
_REPEATABLE = {_NAMED_AXIS, "DebugEffect", "InternalMutableArrayEffect"}


def loop(
    cond: Callable[[Carry], Any],
    body: Callable[[Carry], Carry],
    init: Carry,
    bound: int | None = None,
) -> Carry:
    """`lax.while_loop`, differentiable. `bound` promises a number of steps, to save memory."""
    return _call(cond, body, init, bound, enforce=False)[0]


def limited_loop(
    cond: Callable[[Carry], Any], body: Callable[[Carry], Carry], init: Carry, limit: int
) -> tuple[Carry, jax.Array]:
    """Takes at most `limit` steps, and also says whether the condition had turned false."""
    return _call(cond, body, init, limit, enforce=True)


class _Program(NamedTuple):
    """Both jaxprs take their constants, and then the carry."""

    cond: Any
    body: Any
    bound: int | None
    enforce: bool


def _call(
    cond: AnyFunction, body: AnyFunction, init: Any, bound: int | None, enforce: bool
) -> tuple[Any, Any]:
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
    if any(type(x).__name__ not in _REPEATABLE for x in stepped.effects | tested.effects):
        run: AnyFunction = functools.partial(_run, differentiable=False)
    else:
        run = _compiled_run
    program = _Program(_opened(tested), _opened(stepped), bound, enforce)
    leaves, finished = run(program, tested.consts, stepped.consts, leaves)
    return jax.tree.unflatten(structure, leaves), finished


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


_OPENED: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def _opened(closed: Any) -> Any:
    """The same jaxpr with its constants as arguments, so that no cache keeps them alive."""
    if closed not in _OPENED:
        evaluate = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        _OPENED[closed] = jax.make_jaxpr(evaluate)(closed.consts, *closed.in_avals)
    return _OPENED[closed]


def _run(
    program: _Program,
    cond_constants: list[Any],
    body_constants: list[Any],
    leaves: list[Any],
    differentiable: bool = True,
) -> tuple[list[Any], jax.Array | None]:
    size, split = len(leaves), len(leaves) + len(cond_constants)
    arguments = [*leaves, *cond_constants, *body_constants]
    end, carried = len(arguments), _carried(program.body, size)

    def cond(arguments: Arguments) -> jax.Array:
        return jaxpr_as_fun(program.cond)(*arguments[size:split], *arguments[:size])[0]

    def step(arguments: Arguments) -> Some:
        return pick(jaxpr_as_fun(program.body)(*arguments[split:end], *arguments[:size]), carried)

    body, goes_on = Body(step, carried), cond
    if program.enforce:
        body, arguments = _counting(body, cond, arguments)

        def goes_on(arguments: Arguments) -> jax.Array:
            return cond(arguments) & (arguments[end] < (program.bound or 0))

    if differentiable:
        named = (x for x in program.body.effects if type(x).__name__ == _NAMED_AXIS)
        carry = _iterate(goes_on, body, frozenset(named), depth_for(program.bound), arguments)
    else:
        carry = _while_loop(goes_on, body, arguments)
    final = put(arguments, carry)
    return final[:size], ~cond(final) if program.enforce else None


_compiled_run = jax.jit(_run, static_argnums=0)


def _while_loop(cond: Condition, body: Body, arguments: Arguments) -> Some:
    return jax.lax.while_loop(
        lambda carry: cond(put(arguments, carry)),
        lambda carry: body.step(put(arguments, carry)),
        pick(arguments, body.carried),
    )


def _counting(body: Body, cond: Condition, arguments: Arguments) -> tuple[Body, list[jax.Array]]:
    """Adds a last argument that counts the steps, up to `MAX_STEPS`."""
    place = len(arguments)

    def step(arguments: Arguments) -> Some:
        following = jnp.minimum(arguments[place], MAX_STEPS - 1) + 1
        return {**body.step(arguments[:place]), place: following}

    zero = jnp.zeros_like(cond(arguments), jnp.int32)  # It varies between devices as cond does.
    return Body(step, (*body.carried, place)), [*arguments, zero]


def _iterate(
    cond: Condition, body: Body, effects: frozenset[Any], depth: int, arguments: Arguments
) -> Some:
    def rule(primals: tuple[Arguments], tangents: tuple[Arguments]) -> tuple[Some, Some]:
        (arguments,) = primals
        given = {
            index: tangent
            for index, tangent in enumerate(tangents[0])
            if is_inexact(arguments[index]) and not isinstance(tangent, SymbolicZero)
        }
        perturbed = body.perturbed(arguments, given)
        counting, counted = _counting(body.differentiated(perturbed), cond, arguments)
        carry = _iterate(cond, counting, effects, depth, counted)
        count = carry.pop(len(arguments))
        pushed = {index: zero_from_primal(x, symbolic_zeros=True) for index, x in carry.items()}
        if outputs := tuple(sorted(perturbed & carry.keys())):
            exact = count < MAX_STEPS
            results = Repeat(outputs, effects, body, depth).push(count * exact, arguments, given)
            pushed |= {index: nan_unless(exact, x) for index, x in results.items()}
        return carry, pushed

    run = jax.custom_jvp(lambda arguments: _while_loop(cond, body, arguments))
    run.defjvp(rule, symbolic_zeros=True)
    return run(list(arguments))
