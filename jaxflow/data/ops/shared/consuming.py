"""Reads blocks from a stream until an operator has enough, and gives back what it did not use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._loop import loop
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.budget import block_length, for_device
from jaxflow.data.core.faults import SEARCH_BYTES, SEARCH_ELEMENTS, SEARCH_READS, Fault
from jaxflow.data.core.metadata import Lineage
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import Stream, int32, tree_select

_BLOCK_BYTES = 2**18  # Blocks that stay in cache.
# Over host data each block costs a few calls from Python, so they are fewer and longer.
_HOST_BYTES = 2**21
_MAX_BLOCK = 2**13


class Progress(NamedTuple):
    work: Any
    """Whatever the operator is building."""
    ask: jax.Array
    """How many elements it could use next; 0 once it has had enough."""


def search_limit(upstream: Stream) -> int | None:
    """How many inputs in a row may give nothing, if there need be no end to them."""
    if upstream.size < MAX_COUNT:
        return None
    limit = min(SEARCH_ELEMENTS, SEARCH_BYTES // max(upstream.meta.spec.nbytes, 1))
    return min(max(limit, 2 * upstream.source_info.longest, 1024), 2**31 - 1)


class Search(NamedTuple):
    """Keeps an operator from looking for ever. Without a `limit`, it does nothing."""

    misses: jax.Array
    wasted: jax.Array
    """The reads that those took. Without this, the limits of two searches would multiply."""

    @classmethod
    def new(cls) -> "Search":
        return cls(int32(), jnp.uint32(0))

    def ask(self, limit: int | None, most: int) -> jax.Array:
        return int32(most) if limit is None else limit - self.misses

    def after(
        self, upstream: Stream, limit: int | None, has_found: Any, misses: Any, reads: jax.Array
    ) -> "Search":
        """`misses` counts a block's inputs after the last that gave something."""
        misses = jnp.where(has_found, 0, self.misses) + misses
        wasted = jnp.where(has_found, 0, self.wasted + jnp.minimum(reads, 2**30))
        if limit is not None:
            most = min(max(SEARCH_READS, 4 * upstream.source_info.longest), 2**31 - 1)
            misses = jnp.where(wasted >= most, limit, misses)
        return Search(misses, wasted)

    def fault(self, limit: int | None, is_short: jax.Array, fault: jax.Array) -> jax.Array:
        if limit is None:
            return fault
        return jnp.where(is_short & (self.misses >= limit), int32(Fault.NOTHING_FOUND), fault)


def input_capacity(upstream: Stream, wanted: int) -> int:
    nbytes, most = for_device(_BLOCK_BYTES), for_device(_MAX_BLOCK)
    if Lineage.ON_HOST in upstream.meta.lineage:
        nbytes, most, wanted = _HOST_BYTES, _MAX_BLOCK, 3 * wanted
    return block_length(nbytes, upstream.element_bytes(), min(wanted, upstream.size, most))


class _Loop(NamedTuple):
    progress: Progress
    state: Any
    fault: jax.Array
    rewinding: jax.Array
    allowance: jax.Array


def consume(
    upstream: Stream,
    state: Any,
    epoch: jax.Array,
    capacity: int,
    start: Progress,
    use: Callable[[Any, Element, jax.Array, jax.Array], tuple[Progress, jax.Array]],
    least: jax.Array,
    *,
    uses_all: bool = False,
) -> tuple[Any, Any, jax.Array]:
    """Calls `use(work, block, count, reads)`, which also says how many elements it finished with.

    That is all of them unless it has had enough, which takes about `least`, or more. Returns the
    work, the input's state after the finished elements, and its fault if that cut the work short.

    To give elements back, it keeps the state from before each block. `uses_all` promises that no
    more is asked for than will be used, which saves that copy.
    """

    def step(before: _Loop) -> _Loop:
        (work, ask), state, _, rewinding, allowance = before
        ask = jnp.minimum(ask, allowance)
        block, count, after, fault = upstream.pull(state, epoch, ask, capacity)
        reads = upstream.reads(after) - upstream.reads(state)
        (work, more), used = use(work, block, jnp.where(rewinding, 0, count), reads)
        enough, short = more == 0, count < ask
        fault, more = jnp.where(enough, 0, fault), jnp.where(short, 0, more)
        allowance = jnp.minimum(2 * allowance, capacity) if is_sparing else allowance
        if uses_all:
            return _Loop(Progress(work, more), after, fault, rewinding, allowance)
        if (skipped := upstream.skipped(state, used)) is not None:
            return _Loop(Progress(work, more), skipped, fault, rewinding, allowance)
        # Pulling just the used elements again, by this same loop, keeps one copy of the code.
        rewinds = ~rewinding & enough & (used < ask)
        progress = Progress(work, jnp.where(rewinds, used, more))
        return _Loop(progress, tree_select(rewinds, state, after), fault, rewinds, allowance)

    # Elsewhere a whole block costs little more than a part, but here each element may be slow.
    is_sparing = Lineage.ONE_BY_ONE in upstream.meta.lineage
    allowance = jnp.clip(least + least // 4, 1, capacity) if is_sparing else int32(capacity)
    first = _Loop(start, state, int32(), jnp.zeros((), bool), allowance)
    last = loop(lambda x: x.progress.ask > 0, step, first)
    return last.progress.work, last.state, last.fault
