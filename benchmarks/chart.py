"""Draws the Python-loop table of docs/performance.md as docs/python-loop.svg."""

import re
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    section = (DOCS / "performance.md").read_text("utf-8").split("## `for batch in ds`")[1]
    heading, _, *rows = re.findall(r"^\|(.*)\|$", section.split("\n## ")[0], re.MULTILINE)
    peers = [row.split("|")[0].strip().replace("`", "") for row in rows]
    ratios = np.array([re.findall(r"\*\*([\d.]+)\*\*", row) for row in rows], float)
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for number, workload in enumerate(heading.split("|")[1:]):
        places = np.arange(len(peers)) + (number - 1) / 4
        bars = axes.barh(places, ratios[:, number] - 1, 0.23, left=1, label=workload.strip())
        axes.bar_label(bars, [f"{x:g}" for x in ratios[:, number]], padding=2, fontsize=8)
    axes.set(xscale="log", xlim=(1, 600), xlabel="how many times faster jaxflow is")
    axes.set_yticks(range(len(peers)), peers)
    axes.invert_yaxis()
    axes.legend(title="workload", loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxflow"}):
        figure.savefig(DOCS / "python-loop.svg", metadata={"Date": None, "Creator": None})
    print("Drew docs/python-loop.svg.")


if __name__ == "__main__":
    main()
