"""Shows a graph: as SVG by Graphviz, with a box around each loop, or else as text."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence

from jaxflow._html import as_text, shortened
from jaxflow.control.graph.frames import Frame, Frames
from jaxflow.control.graph.nodes import Kind, Operation, needed_by
from jaxflow.errors import GraphError

MAX_NODES = 400
_MAX_LISTED, _MAX_SECONDS = 40, 10
_FILLS = {Kind.PLACEHOLDER: "#d9f0d3", Kind.APPLY: "#ffffff", Kind.IDENTITY: "#ffffff"}
_CONTROL_FILL, _LOOP, _FALSE, _TRUE = "#fde7c0", "#4a7fc1", "#c0392b", "#2a8a3a"
_STYLE = """graph [fontname="sans-serif" fontsize=11 nodesep=0.2 ranksep=0.3 labeljust=l]
node [fontname="sans-serif" fontsize=10 shape=box style="rounded,filled" color="#666666" height=0.3]
edge [color="#888888" arrowsize=0.6]"""


class Nodes:
    """The nodes of a graph, and how they are shown."""

    def __init__(self) -> None:
        self._nodes: dict[str, Operation] = {}

    @property
    def operations(self) -> list[Operation]:
        """Every node, in the order in which they were added."""
        return list(self._nodes.values())

    def __repr__(self) -> str:
        nodes, frames = self.operations, _frames(self.operations)
        loops = sorted({node.frame_name for node in nodes if node.kind is Kind.ENTER})
        rows = [
            (
                shortened(repr(node), 60),
                shortened("<- " + ", ".join(x.name for x in node.inputs), 80) * bool(node.inputs),
                shortened(f"in {frames.of[node]}", 40) if frames and frames.of[node].parent else "",
            )
            for node in nodes[:_MAX_LISTED]
        ]
        rows += [(f"... {len(nodes) - _MAX_LISTED:,} more", "", "")] * (len(nodes) > _MAX_LISTED)
        return as_text(f"Graph: {len(nodes):,} nodes, frames {loops!s:.200}", rows)

    def _repr_svg_(self) -> str | None:
        """None, so that a notebook shows the text, if the graph cannot be drawn."""
        if len(self._nodes) > MAX_NODES or (program := shutil.which("dot")) is None:
            return None
        if (frames := _frames(self.operations)) is None:
            return None
        try:
            drawn = subprocess.run(
                [program, "-Tsvg"],
                input=_dot(frames),
                capture_output=True,
                encoding="utf-8",
                timeout=_MAX_SECONDS,
                check=True,
            )
        except subprocess.SubprocessError:
            return None
        return drawn.stdout[drawn.stdout.index("<svg") :]


def _frames(operations: Sequence[Operation]) -> Frames | None:
    try:
        return Frames(needed_by(operations), strict=False)
    except GraphError:
        return None


def _dot(frames: Frames) -> str:
    """Nodes and frames are named by number. Users' names appear only in quoted labels."""
    ids = {node: f"n{number}" for number, node in enumerate(frames.of)}

    def members(frame: Frame) -> Iterator[str]:
        for node in frame.nodes:
            label = rf"{_text(node.type, 24)}\n{_text(node.name, 24)}"
            tooltip, fill = _text(node.name, 300), _FILLS.get(node.kind, _CONTROL_FILL)
            yield f'{ids[node]} [label="{label}" tooltip="{tooltip}" fillcolor="{fill}"]'
        for child in frame.children.values():
            yield f'subgraph cluster_{ids[child.nodes[0]]} {{ label="{_text(child.name, 40)}"'
            yield f'style="rounded,filled" color="{_LOOP}" fillcolor="{_LOOP}14"'
            yield from members(child)
            yield "}"

    def edges(node: Operation) -> Iterator[str]:
        for source in node.after:
            yield f"{ids[source]} -> {ids[node]} [style=dotted]"
        for value in node.inputs:
            source, style = value.operation, ""
            if source in node.back_edges():
                style = f'color="{_LOOP}" constraint=false'
            elif source.kind is Kind.SWITCH:
                style = f'color="{_TRUE if value.index else _FALSE}"'
            yield f"{ids[source]} -> {ids[node]} [{style}]"

    lines = [_STYLE, *members(frames.root), *(edge for node in ids for edge in edges(node))]
    return "\n".join(["digraph graph_ {", *lines, "}"])


def _text(text: str, limit: int) -> str:
    """Graphviz reads entities and backslashes in a label, so those are escaped too."""
    short = text if len(text) <= limit else "…" + text[1 - limit :]
    shown = "".join(x if x.isprintable() else "?" for x in short)
    return shown.replace("&", "&amp;").replace("\\", "\\\\").replace('"', "&quot;")
