"""A dataset as a table of its stages. It is made from shapes alone, and reads no data."""

import dataclasses
from typing import Any

import jax

from jaxflow._html import Rows, shortened
from jaxflow.data._reading import Pipeline
from jaxflow.data._recipe import Recipe, Stage
from jaxflow.data._spec import Spec
from jaxflow.data.indexed.base import History, Outline
from jaxflow.data.streams.base import Stream

HEADING = "stage", "length", "element", "bytes", "kind"
_MAX_ROWS = 30
_NOT_SHOWN = {"length", "spec", "boundaries", "input", "carry"}


def annotated(recipe: Recipe, pipeline: Pipeline) -> Recipe:
    """The recipe, with its last stage knowing what it made."""
    made = pipeline.outline, isinstance(pipeline, Stream)
    return (*recipe[:-1], dataclasses.replace(recipe[-1], made=made))


def caption(pipeline: Pipeline, sharding: Any) -> str:
    arrays = {id(x): x for x in jax.tree.leaves(pipeline) if hasattr(x, "dtype")}.values()
    held = _amount(Spec.of(list(arrays)).nbytes)
    placed = [x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)]
    devices = {device for array in placed for device in array.sharding.device_set}
    where = str(*devices) if len(devices) == 1 else f"each of {len(devices)} devices"
    text = (
        f"{_length(pipeline.outline, isinstance(pipeline, Stream))} x {_element(pipeline.outline)}"
    )
    text += f", holding {held} on {where}" * bool(devices)
    return f"Dataset: {text}" + ("" if sharding is None else f", split as {sharding.spec}")


def stages(recipe: Recipe) -> Rows:
    if (hidden := len(recipe) - _MAX_ROWS) <= 0:
        return [_row(stage) for stage in recipe]
    first, last = recipe[: _MAX_ROWS // 2], recipe[-_MAX_ROWS // 2 :]
    return [*map(_row, first), (f"... {hidden:,} more", "", "", "", ""), *map(_row, last)]


def _row(stage: Stage) -> tuple[str, ...]:
    outline, is_stream = stage.made
    settings = [f"{k}={x!r}" for k, x in stage.settings if k not in _NOT_SHOWN and x is not None]
    if stage.function is not None:
        function = stage.function.function
        settings.insert(0, getattr(function, "__name__", type(function).__name__))
    size = f"{_amount(outline.spec.nbytes)} each"
    if stage.verb == "source":
        size = f"{_amount(outline.spec.nbytes * outline.size)} in all"
    return (
        shortened(f"{stage.verb}({', '.join(settings)})", 70),
        _length(outline, is_stream),
        _element(outline),
        "" if History.UNDECODED in outline.history else size,
        ("stream" if is_stream else "indexed") + ", host" * (History.ON_HOST in outline.history),
    )


def _length(outline: Outline, is_stream: bool) -> str:
    return "endless" if outline.endless else "unknown" if is_stream else f"{outline.size:,}"


def _element(outline: Outline) -> str:
    undecoded = History.UNDECODED in outline.history
    return "Python object" if undecoded else shortened(str(outline.spec), 120)


def _amount(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.{min(power, 1)}f} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"
