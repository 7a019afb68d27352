"""Sliding windows, which never cross a segment boundary."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import leaks
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.masked import pad
from jaxflow.data.core.outline import History, Outline, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed.base import Operator, Plan, Request, Unary, segments_for
from jaxflow.data.indexed.batch import stacked_marks, stacked_spec
from jaxflow.data.indexed.placement import Placement, place
from jaxflow.data.indexed.segments import Segments
from jaxflow.data.indexed.tables import Integers


class Shape(NamedTuple):
    """With `context`, a window is cut in two there, and no lent row may fall after the cut."""

    size: int
    shift: int
    stride: int = 1
    padded: bool = False
    context: int | None = None

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + 1

    def changes(self, upstream: Outline, longest: int) -> dict[str, Any]:
        """What windows change in an outline, if a segment has at most `longest` of them."""
        common = math.gcd(self.shift, self.stride)
        gains = leaks.picking(upstream, leaves_some_out=common > 1 or self.size < self.shift)
        # The nearest windows that can share a row are `stride // common` apart.
        if self.shift // common < self.size and self.stride // common < longest:
            repeats = History.REPEATED in upstream.history
            gains |= History.OVERLAPS | (History.NONE if repeats else History.OVERLAPS_IN_ONE_PASS)
        element, marks = upstream.spec, stacked_marks(upstream, self.padded)
        if self.context is None:
            spec = stacked_spec(element, self.size, self.padded)
        else:
            spec = Spec.of((element.tree(self.context), element.tree(self.size - self.context)))
            marks = marks, marks
        return {"spec": spec, "gains": gains, "marks": marks}

    def skipped(self, segments: Segments) -> Integers:
        """How far into each segment its first window starts."""
        if self.context is None:
            return np.zeros_like(segments.lent)
        return np.maximum(segments.lent - self.context, 0)

    def counts(self, segments: Segments) -> Integers:
        """How many windows each listed segment holds."""
        spare = segments.lengths - self.skipped(segments) - (1 if self.padded else self.span)
        return np.maximum(spare // self.shift + 1, 0)

    def over(self, segments: Segments) -> Segments:
        """The windows' own segments. One that starts on a lent row counts as lent."""
        counts = self.counts(segments)
        lent = -(-segments.lent // self.shift) * (self.context is None)
        listed = Segments.of(counts, lent, segments.series)
        if not segments.cycle:
            return listed
        lead = int(counts[: -segments.cycle].sum())
        passes, rest = divmod(segments.size - segments.lead, segments.period)
        last_pass = int(self.counts(segments.listed(segments.size - rest)).sum())
        return listed.recurring(lead, lead + passes * (listed.size - lead) + last_pass)


@pytree
class Windows(Unary):
    placement: Placement
    shape: Shape = static()

    def locate(self, request: Request) -> Plan:
        request = request.each()
        start, end = self.placement.find(request.index)
        rows = Request(start, request.epoch, self.shape.size, self.shape.stride, True)
        if not self.shape.padded:
            return self.upstream.locate(rows), None
        rows, last = rows.each(), end[..., None] - u64(1)
        return self.upstream.locate(rows.at(jnp.minimum(rows.index, last))), rows.index <= last

    def assemble(self, plan: Plan, axes: int) -> Element:
        rows, mask = plan
        window = self.upstream.assemble(rows, axes + 1)
        if self.shape.context is not None:
            return cut(window, self.shape.context, axes)
        return window if mask is None else pad(window, mask)

    def segments(self) -> Segments:
        return self.shape.over(self.upstream.segments())


def cut(window: Element, at: int, axis: int) -> tuple[Element, Element]:
    past = jax.tree.map(lambda x: jax.lax.slice_in_dim(x, 0, at, axis=axis), window)
    future = jax.tree.map(lambda x: jax.lax.slice_in_dim(x, at, None, axis=axis), window)
    return past, future


def windows(upstream: Operator, verb: str, shape: Shape) -> Operator:
    if shape.span > MAX_COUNT:
        raise ValueError(
            f"{verb}: a window would span {shape.span:,} elements, and the limit is 2**63-1. "
            "Use a smaller size or stride."
        )
    leaks.require_windowable(verb, upstream.outline, is_forecast=shape.context is not None)
    segments = segments_for(verb, upstream)
    result = shape.over(segments)
    # Endless data whose recurring series are all too short has only finitely many windows.
    ends = segments.cycle > 0 and not shape.counts(segments)[-segments.cycle :].any()
    outline = derive(
        verb,
        [upstream],
        size=result.size,
        endless=upstream.outline.endless and not ends,
        **shape.changes(upstream.outline, int(shape.counts(segments).max(initial=0))),
    )
    placement = place(segments, shape.skipped(segments), shape.counts(segments), shape.shift)
    return Windows(outline, upstream, placement, shape)
