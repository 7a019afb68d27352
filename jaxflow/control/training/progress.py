"""The progress bar of `run`."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from jaxflow.data.core.spec import path_name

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

    def advance(self, steps: int, metrics: Any) -> None:
        """Moves on, and shows the latest row of the first few scalar metrics."""
        if self._bar.disable:
            return
        scalars = [(path, x) for path, x in jax.tree.leaves_with_path(metrics) if x.ndim == 1]
        latest = [
            f"{path_name(path)}={_number(column[-1].item())}".removeprefix("=")
            for path, column in scalars[:_MAX_SHOWN]
        ]
        self._bar.set_postfix_str(", ".join(latest), refresh=False)
        self._bar.update(steps)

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


def _number(value: Any) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"
