"""The progress bar of `run`."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxflow.data.core.spec import Array, path_name

_MAX_SHOWN = 4


class Progress:
    """A widget in Jupyter, if ipywidgets is installed, and otherwise a line of text."""

    def __init__(self, shown: bool, first_step: int, last_step: int | None) -> None:
        with warnings.catch_warnings(action="ignore"):  # tqdm warns as it falls back to text.
            from tqdm.auto import tqdm  # Imported late, because it can load IPython.

        self._bar = tqdm(
            initial=first_step,
            total=last_step,
            unit="step",
            miniters=1,  # Otherwise tqdm learns to skip updates as long as the longest chunk.
            dynamic_ncols=True,
            disable=not shown,
        )
        self._score: list[str] = []
        self._metrics: list[str] = []

    def advance(self, steps: int, metrics: Any) -> None:
        """Moves on, and shows the latest row of the first few metrics, scalars first."""
        if self._bar.disable:
            return
        columns = [(path, x) for path, x in jax.tree.leaves_with_path(metrics) if x.size]
        shown = sorted(columns, key=lambda pair: pair[1].ndim > 1)[:_MAX_SHOWN]
        self._metrics = [f"{path_name(path)}={_latest(x)}".removeprefix("=") for path, x in shown]
        self._describe()
        self._bar.update(steps)

    def show_score(self, score: float) -> None:
        self._score = [f"score={score:.4g}"]
        self._describe()

    def _describe(self) -> None:
        self._bar.set_postfix_str(", ".join(self._score + self._metrics), refresh=False)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Frees a terminal's last line for whatever the block prints."""
        shares_a_line = not self._bar.disable and sys.stderr.isatty()
        if shares_a_line:
            self._bar.clear()
        yield
        if shares_a_line:
            self._bar.refresh()

    def close(self) -> None:
        self._bar.close()


def _latest(column: Array) -> str:
    """The last row or, if that is no scalar, its mean."""
    with np.errstate(all="ignore"):
        wide = complex if column.dtype.kind == "c" else float
        value = (column[-1].astype(wide).mean() if column.ndim > 1 else column[-1]).item()
    return str(value) if isinstance(value, int) else f"{value:.4g}"
