"""Streams that keep some of a block's entries and close the gaps: filter, skip, shard, unbatch."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._elementwise import row
from jaxflow._tracing import AnyFunction
from jaxflow.data.core import leaks, wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.function import Function
from jaxflow.data.core.interleaving import unbatched
from jaxflow.data.core.masked import Masked
from jaxflow.data.core.outline import Mark
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed import slicing
from jaxflow.data.streams.base import (
    Pulled,
    Stateful,
    Stream,
    bound,
    following,
    number,
    places,
    require_buffer,
    scatter,
)
from jaxflow.data.streams.consuming import Progress, consume, input_room
from jaxflow.data.streams.faults import SEARCH_BYTES, SEARCH_ELEMENTS, SEARCH_READS, Fault
from jaxflow.data.streams.functions import trace_predicate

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
class Select(Stateful):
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
        limit = min(SEARCH_ELEMENTS, SEARCH_BYTES // max(self.upstream.outline.spec.nbytes, 1))
        return min(max(limit, 2 * self.past.longest, 1024), _UNLIMITED)

    @abc.abstractmethod
    def entries(self, block: Element, position: jax.Array, room: int) -> tuple[Element, jax.Array]:
        """A block's entries along one axis, and which to keep."""

    def start(self) -> Any:
        return wide.zero(), number(), self.upstream.start()

    def weight(self) -> int:
        return self.outline.spec.nbytes

    def reads(self, state: Any) -> jax.Array:
        return state[0][1] + super().reads(state)

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        width, limit = self.width, self.search_limit
        inputs = input_room(self.upstream, -(-max(room, _MIN_ENTRIES) // width))

        def progress(work: _Work) -> Progress:
            ask = number(inputs) if limit is None else limit - work.misses
            return Progress(work, jnp.where(work.kept < want, ask, 0))

        def use(
            work: _Work, block: Element, count: jax.Array, reads: Any
        ) -> tuple[Progress, jax.Array]:
            entries, keep = self.entries(block, work.position, inputs)
            place = places(inputs * width)
            keep &= (place >= work.offset) & (place < count * width)
            ranks, found, past_last = _ranked(keep, want - work.kept)
            target, kept = work.kept + ranks, work.kept + found
            used, offset = jnp.divmod(jnp.where(kept < want, count * width, past_last), width)
            misses = jnp.where(past_last > 0, (-past_last) // width, work.misses) + count
            wasted = jnp.where(past_last > 0, 0, work.wasted + jnp.minimum(reads, 2**30))
            if limit is not None:
                exhausted = wasted >= min(max(SEARCH_READS, 4 * self.past.longest), 2**31 - 1)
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
            _Work(self.blank(room), number(), state[0], state[1], number(), jnp.uint32(0))
        )
        work, inner, fault = consume(self.upstream, state[2], epoch, inputs, first, use)
        if limit is not None:
            lost = (work.kept < want) & (work.misses >= limit)
            fault = jnp.where(lost, number(Fault.NOTHING_FOUND), fault)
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


@pytree
class Filter(Select):
    predicate: Function

    def entries(self, block: Element, position: jax.Array, room: int) -> tuple[Element, jax.Array]:
        return block, self.predicate.over(1, block)


@pytree
class Stride(Select):
    first: int = static()
    step: int = static()

    @property
    def search_limit(self) -> None:
        return None

    def entries(self, block: Element, position: jax.Array, room: int) -> tuple[Element, jax.Array]:
        with wide.arithmetic():
            index = wide.unpack(position) + jnp.arange(room, dtype=jnp.uint64)
            on_step = jax.lax.rem(index, u64(self.step)) == u64(self.first % self.step)
            return block, (index >= u64(self.first)) & on_step


@pytree
class Unbatch(Select):
    @property
    def width(self) -> int:
        return self.upstream.outline.spec.leaves[0][0][0]

    def entries(self, block: Element, position: jax.Array, room: int) -> tuple[Element, jax.Array]:
        count = room * self.width
        return _real_rows(jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), block), count)


def _real_rows(rows: Element, count: int) -> tuple[Element, jax.Array]:
    """A row is padding if every mask says so. A mask with nothing more to say is taken off."""
    parts = jax.tree.leaves(rows, is_leaf=lambda x: isinstance(x, Masked))
    masks = [x.mask for x in parts if isinstance(x, Masked)]
    if len(masks) < len(parts) and all(mask.ndim > 1 for mask in masks):
        masks = []  # An empty document with a label is still an element.
    masks = [mask.any(range(1, mask.ndim)) for mask in masks]
    real = jnp.stack(masks).any(0) if masks else jnp.ones(count, bool)
    return rows.value if isinstance(rows, Masked) and rows.mask.ndim == 1 else rows, real


def filter_elements(upstream: Stream, predicate: AnyFunction) -> Stream:
    function = trace_predicate("filter", predicate, upstream.outline.spec)
    gains = leaks.picking_by("filter", upstream.outline, *function.marks(upstream.outline.marks))
    return Filter(*following("filter", [upstream], gains=gains), upstream, function)


def skip(upstream: Stream, count: int) -> Stream:
    size = bound(upstream, lambda n: max(n - count, 0))
    changes = slicing.skipped(upstream.outline, count)
    return Stride(*following("skip", [upstream], size=size, **changes), upstream, count, 1)


def shard(upstream: Stream, num_shards: int, index: int) -> Stream:
    changes = slicing.sharded(upstream.outline, num_shards, index)
    size = bound(upstream, lambda n: len(range(index, n, num_shards)))
    return Stride(
        *following("shard", [upstream], size=size, **changes), upstream, index, num_shards
    )


def unbatch(upstream: Stream, verb: str = "unbatch") -> Stream:
    spec = upstream.outline.spec
    widths = {shape[0] if shape else 0 for shape, _ in spec.leaves}
    if len(widths) > 1 or 0 in widths:
        raise ValueError(
            f"{verb}: the elements are {spec}. Every array needs a leading axis of one size, which "
            "is not 0; broadcast the others along it in a map."
        )
    (width,) = widths
    require_buffer(verb, "the leading axis", width)
    entry = Spec.of(jax.eval_shape(lambda rows: _real_rows(rows, width)[0], spec.tree()), 1)
    size = bound(upstream, lambda n: n * width)
    marks = leaks.marks_of(upstream.outline)
    parts = jax.tree.leaves(marks, is_leaf=lambda x: isinstance(x, Masked))
    deciding = max((x.mask for x in parts if isinstance(x, Masked)), default=Mark.NONE)
    outline, past = following(
        verb,
        [upstream],
        size=size,
        spec=entry,
        gains=leaks.picking_by(verb, upstream.outline, deciding),
        marks=marks if entry.structure == spec.structure else marks.value,
        cycles=unbatched(upstream.outline.cycles, width),
    )
    return Unbatch(outline, past._replace(longest=past.longest * width), upstream)
