"""Packs documents of tokens into rows of one length."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._elementwise import row, set_row
from jaxflow._loop import loop
from jaxflow.data.core.masked import Masked
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.streams import grouping, maps, selecting
from jaxflow.data.streams.base import (
    Pulled,
    Stateful,
    Stream,
    choose,
    following,
    number,
    places,
    require_buffer,
    zeros,
)
from jaxflow.data.streams.consuming import Progress, consume, input_room

OPEN_ROWS = 8
"""Decides which row each whole document joins, and so is part of the stored format."""


def _as_masked(document: Element) -> Masked:
    if isinstance(document, Masked):  # Tokenizers give masks of integers.
        return Masked(document.value, document.mask.astype(bool))
    return Masked(document, jnp.ones_like(document, bool))


def _with_starts(document: Element) -> Masked:
    """Each token, and whether it is its document's first."""
    tokens, mask = _as_masked(document)
    return Masked((tokens, places(len(mask)) == jax.lax.argmax(mask, 0, jnp.int32)), mask)


def _labelled(packed: Masked) -> dict[str, jax.Array]:
    (tokens, starts), real = packed
    place = places(len(real))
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
        real = places(size) < mask.sum(dtype=jnp.int32)
        return Masked(dense.reshape(-1, width), real.reshape(-1, width))

    return pieces


class _Open(NamedTuple):
    """Rows that are being filled. Each has spare room, so that a padded piece can be written."""

    tokens: jax.Array
    starts: jax.Array
    filled: jax.Array


@pytree
class FirstFit(Stateful):
    """Each piece joins the first open row with room, or else takes the place of the fullest.

    A row leaves once it is full or is replaced. The state is the open rows, and then the input's.
    """

    length: int = static()

    def start(self) -> Any:
        (((width,), dtype), _), count = self.upstream.outline.spec.leaves, OPEN_ROWS
        shape = count, self.length + width
        rows = _Open(jnp.zeros(shape, dtype), jnp.zeros(shape, bool), jnp.zeros(count, jnp.int32))
        return rows, self.upstream.start()

    def weight(self) -> int:
        return self.outline.spec.nbytes

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        inputs = input_room(self.upstream, max(8 * room, 32))

        def progress(work: Any) -> Progress:
            return Progress(work, jnp.where(work[2] < want, number(inputs), 0))

        def use(work: Any, pieces: Masked, count: jax.Array, _: Any) -> tuple[Progress, jax.Array]:
            sizes = pieces.mask.sum(1, dtype=jnp.int32)

            def step(loop: Any) -> Any:
                place, work = loop
                return place + 1, self._add(*work, *row((pieces.value, sizes), place))

            used, work = loop(lambda x: (x[0] < count) & (x[1][2] < want), step, (number(), work))
            return progress(work), used

        first = progress((state[0], self._blank_rows(room), number()))
        work, inner, fault = consume(self.upstream, state[1], epoch, inputs, first, use)

        def flush(work: Any) -> Any:
            rows, block, count = work
            fullest = jax.lax.argmax(rows.filled, 0, jnp.int32)
            leaving = row(rows, fullest)
            rows = set_row(rows, fullest, jax.tree.map(jnp.zeros_like, leaving))
            return rows, set_row(block, count, leaving), count + 1

        rows, block, count = loop(
            lambda x: (x[2] < want) & (fault == 0) & x[0].filled.any(), flush, work, OPEN_ROWS
        )
        real = places(self.length)[None] < block.filled[:, None]
        packed = Masked((block.tokens[:, : self.length], block.starts[:, : self.length]), real)
        return Pulled(packed, count, (rows, inner), fault)

    def _blank_rows(self, count: int) -> Any:
        return zeros(Spec.of(jax.eval_shape(lambda: self.start()[0]), 1), count)

    def _add(self, rows: _Open, block: Any, count: jax.Array, piece: jax.Array, size: Any) -> Any:
        def joined(to: _Open) -> _Open:
            tokens = jax.lax.dynamic_update_slice(to.tokens, piece, [to.filled])
            return _Open(tokens, to.starts | (places(len(tokens)) == to.filled), to.filled + size)

        fits = rows.filled + size <= self.length
        first, fullest = (jax.lax.argmax(x, 0, jnp.int32) for x in (fits, rows.filled))
        has_room, is_whole_row = fits.any(), size == self.length
        index = jnp.where(has_room, first, fullest)
        old = row(rows, index)
        empty = jax.tree.map(jnp.zeros_like, old)
        new = joined(choose(has_room & ~is_whole_row, old, empty))
        is_full = new.filled == self.length
        # A piece that is a row by itself passes straight through, ahead of its document's rest.
        stays = choose(is_whole_row, old, choose(is_full, empty, new))
        leaves = (is_full | ~has_room).astype(jnp.int32)
        return (
            set_row(rows, index, stays),
            set_row(block, count, choose(is_full, new, old)),
            count + leaves,
        )


def pack(upstream: Stream, length: int, whole_documents: bool) -> Stream:
    document = upstream.outline.spec.tree()
    tokens, mask = document if isinstance(document, Masked) else (document, document)
    shape: Any = getattr(tokens, "shape", ())
    if len(shape) != 1 or shape == (0,) or getattr(mask, "shape", ()) != shape:
        raise ValueError(
            f"pack: the elements are {upstream.outline.spec}. Each must be one row of tokens or, "
            "where lengths differ, Masked(tokens, mask) with both of one shape."
        )
    require_buffer("pack", "length", length)
    if whole_documents:
        pieces = selecting.unbatch(maps.map_elements(upstream, _cutter(length), "pack"), "pack")
        flags = jax.ShapeDtypeStruct((length,), bool)
        spec = Spec.of(Masked((jax.ShapeDtypeStruct((length,), tokens.dtype), flags), flags))
        rows: Stream = FirstFit(*following("pack", [pieces], spec=spec), pieces, length)
    else:
        each = selecting.unbatch(maps.map_elements(upstream, _with_starts, "pack"), "pack")
        rows = grouping.batch(each, length, False, "pack")
    return maps.map_elements(rows, _labelled, "pack")
