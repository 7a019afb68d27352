"""A user's JAX function, applied to each element."""

from typing import Any

import jax

from jaxflow.data.core.arguments import function
from jaxflow.data.core.function import Function, trace
from jaxflow.data.core.indexed import Plan, Unary
from jaxflow.data.core.metadata import derive, require_decoded
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import Chained, Pipeline, Pulled, Stream, derive_stream
from jaxflow.data.handles.rebatching import one_for_one
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.ops.shared.columns import laid_out_for
from jaxflow.data.ops.shared.functions import mapped


@pytree
class Map(Unary):
    function: Function
    moves_rows, varying = False, ()

    def assemble(self, plan: Plan, axes: int) -> Element:
        return self.function.over(axes, self.upstream.assemble(plan, axes))


@pytree
class StreamMap(Chained):
    function: Function
    moves_rows = False

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        pulled = self.upstream.pull(state, epoch, requested, capacity)
        return pulled._replace(block=self.function.over(1, pulled.block))

    def skipped(self, state: Any, count: jax.Array) -> Any:
        return self.upstream.skipped(state, count)


def build(upstream: Pipeline, f: Any) -> Built:
    f = function("map", "f", f)
    require_decoded("map", upstream.meta)
    traced = trace("map", f, Spec.of((upstream.meta.spec.tree(),)))
    upstream = laid_out_for(traced, upstream)
    changes, last = mapped(upstream.meta, traced), stage("map", f)
    if isinstance(upstream, Stream):
        return StreamMap(*derive_stream("map", [upstream], **changes), upstream, traced), last
    return Map(derive("map", [upstream], **changes), upstream, traced), last


declare("map", Trait.MAP | Trait.ANY_BATCH_SIZE, one_for_one)
