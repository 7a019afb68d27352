"""Blocks of plans, for indexed data on the device.

NumPy makes them, while the device steps through the block before. That needs nothing compiled, but
cannot keep up with a very short step. A compiled planner takes over once it would have paid.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import blank_rows, set_rows
from jaxflow._programs.compiling import bounded_jit, per_structure
from jaxflow._tracing import is_debugging
from jaxflow.data.core import planning, wide
from jaxflow.data.core.arrays import aligned_empty
from jaxflow.data.core.budget import (
    block_length,
    for_device,
    is_on_accelerator,
    power_of_two_within,
)
from jaxflow.data.core.indexed import Plan
from jaxflow.data.core.spec import Array
from jaxflow.data.core.stream import int32
from jaxflow.data.core.transfers import uploaded
from jaxflow.data.host.fetching import Planner
from jaxflow.data.read.cursor import Cursor, Span

_BLOCK_BYTES = 2**20  # The calls for a block then cost little beside even the shortest steps.
_PIECE_BYTES = 2**16  # Planning is quickest while its temporary arrays stay in cache.
_NUMPY_BYTES_A_SECOND = 5e7
_COMPILING_BYTES = 2**24  # NumPy plans this much in the time that a planner takes to compile.
_LEAST_COMPILED_BYTES = 2**14  # For less, NumPy's look-ahead is quicker than a compiled call.
_SHORT_STEP = 12  # A step is short unless it takes this many times as long as its plan.


@dataclasses.dataclass
class _History:
    """Of all pipelines of one structure, since those share a compiled planner."""

    readings: int = 0
    numpy_bytes: int = 0
    is_compiled: bool = False


@functools.lru_cache(256)
def _history_of(structure: Any) -> _History:
    return _History()


class PlanCursor(Cursor):
    def __init__(self, verb: str, reader: Any, state: Any, end: int | None, planner: Planner):
        super().__init__(verb, reader, state)
        self._planner, self._is_bounded = planner, end is not None
        self._end = reader.length if end is None else min(end, reader.length)
        self._history = _history_of(jax.tree.structure(reader))
        self._history.readings += 1
        self._block: Plan = None
        self._planned = range(0)

    @property
    def state(self) -> Any:
        return self.reader.state_at(self.position)

    def has_more(self) -> bool:
        if self.position == self.reader.length:
            self.reader.require_end(self.verb, None)
        return self.position < self._end

    def peek(self, steps: int) -> Span:
        if self.position not in self._planned:
            self._block, count = self._next_block()
            self._planned = range(self.position, self.position + count)
        start = self.position - self._planned.start
        return Span(self._block, start, min(start + steps, len(self._planned)))

    def _next_block(self) -> tuple[Plan, int]:
        # On a mesh each device plans its own rows, and all processes must make the same calls.
        is_on_mesh = self.reader.pipeline.devices is not None
        each = _plan_bytes(self.reader) if is_on_mesh else self._planner.plan_bytes
        capacity = power_of_two_within(block_length(_BLOCK_BYTES, each, _BLOCK_BYTES))
        count = min(self._end - self.position, capacity)
        if is_on_mesh or self._is_worth_compiling(each):
            self._history.is_compiled = True
            position = wide.words_of(self.position)
            with jax.transfer_guard("allow"):
                return _planned(self.reader, position, int32(count), capacity, each), count
        count = block_length(_PIECE_BYTES, each, count)
        self._history.numpy_bytes += count * each
        plans = self._planner.plans(self.position, count)
        block = jax.tree.map(lambda rows: _padded(rows, capacity), plans)
        return uploaded(block, count) if is_on_accelerator() else block, count

    def _is_worth_compiling(self, each: int) -> bool:
        history, left = self._history, (self._end - self.position) * each
        if left < _LEAST_COMPILED_BYTES or is_debugging():
            return False
        if history.is_compiled or history.numpy_bytes >= _COMPILING_BYTES:
            return True
        if self.step_seconds > _SHORT_STEP * each / _NUMPY_BYTES_A_SECOND or not self._is_bounded:
            return False
        # Beside a short step NumPy sets the pace. What is read twice is likely to be read often.
        return left >= (_PIECE_BYTES if history.readings > 1 else _COMPILING_BYTES)


@per_structure
def _plan_bytes(reader: Any) -> int:
    return planning.plan_bytes(reader.pipeline)


@bounded_jit(3, 4)
def _planned(reader: Any, position: jax.Array, count: jax.Array, capacity: int, each: int) -> Plan:
    """A block of plans, filled as far as `count`, in pieces that fit the cache."""
    piece = power_of_two_within(block_length(for_device(_PIECE_BYTES), each, capacity))
    if piece == capacity:
        return planning.plan_from(reader.pipeline, position, capacity)
    # Jitted, so that finding the block's type and filling it share one trace.
    plan = jax.jit(lambda pipeline, start: planning.plan_from(pipeline, start, piece))

    def add_piece(number: jax.Array, block: Plan) -> Plan:
        plans = plan(reader.pipeline, wide.plus(position, number * piece))
        return set_rows(block, number * piece, plans)

    types = plan.eval_shape(reader.pipeline, position)
    blank = jax.tree.map(lambda like: blank_rows(like, capacity, skip_axes=1), types)
    return jax.lax.fori_loop(int32(), (count + piece - 1) // piece, add_piece, blank)


def _padded(rows: Array, capacity: int) -> Array:
    block = aligned_empty((capacity, *rows.shape[1:]), rows.dtype, np.zeros)
    block[: len(rows)] = rows
    return block
