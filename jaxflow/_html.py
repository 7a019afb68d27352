"""Tables for notebooks and terminals. Every cell is text."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def as_text(caption: str, rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows)
    return "\n".join([caption, *lines])


def as_html(caption: str, heading: Sequence[str], rows: Rows) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        each = (f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in cells)
        return f"<tr>{''.join(each)}</tr>"

    body = "".join([line("th", heading), *(line("td", row) for row in rows)])
    content = f"<p><b>{html.escape(caption)}</b></p>" + f"<table>{body}</table>" * bool(rows)
    # Jupyter would typeset what lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
