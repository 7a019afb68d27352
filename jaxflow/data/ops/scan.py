"""A user's function, applied to each element with a carry."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax

from jaxflow.data.core.arguments import function
from jaxflow.data.core.function import Function
from jaxflow.data.core.metadata import Lineage, Mark, Metadata, require_decoded
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import Pipeline, Pulled, Stateful, derive_stream
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.ops.shared.functions import scanned, trace_step
from jaxflow.data.ops.shared.in_order import as_stream


@pytree
class Scan(Stateful):
    """The state is the function's carry, and then the input's."""

    function: Function
    first: Any
    has_row_counters = False
    pulls_input_once = True

    def start(self) -> Any:
        return self.first, self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        inputs, count, inner, fault = self.upstream.pull(state[1], epoch, requested, capacity)
        carry, block = scanned(self.function, state[0], self.blank(capacity), count, inputs)
        return Pulled(block, count, (carry, inner), fault)


def build(pipeline: Pipeline, f: Any, init: Any) -> Built:
    f, upstream = function("scan", "f", f), as_stream(pipeline)
    require_decoded("scan", upstream.meta)
    traced, first, spec = trace_step("scan", f, init, upstream.meta.spec)
    marks = _scanned_marks(traced, len(jax.tree.leaves(first)), upstream.meta)
    fields = derive_stream("scan", [upstream], spec=spec, marks=marks)
    return Scan(*fields, upstream, traced, first), stage("scan", f, carry=Spec.of(first))


def _scanned_marks(function: Function, carried: int, upstream: Metadata) -> list[Mark]:
    """A part of the carry that moves on whatever the elements are is a position, like a counter."""
    reshuffles = Lineage.RESHUFFLES in upstream.lineage
    if not reshuffles and not upstream.marks:
        return []
    jaxpr, depends = function.closure.program.jaxpr, function.depends_on()
    inputs = jaxpr.invars[len(function.closure.constants) :]

    def spread(carry: list[Any], element: Sequence[Any]) -> list[Any]:
        """Hands values on from step to step, and gives those of the results."""
        for _ in range(carried + 1):
            results = [max(compress([*carry, *element], used), default=0) for used in depends]
            carry = list(map(max, carry, results))
        return results

    from_elements = spread([0] * carried, [1] * len(upstream.spec.leaves))
    counters = [
        Mark(reshuffles and not from_elements[n] and jaxpr.outvars[n] is not inputs[n])
        for n in range(carried)
    ]
    return list(map(Mark, spread(counters, upstream.leaf_marks)[carried:]))


declare("scan", Trait.HOLDS_ELEMENTS)
