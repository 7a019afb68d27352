"""Reads indexed host data: a block is plans, with their rows loaded."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxflow._programs.compiling import per_structure
from jaxflow.data.core import planning, wide
from jaxflow.data.core.budget import BLOCK_BYTES, MAX_BLOCK, block_length
from jaxflow.data.core.indexed import only_where
from jaxflow.data.core.placing import placed_for
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.core.wide import u64
from jaxflow.data.host import callbacks, loading
from jaxflow.data.host.feeds import FIXED_RECORDS
from jaxflow.data.host.loader import Loader, begin_reading
from jaxflow.data.host.nodes import steps_of
from jaxflow.data.host.staged import Usage
from jaxflow.data.read.base import Block, Reader
from jaxflow.data.read.host import HostBlock, HostReader
from jaxflow.data.read.indexed import IndexedReader, State
from jaxflow.errors import ReadError

# Where reading runs no code of the user's, small elements come in longer blocks.
_SMALL_BYTES, _MAX_SMALL_BLOCK = 2**20, 1024
_BYTES_FOR_A_FILE = 2**14  # Each block checks every file that it reads, which takes about as long.


@pytree
class IndexedHostReader(HostReader, IndexedReader):
    @functools.cached_property
    def compiled(self) -> Reader:
        return IndexedReader(loading.detached(self.pipeline))

    @functools.cached_property
    def block_capacity(self) -> int:
        nbytes = max(_element_bytes(self.compiled), loading.passing_bytes(self.pipeline))
        capacity = block_length(BLOCK_BYTES, nbytes, MAX_BLOCK)
        parts = [step.mapped_parts for step in steps_of(self.pipeline)]
        if not all(parts):
            return capacity
        budget = min(max(_SMALL_BYTES, sum(parts) * _BYTES_FOR_A_FILE), BLOCK_BYTES)
        return max(capacity, block_length(budget, nbytes, _MAX_SMALL_BLOCK))

    def fixed_length(self) -> int | None:
        if any(step.sees_batches for step in steps_of(self.pipeline)):
            return max(FIXED_RECORDS // loading.loaded_type(self.pipeline)[1], 1)
        return super().fixed_length()

    def moved(self, state: Any, position: int, count: int) -> State:
        """Left on the host, where the next read needs it."""
        fields: Any = wide.words_of(position + count), np.False_
        return placed_for(self.pipeline, State(*fields))

    def element(self, block: Block, place: Any) -> Element:
        return IndexedReader(callbacks.calling_back(self.pipeline)).element(block, place)

    def as_elements(self, block: Block) -> Element | None:
        if _operations_after_loading(self.compiled):
            return None
        return self.compiled.pipeline.assemble(block, 1)

    def element_at(self, index: int | jax.Array) -> Element:
        begin_reading(steps_of(self.pipeline), is_at_start=True)
        return super().element_at(index)

    @functools.cached_property
    def _loading(self) -> loading.PlanLoading:
        return loading.PlanLoading(self.pipeline)

    def load(
        self, state: Any, position: int, count: int, capacity: int, loader: Loader, usage: Usage
    ) -> HostBlock:
        operator, began = self.pipeline, time.perf_counter()
        plans = self._eager.planner.plans(position, capacity)
        plans, good, error = self._loading.load(plans, count, loader, zeros=False)
        usage.seconds += time.perf_counter() - began
        loader.pool.require_open()
        if error is not None and self.is_shared:
            good = 0  # The other processes have not stopped here, and must not be met half way.
        rows = plans if operator.sharding is None else operator.placed(plans)
        failure = functools.partial(self._failure, error, position + good) if error else None
        state_after = functools.partial(self.moved, state, position)
        return HostBlock(rows, position, good, state_after, error is not None, failure)

    def _failure(self, error: ReadError, position: int) -> ReadError:
        self.forget_failures()
        error.add_note(f"The dataset has given {position:,} elements, and can resume from there.")
        return error

    def load_shards(self, held: None, indices: Sequence[int], shards: int, shared: bool) -> Any:
        if not self.length:
            return None
        index = np.array(indices, u64)[:, None]
        plans = only_where(index < u64(self.length), planning.plan_at(self.pipeline, index))
        with Loader(self.cache) as loader:
            plans, _, error = self._loading.load(plans, len(index), loader)
        if error is not None:
            raise self._failure(error, min(indices))
        return plans, np.tile(wide.words_of(self.length), (len(index), 1)), None


@per_structure
def _element_bytes(reader: Reader) -> int:
    return planning.cost(reader.pipeline).nbytes


@per_structure
def _operations_after_loading(reader: Reader) -> int:
    plan = loading.loaded_type(reader.pipeline)[0].tree()
    return len(jax.make_jaxpr(lambda plan: reader.pipeline.assemble(plan, 0))(plan).eqns)
