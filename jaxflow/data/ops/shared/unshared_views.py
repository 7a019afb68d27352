"""Refuses the views in a `zip` that cannot come from one read, if two reads of a record differ.

Two inputs are taken for views if they reach one step through the same picking verbs, such as the
same `shuffle`. Whatever else differs, their first elements then rest on the same records. For each
such read this works out how the loader will make it. If that is not one and the same way, the step
must be steady. If it is, but one view may run far ahead, the zip holds the records of one that is
not steady.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxflow._programs.fingerprint import array_token
from jaxflow.data.core import sampling
from jaxflow.data.core.arrays import is_concrete
from jaxflow.data.core.indexed import Operator
from jaxflow.data.core.metadata import N, Node, inputs_of, map_inputs
from jaxflow.data.core.stream import Stream
from jaxflow.data.host.iterable import used_as
from jaxflow.data.host.loading import FromDevice, HostOperator
from jaxflow.data.host.nodes import repeats_a_step, step_of
from jaxflow.data.host.trail import VIEWS_REMEDY, Use
from jaxflow.data.host.views import outline
from jaxflow.data.ops.shared.first_values import first_values
from jaxflow.data.ops.shared.in_order import InOrder
from jaxflow.data.ops.shared.joined_views import Branches, keeps_in_step
from jaxflow.errors import ReadError

_PROBED = 16


class _Route(NamedTuple):
    """From a zip down to a step."""

    picks: tuple[Hashable, ...] = ()
    """The verbs that pick or reorder records."""
    stage: Hashable = None
    """The same for streams that share a pass."""
    choices: int | None = None
    """Below a lookup, how many verbs choose among inputs. They split it into partial ones."""
    is_through_device: bool = False
    may_lag: bool = False


def checked_on_device(zipped: N) -> N:
    """For a zip whose inputs the device reads."""
    if not _can_be_checked(zipped):
        return zipped
    branches = Branches(zipped) if isinstance(zipped, Stream) else None
    stages = iter(branches.passes() if branches else ())
    reads = [
        # Loading joins the reads that go through the device with the others.
        [(node, route._replace(is_through_device=False)) for node, route in own]
        for own in (_reads(each, _Route(), branches, stages) for each in inputs_of(zipped))
    ]
    return _checked("zip", zipped, reads)


def checked_on_host(verb: str, records: N) -> N:
    """For the input of a verb that takes objects, which may have zips in it."""
    if not (records.passes_elements and _can_be_checked(records)):
        return records
    records = map_inputs(functools.partial(checked_on_host, verb), records)
    if not records.zips_inputs:
        return records

    def reads(view: Node) -> list[tuple[Node, _Route]]:
        stage = jax.tree.structure(outline(view)) if isinstance(view, Stream) else None
        return list(_reads(view, _Route(stage=stage, choices=0), None, iter(())))

    return _checked(verb, records, list(map(reads, inputs_of(records))))


def _can_be_checked(node: Node) -> bool:
    return repeats_a_step(node) and all(map(is_concrete, jax.tree.leaves(node)))


def _reads(
    node: Node, route: _Route, branches: Branches | None, stages: Iterator[Hashable]
) -> Iterator[tuple[Node, _Route]]:
    """Each node that runs a step. `branches` is None once the route has reached the host."""
    if branches is not None and isinstance(node, Stream):
        if branches.has(node):
            route, branches = route._replace(stage=next(stages)), None
        elif not (keeps_in_step(node) or node.pulls_input_once):
            route = route._replace(may_lag=True)
    if isinstance(node, FromDevice):
        route = route._replace(choices=None, is_through_device=True)
    elif isinstance(node, HostOperator):
        route = route._replace(choices=route.choices or 0)
    if step_of(node) is not None:
        yield node, route
    inputs = inputs_of(node)
    picks = node.passes_elements and node.moves_rows
    picks = picks and not (node.zips_inputs or isinstance(node, InOrder))
    if picks and isinstance(node, Operator) and len(inputs) > 1 and route.choices is not None:
        route = route._replace(choices=route.choices + 1)
    for number, upstream in enumerate(inputs):
        own = route._replace(picks=(*route.picks, _settings(node), number)) if picks else route
        yield from _reads(upstream, own, branches, stages)


def _settings(node: Node) -> Hashable:
    """The same wherever the verb runs."""
    numbers = [getattr(node, field.name) for field in dataclasses.fields(node)]
    arrays = jax.tree.leaves(node.with_inputs((None,) * len(inputs_of(node))))
    return node.size, *(x for x in numbers if type(x) is int), *map(array_token, arrays)


def _checked(verb: str, zipped: N, reads: Sequence[list[tuple[Node, _Route]]]) -> N:
    views = collections.defaultdict[Hashable, list[tuple[int, Node, _Route]]](list)
    for number, own in enumerate(reads):
        for node, route in own:
            views[step_of(node), route.picks].append((number, node, route))
    twice, far_apart = {}, {}
    for group in views.values():
        numbers, nodes, routes = zip(*group, strict=True)
        if len(set(numbers)) > 1 and len(set(routes)) > 1:
            twice[nodes[0].step] = nodes[0]
        elif len(set(numbers)) > 1 and routes[0].may_lag:
            far_apart[nodes[0].step] = nodes[0]
    for step, node in twice.items():
        if not _is_steady(verb, node):
            raise ValueError(
                f"{verb}: {step.name} gives other values each time that a record is read, and the "
                f"inputs of this zip would each read it, so they would disagree. {VIEWS_REMEDY}"
            )
    if not all(_is_steady(verb, node) for node in far_apart.values()):
        changes: Any = {"holds_records": True}
        zipped = dataclasses.replace(zipped, **changes)
    return used_as(Use.VIEW, zipped) if twice or far_apart else zipped


def _is_steady(verb: str, node: Any) -> bool:
    """An iterable is not started again for this. Its passes are compared as they are read."""

    def digests() -> tuple[sampling.Digests, str]:
        values = list(itertools.islice(first_values(verb, node), _PROBED))
        return sampling.digests_of_items(values, []), sampling.digest_of_contents(values)

    with contextlib.suppress(ReadError):  # Reading will report it.
        return node.step.is_free or digests() == digests()
    return True
