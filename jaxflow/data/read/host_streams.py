"""Reads a stream over host data, which one device runs in compiled pieces."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import without_key_type
from jaxflow._tracing import is_tracing
from jaxflow.data.core import wide
from jaxflow.data.core.budget import MAX_BLOCK, block_length
from jaxflow.data.core.indexed import rows_at
from jaxflow.data.core.placing import dealt_out, in_numpy, placed_for
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import Stream, int32
from jaxflow.data.host.boundary import placed, staged
from jaxflow.data.host.loader import Loader, recorded_error
from jaxflow.data.host.ports import Ports
from jaxflow.data.host.staged import StagedStream, Usage
from jaxflow.data.ops.distribute import distributed
from jaxflow.data.read.agreement import require_agreement, spans_all_processes
from jaxflow.data.read.base import AnyState, Block, Reader
from jaxflow.data.read.host import HostBlock, HostReader
from jaxflow.data.read.streams import StreamReader, StreamState, stacked

_BLOCK_BYTES = 2**22  # A pull costs as much as its capacity, however little it is asked for.
_SMALL_BYTES, _MAX_SMALL_BLOCK = 2**20, 1024


@pytree
class StreamHostReader(HostReader, StreamReader):
    """One device runs the stream, once, and its blocks are then dealt out."""

    @functools.cached_property
    def _staged(self) -> StagedStream:
        stream = self.pipeline
        return staged(stream if stream.sharding is None else self._own_rows or stream.upstream)

    @functools.cached_property
    def _own_rows(self) -> Stream | None:
        """The stream with the rows of other processes left unread, if that can be done."""
        return self.pipeline.with_own_rows_only() if self.is_shared else None

    @functools.cached_property
    def compiled(self) -> Reader:
        if is_tracing():  # Its arrays may be traced, and only its shapes are wanted.
            return StreamReader(placed(self.pipeline, Ports()))
        return StreamReader(distributed(self._staged.placed, self.pipeline.sharding))

    @functools.cached_property
    def block_capacity(self) -> int:
        each = self.compiled.pipeline.element_bytes()
        few_large = block_length(_BLOCK_BYTES, each, MAX_BLOCK)
        capacity = max(few_large, block_length(_SMALL_BYTES, each, _MAX_SMALL_BLOCK))
        self._staged.prepare(capacity := min(capacity, self.fixed_length() or capacity))
        return capacity

    def advance(self, state: StreamState, requested: Any, capacity: int) -> tuple[Block, Any, Any]:
        calling_back = placed(self.pipeline, Ports(self.cache))
        return StreamReader(calling_back).advance(state, requested, capacity)

    def pull(
        self,
        state: Any,
        requested: int,
        capacity: int,
        loader: Loader | None = None,
        usage: Usage | None = None,
    ) -> tuple[Block, int, Any]:
        with Loader(self.cache) if loader is None else contextlib.nullcontext(loader) as loader:
            block, count, held, fault = self._staged.pull(
                state.held, 0, requested, capacity, loader, usage
            )
        position = wide.words_of(wide.int_of(state.position) + int(count))
        return block, int(count), StreamState(position, int32(int(fault)), held)

    def load(
        self, state: Any, position: int, count: int, capacity: int, loader: Loader, usage: Usage
    ) -> HostBlock:
        block, good, after = self.pull(state, count, capacity, loader, usage)
        fault, sharding, found = int(after.fault), self.pipeline.sharding, None

        @functools.cache
        def state_after(taken: int) -> AnyState:
            """Within the block, or before a fault, it is found by pulling again."""
            if taken == count:
                return placed_for(self.pipeline, after)
            return placed_for(
                self.pipeline, self.pull(state, taken, capacity)[2] if taken else state
            )

        if spans_all_processes(sharding):
            rows = rows_at(jax.tree.map(without_key_type, block), slice(good))
            found = after.held if self._own_rows else rows, np.array([good, fault > 0])
        failure = (
            functools.partial(self.error_for, "reading", fault, position + good) if fault else None
        )
        if fault:
            state_after(good)  # Now, since the failed pass is forgotten once its error is raised.
        return HostBlock(
            dealt_out(block, sharding), position, good, state_after, good < count, failure, found
        )

    def as_elements(self, block: Block) -> Element:
        return block

    def error_for(self, verb: str, fault: int, position: int) -> Exception:
        self.forget_failures()
        return recorded_error(self.pipeline, fault) or super().error_for(verb, fault, position)

    def load_shards(self, held: Any, indices: Sequence[int], shards: int, shared: bool) -> Any:
        held, results = in_numpy(held), []
        rounds: dict[int, Any] = {}
        for place, index in enumerate(indices):
            if index // shards not in rounds:
                state = rows_at(held, place)
                block, count, after = self.pull(state, shards, shards)
                block = in_numpy(block)
                if shared and not rounds:
                    require_agreement(
                        "next", wide.int_of(state.position), rows_at(block, slice(count))
                    )
                rounds[index // shards] = block, after
            block, after = rounds[index // shards]
            reached = after.position * (after.fault == 0)
            results.append((rows_at(block, [index % shards]), reached, after))
        return stacked(results)
