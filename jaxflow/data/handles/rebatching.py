"""Finds the position, at another batch size, at which the very next row comes."""

import math
from typing import Any, NamedTuple

from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.handles.recipe import SOURCES, Recipe, Stage
from jaxflow.errors import HandleError

_ONE_FOR_ONE = {"map", "random_map", "host_map", "cache", "named", "epoch", "enumerate"}
# After a stream's batch, these hold nothing that another size would make wrong.
_UNAFFECTED = {"map", "random_map", "host_map", "named", "epoch", "repeat", "batch"}
_MAX_SUGGESTED = 2**16


class _Node(NamedTuple):
    """A stage, as it was and as it is."""

    number: int
    stage: Stage
    before: dict[str, Any]
    now: dict[str, Any]
    inputs: list["_Node"]

    @property
    def size(self) -> int:
        return self.stage.made[0].size

    @property
    def is_stream(self) -> bool:
        return self.stage.made[1]

    def affected(self) -> list["_Node"]:
        """The batches that differ, and every stage after one of them."""
        found = [node for each in self.inputs for node in each.affected()]
        differs = self.stage.verb == "batch" and self.before != self.now
        return [*found, self] if found or differs else []


def _tree(stored: list[list[Any]], recipe: Recipe) -> _Node:
    nodes: list[_Node] = []
    for number, (stage, (_, *values)) in enumerate(zip(recipe, stored, strict=False)):
        now = dict(stage.settings)
        first = len(nodes) - (0 if stage.verb in SOURCES else now.get("inputs", 1))
        before = now | dict(zip(now, values, strict=False))
        nodes[first:] = [_Node(number, stage, before, now, nodes[first:])]
    return nodes[0]


def counted_in_batches(stored: list[list[Any]], recipe: Recipe) -> list[int]:
    """The stages whose settings may differ along with a batch size."""
    affected = _tree(stored, recipe).affected()
    return [node.number for node in affected if node.stage.verb in ("batch", "take", "skip")]


def moved(
    position: int, stored: list[list[Any]], recipe: Recipe, must_replay: bool
) -> tuple[int, bool]:
    """The new position, and whether a stream must be read again to get there."""
    root = _tree(stored, recipe)
    affected = root.affected()
    is_kept = all(node.is_stream and node.stage.verb in _UNAFFECTED for node in affected)
    if affected and is_kept and not must_replay:
        # The state says which row is next, so any size fits, and the position only counts steps.
        batches = [node for node in affected if node.stage.verb == "batch"]
        rows = position * math.prod(node.before["size"] for node in batches)
        return min(-(-rows // math.prod(node.now["size"] for node in batches)), root.size), False
    return _moved(root, position), must_replay or (bool(affected) and root.is_stream)


def _moved(node: _Node, position: int) -> int:
    verb = node.stage.verb
    if not node.affected():
        return _within(node, position)
    source = node.inputs[0]
    if verb in _ONE_FOR_ONE or verb == "take" or (verb == "repeat" and _is_endless(source)):
        return _within(node, _moved(source, position))
    if verb == "skip":
        return _within(node, _moved(source, position + node.before["n"]) - node.now["n"])
    if verb == "batch":
        return _batches(node, _moved(source, min(position * node.before["size"], _size(source))))
    if verb == "repeat" and not node.is_stream:
        passes, position = divmod(position, _size(source) or 1)
        return _within(node, passes * source.size + _moved(source, position))
    if verb == "zip" and len(found := {_moved(each, position) for each in node.inputs}) == 1:
        return found.pop()
    raise HandleError(
        f"The batch size has changed, but the {node.stage.called or verb} after it works on whole "
        "batches, so no position continues from the same row. Keep the old size; to change it "
        "later on, make batch the last verb but for maps and repeat."
    )


def _is_endless(node: _Node) -> bool:
    return node.stage.made[0].endless


def _size(node: _Node) -> int:
    """How many elements it had. `_moved` refuses the verbs for which this does not know."""
    verb = node.stage.verb
    if not node.affected() or _is_endless(node) or node.is_stream:
        return MAX_COUNT if node.is_stream else node.size
    size = min(map(_size, node.inputs))
    if verb == "batch":
        full, rest = divmod(size, node.before["size"])
        return full + (rest > 0 and node.before["drop_remainder"] is False)
    if verb in ("take", "skip"):
        return min(size, node.before["n"]) if verb == "take" else max(size - node.before["n"], 0)
    return size * (node.before["count"] or 1) if verb == "repeat" else size


def _within(node: _Node, position: int) -> int:
    if not 0 <= position <= node.size:
        raise HandleError(
            f"The next row would be in element {position:,} of the "
            f"{node.stage.called or node.stage.verb}, which has {node.size:,}. Counts that come "
            "after batch are in batches, so scale them along with its size."
        )
    return position


def _batches(node: _Node, rows: int) -> int:
    old, new = node.before["size"], node.now["size"]
    if rows >= min(node.size * new, node.inputs[0].size):
        return node.size
    if rows % new:
        sizes = range(1, min(rows, max(4 * new, 4 * old), _MAX_SUGGESTED) + 1)
        nearest = sorted((n for n in sizes if not rows % n), key=lambda n: abs(math.log(n / new)))
        steps = -rows % math.lcm(old, new) // old
        raise HandleError(
            f"The batch size cannot change from {old:,} to {new:,} here: {rows:,} rows have been "
            f"used, which is no whole number of the new batches. Sizes that fit include "
            f"{sorted({*nearest[:8], old})}; or first take {steps:,} more "
            f"step{'s' * (steps != 1)} at the old size."
        )
    return rows // new
