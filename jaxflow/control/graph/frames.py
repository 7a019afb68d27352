"""Recovers the tree of loop frames from a graph's Enter and Exit nodes."""

import dataclasses
from collections.abc import Iterable

from jaxflow.control.graph.nodes import MAX_NESTING, Kind, Operation, Value, malformed


@dataclasses.dataclass(eq=False, repr=False)
class Frame:
    """A loop, or the top level. In its parent it acts as one node, from Enters to Exits."""

    name: str = ""
    parent: "Frame | None" = None
    depth: int = 0
    children: dict[str, "Frame"] = dataclasses.field(default_factory=dict)
    nodes: list[Operation] = dataclasses.field(default_factory=list)
    """Its own nodes, Enters and Exits included, each after its sources."""

    def of_kind(self, kind: Kind) -> list[Operation]:
        return [node for node in self.nodes if node.kind is kind]

    def variables(self) -> list[Operation]:
        return [node for node in self.nodes if node.back_edges()]

    def grows_lists(self) -> bool:
        inner = (child.grows_lists() for child in self.children.values())
        return any(node.grows_list for node in self.nodes) or any(inner)

    def __repr__(self) -> str:
        return f"frame {self.name!r}" if self.parent else "the top level"


class Frames:
    """The frame of each node. `nodes` lists sources first.

    Unless `strict`, it makes the best of a graph that is unfinished or malformed.
    """

    def __init__(self, nodes: Iterable[Operation], strict: bool = True) -> None:
        self.root = Frame()
        self.of: dict[Operation, Frame] = {}
        for node in nodes:
            back_edges = node.back_edges()
            sources = [source for source in node.sources() if source not in back_edges]
            frame = max(map(self.of_result, sources), key=lambda x: x.depth, default=self.root)
            if strict:
                self._check(node, sources, frame)
            if node.kind is Kind.ENTER:
                child = Frame(node.frame_name, frame, frame.depth + 1)
                frame = frame.children.setdefault(node.frame_name, child)
            if frame.depth > MAX_NESTING:
                raise too_deep(node)
            self.of[node] = frame
            frame.nodes.append(node)
        if strict:
            for node in self.of:
                self._check_back_edges(node)

    def of_result(self, node: Operation) -> Frame:
        frame = self.of[node]
        return (frame.parent or frame) if node.kind is Kind.EXIT else frame

    def _check(self, node: Operation, sources: list[Operation], frame: Frame) -> None:
        for source in sources:
            if self.of_result(source) is not frame:
                inside = next(x for x in sources if self.of_result(x) is frame)
                raise malformed(
                    node,
                    f"its inputs come from different frames: {source} from "
                    f"{self.of_result(source)} and {inside} from {frame}. Bring a value into a "
                    "loop with Enter (is_constant, if it does not change), and out with Exit.",
                )
            if source.kind is Kind.NEXT_ITERATION:
                raise malformed(node, f"it reads {source}, which may only feed a Merge.")
            if _starts_variable(source) and not node.back_edges():
                raise malformed(
                    node,
                    f"its back edge is unbound: it takes {source}, but no NextIteration. Bind one "
                    "with next_iteration(value, to=merge)."
                    if node.kind is Kind.MERGE
                    else f"it reads {source}, which has a value in the first iteration only. Give "
                    "that Enter is_constant=True, or pass it through a Merge.",
                )
        if node.kind is Kind.ENTER and not node.frame_name:
            raise malformed(node, "its frame name is empty. Name the loop that it enters.")
        if node.kind in (Kind.EXIT, Kind.NEXT_ITERATION, Kind.LOOP_COND) and frame is self.root:
            raise malformed(node, "it is in no frame. Its input must come from inside a loop.")

    def _check_back_edges(self, node: Operation) -> None:
        if not (back_edges := node.back_edges()):
            return
        if len(back_edges) > 1 or len(node.inputs) != 2 or not _starts_variable(entry_of(node)):
            raise malformed(
                node,
                "a loop's Merge takes one Enter that is not constant and one NextIteration, but "
                f"this one takes {[value.operation for value in node.inputs]}.",
            )
        if self.of[back_edges[0]] is not self.of[node]:
            raise malformed(
                node,
                f"its inputs come from different frames: it is in {self.of[node]}, but "
                f"{back_edges[0]} is in {self.of[back_edges[0]]}.",
            )


def entry_of(variable: Operation) -> Operation:
    """The Enter of a loop's Merge."""
    return next(x.operation for x in variable.inputs if x.operation.kind is not Kind.NEXT_ITERATION)


def update_of(variable: Operation) -> Value:
    """The NextIteration of a loop's Merge."""
    return variable.back_edges()[0].output()


def too_deep(node: object) -> Exception:
    return malformed(
        node,
        f"it lies within more than {MAX_NESTING} loops and conditions, which is the limit. Move "
        "the inner ones into a function for apply or custom_ops.",
    )


def _starts_variable(node: Operation) -> bool:
    return node.kind is Kind.ENTER and not node.is_constant
