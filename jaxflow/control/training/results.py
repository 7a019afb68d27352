"""What `run` returns."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxflow._html import as_html
from jaxflow.data.core.spec import Array, Spec, path_name
from jaxflow.data.read.base import AnyState

Carry = TypeVar("Carry")


class Validation(NamedTuple):
    """Every score that `validate` has given, across restarts, as read-only NumPy arrays.

    >>> step, ds = lambda total, x: (total + x, None), jf.data.range(6)
    >>> result = jf.control.run(step, 0, ds, every=2, validate=lambda x: abs(x - 5), progress=False)
    >>> result.validation.steps.tolist(), result.validation.scores.tolist()
    ([2, 4, 6], [4.0, 1.0, 10.0])
    """

    steps: Array
    """The step at which each was given."""
    scores: Array

    @classmethod
    def of(cls, steps: Sequence[int] | Array = (), scores: Sequence[Any] | Array = ()) -> Self:
        columns = np.array(steps, np.int64), np.array(scores, np.float64)
        for column in columns:
            column.flags.writeable = False
        return cls(*columns)

    @property
    def since_best(self) -> int:
        """How many scores have come after the first that is lowest. NaN is never that."""
        best = -1 if np.isnan(self.scores).all() else np.nanargmin(self.scores)
        return len(self.scores) - 1 - int(best)


class Best(Generic[Carry]):
    """The `carry` with the lowest `score`, and its `step`. It is a `Result`'s `best`.

    >>> step, ds = lambda total, x: (total + x, None), jf.data.range(6)
    >>> result = jf.control.run(step, 0, ds, every=2, validate=lambda x: abs(x - 5), progress=False)
    >>> int(result.best.carry), result.best.step, result.best.score
    (6, 4, 1.0)
    """

    def __init__(self, validation: Validation, find_carry: Callable[[], Carry]) -> None:
        self.step = int(validation.steps[-1 - validation.since_best])
        self.score = float(validation.scores[-1 - validation.since_best])
        self._find_carry = find_carry

    @functools.cached_property
    def carry(self) -> Carry:
        """With `donate` and a `checkpoint_dir`, it is read from there when it is first used."""
        return self._find_carry()

    def __repr__(self) -> str:
        return f"<Best: score {self.score:.6g} at step {self.step:,}>"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result(Generic[Carry]):
    """Where a job stands. Steps count from the start of the dataset, across restarts.

    >>> result = jf.control.run(lambda c, x: (c + x, c), 0, jf.data.range(4), progress=False)
    >>> int(result.carry), result.step, result.metrics.tolist()
    (6, 4, [0, 0, 1, 3])
    """

    carry: Carry
    """After the last step done."""
    state: AnyState
    """The dataset's position. Pass it and `carry` back to `run` to continue."""
    metrics: Any
    """This call's metrics as read-only NumPy arrays: row `i` is from step `first_step + i`."""
    first_step: int
    """How many steps were done before this call."""
    step: int
    """How many steps are done now."""
    validation: Validation = dataclasses.field(default_factory=Validation.of)
    """The `steps` at which `validate` was called, and its `scores`."""
    best: Best[Carry] | None = None
    """The `carry`, `step` and `score` of the best of those, if there is one."""

    def __repr__(self) -> str:
        metrics = Spec.of(self.metrics)
        return f"<Result: steps {self.first_step} to {self.step}{self._best()}, metrics {metrics}>"

    def _repr_html_(self) -> str:
        def summary(path: Any, rows: Any) -> list[str]:
            ends = [
                f"{rows[n].item():.6g}" if rows.ndim == 1 and len(rows) else "" for n in (0, -1)
            ]
            return [path_name(path), f"{rows.dtype}{list(rows.shape[1:])}", *ends]

        rows = [summary(*each) for each in jax.tree.leaves_with_path(self.metrics)]
        caption = f"Result: steps {self.first_step:,} to {self.step:,}{self._best()}"
        return as_html(caption, ["metric", "type", "first", "last"], rows)

    def _best(self) -> str:
        return f", best score {self.best.score:.6g} at step {self.best.step:,}" if self.best else ""
