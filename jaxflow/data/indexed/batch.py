"""Batches of neighbours, across segment boundaries."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core.interleaving import spaced
from jaxflow.data.core.leaks import marks_of
from jaxflow.data.core.masked import cover, pad
from jaxflow.data.core.outline import Mark, Outline, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed.base import Operator, Plan, Request, Unary
from jaxflow.data.indexed.segments import Segments


@pytree
class Batch(Unary):
    batch_size: int = static()
    padded: bool = static()

    def members(self, request: Request) -> Request:
        return Request(request.index * u64(self.batch_size), request.epoch, self.batch_size)

    def locate(self, request: Request) -> Plan:
        members = self.members(request.each())
        if not self.padded:
            return self.upstream.locate(members), None
        members, last = members.each(), u64(self.upstream.size - 1)
        real = members.index <= last
        return self.upstream.locate(members.at(jnp.minimum(members.index, last))), real

    def assemble(self, plan: Plan, axes: int) -> Element:
        members, mask = plan
        batch = self.upstream.assemble(members, axes + 1)
        return batch if mask is None else pad(batch, mask)

    def segments(self) -> Segments:
        return self.segments_lost_by("batch")


def stacked_spec(element: Spec, count: int, padded: bool) -> Spec:
    stack = element.tree(count)
    if padded:
        stack = jax.eval_shape(pad, stack, jax.ShapeDtypeStruct((count,), bool))
    return Spec.of(stack)


def stacked_marks(upstream: Outline, padded: bool) -> Any:
    return cover(marks_of(upstream), Mark.NONE) if padded else marks_of(upstream)


def batched(upstream: Outline, size: int, padded: bool) -> dict[str, Any]:
    """What batching changes in an outline, besides its size."""
    return {
        "spec": stacked_spec(upstream.spec, size, padded),
        "marks": stacked_marks(upstream, padded),
        "cycles": spaced(upstream.cycles, step=size, width=size),
    }


def batch(upstream: Operator, size: int, drop_remainder: bool | None) -> Operator:
    full, rest = divmod(upstream.size, size)
    has_tail = rest > 0 and not upstream.outline.endless
    if has_tail and drop_remainder is None:
        raise ValueError(
            f"batch: {upstream.size:,} elements in batches of {size} leave {rest} over. Pass "
            "drop_remainder=True to drop them, or drop_remainder=False to pad and mask them."
        )
    padded = drop_remainder is False
    changes = batched(upstream.outline, size, padded)
    outline = derive("batch", [upstream], size=full + (padded and has_tail), **changes)
    return Batch(outline, upstream, size, padded)
