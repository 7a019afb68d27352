"""The one compiled program of an eager `fold`, `run` or `predict`: it steps through a block.

Two traces make it up: the user's step, and what takes an element out of a block. Neither knows a
pipeline's keys, counts or splits, so pipelines that differ only in those share the program.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from jaxflow._elementwise import blank_rows, set_row
from jaxflow._jaxprs import unwrapped, with_constants_as_arguments, wrapped
from jaxflow._loop.convolutions import for_loops
from jaxflow._loop.groups import while_in_groups
from jaxflow._programs import cost
from jaxflow._programs.compiling import BoundedJit
from jaxflow._programs.tracing import Closure, Program, closure_of, on_device
from jaxflow._tracing import AnyFunction, is_debugging
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.budget import BLOCK_BYTES, block_length, for_device, is_on_accelerator
from jaxflow.data.core.placing import Home, placed_at
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import int32
from jaxflow.data.read.base import Block, Reader, element_of
from jaxflow.data.read.cursor import Cursor

_METRICS_BYTES, _MAX_METRICS_ROWS = 2**20, 2**16  # Each call fills a buffer of them with zeros.


class Stepped(NamedTuple):
    arrays: list[jax.Array]
    """The carry."""
    metrics: list[jax.Array]
    """Rows of each, of which the first `count` are real."""
    count: int  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class TracedStep:
    closure: Closure
    """From the carry's arrays and an element's, to the new carry's and then the metrics'."""
    metrics: tuple[Any, ...]
    """The JAX type of each."""
    in_python: AnyFunction
    """The same function of the carry's arrays and an element, for `jax.disable_jit`."""

    def over(self, cursor: Cursor, home: Home, donates: bool) -> "Stepper | PythonStepper":
        if is_debugging():
            return PythonStepper(self.in_python, self.metrics, cursor)
        return Stepper(self, cursor, home, donates)


class Stepper:
    """Runs a traced step over one cursor's blocks, and waits for none of the results."""

    def __init__(self, step: TracedStep, cursor: Cursor, home: Home, donates: bool) -> None:
        """If it `donates`, each call overwrites the arrays that it is given."""
        self._traced, self._cursor, self._home = step, cursor, home
        self._step = placed_at(step.closure, home)
        self._program = _DONATING if donates else _KEEPING
        self._most = _most_steps(step.metrics)
        cursor.step_seconds = _seconds(step.closure.program, is_on_accelerator())
        self._assemble: Closure | None = None
        self._shardings: list[Any] | None = None
        self._given: Block = None
        self._block: Block = None

    def advance(self, arrays: list[jax.Array], steps: int) -> Stepped:
        """Takes up to that many steps, all from one block. Call the cursor's `has_more` first."""
        cursor, reader = self._cursor, self._cursor.reader.compiled
        block, start, stop = span = cursor.peek(min(steps, self._most))
        if block is not self._given:  # Several calls may share a block, which moves only once.
            self._given = block
            self._block = block if self._home is None else placed_at(block, self._home)
        if self._assemble is None:
            self._assemble = placed_at(_assembling(reader, self._block), self._home)
        jitted = self._program.shared(reader, (self._step.program, self._assemble.program))
        rows = _Rows(min(self._most, len(jax.tree.leaves(block)[0])), self._traced.metrics)
        arguments = (
            self._as_at_first(arrays),
            jax.tree.leaves(self._block),
            int32(start),
            _as_int32(stop),
        )
        with jax.transfer_guard("allow"):
            place, arrays, metrics = jitted(self._step, self._assemble, rows, *arguments)
        count = cursor.move_past(span)
        cursor.follow(place)
        return Stepped(arrays, metrics, count)

    def _as_at_first(self, arrays: list[jax.Array]) -> list[jax.Array]:
        """On an Auto mesh a carry may come back split in a new way, and would compile again.

        That is the lesser cost only for a carry that is slow to move back for every block.
        """
        if not isinstance(self._home, jax.NamedSharding):
            return arrays
        now = [array.sharding for array in arrays]
        first = self._shardings or now
        moved = [array for array, old, new in zip(arrays, first, now, strict=True) if old != new]
        if moved and Spec.of(moved).nbytes <= BLOCK_BYTES:
            return jax.device_put(arrays, first)
        self._shardings = now
        return arrays


class PythonStepper:
    """Takes the place of a `Stepper` under `jax.disable_jit`, so the step sees concrete values."""

    def __init__(self, step: AnyFunction, metrics: tuple[Any, ...], cursor: Cursor) -> None:
        self._step, self._metrics, self._cursor = step, metrics, cursor

    def advance(self, arrays: list[jax.Array], steps: int) -> Stepped:
        block, start, _ = span = self._cursor.peek(min(steps, _most_steps(self._metrics)))
        count = self._cursor.move_past(span)
        size, rows = len(arrays), _Rows(count, self._metrics).blank()
        for place in range(start, start + count):
            results = self._step(arrays, self._cursor.reader.compiled.element(block, place))
            arrays = list(map(jnp.asarray, results[:size]))
            rows = set_row(rows, int32(place - start), results[size:])
        return Stepped(arrays, rows, count)


def _as_int32(count: int | jax.Array) -> jax.Array:
    return int32(count) if isinstance(count, int) else count


def _most_steps(metrics: tuple[Any, ...]) -> int:
    if not metrics:
        return MAX_COUNT
    return block_length(for_device(_METRICS_BYTES), Spec.of(metrics).nbytes, _MAX_METRICS_ROWS)


_known_seconds = weakref.WeakKeyDictionary[Program, dict[bool, float]]()


def _seconds(step: Program, on_accelerator: bool) -> float:
    known = _known_seconds.setdefault(step, {})
    if on_accelerator not in known:
        speed = cost.GPU if on_accelerator else cost.CPU
        reading = sum(map(cost.bytes_of, step.jaxpr.in_avals)) / speed.nbytes
        known[on_accelerator] = reading + cost.seconds_on(speed, step.jaxpr)
    return known[on_accelerator]


_pruned = weakref.WeakKeyDictionary[Any, tuple[Program, list[bool]]]()


def _assembling(reader: Reader, block: Block) -> Closure:
    """A function of the block and a place in it, which holds only the arrays that it reads.

    Those that it leaves out, such as the indices of a `select`, may have any shape.
    """
    closed = element_of.jitted(reader).trace(reader, block, int32()).jaxpr
    held = [*map(on_device, closed.consts), *jax.tree.leaves(reader)]
    if closed not in _pruned:
        whole = unwrapped(with_constants_as_arguments(closed))
        is_kept = [number >= len(held) for number in range(len(whole.invars))]
        jaxpr, is_used = dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=is_kept)
        _pruned[closed] = closure_of(wrapped(jaxpr), differentiable=False).program, is_used
    program, is_used = _pruned[closed]
    return Closure(program, list(itertools.compress(held, is_used)))


class _Rows(NamedTuple):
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
    rows: _Rows,
    arrays: list[jax.Array],
    block: list[jax.Array],
    start: jax.Array,
    stop: jax.Array,
) -> _Loop:
    def body(before: _Loop) -> _Loop:
        element = _in_loop(assemble, [*block, before.place])
        results = _in_loop(step, [*before.arrays, *element])
        after = list(map(_as_strong_as, before.arrays, results[: len(arrays)]))
        metrics = set_row(before.metrics, before.place - start, results[len(arrays) :])
        return _Loop(before.place + 1, after, metrics)

    def goes_on(loop: _Loop) -> jax.Array:
        return loop.place < stop

    first = _Loop(start, arrays, rows.blank())
    if is_on_accelerator():
        return while_in_groups(goes_on, body, first, most=rows.capacity)
    return jax.lax.while_loop(goes_on, body, first)


_KEEPING = BoundedJit(chunk, static_argnums=2)
_DONATING = BoundedJit(chunk, static_argnums=2, donate_argnums=3)


def _in_loop(function: Closure, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    return jaxpr_as_fun(for_loops(function.program.jaxpr))(*function.constants, *arguments)


def _as_strong_as(old: jax.Array, new: jax.Array) -> jax.Array:
    """A leaf that turned weakly typed would make the next block compile again."""
    weakened = jax.typeof(new).weak_type and not jax.typeof(old).weak_type
    return jnp.asarray(new, old.dtype) if weakened else new
