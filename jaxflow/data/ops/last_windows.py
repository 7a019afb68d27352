"""The end of each series."""

from typing import Any

import numpy as np

from jaxflow.data.core import leaks
from jaxflow.data.core.arguments import whole_number
from jaxflow.data.core.arrays import require_row_count
from jaxflow.data.core.indexed import segments_for
from jaxflow.data.core.metadata import Lineage, derive
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.stream import Pipeline
from jaxflow.data.handles.recipe import Built, Recipe, stage
from jaxflow.data.ops.batch import stacked_marks, stacked_spec
from jaxflow.data.ops.shared.boundaries import with_segments
from jaxflow.data.ops.shared.placement import spaced
from jaxflow.data.ops.shared.series import SeriesMap
from jaxflow.data.ops.windows import Shape, Windows


@pytree
class LastWindows(Windows):
    """`with_segments` records that each is a series of its own."""

    def segments(self) -> Segments:
        return Segments.of([self.size])


def build(pipeline: Pipeline, recipe: Recipe, context: Any) -> Built:
    verb = "last_windows"
    context = whole_number(verb, "context", context, minimum=1)
    require_row_count(verb, context)
    series = SeriesMap(verb, pipeline, recipe)
    upstream = series.operator
    series.require_finite()
    leaks.require_in_time_order(verb, upstream.meta)
    leaks.require_windowable(verb, upstream.meta, is_forecast=False)
    segments = segments_for(verb, upstream).listed()
    order, numbers = series.in_time_order(segments)
    last = order[np.diff(numbers, append=-1) != 0]
    starts, ones = segments.starts[last], np.ones_like(last)
    meta = derive(
        verb,
        [upstream],
        size=len(last),
        spec=stacked_spec(upstream.meta.spec, context, padded=True),
        marks=stacked_marks(upstream.meta, padded=True),
        loses=Lineage.LENDS,
    )
    placement = spaced(starts + segments.lengths[last], ones, 1, starts)
    windows = LastWindows(meta, upstream, placement, Shape(context, 1, 1, False, context, 1))
    return with_segments(verb, windows, Segments.of(ones)), stage(verb, context=context)
