"""The elements before the first that fails a test."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core import leaks
from jaxflow.data.core.arguments import function
from jaxflow.data.core.function import Function
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.stream import Pipeline, Pulled, Stateful, derive_stream, iota
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.ops.shared.functions import trace_predicate
from jaxflow.data.ops.shared.in_order import as_stream


@pytree
class TakeWhile(Stateful):
    """The state is whether the predicate has failed, and then the input's."""

    predicate: Function

    def start(self) -> Any:
        return jnp.zeros((), bool), self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        requested = jnp.where(state[0], 0, requested)
        block, count, inner, fault = self.upstream.pull(state[1], epoch, requested, capacity)
        passed = jnp.where(self.predicate.over(1, block), count, iota(capacity)).min()
        stops = passed < count
        fault = jnp.where(stops, 0, fault)
        return Pulled(block, jnp.minimum(passed, count), (state[0] | stops, inner), fault)


def build(pipeline: Pipeline, predicate: Any) -> Built:
    predicate, upstream = function("take_while", "predicate", predicate), as_stream(pipeline)
    traced = trace_predicate("take_while", predicate, upstream.meta)
    gains = leaks.picking(upstream.meta, any(traced.marks(upstream.meta.marks)))
    fields = derive_stream("take_while", [upstream], endless=False, gains=gains)
    return TakeWhile(*fields, upstream, traced), stage("take_while", predicate)
