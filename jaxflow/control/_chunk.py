"""The compiled part of `run`: a fold that also records each step's metrics."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._carry import require_structure, require_unchanged
from jaxflow._elementwise import set_row
from jaxflow._tracing import AnyFunction, once_per_function
from jaxflow.control._parts import Parts, separate
from jaxflow.control._ties import tie, untie
from jaxflow.data._reading import AnyState, Pipeline, fold_elements
from jaxflow.data.core.budget import affordable
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.host.loading import fold_loaded
from jaxflow.data.indexed.base import Operator, Plan
from jaxflow.data.indexed.blocks import element_from
from jaxflow.data.streams.base import Stream

_METRICS_BYTES = 4 * 2**20
_MAX_STEPS = 2**16

_Loop = tuple[Parts, Any, jax.Array]
"""The carry, the rows of metrics, and how many of those are filled."""


class Compiled(NamedTuple):
    step: AnyFunction
    """`(parts, element) -> (parts, metrics)`"""
    chunk: AnyFunction
    """`(parts, pipeline, state, steps) -> (parts, state, metrics)`, with `capacity` metric rows."""
    loaded_chunk: AnyFunction
    """`(parts, operator, plans, span) -> (parts, metrics)`, for a block read from the host."""


@once_per_function
def compiled(user_step: AnyFunction) -> Compiled:
    @jax.jit
    def step(parts: Parts, element: Element) -> tuple[Parts, Any]:
        result = user_step(untie(parts.join()), element)
        if not isinstance(result, tuple | list) or len(result) != 2:
            count = len(result) if isinstance(result, tuple | list) else 1
            raise TypeError(
                f"run: step returned {count} value{'s' * (count != 1)}. Return a pair "
                "(carry, metrics), with None for no metrics."
            )
        carry = tie(result[0])
        require_structure("run", parts.join(), carry)
        return separate(carry, [leaf is None for leaf in parts.fixed]), result[1]

    def first(parts: Parts, pipeline: Pipeline) -> _Loop:
        metrics = jax.eval_shape(step, parts, element_type(pipeline))[1]
        blank = jax.tree.map(functools.partial(_blank_rows, capacity(Spec.of(metrics))), metrics)
        return parts, blank, jnp.uint32(0)

    def record(loop: _Loop, element: Element) -> _Loop:
        before, rows, count = loop
        after, latest = step(before, element)
        require_unchanged("run", before.tree(), after.tree())
        return jax.tree.map(_as_strong_as, before, after), set_row(rows, count, latest), count + 1

    @jax.jit
    def chunk(parts: Parts, pipeline: Pipeline, state: AnyState, steps: jax.Array) -> Any:
        start = first(parts, pipeline)
        (parts, rows, _), state = fold_elements(record, start, pipeline, state, steps)
        return parts, state, rows

    @jax.jit
    def loaded_chunk(parts: Parts, operator: Operator, plans: Plan, span: jax.Array) -> Any:
        return fold_loaded(record, first(parts, operator), operator, plans, span)[:2]

    return Compiled(step, chunk, loaded_chunk)


def element_type(operator: Pipeline) -> Element:
    """Like `element_spec`, with the sharding that is part of a type on an Explicit mesh."""
    if operator.sharding is None:
        return operator.outline.spec.tree()
    if isinstance(operator, Stream):
        return jax.eval_shape(operator.delivered, operator.outline.spec.tree())
    return jax.eval_shape(element_from, operator, jax.ShapeDtypeStruct((2,), jnp.uint32))


def _blank_rows(count: int, metric: Any) -> jax.Array:
    layout = jax.typeof(metric).sharding
    stacked = layout.update(spec=jax.P(None, *layout.spec)) if layout.mesh.explicit_axes else None
    return jnp.zeros((count, *metric.shape), metric.dtype, out_sharding=stacked)


def capacity(metrics: Spec) -> int:
    """The most steps in one chunk."""
    return affordable(_METRICS_BYTES, metrics.nbytes, _MAX_STEPS)


def _as_strong_as(old: jax.Array, new: jax.Array) -> jax.Array:
    """A leaf that turned weakly typed would make the next chunk compile again."""
    weakened = jax.typeof(new).weak_type and not jax.typeof(old).weak_type
    return jnp.asarray(new, new.dtype) if weakened else new
