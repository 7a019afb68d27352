"""Which source rows lie behind each element, so that `split` can keep a row in one part."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import planning
from jaxflow.data.core.budget import BLOCK_BYTES, block_length
from jaxflow.data.core.index_tables import Integers
from jaxflow.data.core.indexed import Lookup, Operator, Plan, Request, Source, Unary, is_lookup
from jaxflow.data.core.metadata import map_inputs, nodes_of
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.core.wide import u64
from jaxflow.data.ops.select import Select
from jaxflow.data.ops.shared.boundaries import ManySegments, OneSegment
from jaxflow.data.ops.sources import Arrays, Fingerprinted
from jaxflow.data.ops.zip_datasets import Zip

MAX_CHECKED = 2**30
"""The most rows of a source, and the most elements, that are checked one by one."""

_REMEDY = "Split first, and then concatenate, zip or oversample within a part."


@pytree
class Cached(Arrays, Fingerprinted):
    origin: Operator
    """The `index_arithmetic` of what was computed."""
    fingerprint = Fingerprinted.fingerprint


@pytree
class Probe(Source):
    """Stands in for a source. Its plan is the rows that would be read."""

    def locate(self, request: Request) -> Plan:
        return Lookup.of(request.each())

    def assemble(self, plan: Plan, axes: int) -> Element:
        raise AssertionError("a probe is only planned")


def index_arithmetic(operator: Operator) -> Operator:
    """The pipeline without its data and functions. It has the same segments."""
    if isinstance(operator, Cached):
        return operator.origin
    if isinstance(operator, Source):
        return Probe(operator.meta, identity=operator.identity)
    if isinstance(operator, Unary):
        upstream = index_arithmetic(operator.upstream)
        is_kept = operator.moves_rows
        if isinstance(operator, OneSegment | ManySegments):  # A cache's origin has its own.
            is_kept = not isinstance(operator.upstream, Cached)
        return dataclasses.replace(operator, upstream=upstream) if is_kept else upstream
    operator = map_inputs(index_arithmetic, operator)
    if not isinstance(operator, Zip):
        return operator
    # Features and labels mapped from one dataset need no check.
    distinct = {_reads(each): each for each in operator.inputs}
    return dataclasses.replace(operator, inputs=tuple(distinct.values()))


def _reads(operator: Operator) -> Hashable:
    """Equal for pipelines that plainly read the same rows in the same order."""
    leaves, structure = jax.tree.flatten(operator)
    return structure, *map(id, leaves), *(probe.identity.value for probe in probes_of(operator))


def probes_of(operator: Operator) -> list[Probe]:
    """In the order in which their plans come."""
    return [node for node in nodes_of(operator) if isinstance(node, Probe)]


def require_rows_apart(
    whole: Operator, part_of: Callable[[Integers], Integers], count: int
) -> None:
    """Raises if a source row is in two of `count` parts. `part_of` gives each position's part."""
    pipeline = index_arithmetic(whole)
    probes = probes_of(pipeline)
    uses = collections.Counter(probe.identity.value for probe in probes)
    doubles = any(isinstance(node, Select) and not node.is_distinct for node in nodes_of(pipeline))
    sizes = {x.identity.value: x.size for x in probes if doubles or uses[x.identity.value] > 1}
    if not sizes or not whole.size:
        return
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(pipeline)):
        raise ValueError(
            "split: this dataset may read a source row more than once, and its indices are traced, "
            f"so whether one is in two parts cannot be checked. {_REMEDY}"
        )
    if (largest := max(whole.size, *sizes.values())) > MAX_CHECKED:
        raise ValueError(
            "split: this dataset may read a source row more than once, and whether one is in two "
            f"parts is checked for up to {MAX_CHECKED:,} rows, not {largest:,}. {_REMEDY}"
        )
    # For each source row, its part counted from 1, or 0 while it has none.
    owners = {source: np.zeros(size, np.min_scalar_type(count)) for source, size in sizes.items()}
    with jax.core.eval_context():
        length = block_length(BLOCK_BYTES, planning.plan_bytes(pipeline), whole.size)
    for start in range(0, whole.size, length):
        positions = np.arange(start, min(start + length, whole.size))
        plans, parts = planning.plan_at(pipeline, positions.astype(u64)), part_of(positions) + 1
        lookups = filter(is_lookup, jax.tree.leaves(plans, is_lookup))
        for probe, lookup in zip(probes, lookups, strict=True):
            if probe.identity.value in owners:
                _claim(owners[probe.identity.value], lookup, parts)


def _claim(owners: Any, lookup: Any, parts: Integers) -> None:
    rows = lookup.index[..., 1][lookup.needed]
    claims = np.broadcast_to(parts, lookup.needed.T.shape).T[lookup.needed]
    earlier = owners[rows]
    owners[rows] = claims
    others = np.where(earlier > 0, earlier, owners[rows])
    if (shared := np.flatnonzero(others != claims)).size:
        raise ValueError(
            f"split: row {rows[shared[0]]:,} of a source occurs more than once in this dataset, "
            f"and would be in two parts. {_REMEDY}"
        )
