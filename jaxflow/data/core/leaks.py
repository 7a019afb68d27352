"""Refuses the spellings that would let held-out rows reach training.

A shuffle is new in each epoch, so whatever picks from it by position picks other rows each time.
A function can do that too, if its element holds a position. So each array of an element has a
`Mark`, which verbs hand on to the arrays that they compute from it.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jaxflow.data.core.metadata import Lineage, Mark, Metadata

_FIXED_PARTS = (
    "For parts that never change, use split(parts, key=key) or select(indices), and then shuffle "
    "a part."
)


def picking(upstream: Metadata, leaves_some_out: bool = True) -> Lineage:
    """What a verb that picks elements by position adds to the lineage."""
    picks = leaves_some_out and Lineage.RESHUFFLES in upstream.lineage
    return Lineage.PICKS_FROM_SHUFFLE if picks else Lineage.NONE


def picking_by(verb: str, upstream: Metadata, mark: Mark) -> Lineage:
    """Likewise, for a verb that keeps or drops each element by a value with that mark."""
    if mark is Mark.POSITION_IN_EPOCH:
        raise ValueError(
            f"{verb}: this picks by position from a shuffle that repeats, so it would pick other "
            f"rows in every epoch, and held-out rows would leak. {_FIXED_PARTS} To share the work "
            "out, call enumerate or shard after repeat."
        )
    return picking(upstream, mark is Mark.POSITION)


def require_fixed_members(verb: str, upstream: Metadata) -> None:
    if Lineage.PICKS_FROM_SHUFFLE in upstream.lineage:
        raise ValueError(
            f"{verb}: take or skip after shuffle would pick other rows in every epoch, and so "
            "would shard, select, windows that pass over rows, or a filter on the position. "
            f"Held-out rows would leak. {_FIXED_PARTS} To limit the steps or to give each worker "
            f"a share, pick after {verb}, as in ds.shuffle(key).{_CALLS[verb]}.shard(workers, i)."
        )


_CALLS = {"repeat": "repeat()", "epoch": "epoch(n)"}


def require_skippable(upstream: Metadata, count: int) -> None:
    is_cut = 0 < count < upstream.size and not upstream.endless
    if is_cut and Lineage.OVERLAPS_IN_ONE_PASS in upstream.lineage:
        raise ValueError(
            f"skip: these windows overlap, so those after the first {count:,} share rows and "
            "targets with those before, and are not held out from them. Split the rows first, as "
            "in split([0.8, 0.2], context=look_back), and make each part's windows. To pick these "
            f"very windows, use select(range({count}, len(ds))) before any verb that makes a "
            "stream; to resume, use a state or a handle."
        )


def require_windowable(verb: str, upstream: Metadata, is_forecast: bool) -> None:
    if is_forecast and Lineage.REORDERED in upstream.lineage:
        raise ValueError(
            f"{verb}: after shuffle, a split with a key or a select out of order, the rows before "
            "a target are not its past. Make the windows first and then shuffle them, as in "
            f"ds.{verb}(context, horizon).shuffle(key). To hold rows out, split in time, with "
            "split([0.8, 0.2], context=look_back)."
        )
    if Lineage.TIMES_REPEAT in upstream.lineage:
        raise ValueError(
            f"{verb}: most times in this table occur more than once, so it seems to hold several "
            "series, which a window would mix. Read it with group= naming the columns that tell "
            "them apart, or with group=[] if it is one series."
        )


def require_in_time_order(verb: str, upstream: Metadata) -> None:
    if Lineage.REORDERED in upstream.lineage:
        raise ValueError(
            f"{verb}: after shuffle, sample, a split with a key or a select out of order, the rows "
            "are no longer in time order. Apply this step before that one."
        )


def marks_of(meta: Metadata) -> Any:
    """An element's structure, with a `Mark` for each array."""
    return jax.tree.unflatten(meta.spec.structure, meta.leaf_marks)


def zipped_marks(inputs: Sequence[Metadata]) -> tuple[Any, ...]:
    """Beside a shuffle, whatever is not itself shuffled anew stands for a position in it."""
    if not any(Lineage.RESHUFFLES in each.lineage for each in inputs):
        return tuple(map(marks_of, inputs))
    return tuple(
        marks_of(each)
        if Lineage.SHUFFLED | Lineage.VARIES in each.lineage
        else jax.tree.map(lambda mark: max(mark, Mark.POSITION), marks_of(each))
        for each in inputs
    )
