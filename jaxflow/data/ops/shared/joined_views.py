"""Lets the views in a `zip` of streams share one pass, though the device pulls them one by one.

Verbs on the device, such as `map` and `batch`, may stand between each view and the zip. So the
views become one stage on the host, whose elements are tuples. Whichever view is pulled first
decodes for all, and the others find their part in that stage's feed. Only decoded elements wait
there, however large the records were.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxflow.data.core.indexed import Operator
from jaxflow.data.core.metadata import (
    Lineage,
    Node,
    inputs_of,
    map_inputs,
    nodes_of,
    require_decoded,
)
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import Chained, Pulled, Stream, numbered
from jaxflow.data.host.boundary import (
    FromHost,
    HostStream,
    PlacesItself,
    StreamFromDevice,
    placed,
    runs_on_host,
)
from jaxflow.data.host.combining import zipped
from jaxflow.data.host.drawing import Draw, Drawn
from jaxflow.data.host.loader import Loader
from jaxflow.data.host.nodes import repeats_a_step, steps_of
from jaxflow.data.host.ports import HostPart, Ports
from jaxflow.data.host.stages import RecordStage
from jaxflow.data.host.steps import Step
from jaxflow.data.host.views import draws_in_step, outline, place_of, share_a_step
from jaxflow.data.ops.shared.in_order import InOrder, as_stream

ZipIndexed = Callable[[Sequence[Operator]], Operator]


class _Branch(NamedTuple):
    """A stream in which the host's part of one of the zip's inputs ends."""

    stream: Stream
    path: tuple[Hashable, ...]
    """The verbs between it and the zip, with their settings, but for maps and other zips."""
    leaves: list[int]
    """The numbers of its state's leaves among those of the zip's, which follow one another."""


def keeps_in_step(stream: Stream) -> bool:
    """Whether it takes one element of each input for each of its own."""
    return stream.zips_inputs or not stream.moves_rows or isinstance(stream, StreamFromDevice)


class Branches:
    """Those of one zip, from left to right."""

    def __init__(self, zipped: Stream) -> None:
        # A host_map straight after another takes its very results, which only a stage on the host
        # can share. So where one view adds a host_map to maps of blocks, all become such stages.
        uses = collections.Counter(steps_of(zipped))
        chains = [steps for steps in map(_maps_of_blocks, nodes_of(zipped)) if steps[1:]]
        self._extended = {inner for outer, inner, *_ in chains if uses[inner] > uses[outer]}
        self.all = list(self._found(zipped, numbered(zipped.start()), ()))
        self._forms = list(map(_form, self.all))

    def has(self, stream: Stream) -> bool:
        if Lineage.ON_HOST not in stream.meta.lineage or isinstance(stream, StreamFromDevice):
            return False
        is_stage = isinstance(stream, InOrder) or runs_on_host(stream)
        return is_stage or not self._extended.isdisjoint(_maps_of_blocks(stream))

    def _found(self, stream: Stream, numbers: Any, path: tuple[Hashable, ...]) -> Iterator[_Branch]:
        if self.has(stream):
            yield _Branch(stream, path, jax.tree.leaves(numbers))
            return
        pairs = zip(inputs_of(stream), stream.input_states(numbers), strict=False)
        for number, (upstream, own) in enumerate(pairs):
            way = path if keeps_in_step(stream) else (*path, _settings(stream), number)
            yield from self._found(upstream, own, way)

    def groups(self) -> list[list[_Branch]]:
        """For each branch, the views of its records that it joins, itself among them."""
        alike = collections.defaultdict[Hashable, list[_Branch]](list)
        for branch, form in zip(self.all, self._forms, strict=True):
            alike[form].append(branch)
        joined = {form for form, group in alike.items() if _are_worth_joining(group)}
        pairs = zip(self.all, self._forms, strict=True)
        return [alike[form] if form in joined else [branch] for branch, form in pairs]

    def passes(self) -> list[Hashable]:
        """For each branch, what is the same for those that share its feed."""
        return [jax.tree.structure(group[0].stream) for group in self.groups()]

    def replaced(self, node: Any, streams: Iterator[Stream]) -> Any:
        """The zip, or a part of it, with the next of these streams in place of each branch."""
        if not isinstance(node, Stream):
            return node
        if self.has(node):
            return next(streams)
        return map_inputs(lambda upstream: self.replaced(upstream, streams), node)


def _maps_of_blocks(node: Node) -> list[Step]:
    """The host_maps that end here, if they map blocks of a stream on the device."""
    if isinstance(node, HostStream) and node.returns_to_device:
        return [node.step, *_maps_of_blocks(*inputs_of(node))]
    return []


def _settings(stream: Stream) -> Hashable:
    nothing: Any = None
    bare = stream.with_inputs((nothing,) * len(inputs_of(stream)))
    return jax.tree.structure(dataclasses.replace(bare, meta=nothing))


def _form(branch: _Branch) -> Hashable:
    stream = branch.stream
    if isinstance(stream, InOrder):  # `loading` finds which of their reads are the same.
        return branch.path, stream.upstream.size, steps_of(stream)[-1]
    return branch.path, jax.tree.structure(outline(stream))


def _are_worth_joining(group: Sequence[_Branch]) -> bool:
    """Those that have the same maps too are one stage already."""
    streams = [branch.stream for branch in group]
    return len(set(map(jax.tree.structure, streams))) > 1 and share_a_step(streams)


def placed_with_views(zipped: Stream, ports: Ports, zip_indexed: ZipIndexed) -> Stream:
    """`placed`, for a zip."""
    place = functools.partial(placed, ports=ports)
    if not repeats_a_step(zipped):
        return map_inputs(place, zipped)
    branches = Branches(zipped)
    groups = branches.groups()
    views = [_view(*pair, zip_indexed) for pair in zip(branches.all, groups, strict=True)]
    joined = map_inputs(place, branches.replaced(zipped, iter(views)))
    holders = [
        (branch, group)
        for branch, group, view in zip(branches.all, groups, views, strict=True)
        if isinstance(view, _View)
    ]
    return _regrouped(zipped, joined, holders) if holders else joined


def _regrouped(
    zipped: Stream, joined: Stream, holders: Sequence[tuple[_Branch, list[_Branch]]]
) -> Stream:
    """Each of those branches holds the states of its whole group.

    With a counter `c` and two views `a` and `b`, the zip's leaves are `c a b`, and those of
    `joined` are `c a b a b`. Of these the first `a` and the second `b` are the views' own.
    """
    first = zipped.start()
    inward, outward, done = list[int](), list[int](), 0

    def add(numbers: Sequence[int], is_own: bool) -> None:
        if is_own:
            outward.extend(range(len(inward), len(inward) + len(numbers)))
        inward.extend(numbers)

    for branch, group in holders:
        add(range(done, branch.leaves[0]), is_own=True)
        for member in group:
            add(member.leaves, is_own=member is branch)
        done = branch.leaves[-1] + 1
    add(range(done, len(jax.tree.leaves(first))), is_own=True)
    return _Regrouped(zipped.meta, zipped.source_info, joined, first, tuple(inward), tuple(outward))


def _view(branch: _Branch, group: Sequence[_Branch], zip_indexed: ZipIndexed) -> Stream:
    own, views = branch.stream, tuple(member.stream for member in group)
    if len(views) == 1:
        return own
    number = [member is branch for member in group].index(True)
    if isinstance(own, InOrder):
        pairs = as_stream(zip_indexed([inputs_of(view)[0] for view in views]))
        return _IndexedView(own.meta, own.source_info, pairs, number)
    meta = views[0].meta._replace(spec=Spec.of(tuple(view.meta.spec.tree() for view in views)))
    return _View(own.meta, own.source_info, _Together(meta, views[0].source_info, views), number)


@pytree
class _IndexedView(Chained):
    """One input of an indexed zip that is read in order. All have the same state, a position."""

    number: int = static()

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        pulled = self.upstream.pull(state, epoch, requested, capacity)
        return pulled._replace(block=pulled.block[self.number])

    def skipped(self, state: Any, count: jax.Array) -> Any:
        return self.upstream.skipped(state, count)


@pytree
class _Together(HostStream):
    """Tuples of the views' records. The state is that of each view."""

    inputs: tuple[Stream, ...]

    def start(self) -> Any:
        return [view.start() for view in self.inputs]

    def records(self, state: Any, epoch: int) -> Draw:
        draws = draws_in_step(self.inputs, state, epoch)

        def draw(count: int) -> Drawn:
            parts = [each(count) for each in draws]
            states = [part.state_after for part in parts]
            records = zipped([part.records for part in parts])
            return parts[0]._replace(records=records, state_after=lambda n: [x(n) for x in states])

        return draw


@pytree
class _View(PlacesItself, Chained):
    """One input of a `_Together`. It has the state of all, so that it can open a pass for all."""

    number: int = static()

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        raise AssertionError("readers pull a stream only once it is `placed`")

    def placed(self, ports: Ports) -> Stream:
        return FromHost(self.meta, self.source_info, self.start(), ports.to(self, _ViewStage))


class _ViewStage(HostPart):
    def __init__(self, view: _View) -> None:
        self._views, self._number = inputs_of(view.upstream), view.number
        for each in self._views:
            require_decoded("reading", each.meta)
        self._together = RecordStage(view.upstream, self._views)
        self._alone = RecordStage(self._views[view.number])

    def answer(self, loader: Loader, *arguments: Any) -> Pulled:
        states, *request = arguments
        if len(set(map(place_of, self._views, states))) == 1:
            pulled = self._together.answer(loader, states, *request)
            pulled = pulled._replace(block=pulled.block[self._number])
        else:  # They have other keys, or filters have kept different records of them.
            pulled = self._alone.answer(loader, states[self._number], *request)
            after = [*states[: self._number], pulled.state, *states[self._number + 1 :]]
            pulled = pulled._replace(state=after)
        self.seconds = self._together.seconds + self._alone.seconds
        return pulled


@pytree
class _Regrouped(Stream):
    """Has the states of a zip, and pulls a copy of it whose views each hold the states of all."""

    upstream: Stream
    first: Any
    inward: tuple[int, ...] = static()
    """For each leaf of its input's state, the number of that leaf in its own."""
    outward: tuple[int, ...] = static()
    """The reverse, which takes each view's state from that view's own copy."""

    def start(self) -> Any:
        return self.first

    def element_bytes(self) -> int:
        return self.upstream.element_bytes()

    def reads(self, state: Any) -> jax.Array:
        return self.upstream.reads(self._inner(state))

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        pulled = self.upstream.pull(self._inner(state), epoch, requested, capacity)
        leaves = jax.tree.leaves(pulled.state)
        after = jax.tree.unflatten(
            jax.tree.structure(state), [leaves[number] for number in self.outward]
        )
        return pulled._replace(state=after)

    def _inner(self, state: Any) -> Any:
        leaves, structure = jax.tree.leaves(state), jax.tree.structure(self.upstream.start())
        return jax.tree.unflatten(structure, [leaves[number] for number in self.inward])
