"""Turns a state into a handle and back, and checks that the sources still hold the same rows."""

import collections
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import sampling
from jaxflow.data.core.indexed import Source
from jaxflow.data.core.metadata import nodes_of
from jaxflow.data.handles import changes, encoding
from jaxflow.data.handles.encoding import Contents
from jaxflow.data.handles.recipe import Recipe
from jaxflow.data.host.iterable import FromIterable
from jaxflow.data.host.loading import HostSource
from jaxflow.data.ops.mix import Mix, StreamMix
from jaxflow.data.ops.ragged import Ragged
from jaxflow.data.ops.sources import OnDevice
from jaxflow.data.read import open_rows
from jaxflow.data.read.base import AnyState, Reader
from jaxflow.data.read.reaching import counters, reached
from jaxflow.errors import HandleError

_REREADS = 4
_ON_PURPOSE = 'If that is on purpose, pass changed="data".'


def to_handle(reader: Reader, recipe: Recipe, state: AnyState, reads_host: bool = True) -> str:
    position = reader.position("to_string_handle", state)
    record = record_of(reader, state[-1], position, reads_host)
    record |= {"place": _place(reader, state)} if "held" in record else {}
    return encoding.encode(recipe, reader.pipeline.meta, position, record, reader.stored_bytes())


def record_of(reader: Reader, held: Any, position: int, reads_host: bool = True) -> dict[str, Any]:
    """What a handle stores besides a position and the stages."""

    def fingerprint(source: Any) -> Any:
        if source.step is not None and not reads_host:
            return None
        if isinstance(source, Source):
            return source.fingerprint()
        return source.step.trail.fingerprint(max(1, *drawn[id(source)])) if position else None

    drawn = collections.defaultdict(list)
    for node, count in reached(reader.pipeline, position, held):
        drawn[id(node)].append(count)
    extras = {
        "data": list(map(fingerprint, _sources(reader))),
        "schedules": _schedules(reader, position, held),
    }
    return reader.save(held) | {name: found for name, found in extras.items() if any(found)}


def _schedules(reader: Reader, position: int, held: Any) -> list[str | None]:
    """For each mix, a digest of the changes of weights that it has passed."""
    return [mix.schedule.digest(count) for mix, count in _mixes(reader, position, held)]


def _mixes(reader: Reader, position: int, held: Any) -> list[tuple[Any, int]]:
    nodes = reached(reader.pipeline, position, held)
    return [(node, count) for node, count in nodes if isinstance(node, Mix | StreamMix)]


def require_schedules(reader: Reader, contents: Contents, position: int, held: Any) -> None:
    own = _schedules(reader, position, held)
    if (own if any(own) else None) != contents.record.get("schedules"):
        counts = " and ".join(f"{count:,}" for _, count in _mixes(reader, position, held))
        raise HandleError(
            "The handle belongs to another pipeline: the weights of a mix differ within the first "
            f"{counts} elements, which the handle has passed, so its inputs would skip or repeat "
            "rows. Keep the schedule as it was up to there, and change only later ones."
        )


def from_handle(reader: Reader, recipe: Recipe, handle: str, changed: frozenset[str]) -> AnyState:
    # With other maps or batches, the stream may have held any amount more.
    held = len(handle) if changed and isinstance(handle, str) else reader.stored_bytes()
    contents, must_replay = checked(reader, recipe, encoding.decode(handle, held), changed)
    return restored(reader, contents, must_replay)


def restored(reader: Reader, contents: Contents, must_replay: bool = False) -> AnyState:
    state = _replayed(reader, contents) if must_replay else reader.restore(contents)
    require_schedules(reader, contents, contents.position, state[-1])
    return state


def checked(
    reader: Reader, recipe: Recipe, stored: Contents, changed: frozenset[str]
) -> changes.Adapted:
    adapted = changes.adapted(stored, recipe, reader.pipeline.meta, changed)
    if "data" in changed:
        for source in _sources(reader):
            if isinstance(source, FromIterable):
                source.step.trail.expect_changes()
            else:
                source.fingerprint(reread=True)
    elif problem := other_data(reader, stored):
        raise HandleError(f"The handle belongs to other data: {problem}")
    return adapted


def other_data(reader: Reader, contents: Contents) -> str | None:
    """Which source has other rows than when the handle was made, if one has."""
    sources, stored = _sources(reader), contents.record.get("data")
    if stored is None:
        return None
    if not isinstance(stored, list) or len(stored) != len(sources):
        return f"a cache now joins other sources, so their rows cannot be compared. {_ON_PURPOSE}"
    for number, (source, fingerprint) in enumerate(zip(sources, stored, strict=True)):
        name = f"source {number + 1} of {len(sources)}" if sources[1:] else "the source"
        if isinstance(fingerprint, list) and isinstance(source, FromIterable):
            if fingerprint[1] == "varies" or not source.step.replays(*fingerprint):
                return (
                    f"{name} does not yield the elements that it yielded before, so going on would "
                    "lose some rows and repeat others. Make each start of the iterable yield the "
                    f"same elements, and shuffle with jaxflow. {_ON_PURPOSE}"
                )
        elif fingerprint is not None and _differs(source, fingerprint):
            return f"{name} has the same shape as before, but other values. {_ON_PURPOSE}"
    return None


def _differs(source: Source, fingerprint: Any) -> bool:
    """A source that augments at random gives other values at each read, and cannot be checked."""
    now = source.fingerprint(reread=True)
    if now in (None, fingerprint):
        return False
    return all(source.fingerprint(reread=True) == now for _ in range(_REREADS))


def _sources(reader: Reader) -> list[Any]:
    kinds = OnDevice, Ragged, HostSource, FromIterable
    return [node for node in nodes_of(reader.pipeline) if isinstance(node, kinds)]


def _place(reader: Reader, state: AnyState) -> str:
    found = jax.device_get(list(counters(reader.pipeline, open_rows.without(state.held))))
    return sampling.digest(np.asarray(count).tobytes() for count in found)


def _replayed(reader: Any, contents: Contents) -> AnyState:
    state = reader.moved(reader.start(), 0, contents.position)
    if contents.record.get("place") in (None, _place(reader, state)):
        return state
    _, more, past_the_end = reader.pull(state, 1, 1)
    if more or _place(reader, past_the_end) != contents.record["place"]:
        raise HandleError(
            f"With these maps the stream must be read again, and after {contents.position:,} steps "
            "it is at another row than the handle. Either a map has altered the order, by changing "
            "what a filter keeps, or the batch size was once changed within a batch. Keep the old "
            "maps, or start from init()."
        )
    return state
