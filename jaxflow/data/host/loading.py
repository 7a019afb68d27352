"""Reads the host rows that consecutive elements need, ahead of their use."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import row
from jaxflow._loop import loop
from jaxflow._programs.compiling import bounded_jit
from jaxflow.data.core import wide
from jaxflow.data.core.budget import MAX_BLOCK
from jaxflow.data.core.placing import part_on, replicate
from jaxflow.data.core.spec import Element
from jaxflow.data.host.operators import Computed, Loaded, owners_in
from jaxflow.data.host.workers import Task
from jaxflow.data.indexed import blocks
from jaxflow.data.indexed.base import Lookup, Operator, Plan, is_lookup, only_where
from jaxflow.errors import ReadError

Carry = TypeVar("Carry")

_BLOCK_SECONDS = 0.03  # A slow source gives short blocks, so that none is waited for long.
_SHARED_BLOCK = 4  # Processes must make the same calls, so there the length cannot follow a clock.


class Block(NamedTuple):
    plans: Plan
    """With every lookup loaded."""
    start: int
    stop: int

    def span(self, operator: Operator, first: int, end: int) -> jax.Array:
        """Those positions as places in this block, for `fold_loaded`."""
        places = np.array([first - self.start, end - self.start], np.int32)
        return replicate(places, operator.sharding)


@bounded_jit(3)
def _plan(operator: Operator, position: jax.Array, count: jax.Array, room: int) -> Plan:
    plans = blocks.plan_from(operator, position, room)
    plans = only_where(jnp.arange(room, dtype=jnp.int32) < count, plans)
    owners = owners_in(operator)

    def prepared(lookup: Any) -> Any:
        """What a host_map needs from memory is computed now, so that it never waits its turn."""
        if not is_lookup(lookup) or any(map(is_lookup, jax.tree.leaves(lookup.inner, is_lookup))):
            return lookup
        return dataclasses.replace(lookup, inner=Computed(owners[lookup.owner].from_device(lookup)))

    return plans if operator.sharding else jax.tree.map(prepared, plans, is_leaf=is_lookup)


def _planned(operator: Operator, start: int, count: int, room: int) -> Plan:
    position, wanted = replicate((wide.words_of(start), np.int32(count)), operator.sharding)
    return _plan(operator, position, wanted, room)


def _loaded(plans: Plan, owners: dict[Any, Any]) -> Plan:
    def on_one_device(lookup: Lookup, owner: Any) -> Element:
        inner = Lookup(lookup.index, lookup.needed, _loaded(lookup.inner, owners), None, None)
        return owner.fetch(lookup.run, lookup.index, lookup.needed, owner.from_device(inner))

    def loaded(lookup: Any) -> Any:
        if not isinstance(lookup, Lookup):
            return lookup
        index: Any = lookup.index
        owner, shards = owners[lookup.owner], index.addressable_shards
        if len(index.sharding.device_set) == 1:
            rows = on_one_device(lookup, owner)
            return Loaded(jax.device_put(rows, index.sharding if index.committed else None))
        # Only this process's devices are read for, and those that share rows are read for once.
        rows_at: dict[str, Element] = {}
        for shard in shards:
            if str(shard.index) not in rows_at:
                own = jax.tree.map(functools.partial(part_on, shard.device), (lookup, owner))
                rows_at[str(shard.index)] = on_one_device(*own)

        def joined(*parts: Any) -> jax.Array:
            by_place, leading = dict(zip(rows_at, parts, strict=True)), lookup.needed.shape
            arrays = [jax.device_put(by_place[str(x.index)], x.device) for x in shards]
            layout = index.sharding.update(spec=jax.P(*index.sharding.spec[: len(leading)]))
            shape = leading + parts[0].shape[len(leading) :]
            return jax.make_array_from_single_device_arrays(shape, layout, arrays)

        return Loaded(jax.tree.map(joined, *rows_at.values()))

    return jax.tree.map(loaded, plans, is_leaf=is_lookup)


class Loader:
    """Hands out blocks, and reads the one after in the background."""

    def __init__(self, operator: Operator, end: int | None = None) -> None:
        self._operator, self._end = operator, operator.size if end is None else end
        self.room = _room.eval_shape(operator).shape[0]
        self._length = 1
        self._coming: tuple[int, Task[tuple[Block, float]]] | None = None

    def block_from(self, start: int) -> Block:
        """At least one element from `start` on, or else the `ReadError` of that element."""
        coming, self._coming = self._coming, None
        task = coming[1] if coming and coming[0] == start else self._begin(start)
        block, seconds = task.result()
        in_time = int(_BLOCK_SECONDS * (block.stop - start) / max(seconds, 1e-6))
        wanted = in_time if jax.process_count() == 1 else _SHARED_BLOCK
        self._length = min(max(wanted, 1), self.room)
        if block.stop < self._end:
            self._coming = block.stop, self._begin(block.stop)
        return block

    def _begin(self, start: int) -> Task[tuple[Block, float]]:
        count = min(self._length, self._end - start)
        # Planned from this thread, or it would queue on the device behind the coming steps.
        plans = _planned(self._operator, start, count, self.room)
        return Task(functools.partial(_load_some, self._operator, plans, start, count, self.room))


def _load_some(
    operator: Operator, plans: Plan, start: int, count: int, room: int
) -> tuple[Block, float]:
    """Shortens the block until it ends before the first element that cannot be read."""
    began = time.perf_counter()
    while True:
        try:
            block = Block(_loaded(plans, owners_in(operator)), start, start + count)
            return block, time.perf_counter() - began
        except ReadError as error:
            if count == 1 or jax.process_count() > 1:
                error.add_note(
                    f"The dataset has given {start:,} elements, and can resume from there."
                )
                raise
            count //= 2
            plans = _planned(operator, start, count, room)


@bounded_jit()
def _room(operator: Operator) -> jax.Array:
    """Its length is the most elements in a block. It is jitted so that this is worked out once."""
    return jnp.zeros(blocks.room(operator, MAX_BLOCK))


@bounded_jit()
def element_of(operator: Operator, plans: Plan, number: jax.Array) -> Element:
    return operator.assemble(row(plans, number), 0)


def element_at(operator: Operator, position: int) -> Element:
    plans = _loaded(_planned(operator, position, 1, 1), owners_in(operator))
    return element_of(operator, plans, np.int32(0))


def fold_loaded(
    step: Callable[[Carry, Element], Carry],
    carry: Carry,
    operator: Operator,
    plans: Plan,
    span: Any,
) -> Carry:
    """Folds a block's elements from `span[0]` up to `span[1]`."""

    def run_step(state: Any) -> Any:
        return state[0] + 1, step(state[1], element_of(operator, plans, state[0]))

    return loop(lambda state: state[0] < span[1], run_step, (span[0], carry))[1]
