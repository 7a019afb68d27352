"""Batches and windows of a stream."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core import leaks
from jaxflow.data.core.masked import pad
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.indexed.batch import batched
from jaxflow.data.indexed.windows import Shape, cut
from jaxflow.data.streams.base import (
    Chained,
    Pulled,
    Stateful,
    Stream,
    bound,
    choose,
    following,
    gather,
    number,
    places,
    require_buffer,
)


@pytree
class Batch(Chained):
    batch_size: int = static()
    padded: bool = static()

    def weight(self) -> int:
        return self.batch_size * max(self.upstream.weight(), 8)  # Each has an index or two.

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        size = self.batch_size
        rows, count, state, fault = self.upstream.pull(state, epoch, want * size, room * size)
        block = jax.tree.map(lambda x: x.reshape(room, size, *x.shape[1:]), rows)
        if not self.padded:
            return Pulled(block, count // size, state, fault)
        block = pad(block, places(room * size).reshape(room, size) < count)
        return Pulled(
            block, (count + jnp.where(fault == 0, number(size - 1), 0)) // size, state, fault
        )


@pytree
class Windows(Stateful):
    """The state is a count, that many elements from the next window's start, and the input's.

    A negative count is a gap still to be passed over.
    """

    shape: Shape = static()

    @property
    def _held(self) -> int:
        return max(self.shape.span - 1, 1)

    def start(self) -> Any:
        return number(), self.upstream.blank(self._held), self.upstream.start()

    def weight(self) -> int:
        return max(self.outline.spec.nbytes, self.shape.shift * max(self.upstream.weight(), 8))

    def pull(self, state: Any, epoch: jax.Array, want: jax.Array, room: int) -> Pulled:
        shape, (held, earlier, inner) = self.shape, state
        need = jnp.where(want > 0, (want - 1) * shape.shift + shape.span - held, 0)
        most = (room - 1) * shape.shift + max(shape.span, shape.shift)
        later, got, inner, fault = self.upstream.pull(inner, epoch, jnp.minimum(need, most), most)
        rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), earlier, later)

        def at(offset: jax.Array) -> Any:
            """The elements that far from the next window's start."""
            return gather(rows, jnp.where(offset < held, offset, offset - held + self._held))

        ahead = held + got
        shortest = jnp.where((fault == 0) & shape.padded, number(1), number(shape.span))
        count = jnp.clip((ahead - shortest) // shape.shift + 1, 0, want)
        offsets = places(room)[:, None] * shape.shift + places(shape.size)[None] * shape.stride
        block = pad(at(offsets), offsets < ahead) if shape.padded else at(offsets)
        block = block if shape.context is None else cut(block, shape.context, 1)
        start, place = count * shape.shift, places(self._held)
        kept = choose(place < ahead - start, at(start + place), self.upstream.blank(self._held))
        return Pulled(block, count, (ahead - start, kept, inner), fault)


def batch(upstream: Stream, size: int, drop_remainder: bool | None, verb: str = "batch") -> Stream:
    if drop_remainder is None and not upstream.outline.endless and size > 1:
        raise ValueError(
            f"batch: this stream's length is unknown, so its last batch of {size} may be short. "
            "Pass drop_remainder=True to drop it, or drop_remainder=False to pad and mask it."
        )
    require_buffer(verb, "size", size)
    padded = drop_remainder is False
    count = bound(upstream, lambda n: -(-n // size))
    outline, past = following(
        verb, [upstream], size=count, **batched(upstream.outline, size, padded)
    )
    return Batch(outline, past._replace(longest=-(-past.longest // size)), upstream, size, padded)


def windows(upstream: Stream, verb: str, shape: Shape) -> Stream:
    leaks.require_windowable(verb, upstream.outline, is_forecast=shape.context is not None)
    if upstream.past.seams:
        raise ValueError(
            f"{verb}: a stream does not keep the boundaries between series, passes or parts, so a "
            f"window could cross one. Move {verb} before the verb that makes a stream, or before "
            "repeat, concatenate and mix."
        )
    require_buffer(verb, "a window's span or shift", max(shape.span, shape.shift))
    size = bound(upstream, lambda n: -(-n // shape.shift))
    changes = shape.changes(upstream.outline, size)
    return Windows(*following(verb, [upstream], size=size, **changes), upstream, shape)
