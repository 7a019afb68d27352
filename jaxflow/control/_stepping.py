"""The one compiled program of an eager `fold`, `run` or `predict`: it steps through a block.

Two traces make it up: the user's step, and what takes an element out of a block. Neither knows a
pipeline's keys, counts or splits, so pipelines that differ only in those share the program.
"""

import dataclasses
import itertools
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from jaxflow._elementwise import set_row
from jaxflow._jaxprs import equations_in, unwrapped, with_constants_as_arguments, wrapped
from jaxflow._programs import cost
from jaxflow._programs.tracing import Closure, Program, closure_of, on_device
from jaxflow._tracing import AnyFunction, is_debugging
from jaxflow.control import _chunks
from jaxflow.control._chunks import MetricRows
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.budget import BLOCK_BYTES, block_length, for_device, is_on_accelerator
from jaxflow.data.core.placing import Home, placed_at
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import int32
from jaxflow.data.read.base import Block, Reader, element_of
from jaxflow.data.read.cursor import Cursor
from jaxflow.data.read.stream_cursor import StreamCursor

_METRICS_BYTES, _MAX_METRICS_ROWS = 2**20, 2**16  # Each call fills a buffer of them with zeros.
_LARGE_ELEMENT_BYTES, _FEW_EQUATIONS = 2**15, 16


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

    def over(self, cursor: Cursor, home: Home, donates: bool) -> "AnyStepper":
        """If it `donates`, each call of the stepper overwrites the arrays that it is given."""
        if is_debugging():
            return PythonStepper(self.in_python, self.metrics, cursor)
        if isinstance(cursor, StreamCursor) and home is None and self._only_glances_at(cursor):
            return PullingStepper(self, cursor, donates)
        return Stepper(self, cursor, home, donates)

    def _only_glances_at(self, cursor: StreamCursor) -> bool:
        """Whether handing large elements over would cost a CPU about as much as the step does."""
        if is_on_accelerator() or cursor.reader.pipeline.meta.spec.nbytes < _LARGE_ELEMENT_BYTES:
            return False
        jaxpr = self.closure.program.jaxpr
        is_short = len(list(equations_in(jaxpr))) <= _FEW_EQUATIONS
        return is_short and not cost.has_matrix_products(jaxpr)


class Stepper:
    """Runs a traced step over one cursor's blocks, and waits for none of the results."""

    def __init__(self, step: TracedStep, cursor: Cursor, home: Home, donates: bool) -> None:
        self._traced, self._cursor, self._home = step, cursor, home
        self._step = placed_at(step.closure, home)
        self._program = _chunks.DONATING if donates else _chunks.KEEPING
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
        rows = MetricRows(min(self._most, len(jax.tree.leaves(block)[0])), self._traced.metrics)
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


class PullingStepper:
    """For a step that does no more than add up its element, say: one program pulls and steps.

    The elements then never leave the cache. Such a step adds nothing to the time that the stream
    takes to compile, which it must for each new count in any case.
    """

    def __init__(self, step: TracedStep, cursor: StreamCursor, donates: bool) -> None:
        self._step, self._cursor = step, cursor
        self._program = _chunks.PULLING_AND_DONATING if donates else _chunks.PULLING

    def advance(self, arrays: list[jax.Array], steps: int) -> Stepped:
        closure, most = self._step.closure, _most_steps(self._step.metrics)
        jitted = self._program.jitted(self._cursor.reader, closure.program)

        def program(reader: Reader, state: Any, requested: jax.Array) -> Any:
            rows = MetricRows(most, self._step.metrics)
            last, after = jitted(reader, closure, rows, arrays, state, requested)
            return last, last.place, after

        last, count = self._cursor.read_by(program, min(steps, most))
        return Stepped(last.arrays, last.metrics, count)


class PythonStepper:
    """Takes the place of a `Stepper` under `jax.disable_jit`, so the step sees concrete values."""

    def __init__(self, step: AnyFunction, metrics: tuple[Any, ...], cursor: Cursor) -> None:
        self._step, self._metrics, self._cursor = step, metrics, cursor

    def advance(self, arrays: list[jax.Array], steps: int) -> Stepped:
        block, start, _ = span = self._cursor.peek(min(steps, _most_steps(self._metrics)))
        count = self._cursor.move_past(span)
        size, rows = len(arrays), MetricRows(count, self._metrics).blank()
        for place in range(start, start + count):
            results = self._step(arrays, self._cursor.reader.compiled.element(block, place))
            arrays = list(map(jnp.asarray, results[:size]))
            rows = set_row(rows, int32(place - start), results[size:])
        return Stepped(arrays, rows, count)


AnyStepper = Stepper | PullingStepper | PythonStepper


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
