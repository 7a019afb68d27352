"""Batches of neighbours, across segment boundaries."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core import wide
from jaxflow.data.core.arguments import flag, whole_number
from jaxflow.data.core.indexed import Operator, Plan, Request, Unary
from jaxflow.data.core.interleaving import spaced
from jaxflow.data.core.leaks import marks_of
from jaxflow.data.core.masked import cover, pad
from jaxflow.data.core.metadata import Mark, Metadata, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import (
    Chained,
    Pipeline,
    Pulled,
    Stream,
    bound,
    derive_stream,
    int32,
    iota,
    require_buffer,
)
from jaxflow.data.core.wide import u64
from jaxflow.data.handles.rebatching import Edit
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.errors import HandleError

_MAX_SUGGESTED = 2**16  # of the sizes that a refusal of another one looks through


@pytree
class Batch(Unary):
    batch_size: int = static()
    padded: bool = static()
    varying = ()

    def members(self, request: Request) -> Request:
        return Request(request.index * u64(self.batch_size), request.epoch, self.batch_size)

    def locate(self, request: Request) -> Plan:
        members = self.members(request.each())
        if not self.padded:
            return self.upstream.locate(members), None
        members, last = members.each(), wide.number(self.upstream.size) - u64(1)
        real = members.index <= last
        return self.upstream.locate(members.at(members.xp.minimum(members.index, last))), real

    def assemble(self, plan: Plan, axes: int) -> Element:
        members, mask = plan
        batch = self.upstream.assemble(members, axes + 1)
        return batch if mask is None else pad(batch, mask)

    def reached(self, count: int) -> list[int]:
        return [min(count * self.batch_size, self.upstream.size)]

    def segments(self) -> Segments:
        return self.segments_lost_by("batch")


def stacked_spec(element: Spec, count: int, padded: bool) -> Spec:
    stack = element.tree(count)
    if padded:
        stack = jax.eval_shape(pad, stack, jax.ShapeDtypeStruct((count,), bool))
    return Spec.of(stack)


def stacked_marks(upstream: Metadata, padded: bool) -> Any:
    return cover(marks_of(upstream), Mark.NONE) if padded else marks_of(upstream)


def _changes(upstream: Metadata, size: int, padded: bool) -> dict[str, Any]:
    """What batching changes in the metadata, besides its size."""
    return {
        "spec": stacked_spec(upstream.spec, size, padded),
        "marks": stacked_marks(upstream, padded),
        "cycles": spaced(upstream.cycles, step=size, width=size),
    }


def _on_indexed(upstream: Operator, size: int, drop_remainder: bool | None) -> Operator:
    full, rest = divmod(upstream.size, size)
    has_tail = rest > 0 and not upstream.meta.endless
    if has_tail and drop_remainder is None:
        raise ValueError(
            f"batch: {upstream.size:,} elements in batches of {size} leave {rest} over. Pass "
            "drop_remainder=True to drop them, or drop_remainder=False to pad and mask them."
        )
    padded = drop_remainder is False
    changes = _changes(upstream.meta, size, padded)
    meta = derive("batch", [upstream], size=full + (padded and has_tail), **changes)
    return Batch(meta, upstream, size, padded)


@pytree
class StreamBatch(Chained):
    batch_size: int = static()
    padded: bool = static()
    pulls_input_once = True

    def element_bytes(self) -> int:
        return self.batch_size * max(self.upstream.element_bytes(), 8)  # Each has an index or two.

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        size = self.batch_size
        rows, count, state, fault = self.upstream.pull(
            state, epoch, requested * size, capacity * size
        )
        block = jax.tree.map(lambda x: x.reshape(capacity, size, *x.shape[1:]), rows)
        if not self.padded:
            return Pulled(block, count // size, state, fault)
        block = pad(block, iota(capacity * size).reshape(capacity, size) < count)
        return Pulled(
            block, (count + jnp.where(fault == 0, int32(size - 1), 0)) // size, state, fault
        )


def build(upstream: Pipeline, size: Any, drop_remainder: Any) -> Built:
    size = whole_number("batch", "size", size, minimum=1)
    if drop_remainder is not None:
        drop_remainder = flag("batch", "drop_remainder", drop_remainder)
    last = stage("batch", size=size, drop_remainder=drop_remainder)
    if isinstance(upstream, Stream):
        return _on_stream(upstream, size, drop_remainder), last
    return _on_indexed(upstream, size, drop_remainder), last


def _on_stream(upstream: Stream, size: int, drop_remainder: bool | None) -> Stream:
    if drop_remainder is None and not upstream.meta.endless and size > 1:
        raise ValueError(
            f"batch: this stream's length is unknown, so its last batch of {size} may be short. "
            "Pass drop_remainder=True to drop it, or drop_remainder=False to pad and mask it."
        )
    require_buffer("batch", "size", size)
    padded, count = drop_remainder is False, bound(upstream, lambda n: -(-n // size))
    meta, info = derive_stream(
        "batch", [upstream], size=count, **_changes(upstream.meta, size, padded)
    )
    return StreamBatch(
        meta, info._replace(longest=-(-info.longest // size)), upstream, size, padded
    )


def _rebatched(batch: Edit, position: int) -> int:
    (source,), old, new = batch.inputs, batch.before["size"], batch.now["size"]
    rows = source.moved(min(position * old, source.size_before()))
    if rows >= min(batch.size * new, source.size):
        return batch.size
    if rows % new:
        sizes = range(1, min(rows, max(4 * new, 4 * old), _MAX_SUGGESTED) + 1)
        nearest = sorted((n for n in sizes if not rows % n), key=lambda n: abs(math.log(n / new)))
        steps = -rows % math.lcm(old, new) // old
        raise HandleError(
            f"The batch size cannot change from {old:,} to {new:,} here: {rows:,} rows have been "
            f"used, which is no whole number of the new batches. Sizes that fit include "
            f"{sorted({*nearest[:8], old})}; or first take {steps:,} more "
            f"{'step' if steps == 1 else 'steps'} at the old size."
        )
    return rows // new


def _size_before(batch: Edit, size: int) -> int:
    full, rest = divmod(size, batch.before["size"])
    keeps_rest = rest > 0 and batch.before["drop_remainder"] is False
    return full + 1 if keeps_rest else full


declare("batch", Trait.COUNTS_ELEMENTS | Trait.ANY_BATCH_SIZE, _rebatched, _size_before)
