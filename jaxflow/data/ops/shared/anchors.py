"""Finds the one row that stands for each element, by the index arithmetic that fetches it.

That row, its *anchor*, gives an element its series and its time. For a window it is the last row,
and for a forecast window the last row of its context.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import planning, wide
from jaxflow.data.core.indexed import Operator, Plan, Reordering, Request, is_lookup
from jaxflow.data.core.metadata import inputs_of, map_inputs
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.wide import u64
from jaxflow.data.ops.shared.origins import Probe
from jaxflow.data.ops.windows import Windows
from jaxflow.data.ops.zip_datasets import Zip


@pytree
class _WindowAnchor(Reordering):
    windows: Windows

    def locate(self, request: Request) -> Plan:
        rows, shape = self.windows.rows(request), self.windows.shape
        place = rows.xp.asarray([(shape.context or shape.size) - 1], np.int64)
        return self.upstream.locate(Request(rows.of_run(place)[..., 0], rows.epoch))


@pytree
class Anchors:
    """Traces elements back to the operators at which it *stops*, laid end to end."""

    pipeline: Operator
    offsets: tuple[int, ...] = static()
    """Where the elements of each stop begin."""

    def locate(self, request: Request) -> Any:
        return self._joined(self.pipeline.locate(request.each()))

    def at(self, positions: Any) -> Any:
        """On the host, in the first epoch."""
        plan = planning.plan_at(self.pipeline, np.asarray(positions, u64))
        return self._joined(plan).astype(np.int64)

    def _joined(self, plan: Plan) -> Any:
        result = None
        lookups = filter(is_lookup, jax.tree.leaves(plan, is_lookup))
        for lookup, offset in zip(lookups, self.offsets, strict=True):
            xp = wide.namespace(lookup.index)
            own = wide.unpack(lookup.index, xp) + u64(offset)
            result = own if result is None else xp.where(lookup.needed, own, result)
        return result


def traced_back(
    operator: Operator, stops_at: Callable[[Operator], bool], choose: Callable[[Any], Operator]
) -> tuple[Operator, list[Any]]:
    """The pipeline for `Anchors`, and its stops. `choose` picks the input of a zip to follow."""
    stops: list[Operator] = []

    def follow(node: Any) -> Operator:
        if not inputs_of(node) or stops_at(node):
            stops.append(node)
            return Probe(node.meta)
        if isinstance(node, Zip):
            return follow(choose(node.inputs))
        if isinstance(node, Windows):
            alone = dataclasses.replace(node, upstream=Probe(node.upstream.meta))
            return _WindowAnchor(node.meta, follow(node.upstream), alone)
        return map_inputs(follow, node)

    return follow(operator), stops
