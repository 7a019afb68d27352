"""A user's JAX function, applied to each element."""

from typing import Any

import jax

from jaxflow._tracing import AnyFunction
from jaxflow.data.core.arguments import function
from jaxflow.data.core.function import Function, trace
from jaxflow.data.core.indexed import Plan, Unary
from jaxflow.data.core.metadata import Metadata, derive, require_decoded
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import Chained, Pipeline, Pulled, Stream, derive_stream
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.ops.shared.functions import mapped


@pytree
class Map(Unary):
    function: Function

    def assemble(self, plan: Plan, axes: int) -> Element:
        return self.function.over(axes, self.upstream.assemble(plan, axes))


@pytree
class StreamMap(Chained):
    function: Function

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        pulled = self.upstream.pull(state, epoch, requested, capacity)
        return pulled._replace(block=self.function.over(1, pulled.block))

    def skipped(self, state: Any, count: jax.Array) -> Any:
        return self.upstream.skipped(state, count)


def _traced(verb: str, f: AnyFunction, upstream: Metadata) -> tuple[Function, dict[str, Any]]:
    require_decoded(verb, upstream)
    traced = trace(verb, f, Spec.of((upstream.spec.tree(),)))
    return traced, mapped(upstream, traced)


def on_stream(upstream: Stream, f: AnyFunction, verb: str = "map") -> Stream:
    traced, changes = _traced(verb, f, upstream.meta)
    return StreamMap(*derive_stream(verb, [upstream], **changes), upstream, traced)


def build(upstream: Pipeline, f: Any) -> Built:
    f = function("map", "f", f)
    if isinstance(upstream, Stream):
        return on_stream(upstream, f), stage("map", f)
    traced, changes = _traced("map", f, upstream.meta)
    return Map(derive("map", [upstream], **changes), upstream, traced), stage("map", f)
