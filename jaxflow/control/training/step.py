"""Traces the step of `run` or `predict`, which returns a carry and metrics."""

import dataclasses
import functools
from typing import Any

import jax

from jaxflow._carry import require_structure, require_unchanged
from jaxflow._programs.tracing import closure_of, trace
from jaxflow._tracing import AnyFunction
from jaxflow.control._stepping import TracedStep
from jaxflow.control._ties import tie
from jaxflow.control.training.parts import Parts, separate, stable_carry
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.read.base import Reader


def traced_step(
    verb: str, function: AnyFunction, step: AnyFunction, carry: Any, reader: Reader
) -> tuple[TracedStep, Spec, Parts]:
    """The step, which calls the user's `function`; its metrics; and the carry as it is kept."""
    element, checked, traces = reader.element_type(), functools.partial(_checked, step), []

    def carry_after(parts: Parts) -> Parts:
        traces.append(trace(verb, function, checked, parts, element))
        _, (after, _) = traces[-1]
        return after

    parts = stable_carry(tie(carry), carry_after, reader)
    closed, (after, metrics) = traces[-1]
    require_unchanged("run", parts.tree(), after.tree())

    def in_python(arrays: list[jax.Array], element: Element) -> list[jax.Array]:
        return jax.tree.leaves(checked(dataclasses.replace(after, arrays=arrays), element))

    closure = closure_of(closed, differentiable=False)
    types = tuple(closed.out_avals[len(parts.arrays) :])
    return TracedStep(closure, types, in_python), Spec.of(metrics), parts


def _checked(step: AnyFunction, parts: Parts, element: Element) -> tuple[Parts, Any]:
    result = step(parts.whole(), element)
    if not isinstance(result, tuple | list) or len(result) != 2:
        count = len(result) if isinstance(result, tuple | list) else 1
        raise TypeError(
            f"run: step returned {count} value{'s' * (count != 1)}. Return a pair "
            "(carry, metrics), with None for no metrics."
        )
    carry = tie(result[0])
    require_structure("run", parts.join(), carry)
    return separate(carry, [leaf is None for leaf in parts.fixed]), result[1]
