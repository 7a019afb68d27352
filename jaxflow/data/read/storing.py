"""Turns a state into a handle and back, and checks that the sources still hold the same rows."""

import collections
from typing import Any

from jaxflow.data.core.metadata import nodes_of
from jaxflow.data.core.schedules import Scheduled
from jaxflow.data.handles import changes, encoding
from jaxflow.data.handles.encoding import Contents
from jaxflow.data.handles.fingerprints import Fingerprint, HoldsRows
from jaxflow.data.handles.recipe import Recipe
from jaxflow.data.host.nodes import step_of
from jaxflow.data.host.steps import Step
from jaxflow.data.read import places
from jaxflow.data.read.base import AnyState, Reader
from jaxflow.data.read.reaching import reached
from jaxflow.errors import HandleError

_ON_PURPOSE = 'If that is on purpose, pass changed="data".'


def to_handle(reader: Reader, recipe: Recipe, state: AnyState, reads_host: bool = True) -> str:
    position = reader.position("to_string_handle", state)
    record = record_of(reader, state[-1], position, reads_host)
    record |= {"place": _place(reader, state)} if "held" in record else {}
    return encoding.encode(recipe, reader.pipeline.meta, position, record, reader.stored_bytes())


def record_of(reader: Reader, held: Any, position: int, reads_host: bool = True) -> dict[str, Any]:
    """What a handle stores besides a position and the stages."""
    furthest = collections.Counter[Step | None]()  # An iterable may be read in several places.
    for node, count in reached(reader.pipeline, position, held):
        furthest[step_of(node)] = max(furthest[step_of(node)], count)

    def fingerprint(source: HoldsRows) -> Fingerprint:
        step = step_of(source)
        if step is not None and not reads_host:
            return Fingerprint()
        return source.stored_fingerprint(furthest[step] if position else None)

    found = list(map(fingerprint, _sources(reader)))
    extras = {
        "data": [entry for entry, _ in found],
        "schedules": _schedules(reader, position, held),
        encoding.DETAILS: [detail for _, detail in found],
    }
    return reader.save(held) | {name: values for name, values in extras.items() if any(values)}


def _schedules(reader: Reader, position: int, held: Any) -> list[str | None]:
    """For each mix, a digest of the changes of weights that it has passed."""
    return [mix.schedule.digest(count) for mix, count in _mixes(reader, position, held)]


def _mixes(reader: Reader, position: int, held: Any) -> list[tuple[Any, int]]:
    nodes = reached(reader.pipeline, position, held)
    return [(node, count) for node, count in nodes if isinstance(node, Scheduled)]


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
            source.accept_changes()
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
    details = contents.record.get(encoding.DETAILS, [])
    for number, (source, entry) in enumerate(zip(sources, stored, strict=True)):
        name = f"source {number + 1} of {len(sources)}" if sources[1:] else "the source"
        detail = details[number] if number < len(details) else None
        if entry is not None and (problem := source.difference(Fingerprint(entry, detail))):
            return f"{name} {problem} {_ON_PURPOSE}"
    return None


def _sources(reader: Reader) -> list[HoldsRows]:
    return [node for node in nodes_of(reader.pipeline) if isinstance(node, HoldsRows)]


def _place(reader: Any, state: AnyState) -> str:
    return places.place(reader.pipeline, reader.stored_arrays(state.held))


def _replayed(reader: Any, contents: Contents) -> AnyState:
    def is_in_place(state: AnyState) -> bool:
        found = places.places(reader.pipeline, reader.stored_arrays(state.held))
        return "place" not in contents.record or contents.record["place"] in found

    state = reader.replayed(contents.position)
    if is_in_place(state):
        return state
    _, more, past_the_end = reader.pull(state, 1, 1)
    if more or not is_in_place(past_the_end):
        raise HandleError(
            f"With these maps the stream must be read again, and after {contents.position:,} steps "
            "it is at another row than the handle. Either a map has altered the order, by changing "
            "what a filter keeps, or the batch size was once changed within a batch. Keep the old "
            "maps, or start from init()."
        )
    return state
