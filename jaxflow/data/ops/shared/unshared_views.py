"""Refuses the views in a `zip` that cannot come from one read, if two reads of a record differ.

That is so where the device takes a dataset's arrays on one way, and the host its objects on another
which the device's does not end at: through a shuffle buffer, say, or into a `host_map` of the zip.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from jaxflow._programs.fingerprint import array_token
from jaxflow.data.core import sampling
from jaxflow.data.core.arrays import is_concrete
from jaxflow.data.core.metadata import N, Node, inputs_of, map_inputs, nodes_of
from jaxflow.data.core.stream import Stream
from jaxflow.data.host.boundary import StreamFromDevice
from jaxflow.data.host.iterable import used_as
from jaxflow.data.host.loading import FromDevice
from jaxflow.data.host.nodes import step_of, steps_of
from jaxflow.data.host.steps import Step
from jaxflow.data.host.trail import VIEWS_REMEDY, Use
from jaxflow.data.host.views import outline
from jaxflow.data.ops.shared.first_values import first_values
from jaxflow.data.ops.shared.joined_views import passes_of
from jaxflow.errors import ReadError

Reads = set[tuple[Step, Hashable]]
"""Each step that an input runs, with what tells that read of it from others."""

_PROBED = 16


def checked_on_device(zipped: N) -> N:
    """For a zip whose inputs are pulled by the device."""
    if not isinstance(zipped, Stream) or not _repeats_a_step(zipped):
        return zipped
    return _checked("zip", zipped, passes_of(zipped))


def checked_on_host(verb: str, records: N) -> N:
    """For the input of a verb that takes objects, which may have zips in it."""
    if not (records.passes_elements and _repeats_a_step(records)):
        return records
    records = map_inputs(functools.partial(checked_on_host, verb), records)
    if not records.zips_inputs:
        return records
    return _checked(verb, records, list(map(_reads_on_host, inputs_of(records))))


def _repeats_a_step(node: Node) -> bool:
    steps = steps_of(node)
    return len(set(steps)) < len(steps) and all(map(is_concrete, jax.tree.leaves(node)))


def _reads_on_host(view: Node) -> Reads:
    if isinstance(view, Stream):
        return {(step, jax.tree.structure(outline(view))) for step in steps_of(view)}
    devices = [node for node in nodes_of(view) if isinstance(node, FromDevice)]
    for_device = {step for device in devices for step in steps_of(device)}
    return {(step, step in for_device) for step in steps_of(view)}


def _checked(verb: str, zipped: N, reads: Sequence[Reads]) -> N:
    inputs = inputs_of(zipped)
    by_order = collections.defaultdict[Hashable, list[int]](list)
    for number, each in enumerate(inputs):
        by_order[_order(each)].append(number)
    twice = set[Step]()
    for numbers in by_order.values():
        for first, second in itertools.combinations(numbers, 2):
            common = set(steps_of(inputs[first])) & set(steps_of(inputs[second]))
            twice |= {step for step, _ in reads[first] ^ reads[second] if step in common}
    if not twice:
        return zipped
    for node in {
        step_of(node): node for node in nodes_of(zipped) if step_of(node) in twice
    }.values():
        _require_steady(verb, node)
    return used_as(Use.VIEW, zipped)


def _order(node: Node) -> Hashable:
    """Equal for pipelines that differ in their maps alone, wherever their verbs run."""
    inputs = inputs_of(node)
    if not inputs:
        return step_of(node), node.size
    if not node.moves_rows or isinstance(node, StreamFromDevice):
        return _order(inputs[0])
    own = jax.tree.leaves(node.with_inputs((None,) * len(inputs)))
    return node.size, *map(array_token, own), *map(_order, inputs)


def _require_steady(verb: str, node: Any) -> None:
    """An iterable is not started again for this. Its passes are compared as they are read."""

    def digests() -> sampling.Digests:
        values = list(itertools.islice(first_values(verb, node), _PROBED))
        return sampling.digests_of_items(values, [])

    with contextlib.suppress(ReadError):  # Reading will report it.
        if not node.step.is_free and digests() != digests():
            raise ValueError(
                f"{verb}: {node.step.name} gives other values each time that a record is read, and "
                f"the inputs of this zip would each read it, so they would disagree. {VIEWS_REMEDY}"
            )
