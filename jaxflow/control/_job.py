"""The work that `run` has finished, and the operations that extend and save it."""

import dataclasses
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxflow._html import as_html
from jaxflow._interrupts import interrupts_deferred
from jaxflow._tracing import AnyFunction
from jaxflow.control._checkpoints import Checkpoints
from jaxflow.control._chunk import traced_step
from jaxflow.control._metrics import MetricsLog
from jaxflow.control._parts import Parts, placed_with
from jaxflow.control._ties import untie
from jaxflow.data import _reading
from jaxflow.data._reading import AnyState, Pipeline
from jaxflow.data.core import ends, wide
from jaxflow.data.core.placing import replicate
from jaxflow.data.core.spec import Spec, path_name
from jaxflow.data.host.loading import Block, Loader
from jaxflow.data.indexed import reading
from jaxflow.data.indexed.base import Operator
from jaxflow.errors import ReadError, StreamError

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
        operator: Pipeline,
        state: AnyState,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._operator, self._checkpoints = operator, checkpoints
        self._loader: Loader | None = None
        self._block: Block | None = None
        self._chunks, parts = traced_step(step, carry, operator)
        self.longest_chunk, self._log = self._chunks.capacity, MetricsLog(self._chunks.metrics)
        if checkpoints is not None:
            parts, state = checkpoints.restore(parts) or (parts, state)
        self.first_step = self._saved_step = _reading.consumed("run", operator, state)
        state = placed_with((parts.arrays, operator), replicate(state, operator.sharding))
        self.done = _Done(self.first_step, parts, state)

    def advance(self, steps: int) -> int:
        """Takes up to that many steps, and says how many. 0 means that a stream has ended."""
        (step, parts, state), operator = self.done, self._operator
        if isinstance(operator, Operator):
            if step == operator.size:
                raise ends.past_the_end("run", operator.outline.size, operator.outline.endless)
            steps = min(steps, operator.size - step)
            if _reading.is_on_host(operator):
                return self._advance_loaded(operator, steps)
        count = replicate(wide.words_of(steps), operator.sharding)
        parts, state, rows = self._chunks.run(parts, state, count)
        taken = wide.int_of(state.position) - step
        try:
            _reading.consumed("run", operator, state)
        except (StreamError, ReadError):
            if taken:  # Again up to the fault, for a state that can be saved.
                self.advance(taken)
            raise
        if taken:
            self._log.write(step - self.first_step, taken, rows)
            self.done = _Done(step + taken, jax.block_until_ready(parts), state)
        return taken

    def _advance_loaded(self, operator: Operator, steps: int) -> int:
        """Goes at most to the end of a block, while the next is being read."""
        step, parts, _ = self.done
        self._loader = self._loader or Loader(operator)
        if self._block is None or step == self._block.stop:
            self._block = self._loader.block_from(step)
        steps = min(steps, self._block.stop - step)
        span = self._block.span(operator, step, step + steps)
        parts, rows = self._chunks.run_loaded(parts, self._block.plans, span)
        state = reading.state_at(operator, step + steps)
        self._log.write(step - self.first_step, steps, rows)
        self.done = _Done(step + steps, jax.block_until_ready(parts), state)
        return steps

    @property
    def saved_in(self) -> Path | None:
        """The folder of checkpoints, if this call has saved the finished work there."""
        is_saved = self.first_step < self._saved_step == self.done.step
        return self._checkpoints.directory if self._checkpoints and is_saved else None

    def close(self) -> None:
        """Stops reading ahead."""
        self._loader = self._block = None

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
