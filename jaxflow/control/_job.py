"""The work that `run` has finished, and the operations that extend and save it."""

import dataclasses
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxflow._tracing import AnyFunction
from jaxflow.control._checkpoints import Checkpoints
from jaxflow.control._chunk import capacity, compiled, element_type
from jaxflow.control._interrupts import interrupts_deferred
from jaxflow.control._metrics import MetricsLog
from jaxflow.control._parts import Parts, settle
from jaxflow.control._ties import tie, untie
from jaxflow.data._placing import replicate
from jaxflow.data._spec import Spec
from jaxflow.data.indexed import reading, wide
from jaxflow.data.indexed.base import Operator
from jaxflow.data.indexed.reading import State

Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result(Generic[Carry]):
    """Where a job stands. Steps count from the start of the dataset, across restarts."""

    carry: Carry
    state: State
    metrics: Any
    """This call's metrics as read-only NumPy arrays: row `i` is from step `first_step + i`."""
    first_step: int
    """How many steps were done before this call."""
    step: int
    """How many steps are done now."""

    def __repr__(self) -> str:
        return f"<Result: steps {self.first_step} to {self.step}, metrics {Spec.of(self.metrics)}>"


class _Done(NamedTuple):
    step: int
    parts: Parts


class Job:
    """The finished work. It advances in one assignment, so Ctrl-C always finds it consistent."""

    def __init__(
        self,
        step: AnyFunction,
        carry: Any,
        operator: Operator,
        state: State,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._compiled, self._operator, self._checkpoints = compiled(step), operator, checkpoints
        element = element_type(operator)
        parts = settle(
            tie(carry),
            lambda parts: jax.eval_shape(self._compiled.step, parts, element)[0],
            operator,
        )
        metrics = Spec.of(jax.eval_shape(self._compiled.step, parts, element)[1])
        self.longest_chunk, self._log = capacity(metrics), MetricsLog(metrics)
        if checkpoints is not None:
            parts, state = checkpoints.restore(parts) or (parts, state)
        self.first_step = reading.consumed("run", operator.outline, state)
        self.done, self._saved_step = _Done(self.first_step, parts), self.first_step

    def advance(self, steps: int) -> None:
        step, parts = self.done
        if step == self._operator.size:
            raise reading.past_the_end("run", self._operator.outline)
        steps = min(steps, self._operator.size - step)
        state = reading.state_at(self._operator, step)
        count = replicate(wide.words_of(steps), self._operator.sharding)
        parts, rows = self._compiled.chunk(parts, self._operator, state, count)
        self._log.write(step - self.first_step, steps, rows)
        self.done = _Done(step + steps, jax.block_until_ready(parts))

    def save(self) -> None:
        step, parts = self.done
        if self._checkpoints is None or step == self._saved_step:
            return
        with interrupts_deferred():
            self._checkpoints.save(step, parts, reading.state_at(self._operator, step))
            self._saved_step = step

    def metrics(self) -> Any:
        return self._log.first(self.done.step - self.first_step)

    def result(self) -> Result[Any]:
        step, parts = self.done
        return Result(
            untie(parts.join()),
            reading.state_at(self._operator, step),
            self.metrics(),
            self.first_step,
            step,
        )
