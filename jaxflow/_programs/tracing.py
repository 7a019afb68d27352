"""Traces a user's function as it is now, and finds the program if it has been met before.

JAX recognises a function by identity, and so misses a variable that has changed. Here the function
is always traced, and what is recognised is the trace.
"""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Hashable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from jaxflow._jaxprs import ClosedJaxpr, with_constants_as_arguments
from jaxflow._programs.fingerprint import Fingerprint, with_constants
from jaxflow._programs.rewriting import Rewriter
from jaxflow._tracing import AnyFunction, keeping_64_bits


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr that takes its constants first. Equal traces share one, so identity is enough."""

    jaxpr: ClosedJaxpr

    def __deepcopy__(self, memo: Any) -> "Program":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A dataset with a map cannot be pickled: traced again elsewhere, the function might "
            "compute something else. Build the pipeline in each process, and store a handle."
        )


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["constants"], meta_fields=["program"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class Closure:
    """A program, and the arrays that its function closed over. No cache holds those."""

    program: Program
    constants: list[Any]

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        """The leaves of the function's result."""
        return jaxpr_as_fun(self.program.jaxpr)(*self.constants, *jax.tree.leaves(arguments))


def closures_in(tree: Any) -> list[Closure]:
    """The functions that a pytree holds, such as a pipeline."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Closure))
    return [part for part in parts if isinstance(part, Closure)]


_programs = weakref.WeakValueDictionary[Hashable, Program]()


def trace(verb: str, function: AnyFunction, call: AnyFunction, *arguments: Any) -> tuple[Any, Any]:
    """The closed jaxpr of `call`, which wraps the user's `function`, and its result's shapes."""

    def fresh(*arguments: Any) -> Any:
        return call(*arguments)

    # JAX's own errors then name the user's function, and not the wrapper.
    fresh.__wrapped__ = function  # type: ignore[attr-defined]
    try:
        return jax.make_jaxpr(fresh, return_shape=True)(*arguments)
    except Exception as error:
        error.add_note(f"This happened while {verb} traced {described(function)} with JAX.")
        raise


def closure_of(closed: ClosedJaxpr, differentiable: bool) -> Closure:
    """Unless the result is `differentiable`, its program may have another's derivative rules."""
    own = Fingerprint(closed)
    needs_rules = differentiable and own.has_derivative_rules
    key = own, _derivative(closed) if needs_rules else None
    if (program := _programs.get(key)) is None:
        program = _programs[key] = Program(_detached(with_constants_as_arguments(closed)))
    return Closure(program, list(map(on_device, closed.consts)))


def unshared_closure_of(closed: ClosedJaxpr) -> Closure:
    """For jaxflow's own functions, which are traced only while something around them is."""
    return Closure(Program(with_constants_as_arguments(closed)), list(closed.consts))


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def described(function: Any) -> str:
    """Its name and, since most are lambdas, where it was written."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return name_of(function) + (f" ({code.co_filename}:{code.co_firstlineno})" if code else "")


def _derivative(closed: ClosedJaxpr) -> Hashable:
    """Custom rules are Python functions, which can be compared only by what they trace to."""
    jaxpr = with_constants_as_arguments(closed)

    def pullback(*arguments: Any) -> Any:
        def inexact_results(*arguments: Any) -> list[jax.Array]:
            results = jaxpr_as_fun(jaxpr)(*arguments)
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        results, pull = jax.vjp(inexact_results, *arguments)
        return [x for x in pull(results) if x.dtype != jax.dtypes.float0]

    # A function need not have a derivative. It then shares its program with no other.
    with contextlib.suppress(Exception):
        return with_constants(jax.make_jaxpr(pullback)(*jaxpr.in_avals))
    return object()


def on_device(constant: Any) -> Any:
    if not isinstance(constant, np.ndarray):
        return constant
    with keeping_64_bits([constant]), jax.core.eval_context():
        return jax.device_put(constant.copy())


def _copied(value: Any) -> Any:
    if isinstance(value, Literal) and isinstance(value.val, np.ndarray):
        return Literal(value.val.copy(), value.aval)
    return value.copy() if isinstance(value, np.ndarray) else value


def _with_copied_operands(equation: JaxprEqn) -> JaxprEqn:
    if not any(isinstance(atom, Literal) for atom in equation.invars):
        return equation
    return equation.replace(invars=list(map(_copied, equation.invars)))


# A trace holds either the user's NumPy array, which may change, or its 32-bit copy, which JAX hands
# to later traces for as long as it lives. A program that is kept must hold neither.
_detached = Rewriter(_with_copied_operands, _copied)
