"""Jaxprs and their constants, on every supported JAX.

JAX 0.10 wraps a `Jaxpr` in a `ClosedJaxpr`, which holds the values of its constants. Later
releases have one class for both, and are removing the spellings that wrap and unwrap. Only this
module knows the difference.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

__all__ = ["ClosedJaxpr", "equations_in", "unwrapped", "with_constants_as_arguments", "wrapped"]

_IS_ONE_CLASS = hasattr(Jaxpr, "consts")

if TYPE_CHECKING:
    ClosedJaxpr = Any  # Which class it is depends on the release.
elif _IS_ONE_CLASS:
    ClosedJaxpr = Jaxpr
else:
    from jax.extend.core import ClosedJaxpr


def unwrapped(closed: ClosedJaxpr) -> Jaxpr:
    """The form that `dce_jaxpr` and `eval_jaxpr` take."""
    return closed if _IS_ONE_CLASS else closed.jaxpr


def wrapped(jaxpr: Jaxpr) -> ClosedJaxpr:
    """The form that `jaxpr_as_fun` takes, of a jaxpr with no constants."""
    return jaxpr if _IS_ONE_CLASS else ClosedJaxpr(jaxpr, [])


def with_constants_as_arguments(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same computation, taking `closed.consts` first, so that no cache keeps them alive."""
    inputs = [*closed.constvars, *closed.invars]
    return wrapped(unwrapped(closed).replace(constvars=[], invars=inputs))


def equations_in(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Its own, and those of every jaxpr inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner)
