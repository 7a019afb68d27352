"""A stream that keeps some of a block's entries, and closes the gaps."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._elementwise import row
from jaxflow.data.core import wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.faults import SEARCH_BYTES, SEARCH_ELEMENTS, SEARCH_READS, Fault
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.core.stream import Pulled, Stateful, int32, iota, scatter
from jaxflow.data.ops.shared.consuming import Progress, consume, input_capacity

_MIN_ENTRIES = 64  # Even for one element, a search is quicker in blocks.


_UNLIMITED = 2**31 - 1


class _Work(NamedTuple):
    block: Element
    kept: jax.Array
    position: jax.Array
    offset: jax.Array
    misses: jax.Array
    wasted: jax.Array
    """The reads that those took. Without this, the limits of two searches would multiply."""


@pytree
class Compaction(Stateful):
    """Each input element holds `width` entries, of which some are kept.

    The state is the number of inputs finished, how many entries of the next are, and the input's.
    """

    @property
    def width(self) -> int:
        return 1

    @property
    def search_limit(self) -> int | None:
        """How many inputs in a row may give nothing, if there need be no end to them."""
        if self.upstream.size < MAX_COUNT:
            return None
        limit = min(SEARCH_ELEMENTS, SEARCH_BYTES // max(self.upstream.meta.spec.nbytes, 1))
        return min(max(limit, 2 * self.source_info.longest, 1024), _UNLIMITED)

    @abc.abstractmethod
    def entries(
        self, block: Element, position: jax.Array, capacity: int
    ) -> tuple[Element, jax.Array]:
        """A block's entries along one axis, and which to keep."""

    def start(self) -> Any:
        return wide.zero(), int32(), self.upstream.start()

    def element_bytes(self) -> int:
        return self.meta.spec.nbytes

    def reads(self, state: Any) -> jax.Array:
        return state[0][1] + super().reads(state)

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        width, limit = self.width, self.search_limit
        inputs = input_capacity(self.upstream, -(-max(capacity, _MIN_ENTRIES) // width))

        def progress(work: _Work) -> Progress:
            ask = int32(inputs) if limit is None else limit - work.misses
            return Progress(work, jnp.where(work.kept < requested, ask, 0))

        def use(
            work: _Work, block: Element, count: jax.Array, reads: Any
        ) -> tuple[Progress, jax.Array]:
            entries, keep = self.entries(block, work.position, inputs)
            place = iota(inputs * width)
            keep &= (place >= work.offset) & (place < count * width)
            ranks, found, past_last = _ranked(keep, requested - work.kept)
            target, kept = work.kept + ranks, work.kept + found
            used, offset = jnp.divmod(jnp.where(kept < requested, count * width, past_last), width)
            misses = jnp.where(past_last > 0, (-past_last) // width, work.misses) + count
            wasted = jnp.where(past_last > 0, 0, work.wasted + jnp.minimum(reads, 2**30))
            if limit is not None:
                exhausted = wasted >= min(
                    max(SEARCH_READS, 4 * self.source_info.longest), 2**31 - 1
                )
                misses = jnp.where(exhausted, limit, misses)
            done = _Work(
                scatter(work.block, target, keep, entries),
                kept,
                wide.plus(work.position, used),
                jnp.where(count > 0, offset, work.offset),
                misses,
                wasted,
            )
            return progress(done), used

        first = progress(
            _Work(self.blank(capacity), int32(), state[0], state[1], int32(), jnp.uint32(0))
        )
        least = -(-requested // width)
        work, inner, fault = consume(self.upstream, state[2], epoch, inputs, first, use, least)
        if limit is not None:
            lost = (work.kept < requested) & (work.misses >= limit)
            fault = jnp.where(lost, int32(Fault.NOTHING_FOUND), fault)
        return Pulled(work.block, work.kept, (work.position, work.offset, inner), fault)


def _ranked(keep: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """How many kept entries precede each; how many there are, up to `limit`; and where those end.

    Counting the bits of 32-bit words takes a third of the time of a cumsum over the entries.
    """
    bit = jnp.arange(32, dtype=jnp.uint32)[None]
    flags = jnp.pad(keep, (0, -len(keep) % 32)).reshape(-1, 32).astype(jnp.uint32)
    words = (flags << bit).sum(1, jnp.uint32, keepdims=True)
    ends = jnp.cumsum(jax.lax.population_count(words), 0, jnp.int32)

    def preceding(words: jax.Array, ends: jax.Array) -> jax.Array:
        return ends - jax.lax.population_count(words >> bit).astype(jnp.int32)

    found = jnp.minimum(ends[-1, 0], limit)
    last = (ends < found).sum(dtype=jnp.int32)
    within = (preceding(*row((words[:, None], ends[:, None]), last)) < found).sum(dtype=jnp.int32)
    return preceding(words, ends).reshape(-1)[: len(keep)], found, 32 * last + within
