"""The training driver: compiled chunks, with the host looking in between them."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxflow._tracing import AnyFunction, is_tracing
from jaxflow.control._checkpoints import Checkpoints
from jaxflow.control._chunk import capacity, compiled
from jaxflow.control._interrupts import interrupts_deferred
from jaxflow.control._metrics import MetricsLog
from jaxflow.control._parts import Parts, settle
from jaxflow.control._progress import Progress
from jaxflow.control._ties import tie, untie
from jaxflow.data._arguments import flag, function, whole_number
from jaxflow.data._dataset import Dataset, operator_of
from jaxflow.data._spec import Element, Spec
from jaxflow.data.indexed import reading, wide
from jaxflow.data.indexed.base import Operator
from jaxflow.data.indexed.reading import State
from jaxflow.errors import CheckpointError, Interrupted

Carry = TypeVar("Carry")

_CHUNK_SECONDS = 0.2
_MAX_GROWTH = 8
_SAVE_SECONDS = 30.0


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


def run(
    step: Callable[[Carry, Element], tuple[Carry, Any]],
    carry: Carry,
    ds: Dataset,
    *,
    state: State | None = None,
    until_step: int | None = None,
    every: int | None = None,
    callback: Callable[[Result[Carry]], Any] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result[Carry]:
    """Trains with `carry, metrics = step(carry, element)`, in compiled chunks.

    Runs from `state` until the data ends or `until_step` elements of it have been used. At each
    multiple of `every` it saves to `checkpoint_dir`, then calls `callback(result)`, which returns
    true to stop. If `checkpoint_dir` holds a checkpoint, that replaces `carry` and `state`.
    Ctrl-C raises `Interrupted`, whose `.result` holds the work done.

    >>> def step(total, x):
    ...     return total + x, {"total": total + x}
    >>> result = jf.control.run(step, 0, jf.data.range(10), until_step=4, progress=False)
    >>> int(result.carry), result.metrics["total"].tolist()
    (6, [0, 1, 3, 6])
    """
    if is_tracing():
        raise TypeError("run drives its loop from Python. Inside jit, vmap or grad, use fold.")
    step, operator = function("run", "step", step), operator_of("run", ds)
    if callback is not None and not callable(callback):
        raise TypeError(f"run: callback is {callback!r:.60}. Pass a function of the result.")
    every = None if every is None else whole_number("run", "every", every, minimum=1)
    progress, outline = flag("run", "progress", progress), operator.outline
    last_step = None if outline.endless else outline.size
    if until_step is not None:
        until_step = whole_number("run", "until_step", until_step)
        if outline.endless and until_step > outline.size:
            raise reading.past_the_end("run", outline)
        last_step = min(until_step, outline.size)

    checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir, ds)
    job = _Job(step, carry, operator, ds.init() if state is None else state, checkpoints)
    try:
        with contextlib.closing(Progress(progress, job.first_step, last_step)) as bar:
            _drive(job, last_step, every, callback, bar)
        return job.result()
    except KeyboardInterrupt:
        interrupted = Interrupted(f"run stopped after step {job.done.step:,}.")
        _rescue(job, interrupted)
        raise interrupted from None
    except Exception as error:
        _rescue(job, error)
        raise


class _Done(NamedTuple):
    step: int
    parts: Parts


class _Job:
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
        element = operator.outline.spec.tree()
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
        state, count = reading.state_at(step), jax.device_put(wide.words_of(steps))
        parts, rows = self._compiled.chunk(parts, self._operator, state, count)
        self._log.write(step - self.first_step, steps, rows)
        self.done = _Done(step + steps, jax.block_until_ready(parts))

    def save(self) -> None:
        step, parts = self.done
        if self._checkpoints is None or step == self._saved_step:
            return
        with interrupts_deferred():
            self._checkpoints.save(step, parts, reading.state_at(step))
            self._saved_step = step

    def metrics(self) -> Any:
        return self._log.first(self.done.step - self.first_step)

    def result(self) -> Result[Any]:
        step, parts = self.done
        return Result(
            untie(parts.join()), reading.state_at(step), self.metrics(), self.first_step, step
        )


def _drive(
    job: _Job,
    last_step: int | None,
    every: int | None,
    callback: AnyFunction | None,
    bar: Progress,
) -> None:
    pace, save_at = 1, time.monotonic() + _SAVE_SECONDS
    while last_step is None or job.done.step < last_step:
        before, started = job.done.step, time.perf_counter()
        steps = min(pace, job.longest_chunk)
        if last_step is not None:
            steps = min(steps, last_step - before)
        if every is not None:
            steps = min(steps, every - before % every)
        with interrupts_deferred():
            job.advance(steps)
            bar.advance(job.done.step - before, job.metrics())
        rate = steps / (time.perf_counter() - started)
        pace = max(min(int(rate * _CHUNK_SECONDS), pace * _MAX_GROWTH), 1)

        if every is not None and job.done.step % every:
            continue
        if every is not None or time.monotonic() >= save_at:
            job.save()
            save_at = time.monotonic() + _SAVE_SECONDS
        if callback is not None:
            with bar.set_aside():
                if _asks_to_stop(callback(job.result())):
                    break
    job.save()


def _asks_to_stop(answer: Any) -> bool:
    # A callback that happens to return a score would otherwise end the training.
    value = answer.item() if getattr(answer, "size", None) == 1 else answer
    if value is not None and not (isinstance(value, int) and value in (0, 1)):
        raise TypeError(
            f"run: callback returned {answer!r:.60}. Return True to stop, or False or None."
        )
    return bool(value)


def _rescue(job: _Job, error: Any) -> None:
    """Whatever ended the run, the finished work is saved and leaves with the exception."""
    with contextlib.suppress(AttributeError):
        error.result = job.result()
        error.add_note(
            f"This exception's .result holds the work up to step {job.done.step:,}; in a notebook "
            "or REPL that is sys.last_value.result."
        )
    if not isinstance(error, CheckpointError):
        try:
            job.save()
        except (KeyboardInterrupt, CheckpointError) as problem:
            error.add_note(f"That step may not have been saved: {problem!r}")
