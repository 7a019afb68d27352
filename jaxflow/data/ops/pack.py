"""Packs documents of tokens into rows of one length."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._elementwise import row, set_row
from jaxflow._loop import loop
from jaxflow.data.core.arguments import flag, whole_number
from jaxflow.data.core.masked import Masked
from jaxflow.data.core.metadata import require_decoded
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import (
    Pipeline,
    Pulled,
    Stateful,
    Stream,
    count_up,
    derive_stream,
    int32,
    iota,
    require_buffer,
    tree_select,
    zeros,
)
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.ops import batch, map_elements, unbatch
from jaxflow.data.ops.shared.consuming import Progress, consume, input_capacity
from jaxflow.data.ops.shared.in_order import as_stream

OPEN_ROWS = 8
"""Decides which row each whole document joins, and so is part of the stored format."""


def _as_masked(document: Element) -> Masked:
    if isinstance(document, Masked):  # Tokenizers give masks of integers.
        return Masked(document.value, document.mask.astype(bool))
    return Masked(document, jnp.ones_like(document, bool))


def _with_starts(document: Element) -> Masked:
    """Each token, and whether it is its document's first."""
    tokens, mask = _as_masked(document)
    return Masked((tokens, iota(len(mask)) == jax.lax.argmax(mask, 0, jnp.int32)), mask)


def _labelled(packed: Masked) -> dict[str, jax.Array]:
    (tokens, starts), real = packed
    place = iota(len(real))
    starts |= place == 0  # What continues from the row before is a segment too.
    return {
        "tokens": tokens,
        "segment_ids": jnp.where(real, jnp.cumsum(starts, dtype=jnp.int32), 0),
        "positions": jnp.where(real, place - jax.lax.cummax(jnp.where(starts, place, 0)), 0),
    }


@functools.cache  # Under a mesh, the pipeline needs the function alive.
def _cutter(length: int) -> Any:
    def pieces(document: Element) -> Masked:
        """The document without its padding, in pieces that each fit a row."""
        tokens, mask = _as_masked(document)
        width = min(len(mask), length)
        size = -(-len(mask) // width) * width
        target = jnp.where(mask, jnp.cumsum(mask, dtype=jnp.int32) - 1, size)
        dense = jnp.zeros(size, tokens.dtype).at[target].set(tokens, mode="drop")
        real = iota(size) < mask.sum(dtype=jnp.int32)
        return Masked(dense.reshape(-1, width), real.reshape(-1, width))

    return pieces


class _Open(NamedTuple):
    """Rows that are being filled. Each has spare room, so that a padded piece can be written."""

    tokens: jax.Array
    starts: jax.Array
    filled: jax.Array


class _Packing(NamedTuple):
    open: _Open
    block: _Open
    """The rows that have left."""
    finished: jax.Array


@pytree
class FirstFit(Stateful):
    """Each piece joins the first open row with room, or else takes the place of the fullest.

    A row leaves once it is full or is replaced. The state is the open rows, and then the input's.
    """

    length: int = static()

    def start(self) -> Any:
        (((width,), dtype), _), count = self.upstream.meta.spec.leaves, OPEN_ROWS
        shape = count, self.length + width
        rows = _Open(jnp.zeros(shape, dtype), jnp.zeros(shape, bool), jnp.zeros(count, jnp.int32))
        return rows, self.upstream.start()

    def element_bytes(self) -> int:
        return self.meta.spec.nbytes

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        inputs = input_capacity(self.upstream, max(8 * capacity, 32))

        def progress(work: _Packing) -> Progress:
            return Progress(work, jnp.where(work.finished < requested, int32(inputs), 0))

        def use(work: _Packing, pieces: Masked, count: jax.Array, _: Any) -> tuple[Progress, Any]:
            sized = pieces.value, pieces.mask.sum(1, dtype=jnp.int32)
            used, work = count_up(
                lambda place, work: self._add(work, *row(sized, place)),
                work,
                count,
                only_while=lambda work: work.finished < requested,
            )
            return progress(work), used

        first = progress(_Packing(state[0], self._blank_rows(capacity), int32()))
        work, inner, fault = consume(self.upstream, state[1], epoch, inputs, first, use, requested)

        def flush(work: _Packing) -> _Packing:
            fullest = jax.lax.argmax(work.open.filled, 0, jnp.int32)
            leaving = row(work.open, fullest)
            rows = set_row(work.open, fullest, jax.tree.map(jnp.zeros_like, leaving))
            return _Packing(rows, set_row(work.block, work.finished, leaving), work.finished + 1)

        def has_more(work: _Packing) -> jax.Array:
            return (work.finished < requested) & (fault == 0) & work.open.filled.any()

        rows, block, count = loop(has_more, flush, work, OPEN_ROWS)
        real = iota(self.length)[None] < block.filled[:, None]
        packed = Masked((block.tokens[:, : self.length], block.starts[:, : self.length]), real)
        return Pulled(packed, count, (rows, inner), fault)

    def _blank_rows(self, count: int) -> Any:
        return zeros(Spec.of(jax.eval_shape(lambda: self.start()[0]), 1), count)

    def _add(self, work: _Packing, piece: jax.Array, size: jax.Array) -> _Packing:
        rows, block, count = work

        def joined(to: _Open) -> _Open:
            tokens = jax.lax.dynamic_update_slice(to.tokens, piece, [to.filled])
            return _Open(tokens, to.starts | (iota(len(tokens)) == to.filled), to.filled + size)

        fits = rows.filled + size <= self.length
        first, fullest = (jax.lax.argmax(x, 0, jnp.int32) for x in (fits, rows.filled))
        has_room, is_whole_row = fits.any(), size == self.length
        index = jnp.where(has_room, first, fullest)
        old = row(rows, index)
        empty = jax.tree.map(jnp.zeros_like, old)
        new = joined(tree_select(has_room & ~is_whole_row, old, empty))
        is_full = new.filled == self.length
        # A piece that is a row by itself passes straight through, ahead of its document's rest.
        stays = tree_select(is_whole_row, old, tree_select(is_full, empty, new))
        leaves = (is_full | ~has_room).astype(jnp.int32)
        return _Packing(
            set_row(rows, index, stays),
            set_row(block, count, tree_select(is_full, new, old)),
            count + leaves,
        )


def build(pipeline: Pipeline, length: Any, whole_documents: Any) -> Built:
    length = whole_number("pack", "length", length, minimum=1)
    whole_documents, upstream = (
        flag("pack", "whole_documents", whole_documents),
        as_stream(pipeline),
    )
    require_decoded("pack", upstream.meta)
    document = upstream.meta.spec.tree()
    tokens, mask = document if isinstance(document, Masked) else (document, document)
    shape: Any = getattr(tokens, "shape", ())
    if len(shape) != 1 or shape == (0,) or getattr(mask, "shape", ()) != shape:
        raise ValueError(
            f"pack: the elements are {upstream.meta.spec}. Each must be one row of tokens or, "
            "where lengths differ, Masked(tokens, mask) with both of one shape."
        )
    require_buffer("pack", "length", length)
    if whole_documents:
        pieces = unbatch.rows_of(map_elements.on_stream(upstream, _cutter(length), "pack"), "pack")
        flags = jax.ShapeDtypeStruct((length,), bool)
        spec = Spec.of(Masked((jax.ShapeDtypeStruct((length,), tokens.dtype), flags), flags))
        rows: Stream = FirstFit(*derive_stream("pack", [pieces], spec=spec), pieces, length)
    else:
        each = unbatch.rows_of(map_elements.on_stream(upstream, _with_starts, "pack"), "pack")
        rows = batch.on_stream(each, length, False, "pack")
    last = stage("pack", length=length, whole_documents=whole_documents, input=upstream.meta.spec)
    return map_elements.on_stream(rows, _labelled, "pack"), last
