"""Draws a stream's records once where a `zip` has several views of it.

*Views* are streams that differ only in their `host_map`s, such as the images and the boxes that two
functions take from one generator. If the generator augments its records at random, a second pass
would give other boxes. So views are drawn in step: each gets the same calls, the first reads the
sources, and the others are given what it has read. `Evaluation` then runs any function that they
have in common once.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxflow._programs.fingerprint import array_token
from jaxflow.data.core.metadata import Node, inputs_of, map_inputs
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.stream import Chained, Stream, numbered
from jaxflow.data.host import copying
from jaxflow.data.host.boundary import HostStream
from jaxflow.data.host.drawing import Draw, Drawn
from jaxflow.data.host.nodes import records_from, step_of, steps_of

Queue = collections.deque[Drawn]


def _is_host_map(node: Node) -> bool:
    return step_of(node) is not None and not node.moves_rows


def outline(node: Node) -> Node:
    """A pytree that says which records a pipeline draws: the pipeline without its `host_map`s."""
    if _is_host_map(node):
        return outline(inputs_of(node)[0])
    if not node.passes_elements:
        return node
    size: Any = node.size  # The rest of its metadata describes what the maps have made.
    return dataclasses.replace(map_inputs(outline, node), meta=size)


def place_of(stream: Stream, state: Any) -> Hashable:
    """Equal for views whose next records are the same."""
    held = jax.tree.leaves(state)
    counters = [held[number] for number in sorted(_not_of_maps(stream, numbered(state)))]
    arrays, structure = jax.tree.flatten(outline(stream))
    return structure, *map(array_token, [*arrays, *counters])


def _not_of_maps(stream: Stream, numbers: Any) -> set[int]:
    """The leaves of a `numbered` state, less those in which `host_map`s count."""
    if not (_is_host_map(stream) or stream.passes_elements):
        return set(jax.tree.leaves(numbers))
    states = stream.input_states(numbers)
    inner = set().union(*map(_not_of_maps, inputs_of(stream), states))
    if _is_host_map(stream):
        return inner
    return inner | (set(jax.tree.leaves(numbers)) - set(jax.tree.leaves(states)))


def share_a_step(views: Sequence[Node]) -> bool:
    """Whether all run one step whose values could differ if each ran it by itself."""
    steps = [set(steps_of(view)) for view in views]
    has_common = any(not step.is_free for step in set.intersection(*steps))
    return has_common and all(step.can_be_shared for own in steps for step in own)


def draws_in_step(streams: Sequence[Stream], states: Sequence[Any], epoch: int) -> list[Draw]:
    """What draws each stream's records. Views must be asked for equally many, turn by turn."""
    groups = collections.defaultdict[Hashable, list[int]](list)
    for number, (stream, state) in enumerate(zip(streams, states, strict=True)):
        groups[place_of(stream, state) if steps_of(stream) else number].append(number)
    draws: dict[int, Draw] = {}
    for numbers in groups.values():
        views = [streams[number] for number in numbers]
        are_shared = len(views) > 1 and share_a_step(views)
        if are_shared:
            views = _with_common_sources(views)
        own = [records_from(view, states[n], epoch) for view, n in zip(views, numbers, strict=True)]
        draws.update(zip(numbers, _in_step(own) if are_shared else own, strict=True))
    return [draws[number] for number in range(len(streams))]


def _in_step(draws: Sequence[Draw]) -> list[Draw]:
    """Whichever is called first draws for all."""
    waiting = [Queue() for _ in draws]

    def taking_from(own: Queue) -> Draw:
        def draw(count: int) -> Drawn:
            if not own:
                for queue, inner in zip(waiting, draws, strict=True):
                    queue.append(inner(count))
            return own.popleft()

        return draw

    return list(map(taking_from, waiting))


def _with_common_sources(views: Sequence[Stream]) -> list[Stream]:
    """The views, with the sources of all but the first giving what the first's have given."""
    # For each source in turn, a queue for each later view.
    queues = collections.defaultdict[int, list[Queue]](lambda: [Queue() for _ in views[1:]])

    def changed(node: Any, view: int, sources: Iterator[int]) -> Any:
        if not isinstance(node, Stream):  # Indexed records are only row numbers so far.
            return node
        if node.passes_elements or _is_host_map(node):
            return map_inputs(lambda upstream: changed(upstream, view, sources), node)
        return _SharedSource(node.meta, node.source_info, node, view, queues[next(sources)])

    return [changed(view, number, itertools.count()) for number, view in enumerate(views)]


@pytree
class _SharedSource(HostStream, Chained):
    view: int = static()
    queues: list[Queue] = static()

    def records(self, state: Any, epoch: int) -> Draw:
        if self.view:
            return lambda count: self.queues[self.view - 1].popleft()
        inner = records_from(self.upstream, state, epoch)

        def draw(count: int) -> Drawn:
            drawn = inner(count)
            for queue in self.queues:
                queue.append(drawn if step_of(self.upstream) else _with_own_arrays(drawn))
            return drawn

        return draw


def _with_own_arrays(drawn: Drawn) -> Drawn:
    """`Evaluation` copies a step's values for each view, but those from the device have no step."""
    payloads = list(map(copying.own_copy, drawn.records.payloads))
    return drawn._replace(records=drawn.records._replace(payloads=payloads))
