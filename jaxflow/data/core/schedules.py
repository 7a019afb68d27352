"""The weights of a `mix` over time, and which input each of its elements comes from."""

import hashlib
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from jaxflow.data.core import index_tables, wide
from jaxflow.data.core.arguments import MAX_COUNT, reals, whole_number
from jaxflow.data.core.index_tables import Column, look_up
from jaxflow.data.core.interleaving import Cycles, Turns, interleave
from jaxflow.data.core.pytree import pytree, static

MAX_PHASES = 4096
_MAX_DENOMINATOR = 2**31  # so that a product of two numbers below it fits 64 bits


class Pair(NamedTuple):
    """Two groups of inputs that take turns. `share` is the second's."""

    share: Fraction
    first: "Tree"
    second: "Tree"


Tree = Pair | int


class Phase(NamedTuple):
    start: int
    weights: list[float]
    tree: Tree


def phases_of(weights: Any, inputs: int) -> list[Phase]:
    """A change that changes nothing is left out."""
    given = weights if isinstance(weights, Mapping) else {0: weights}
    if len(given) > MAX_PHASES:
        raise ValueError(
            f"mix: the schedule has {len(given):,} entries, and the limit is {MAX_PHASES:,}. "
            "Change the weights less often."
        )
    entries = {
        whole_number("mix", "a key of the schedule", start): reals(
            "mix", "weights", own, "[0.7, 0.3]"
        )
        for start, own in given.items()
    }
    if 0 not in entries:
        raise ValueError(
            f"mix: the schedule has weights from the elements {sorted(entries)!s:.100}, and none "
            "for the start. Add an entry for 0."
        )
    phases = []
    for start, own in sorted(entries.items()):
        label = f"mix: at {start:,} in the schedule," if len(entries) > 1 else "mix:"
        phases.append(Phase(start, own, _tree(label, own, inputs)))
    return [next(equal) for _, equal in itertools.groupby(phases, lambda phase: phase.tree)]


def _tree(label: str, weights: list[float], count: int) -> Tree:
    if len(weights) != count:
        raise ValueError(
            f"{label} got {len(weights)} weights for {count} inputs. Pass one for each."
        )
    if not all(0 <= value < math.inf for value in weights) or not any(weights):
        raise ValueError(
            f"{label} weights is {weights}. Pass finite numbers, none negative and not all 0."
        )
    # Through the decimal spelling, [0.7, 0.3] is exactly [7, 3].
    heap: list[Any] = [(Fraction(str(float(x))), n, n) for n, x in enumerate(weights) if x]
    heapq.heapify(heap)
    # Always joining the two lightest keeps each input's rounding errors under 2 in total,
    # because the weight of its group then grows at least like the Fibonacci numbers.
    while len(heap) > 1:
        pair = heapq.heappop(heap), heapq.heappop(heap)
        (kept, number, first), (added, _, second) = sorted(pair, key=lambda entry: entry[1])
        share = (added / (kept + added)).limit_denominator(_MAX_DENOMINATOR)
        if not 0 < share < 1:
            raise ValueError(
                f"{label} the weights {weights} differ by a factor of more than 2**31. "
                "Raise the smallest, or make it 0."
            )
        heapq.heappush(heap, (kept + added, number, Pair(share, first, second)))
    return heap[0][2]


def _walk(tree: Tree) -> Iterator[Tree]:
    yield tree
    if isinstance(tree, Pair):
        yield from itertools.chain(_walk(tree.first), _walk(tree.second))


def _depth(tree: Tree) -> int:
    return 1 + max(_depth(tree.first), _depth(tree.second)) if isinstance(tree, Pair) else 0


def _counts(tree: Tree, count: int) -> dict[int, int]:
    """How many of a phase's first elements each input gives."""
    if not isinstance(tree, Pair):
        return {tree: count}
    drawn = interleave(count, *tree.share.as_integer_ratio())[0]
    return _counts(tree.first, count - drawn) | _counts(tree.second, drawn)


def _used_before(phases: Sequence[Phase], inputs: int) -> list[list[int]]:
    used = [[0] * inputs]
    for phase, following in itertools.pairwise(phases):
        counts = _counts(phase.tree, following.start - phase.start)
        used.append([before + counts.get(n, 0) for n, before in enumerate(used[-1])])
    return used


def stored_order(tree: Tree, inputs: int) -> tuple[list[int], tuple[int, ...]]:
    """The order of the inputs in a stream's state, and how many counts precede each there."""
    order, counts = list[int](), list[int]()
    pending = -isinstance(tree, Pair)  # The first count is the position.
    for node in _walk(tree):
        if isinstance(node, Pair):
            pending += 1
        else:
            order, counts, pending = [*order, node], [*counts, pending], 0
    idle = sorted(set(range(inputs)) - set(order))
    return order + idle, (*counts, *[0] * len(idle))


def cycles(phases: Sequence[Phase], inputs: Sequence[Cycles]) -> Cycles:
    def own(tree: Tree) -> Cycles:
        if isinstance(tree, Pair):
            return (Turns(tree.share, own(tree.first), own(tree.second)),)
        return inputs[tree]

    return tuple(dict.fromkeys(cycle for phase in phases for cycle in own(phase.tree)))


def countable(phases: Sequence[Phase], sizes: Sequence[int]) -> int:
    """How far the mix can go before an input has gone as far as it can count."""

    def length(tree: Tree, used: list[int]) -> int:
        if not isinstance(tree, Pair):
            return sizes[tree] - used[tree]
        first, second = length(tree.first, used) - 1, length(tree.second, used) - 1
        return min(
            max(math.floor(min(first / (1 - tree.share), second / tree.share)), 0), MAX_COUNT
        )

    ends = [*(phase.start for phase in phases[1:]), MAX_COUNT]
    for phase, used, end in zip(phases, _used_before(phases, len(sizes)), ends, strict=True):
        if (last := phase.start + length(phase.tree, used)) <= end:
            return last
    return MAX_COUNT


class Scheduled:
    """A verb whose inputs take turns by a schedule. A handle checks the part that it has passed."""

    schedule: "Schedule"


@pytree
class Schedule:
    """The phases as tables, so that the code is the same for any number of them.

    Each phase has a row for each node of its tree, the root first. An input's row leads to itself.
    """

    starts: Column
    tops: Column
    bottoms: Column
    firsts: Column
    seconds: Column
    inputs: Column
    """For the row of an input, its number."""
    used: Column
    """Likewise, how many elements it has given in earlier phases."""
    count: int = static()
    depth: int = static()
    has_idle_inputs: bool = static()
    """Whether some have no weight at the start."""

    @classmethod
    def of(cls, phases: Sequence[Phase], order: Sequence[int]) -> Self:
        """Inputs are numbered by their place in `order`."""
        places, width, rows = (
            {n: place for place, n in enumerate(order)},
            2 * len(order),
            list[Any](),
        )

        def add(tree: Tree, used: list[int]) -> int:
            rows.append(None)
            row = len(rows) - 1
            if isinstance(tree, Pair):
                children = add(tree.first, used), add(tree.second, used)
                rows[row] = *tree.share.as_integer_ratio(), *children, 0, 0
            else:
                rows[row] = 0, 1, row, row, places[tree], used[tree]
            return row

        for phase, used in zip(phases, _used_before(phases, len(order)), strict=True):
            add(phase.tree, used)
            rows += [(0, 1, 0, 0, 0, 0)] * (-len(rows) % width)
        columns = np.array([phase.start for phase in phases], np.int64), *np.array(rows, np.int64).T
        depth = max(_depth(phase.tree) for phase in phases)
        return cls(*map(index_tables.store, columns), len(order), depth, not all(phases[0].weights))  # type: ignore[call-arg]

    def turns(self, index: Any) -> tuple[Any, Any]:
        """For each uint64 index, the number of its input and its position in that."""
        xp = wide.namespace(index)
        row = xp.zeros_like(index, np.int32)
        if len(self.starts) > 1:
            phase = index_tables.last_at_most(self.starts, index)
            row, index = phase * np.int32(2 * self.count), index - look_up(self.starts, phase)
        for _ in range(self.depth):
            drawn, is_second = interleave(
                index, look_up(self.tops, row), look_up(self.bottoms, row)
            )
            index = xp.where(is_second, drawn, index - drawn)
            row = xp.where(is_second, look_up(self.seconds, row), look_up(self.firsts, row)).astype(
                np.int32
            )
        return look_up(self.inputs, row).astype(np.int32), index + look_up(self.used, row)

    def counts(self, count: int) -> list[int]:
        """How many each input gives of the first `count` elements."""
        starts, tops, bottoms, firsts, seconds, inputs = self._tables()
        counts = [0] * self.count

        def add(row: int, count: int) -> None:
            if firsts[row] == row:
                counts[inputs[row]] += count
            else:
                drawn = interleave(count, tops[row], bottoms[row])[0]
                add(firsts[row], count - drawn)
                add(seconds[row], drawn)

        for phase, (start, end) in enumerate(itertools.pairwise([*starts, count])):
            add(phase * 2 * self.count, max(min(end, count) - start, 0))
        return counts

    def digest(self, count: int) -> str | None:
        """Of the changes that the first `count` elements have met, if there are any."""
        starts, tops, bottoms, _, _, inputs = self._tables()
        begun, width = sum(start < count for start in starts), 2 * self.count
        facts = [starts[1:begun], *(x[width : begun * width] for x in (tops, bottoms, inputs))]
        numbers = np.array(list(itertools.chain(*facts)), ">i8")
        return hashlib.sha256(numbers.data).hexdigest()[:16] if begun > 1 else None

    def _tables(self) -> list[list[int]]:
        columns = self.starts, self.tops, self.bottoms, self.firsts, self.seconds, self.inputs
        return [index_tables.load(column).tolist() for column in columns]
