"""Which source rows lie behind each element, so that `split` can keep a row in one part."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._programs.compiling import bounded_jit
from jaxflow.data.core import wide
from jaxflow.data.core.budget import BLOCK_BYTES, affordable
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.indexed import blocks
from jaxflow.data.indexed.base import (
    Lookup,
    Operator,
    Plan,
    Request,
    Source,
    Unary,
    inputs_of,
    is_lookup,
)
from jaxflow.data.indexed.combine import Choice, Zip
from jaxflow.data.indexed.select import Select
from jaxflow.data.indexed.sources import Arrays
from jaxflow.data.indexed.tables import Integers

MAX_CHECKED = 2**30
"""The most rows of a source, and the most elements, that are checked one by one."""

_REMEDY = "Split first, and then concatenate, zip or oversample within a part."


@pytree
class Cached(Arrays):
    origin: Operator
    """The `index_arithmetic` of what was computed."""


@pytree
class _Probe(Source):
    """Stands in for a source. Its plan is the rows that would be read."""

    def locate(self, request: Request) -> Plan:
        index = request.each().index
        return Lookup(wide.pack(index), jnp.ones_like(index, bool), None, None, None)

    def assemble(self, plan: Plan, axes: int) -> Element:
        raise AssertionError("a probe is only planned")


def index_arithmetic(operator: Operator) -> Operator:
    """The pipeline without its data and functions."""
    if isinstance(operator, Cached):
        return operator.origin
    if isinstance(operator, Source):
        return _Probe(operator.outline, identity=operator.identity)
    if isinstance(operator, Unary):
        upstream = index_arithmetic(operator.upstream)
        moves_rows = type(operator).locate is not Unary.locate and not hasattr(operator, "function")
        return dataclasses.replace(operator, upstream=upstream) if moves_rows else upstream
    assert isinstance(operator, Zip | Choice)
    inputs = [index_arithmetic(each) for each in operator.inputs]
    if isinstance(operator, Zip):  # Features and labels mapped from one dataset need no check.
        inputs = list({_reads(each): each for each in inputs}.values())
    return dataclasses.replace(operator, inputs=tuple(inputs))


def _reads(operator: Operator) -> Hashable:
    """Equal for pipelines that plainly read the same rows in the same order."""
    leaves, structure = jax.tree.flatten(operator)
    return structure, *map(id, leaves), *(probe.identity.value for probe in _probes(operator))


def _nodes(operator: Operator) -> list[Operator]:
    return [operator, *(node for each in inputs_of(operator) for node in _nodes(each))]


def _probes(operator: Operator) -> list[_Probe]:
    """In the order in which their plans come."""
    return [node for node in _nodes(operator) if isinstance(node, _Probe)]


def require_rows_apart(
    whole: Operator, part_of: Callable[[Integers], Integers], count: int
) -> None:
    """Raises if a source row is in two of `count` parts. `part_of` gives each position's part."""
    pipeline = index_arithmetic(whole)
    probes = _probes(pipeline)
    uses = collections.Counter(probe.identity.value for probe in probes)
    doubles = any(isinstance(node, Select) and not node.is_distinct for node in _nodes(pipeline))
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
        length = affordable(BLOCK_BYTES, blocks.plan_bytes(pipeline), whole.size)
        for start in range(0, whole.size, length):
            plans = jax.device_get(_plans(pipeline, wide.words_of(start), length))
            lookups = filter(is_lookup, jax.tree.leaves(plans, is_lookup))
            # Past the end, the last element stands in.
            parts = part_of(np.minimum(np.arange(start, start + length), whole.size - 1)) + 1
            for probe, lookup in zip(probes, lookups, strict=True):
                if probe.identity.value in owners:
                    _claim(owners[probe.identity.value], lookup, parts)


_plans = bounded_jit(2)(blocks.plan_from)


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
