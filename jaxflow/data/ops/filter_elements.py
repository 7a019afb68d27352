"""The elements that pass a test."""

from typing import Any

import jax

from jaxflow.data.core import leaks
from jaxflow.data.core.arguments import function
from jaxflow.data.core.function import Function
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import Pipeline, derive_stream
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.ops.shared.compaction import Compaction
from jaxflow.data.ops.shared.functions import trace_predicate
from jaxflow.data.ops.shared.in_order import as_stream


@pytree
class Filter(Compaction):
    predicate: Function

    def entries(
        self, block: Element, position: jax.Array, capacity: int
    ) -> tuple[Element, jax.Array]:
        return block, self.predicate.over(1, block)


def build(pipeline: Pipeline, predicate: Any) -> Built:
    predicate, upstream = function("filter", "predicate", predicate), as_stream(pipeline)
    traced = trace_predicate("filter", predicate, upstream.meta)
    gains = leaks.picking_by("filter", upstream.meta, *traced.marks(upstream.meta.marks))
    fields = derive_stream("filter", [upstream], gains=gains)
    return Filter(*fields, upstream, traced), stage("filter", predicate)
