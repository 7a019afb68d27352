"""Traces and applies the users' functions that several verbs take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import row, set_row
from jaxflow._tracing import AnyFunction
from jaxflow.data.core.arrays import narrowed
from jaxflow.data.core.function import Function, trace
from jaxflow.data.core.metadata import Metadata, require_decoded
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import count_up


def trace_predicate(verb: str, predicate: AnyFunction, upstream: Metadata) -> Function:
    require_decoded(verb, upstream)
    function = trace(verb, predicate, Spec.of((upstream.spec.tree(),)))
    if function.result != Spec.of(np.False_):
        raise TypeError(
            f"{verb}: the predicate returned {function.result}. Return one boolean: "
            "compare the value, and reduce an array with any() or all()."
        )
    return function


def trace_step(verb: str, f: AnyFunction, init: Any, *element: Spec) -> tuple[Function, Any, Spec]:
    """The function, its first carry as arrays, and the spec of what it yields."""

    def traced(carry: Any) -> tuple[Function, Any, Any]:
        function = trace(verb, f, Spec.of((carry, *(spec.tree() for spec in element))))
        result = function.result.tree()
        if (
            not isinstance(result, tuple | list)
            or len(result) != 2
            or not jax.tree.leaves(result[1])
        ):
            raise TypeError(
                f"{verb}: f returned {function.result}. Return a pair (carry, element)."
            )
        return function, result[0], result[1]

    def promoted(given: Any, array: jax.Array, returned: Any) -> jax.Array:
        """A Python scalar takes the dtype that the step gives it, as in `lax.scan`."""
        is_weak = type(given) in (int, float, complex) and jnp.issubdtype(
            returned.dtype, jnp.number
        )
        return jnp.asarray(given, jnp.result_type(given, returned.dtype)) if is_weak else array

    carry = jax.tree.map(lambda leaf: narrowed(f"{verb}: init", leaf), init)
    function, after, output = traced(carry)
    if Spec.of(after) != Spec.of(carry) and Spec.of(after).structure == Spec.of(carry).structure:
        carry = jax.tree.map(promoted, init, carry, after)
        function, after, output = traced(carry)
    if Spec.of(after) != Spec.of(carry):
        raise TypeError(
            f"{verb}: f changed the carry from {Spec.of(carry)} to {Spec.of(after)}. Start it with "
            "the structure, shapes and dtypes that f returns."
        )
    return function, carry, Spec.of(output)


def mapped(upstream: Metadata, function: Function) -> dict[str, Any]:
    """What a map changes in the metadata."""
    return {"spec": function.result, "marks": function.marks(upstream.marks)}


def scanned(step: Function, carry: Any, block: Element, count: Any, *inputs: Element) -> Any:
    """The carry after `count` steps, and the block with what they gave."""

    def body(place: jax.Array, before: Any) -> Any:
        carry, block = before
        carry, element = step.over(0, carry, *row(inputs, place))
        return carry, set_row(block, place, element)

    return count_up(body, (carry, block), count, len(jax.tree.leaves(block)[0]), short_turns=True)
