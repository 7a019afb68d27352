"""The compiled loops that a stepper runs. Each takes steps, and records their metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jaxflow._carry import as_strong_as
from jaxflow._elementwise import blank_rows, set_row
from jaxflow._loop.convolutions import for_loops
from jaxflow._loop.groups import while_in_groups
from jaxflow._programs.compiling import BoundedJit
from jaxflow._programs.tracing import Closure
from jaxflow.data.core import wide
from jaxflow.data.core.budget import is_on_accelerator
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import int32
from jaxflow.data.read.base import Reader


class MetricRows(NamedTuple):
    """The shape of a call's metrics."""

    capacity: int
    types: tuple[Any, ...]

    def blank(self) -> list[jax.Array]:
        return [blank_rows(metric, self.capacity) for metric in self.types]


class _Loop(NamedTuple):
    place: jax.Array
    arrays: list[jax.Array]
    metrics: list[jax.Array]


def chunk(
    step: Closure,
    assemble: Closure,
    rows: MetricRows,
    arrays: list[jax.Array],
    block: list[jax.Array],
    start: jax.Array,
    stop: jax.Array,
) -> _Loop:
    def body(before: _Loop) -> _Loop:
        element = _in_loop(assemble, [*block, before.place])
        return _stepped(step, before, element, before.place - start)

    def goes_on(loop: _Loop) -> jax.Array:
        return loop.place < stop

    first = _Loop(start, arrays, rows.blank())
    if is_on_accelerator():
        return while_in_groups(goes_on, body, first, most=rows.capacity)
    return jax.lax.while_loop(goes_on, body, first)


def pulling_chunk(
    reader: Reader,
    step: Closure,
    rows: MetricRows,
    arrays: list[jax.Array],
    state: Any,
    requested: jax.Array,
) -> tuple[_Loop, Any]:
    def body(before: _Loop, element: Element) -> _Loop:
        return _stepped(step, before, jax.tree.leaves(element), before.place)

    return reader.fold(body, _Loop(int32(), arrays, rows.blank()), state, wide.words_of(requested))


PULLING = BoundedJit(pulling_chunk, static_argnums=2)
PULLING_AND_DONATING = BoundedJit(pulling_chunk, static_argnums=2, donate_argnums=3)
KEEPING = BoundedJit(chunk, static_argnums=2)
DONATING = BoundedJit(chunk, static_argnums=2, donate_argnums=3)


def _stepped(step: Closure, before: _Loop, element: list[jax.Array], row: jax.Array) -> _Loop:
    results, size = _in_loop(step, [*before.arrays, *element]), len(before.arrays)
    arrays = list(map(as_strong_as, results[:size], map(jax.typeof, before.arrays)))
    return _Loop(before.place + 1, arrays, set_row(before.metrics, row, results[size:]))


def _in_loop(function: Closure, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    return jaxpr_as_fun(for_loops(function.program.jaxpr))(*function.constants, *arguments)
