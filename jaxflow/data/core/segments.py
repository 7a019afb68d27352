"""Where a dataset's series begin and end. Host arithmetic, done while a pipeline is built."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxflow.data.core.index_tables import Integers

MAX_SEGMENTS = 2**24


class BoundariesUnknown(ValueError):
    """The segments cannot be worked out. Says why, and what to do instead."""


class BoundariesLost(BoundariesUnknown):
    """An operator has reordered or regrouped the elements, so segments no longer exist."""


@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """Consecutive non-empty segments that cover `size` elements.

    The first `look_back[i]` elements of segment `i` are borrowed from an earlier part.
    Neighbours with one `series` number are pieces of a series that gaps have cut.
    The last `cycle` segments listed recur until `size` is reached, which cuts the final one
    short; that is how endless data has a finite description.
    """

    size: int
    lengths: Integers
    look_back: Integers
    series: Integers
    cycle: int = 0

    @classmethod
    def of(
        cls,
        lengths: Sequence[int] | Integers,
        look_back: Sequence[int] | Integers = (0,),
        series: Integers | None = None,
    ) -> Self:
        """Without `series`, each segment is a series of its own."""
        counts = np.asarray(lengths, np.int64)
        numbers = np.arange(len(counts)) if series is None else np.asarray(series, np.int64)
        borrowed = np.clip(np.asarray(look_back, np.int64), 0, counts)
        kept = counts > 0
        return cls(int(counts.sum()), counts[kept], borrowed[kept], numbers[kept])

    @property
    def starts(self) -> Integers:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def begins_series(self) -> np.ndarray[Any, np.dtype[np.bool_]]:
        """Whether each segment is the first of its series."""
        return np.diff(self.series, prepend=-1) != 0

    def containing(self, positions: Integers) -> Integers:
        """The listed segment that each position is in."""
        return np.searchsorted(self.starts, positions, "right") - 1

    @property
    def lead(self) -> int:
        """The number of elements before the cycle."""
        return int(self.lengths[: len(self.lengths) - self.cycle].sum())

    @property
    def period(self) -> int:
        """The number of elements in the cycle."""
        return int(self.lengths.sum()) - self.lead

    @property
    def is_plain(self) -> bool:
        """One series and no look-back: there is nothing an operator could lose."""
        return len(self.lengths) <= 1 and not self.cycle and not self.look_back.any()

    def listed(self, start: int = 0, stop: int | None = None) -> "Segments":
        """Elements `start` to `stop`, with any cycle written out."""
        stop = self.size if stop is None else stop
        lengths, look_back, series = self.lengths, self.look_back, self.series
        if self.cycle:
            lead, period = self.lead, self.period
            skipped = max(start - lead, 0) // period * period
            start, stop = start - skipped, stop - skipped
            passes = max(-((lead - stop) // period) - 1, 0)
            if passes * self.cycle > MAX_SEGMENTS:
                raise BoundariesUnknown(
                    f"repeat makes {passes * self.cycle:,} segments here that would have to be "
                    f"listed, and the limit is {MAX_SEGMENTS:,}. Make the windows before repeat."
                )
            lengths, look_back, series = (
                np.append(x, np.tile(x[-self.cycle :], passes))
                for x in (lengths, look_back, series)
            )
        begins = np.cumsum(lengths) - lengths
        inside = np.clip(begins, start, stop)
        kept = np.minimum(lengths, stop - begins) - (inside - begins)
        return Segments.of(np.maximum(kept, 0), look_back - (inside - begins), series)

    def slice(self, start: int, stop: int) -> "Segments":
        if self.cycle:
            passes = -(-max(start - self.lead, 0) // self.period)
            resume = self.lead + passes * self.period
            if resume + self.period < stop:
                listed = self.listed(start, resume + self.period)
                return listed.recurring(resume - start, stop - start)
        return self.listed(start, stop)

    def select(self, positions: Integers) -> "Segments":
        """Those ascending positions. A step longer than the shortest is a gap in its series."""
        if not len(positions):
            return Segments.of([0])
        listed, steps = self.listed(0, int(positions[-1]) + 1), np.diff(positions)
        segment = listed.containing(positions)
        gaps = (np.diff(segment) > 0) | (steps > steps.min(initial=self.size))
        starts = np.flatnonzero(np.append(True, gaps))
        look_back = np.add.reduceat(
            positions < (listed.starts + listed.look_back)[segment], starts, dtype=int
        )
        series = np.cumsum(listed.begins_series)[segment[starts]]
        return Segments.of(np.diff(starts, append=len(positions)), look_back, series)

    def recurring(self, lead: int, size: int) -> "Segments":
        """These listed segments, with those from element `lead` on repeated up to `size`."""
        if size <= self.size:
            return self.listed(0, size)
        return dataclasses.replace(self, size=size, cycle=int((self.starts >= lead).sum()))

    def repeat(self, size: int) -> "Segments":
        if self.cycle and not self.lead and self.size % self.period == 0:
            return dataclasses.replace(self, size=size).slice(0, size)
        return self.listed().recurring(0, size)


def chain(parts: Sequence[Segments], size: int) -> Segments:
    """One after another, with a boundary at each seam."""
    listed = [*(part.listed() for part in parts[:-1]), parts[-1]]
    lengths = np.concatenate([part.lengths for part in listed])
    look_back = np.concatenate([part.look_back for part in listed])
    series = np.cumsum(np.concatenate([part.begins_series for part in listed])) - 1
    return Segments(size, lengths, look_back, series, parts[-1].cycle)


def overlay(layers: Sequence[Segments], size: int) -> Segments:
    """Side by side: what is a boundary or look-back in any layer is so in the result."""
    layers = [layer for layer in (x.slice(0, size) for x in layers) if not layer.is_plain]
    if not layers:
        return Segments.of([size])
    lead = max(layer.lead for layer in layers)
    stop = min(size, lead + math.lcm(*(layer.period for layer in layers)))
    listed = [layer.listed(0, stop) for layer in layers]
    starts = np.unique(np.concatenate([layer.starts for layer in listed]))
    own = [(x.starts + x.look_back)[x.containing(starts)] for x in listed]
    series = np.sum([np.cumsum(x.begins_series)[x.containing(starts)] for x in listed], axis=0)
    merged = Segments.of(np.diff(starts, append=stop), np.max(own, axis=0) - starts, series)
    return merged.recurring(lead, size)
