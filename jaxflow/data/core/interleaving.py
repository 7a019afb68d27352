"""The fixed cycle in which `mix` draws from its inputs, and whether a shard of it is fair."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxflow.data.core.wide import u64

_MAX_SAMPLE = 2**18
_PREFIXES = 2**8, 2**10, 2**12, _MAX_SAMPLE
_TOLERANCE = 0.01
"""How far a shard's share of an input may be from the mix's, as a fraction of that."""


def interleave(index: Any, top: Any, bottom: Any) -> tuple[Any, Any]:
    """How many elements before each index are the second input's, and whether that one is.

    Its share is `top / bottom`. All three are uint64, or all are Python integers.
    """
    rounds = index // bottom
    scaled = (index - rounds * bottom) * top + (bottom >> 1)
    drawn = scaled // bottom
    return drawn + rounds * top, scaled - drawn * bottom >= bottom - top


class Turns(NamedTuple):
    """Two inputs that take turns. `share` is the second's."""

    share: Fraction
    first: "Cycles"
    second: "Cycles"


class Spacing(NamedTuple):
    """Element `i` holds `width` elements of `inner`, from `start + i * step`."""

    start: int
    step: int
    width: int
    inner: "Cycles"


Cycles = tuple[Turns | Spacing, ...]
"""The mixes whose cycles still show in a dataset's order."""


def spaced(cycles: Cycles, start: int = 0, step: int = 1, width: int = 1) -> Cycles:
    is_relevant = cycles and width * _width(cycles) <= _MAX_SAMPLE
    return (Spacing(start, step, width, cycles),) if is_relevant else ()


def unbatched(cycles: Cycles, width: int) -> Cycles:
    """Only undoing a batch brings a cycle back."""
    batches = (x for x in cycles if isinstance(x, Spacing) and x[:3] == (0, width, width))
    return tuple(cycle for batch in batches for cycle in batch.inner)


def require_fair_shard(cycles: Cycles, num_shards: int, index: int) -> None:
    """Raises if the shard is off over its whole cycle, or for a while by more than chance is."""
    if not cycles or num_shards == 1:
        return
    shard = spaced(cycles, index, num_shards)
    period, width = _period(shard), _width(shard)
    for length in sorted({min(max(prefix // width, 1), period) for prefix in _PREFIXES}):
        for count, share, total in _counts(shard, np.arange(length, dtype=u64), 1, length):
            due = share * total
            chance = 0 if length == period else 5 * math.sqrt(due) + 8
            if abs(count - due) > _TOLERANCE * due + chance:
                raise ValueError(
                    f"shard: mix draws from its inputs in a fixed cycle, so one whose share is "
                    f"{share:.2%} would give {count / total:.2%} of shard {index} of {num_shards}. "
                    f"Shard each input and mix the shards, as in mix([a.shard({num_shards}, "
                    f"{index}), b.shard({num_shards}, {index})], weights)."
                )


def _counts(
    cycles: Cycles, positions: Any, share: float, total: int
) -> Iterator[tuple[int, float, int]]:
    """For each input: how often it is at these positions, its share, and of how many elements."""
    if not cycles:
        yield len(positions), share, total
    for cycle in cycles:
        if isinstance(cycle, Spacing):
            starts = positions * u64(cycle.step) + u64(cycle.start)
            members = np.add.outer(starts, np.arange(cycle.width, dtype=u64)).ravel()
            yield from _counts(cycle.inner, members, share, total * cycle.width)
        else:
            drawn, second = interleave(positions, *map(u64, cycle.share.as_integer_ratio()))
            part = share * float(cycle.share)
            yield from _counts(cycle.first, (positions - drawn)[~second], share - part, total)
            yield from _counts(cycle.second, drawn[second], part, total)


def _period(cycles: Cycles, step: int = 1) -> int:
    """After how many moves of `step` elements every cycle is back where it began."""

    def own(cycle: Turns | Spacing) -> int:
        if isinstance(cycle, Spacing):
            return _period(cycle.inner, cycle.step)
        top, bottom = cycle.share.as_integer_ratio()
        return bottom * math.lcm(_period(cycle.first, bottom - top), _period(cycle.second, top))

    whole = math.lcm(*map(own, cycles))
    return whole // math.gcd(whole, step)


def _width(cycles: Cycles) -> int:
    """The most elements of a mix's inputs that one element holds."""
    widths = (
        x.width * _width(x.inner) if isinstance(x, Spacing) else _width(x.first + x.second)
        for x in cycles
    )
    return max(widths, default=1)
