"""The compiled part of `run`: a fold that also records each step's metrics."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._carry import require_structure, require_unchanged
from jaxflow._tracing import AnyFunction, once_per_function
from jaxflow.control._parts import Parts, separate
from jaxflow.control._ties import tie, untie
from jaxflow.data._reading import AnyState, Pipeline, fold_elements, is_on_host
from jaxflow.data._spec import Element, Spec
from jaxflow.data.host.loading import fold_loaded
from jaxflow.data.indexed.blocks import affordable, element_from
from jaxflow.data.streams.base import Stream

_METRICS_BYTES = 4 * 2**20
_MAX_STEPS = 2**16


class Compiled(NamedTuple):
    step: AnyFunction
    """`(parts, element) -> (parts, metrics)`"""
    chunk: AnyFunction
    """`(parts, operator, state, steps) -> (parts, state, metrics)`, with `capacity` metric rows.

    For host data, `(parts, operator, loaded plans, span) -> (parts, metrics)`."""


@once_per_function
def compiled(user_step: AnyFunction) -> Compiled:
    @jax.jit
    def step(parts: Parts, element: Element) -> tuple[Parts, Any]:
        result = user_step(untie(parts.join()), element)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"run: step returned {jax.tree.structure(result)}. Return a pair (carry, metrics), "
                "with None for no metrics."
            )
        carry = tie(result[0])
        require_structure("run", parts.join(), carry)
        return separate(carry, [leaf is None for leaf in parts.fixed]), result[1]

    @jax.jit
    def chunk(parts: Parts, operator: Pipeline, state: AnyState, steps: jax.Array) -> Any:
        metrics = jax.eval_shape(step, parts, element_type(operator))[1]
        blank = jax.tree.map(functools.partial(_blank_rows, capacity(Spec.of(metrics))), metrics)

        def record(loop: tuple[Parts, Any, jax.Array], element: Element) -> Any:
            before, rows, count = loop
            after, latest = step(before, element)
            require_unchanged("run", before.tree(), after.tree())
            rows = jax.tree.map(
                lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, count, 0), rows, latest
            )
            return jax.tree.map(_as_strong_as, before, after), rows, count + 1

        start = parts, blank, jnp.uint32(0)
        if not isinstance(operator, Stream) and is_on_host(operator):
            return fold_loaded(record, start, operator, state, steps)[:2]
        (parts, rows, _), state = fold_elements(record, start, operator, state, steps)
        return parts, state, rows

    return Compiled(step, chunk)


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
