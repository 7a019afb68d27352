"""Blocks of plans, for indexed data on the device.

NumPy makes them, while the device steps through the block before. That needs nothing compiled, but
cannot keep up with a very short step. A compiled planner takes over once it would have paid.
"""

import dataclasses
import functools
import time
from typing import Any

import jax
import numpy as np

from jaxflow._programs.compiling import bounded_jit, per_structure
from jaxflow._tracing import is_debugging
from jaxflow.data.core import planning, wide
from jaxflow.data.core.arrays import aligned_empty
from jaxflow.data.core.budget import block_length, power_of_two_within
from jaxflow.data.core.indexed import Plan
from jaxflow.data.core.spec import Array
from jaxflow.data.core.stream import int32
from jaxflow.data.host.fetching import Planner
from jaxflow.data.read.cursor import Cursor, Span, long_block

_BLOCK_BYTES = 2**20  # The calls for a block then cost little beside even the shortest steps.
_NUMPY_BYTES = 2**17  # NumPy is quickest while its temporary arrays stay in cache.
_LEAST_COMPILED_BYTES = 2**14  # Below this, NumPy's look-ahead costs less than a compiled call.
_COMPILE_SECONDS = 0.04  # How long the device may wait for NumPy, before the planner is compiled.


@dataclasses.dataclass
class _Delay:
    """How long NumPy has kept the device waiting, over all pipelines of one structure."""

    seconds: float = 0.0


@functools.lru_cache(256)
def _delay_of(structure: Any) -> _Delay:
    return _Delay()


class PlanCursor(Cursor):
    def __init__(self, verb: str, reader: Any, state: Any, end: int | None, planner: Planner):
        super().__init__(verb, reader, state)
        self._planner = planner
        self._end = reader.length if end is None else min(end, reader.length)
        self._delay = _delay_of(jax.tree.structure(reader))
        self._block: Plan = None
        self._planned = range(0)

    @property
    def state(self) -> Any:
        return self.reader.state_at(self.position)

    def has_more(self) -> bool:
        if self.position == self.reader.length:
            self.reader.require_end(self.verb, None)
        return self.position < self._end

    def take(self, steps: int) -> Span:
        if self.position not in self._planned:
            self._block, count = self._next_block()
            self._planned = range(self.position, self.position + count)
        start = self.position - self._planned.start
        stop = min(start + steps, len(self._planned))
        self.position += stop - start
        return Span(self._block, start, stop)

    def _next_block(self) -> tuple[Plan, int]:
        # On a mesh each device plans its own rows, and all processes must make the same calls.
        is_on_mesh = self.reader.pipeline.devices is not None
        each = _plan_bytes(self.reader) if is_on_mesh else self._planner.plan_bytes
        capacity = power_of_two_within(block_length(_BLOCK_BYTES, each, _BLOCK_BYTES))
        count = min(self._end - self.position, capacity)
        has_paid = self._delay.seconds > _COMPILE_SECONDS and not is_debugging()
        if is_on_mesh or (has_paid and count * each >= _LEAST_COMPILED_BYTES):
            position = wide.words_of(self.position)
            with jax.transfer_guard("allow"):
                return _planned(self.reader, position, int32(count), capacity), count
        count = block_length(_NUMPY_BYTES, each, count)
        began = time.perf_counter()
        plans = self._planner.plans(self.position, count)
        if self.is_device_idle():
            self._delay.seconds += time.perf_counter() - began
        return jax.tree.map(lambda rows: _padded(rows, capacity), plans), count


@per_structure
def _plan_bytes(reader: Any) -> int:
    return planning.plan_bytes(reader.pipeline)


@bounded_jit(3)
def _planned(reader: Any, position: jax.Array, count: jax.Array, capacity: int) -> Plan:
    return long_block(reader, reader.state_of(position), count, capacity)[0]


def _padded(rows: Array, capacity: int) -> Array:
    block = aligned_empty((capacity, *rows.shape[1:]), rows.dtype, np.zeros)
    block[: len(rows)] = rows
    return block
