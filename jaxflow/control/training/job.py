"""The work that `run` has finished, and the operations that extend and save it."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxflow._html import as_html
from jaxflow._interrupts import interrupts_deferred
from jaxflow._tracing import AnyFunction
from jaxflow.control._ties import untie
from jaxflow.control.training.checkpoints import Checkpoints
from jaxflow.control.training.chunk import traced_step
from jaxflow.control.training.metrics import MetricsLog
from jaxflow.control.training.parts import Parts, placed_with
from jaxflow.data.core.placing import replicate
from jaxflow.data.core.spec import Spec, path_name
from jaxflow.data.read.base import AnyState, Reader

Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result(Generic[Carry]):
    """Where a job stands. Steps count from the start of the dataset, across restarts."""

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

    def __repr__(self) -> str:
        return f"<Result: steps {self.first_step} to {self.step}, metrics {Spec.of(self.metrics)}>"

    def _repr_html_(self) -> str:
        def summary(path: Any, rows: Any) -> list[str]:
            ends = [
                f"{rows[n].item():.6g}" if rows.ndim == 1 and len(rows) else "" for n in (0, -1)
            ]
            return [path_name(path), f"{rows.dtype}{list(rows.shape[1:])}", *ends]

        rows = [summary(*each) for each in jax.tree.leaves_with_path(self.metrics)]
        caption = f"Result: steps {self.first_step:,} to {self.step:,}"
        return as_html(caption, ["metric", "type", "first", "last"], rows)


class _Done(NamedTuple):
    step: int
    parts: Parts
    state: AnyState


class Job:
    """The finished work. It advances in one assignment, so Ctrl-C always finds it consistent."""

    def __init__(
        self,
        step: AnyFunction,
        carry: Any,
        reader: Reader,
        state: AnyState,
        last_step: int | None,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._checkpoints = checkpoints
        self._chunks, parts = traced_step(step, carry, reader)
        self.longest_chunk, self._log = self._chunks.capacity, MetricsLog(self._chunks.metrics)
        if checkpoints is not None:
            parts, state = checkpoints.restore(parts) or (parts, state)
        self.first_step = self._saved_step = reader.position("run", state)
        state = placed_with((parts.arrays, reader), replicate(state, reader.pipeline.sharding))
        self._cursor = reader.cursor("run", state, last_step)
        self.done = _Done(self.first_step, parts, state)

    def advance(self, steps: int) -> int:
        """Takes up to that many steps, and says how many. 0 means that the data has ended."""
        (step, parts, _), cursor = self.done, self._cursor
        while cursor.position == step and cursor.has_more():
            after, rows = cursor.fold(functools.partial(self._chunks.run, parts), steps)
        if taken := cursor.position - step:
            self._log.write(step - self.first_step, taken, rows)
            self.done = _Done(cursor.position, jax.block_until_ready(after), cursor.state)
        return taken

    @property
    def saved_in(self) -> Path | None:
        """The folder of checkpoints, if this call has saved the finished work there."""
        is_saved = self.first_step < self._saved_step == self.done.step
        return self._checkpoints.directory if self._checkpoints and is_saved else None

    def close(self) -> None:
        """Stops reading ahead."""
        self._cursor.close()

    def save(self) -> None:
        step, parts, state = self.done
        if self._checkpoints is None or step == self._saved_step:
            return
        with interrupts_deferred():
            self._checkpoints.save(step, parts, state)
            self._saved_step = step

    def metrics(self) -> Any:
        return self._log.first(self.done.step - self.first_step)

    def result(self) -> Result[Any]:
        step, parts, state = self.done
        return Result(untie(parts.join()), state, self.metrics(), self.first_step, step)
