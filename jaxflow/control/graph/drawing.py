"""Draws a graph as SVG, top to bottom, with a box around each frame."""

import html
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from jaxflow.control.graph.frames import Frame, Frames
from jaxflow.control.graph.nodes import Kind, Operation, needed_by
from jaxflow.errors import GraphError

MAX_NODES = 400
_WIDTH, _HEIGHT, _GAP, _ROW_GAP, _MARGIN = 112, 34, 14, 28, 26
_FILLS = {Kind.PLACEHOLDER: "#d9f0d3", Kind.APPLY: "#ffffff", Kind.IDENTITY: "#ffffff"}
_CONTROL_FILL = "#fde7c0"
_LANE = 6
_MAX_TAKEN = MAX_NODES + 100

_Box = tuple[float, float, float, float]
"""Left, top, width and height."""


class _Layout(NamedTuple):
    width: float
    height: float
    boxes: dict[Operation | Frame, _Box]
    """A frame comes before what it holds."""


def draw(operations: Sequence[Operation]) -> str | None:
    """None for a graph that is too large or too tangled to show."""
    if len(operations) > MAX_NODES:
        return None
    try:
        nodes = needed_by(operations)
        frames = Frames(nodes, strict=False)
    except GraphError:
        return None
    width, height, boxes = _lay_out(frames.root, frames)
    parts = [_frame(unit, *box) for unit, box in boxes.items() if isinstance(unit, Frame)]
    router = _Router([boxes[node] for node in nodes])
    for node in nodes:
        for source in node.after:
            parts.append(_edge(router.path(boxes[source], boxes[node]), 'stroke-dasharray="2 3"'))
        for value in node.inputs:
            source, shift, style = value.operation, 0.0, ""
            if source.kind is Kind.SWITCH:  # False leaves on the left, and true on the right.
                shift = _WIDTH * (0.3 if value.index else -0.3)
                style = f'stroke="{"#2a8a3a" if value.index else "#c0392b"}"'
            if source in node.back_edges():
                style = 'stroke="#4a7fc1"'
            parts.append(_edge(router.path(boxes[source], boxes[node], shift), style))
    width = max(width, router.right)
    parts += [_node(node, *boxes[node][:2]) for node in nodes]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="sans-serif" font-size="11">'
        '<defs><marker id="jaxflow-arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" '
        'markerHeight="7" orient="auto"><path d="M0 0L8 4L0 8z" fill="#666"/></marker></defs>'
        f'<rect width="100%" height="100%" fill="#ffffff"/>{"".join(parts)}</svg>'
    )


def _lay_out(frame: Frame, frames: Frames) -> _Layout:
    """Rows by distance from the inputs. An inner frame takes the place of one node."""
    inner = {child: _lay_out(child, frames) for child in frame.children.values()}

    def unit_of(node: Operation) -> Operation | Frame | None:
        own: Frame | None = frames.of[node]
        if own is frame:
            return node
        while own is not None and own.parent is not frame:
            own = own.parent
        return own

    sources: dict[Operation | Frame, list[Operation | Frame]] = {}
    for node in frames.of:
        if (unit := unit_of(node)) is not None:
            forward = (unit_of(x) for x in node.sources() if x not in node.back_edges())
            sources.setdefault(unit, []).extend(x for x in forward if x not in (None, unit))
    level = dict.fromkeys(sources, 0)
    for _ in range(len(inner) + 1):  # A frame's later Enters can push down what follows it.
        for unit, above in sources.items():
            level[unit] = max((level[x] + 1 for x in above), default=0)
    for unit in (x for x, above in sources.items() if not above):  # Keep inputs near their use.
        level[unit] = min((level[x] - 1 for x in sources if unit in sources[x]), default=0)

    def size(unit: Operation | Frame) -> tuple[float, float]:
        return inner[unit][:2] if isinstance(unit, Frame) else (_WIDTH, _HEIGHT)

    rows = [[x for x in sources if level[x] == n] for n in sorted(set(level.values()))]
    spans = [sum(size(x)[0] + _GAP for x in row) - _GAP for row in rows]
    width, top = max(spans, default=0) + 2 * _MARGIN, float(_MARGIN)
    boxes: dict[Operation | Frame, _Box] = {}

    def under_its_sources(unit: Operation | Frame) -> float:
        middles = [boxes[x][0] + boxes[x][2] / 2 for x in sources[unit] if x in boxes]
        return statistics.fmean(middles or [width])

    for row, span in zip(rows, spans, strict=True):
        left = (width - span) / 2
        for unit in sorted(row, key=under_its_sources):
            boxes[unit] = left, top, *size(unit)
            if isinstance(unit, Frame):
                held = inner[unit].boxes.items()
                boxes.update({x: (left + a, top + b, w, h) for x, (a, b, w, h) in held})
            left += size(unit)[0] + _GAP
        top += max(size(x)[1] for x in row) + _ROW_GAP
    return _Layout(width, top - _ROW_GAP + _MARGIN, boxes)


def _frame(frame: Frame, left: float, top: float, width: float, height: float) -> str:
    return (
        f'<g class="frame"><rect x="{left:.0f}" y="{top:.0f}" width="{width:.0f}" '
        f'height="{height:.0f}" rx="8" fill="#4a7fc1" fill-opacity="0.08" stroke="#4a7fc1"/>'
        f'<text x="{left + 8:.0f}" y="{top + 15:.0f}" fill="#2b5a94" font-weight="bold">'
        f"{_text(frame.name, int(width / 7))}</text></g>"
    )


def _node(node: Operation, left: float, top: float) -> str:
    return (
        f'<g class="node" transform="translate({left:.0f} {top:.0f})" text-anchor="middle">'
        f"<title>{_text(node.name, 300)}</title>"
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="5" stroke="#666" '
        f'fill="{_FILLS.get(node.kind, _CONTROL_FILL)}"/>'
        f'<text x="{_WIDTH // 2}" y="14" fill="#000">{_text(node.type, 17)}</text>'
        f'<text x="{_WIDTH // 2}" y="27" font-size="9" fill="#666">{_text(node.name, 21)}</text>'
        "</g>"
    )


class _Router:
    """An edge that passed behind a node would seem to end there, so long ones get a free lane."""

    def __init__(self, nodes: list[_Box]) -> None:
        self._taken, self.right = nodes, 0.0

    def path(self, source: _Box, target: _Box, shift: float = 0) -> str:
        x, y = source[0] + _WIDTH / 2 + shift, source[1] + _HEIGHT
        to_x, to_y, half = target[0] + _WIDTH / 2, target[1], _ROW_GAP / 2

        def bend(x: float, y: float, to_x: float, to_y: float) -> str:
            return f"C{x:.0f} {y + half:.0f} {to_x:.0f} {to_y - half:.0f} {to_x:.0f} {to_y:.0f}"

        start = f"M{x:.0f} {y:.0f}"
        if to_y < y:  # A back edge leaves below its source, and comes down on its target.
            below, above = y + half / 2, to_y - half
            lane = self._lane(min(source[0], target[0]), above, below)
            return f"{start}V{below:.0f}H{lane:.0f}V{above:.0f}H{to_x - half:.0f}V{to_y:.0f}"
        top, bottom = y + _ROW_GAP, to_y - _ROW_GAP
        if bottom <= top:
            return start + bend(x, y, to_x, to_y)
        lane = self._lane((x + to_x) / 2, top, bottom)
        return f"{start}{bend(x, y, lane, top)}V{bottom:.0f}{bend(lane, bottom, to_x, to_y)}"

    def _lane(self, wanted: float, top: float, bottom: float) -> float:
        """The free place nearest to `wanted`."""
        beside = sorted((x, x + w) for x, y, w, h in self._taken if y < bottom and y + h > top)
        gaps, start = [], 1.0
        for left, right in [*beside, (math.inf, math.inf)]:
            if start <= left - _LANE:
                gaps.append((start, left - _LANE))
            start = max(start, right + _LANE)
        nearest = (min(max(wanted, low), high) for low, high in gaps)
        lane = min(nearest, key=lambda x: abs(x - wanted))
        if len(self._taken) < _MAX_TAKEN:  # Beyond that, edges share lanes.
            self._taken.append((lane, top, 0, bottom - top))
        self.right = max(self.right, lane + _LANE)
        return lane


def _edge(path: str, style: str) -> str:
    return (
        f'<g stroke="#888"><path d="{path}" fill="none" {style} '
        'marker-end="url(#jaxflow-arrow)"/></g>'
    )


def _text(text: str, limit: int) -> str:
    short = text if len(text) <= limit else "…" + text[1 - limit :]
    return html.escape("".join(x if x.isprintable() else "?" for x in short))
