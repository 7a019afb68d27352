"""Runs compiled chunks, with the host looking in between them.

Whatever depends on a clock, a signal or users' code is decided by all processes together.
"""

import dataclasses
import struct
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jaxflow._interrupts import interrupts_deferred
from jaxflow._tracing import AnyFunction
from jaxflow.control.training.job import Job
from jaxflow.control.training.processes import ProcessGroup
from jaxflow.control.training.progress import Progress
from jaxflow.control.training.termination import Terminated, Termination

T = TypeVar("T")

_CHUNK_SECONDS = 0.2
_MAX_GROWTH = 8
_SAVE_SECONDS = 30.0
_MAX_SAVING_SHARE = 0.05  # of the time, for saves by the clock


@dataclasses.dataclass(frozen=True)
class Schedule:
    last_step: int | None
    every: int | None
    save_every: int | None
    patience: int | None

    def steps_ahead(self, step: int, most: int) -> int:
        """How far a chunk may go from `step`."""
        periods = filter(None, (self.every, self.save_every))
        to_end = most if self.last_step is None else self.last_step - step
        return min(most, to_end, *(period - step % period for period in periods))

    def ends_at(self, step: int) -> bool:
        return self.last_step is not None and step >= self.last_step


class Driver:
    def __init__(
        self,
        job: Job,
        schedule: Schedule,
        validate: AnyFunction | None,
        callback: AnyFunction | None,
        processes: ProcessGroup,
        termination: Termination,
        bar: Progress,
    ) -> None:
        self._job, self._schedule, self._processes = job, schedule, processes
        self._validate, self._callback = validate, callback
        self._termination, self._bar = termination, bar
        self._pace, self._called_at = 1, -1
        self._save_at, self._is_overdue = time.monotonic() + _SAVE_SECONDS, False
        self.is_agreed = False
        """Whether every process is raising at the same step, so that they can still save it."""

    def drive(self) -> None:
        job, schedule = self._job, self._schedule
        if len(scores := job.done.validation.scores):
            self._bar.show_score(scores[-1])
        stops = job.resumed is not None and self._look_in(schedule.ends_at(job.done.step))
        while not stops and not schedule.ends_at(job.done.step) and self._advance():
            stops = self._look_in(schedule.ends_at(job.done.step))
        if job.resumed or job.done.step > job.first_step:
            self._look_in(is_end=True)
        job.finish_saving()

    def _advance(self) -> bool:
        """Runs a chunk. False means that a stream has ended."""
        job, termination, started = self._job, self._termination, time.perf_counter()
        with interrupts_deferred() as was_pressed:
            if not (taken := self._chunk(was_pressed)):
                return False
            self._bar.advance(taken, job.metrics())
            rate = taken / (time.perf_counter() - started)
            pace = max(min(int(rate * _CHUNK_SECONDS), self._pace * _MAX_GROWTH), 1)
            is_overdue = self._schedule.save_every is None and time.monotonic() >= self._save_at
            paces, overdue, pressed, terminated = self._processes.poll(
                pace, is_overdue, was_pressed(), termination.is_requested
            )
            termination.is_requested |= any(terminated)
            if any(pressed) or (any(terminated) and termination.ends_the_process):
                self.is_agreed = True
                raise KeyboardInterrupt if any(pressed) else Terminated
        if any(terminated):
            job.finish_saving()
            termination.deliver()
        self._pace, self._is_overdue = min(paces), any(overdue)
        return True

    def _chunk(self, was_pressed: Callable[[], bool]) -> int:
        """Takes steps from any number of blocks, with one wait at the end, and says how many."""
        job, termination, taken = self._job, self._termination, 0
        steps = self._schedule.steps_ahead(job.done.step, self._pace)
        deadline = time.monotonic() + 2 * _CHUNK_SECONDS  # The data may have turned slow.
        while taken < steps:
            with termination.breaking_off():
                if not job.has_more():
                    break
            taken += job.advance(steps - taken)
            is_cut_short = was_pressed() or termination.is_requested or time.monotonic() > deadline
            # Processes must all stop at one step, and can agree only between chunks.
            if taken and is_cut_short and not self._processes.is_shared:
                break
        job.settle()
        return taken

    def _look_in(self, is_end: bool) -> bool:
        """Validates, saves and calls back, if each is due and not yet done. True stops the job."""
        job, schedule, step = self._job, self._schedule, self._job.done.step
        is_due = is_end or _is_multiple(step, schedule.every)
        if is_due or schedule.every is None:
            job.expect_callback()
        if self._validate is not None and is_due and not job.done.is_scored:
            self._score(self._validate)
        is_saved = _is_multiple(step, schedule.save_every or schedule.every)
        if is_saved or is_end or job.is_best or self._is_overdue:
            began = time.monotonic()
            job.save()
            wait = max(_SAVE_SECONDS, (time.monotonic() - began) / _MAX_SAVING_SHARE)
            self._save_at, self._is_overdue = time.monotonic() + wait, False
        stops = False
        if self._callback is not None and job.done.calls_back and self._called_at != step:
            self._called_at = step
            stops = any(self._processes.poll(self._users("callback", self._asks_to_stop))[0])
        patience = schedule.patience
        return stops or (patience is not None and job.done.validation.since_best >= patience)

    def _score(self, validate: AnyFunction) -> None:
        score = self._users("validate", lambda: _as_score(validate(self._job.done.parts.whole())))
        (bits,) = self._processes.poll(*struct.unpack("Q", struct.pack("d", score)))
        (score,) = struct.unpack("d", struct.pack("Q", bits[0]))  # That of process 0 counts.
        self._job.add_score(score)
        self._bar.show_score(score)

    def _asks_to_stop(self) -> bool:
        assert self._callback is not None
        result = self._job.result(for_callback=True)
        try:
            answer = self._callback(result)
        except IndexError:
            if result.first_step < result.step:
                raise
            return False  # It wants the latest metrics, and the checkpoint has none for it.
        # A callback that happens to return a score would otherwise end the training.
        value = answer.item() if getattr(answer, "size", None) == 1 else answer
        if value is not None and not (isinstance(value, int) and value in (0, 1)):
            raise TypeError(
                f"run: callback returned {answer!r:.60}. Return True to stop, or False or None."
            )
        return bool(value)

    def _users(self, name: str, call: Callable[[], T]) -> T:
        def guarded() -> T:
            with self._bar.set_aside(), self._job.showing_carry(), self._termination.breaking_off():
                return call()

        self.is_agreed = True
        result = self._processes.require_all(
            guarded, lambda process: RuntimeError(f"run: {name} raised in process {process}.")
        )
        self.is_agreed = False
        return result


def _is_multiple(step: int, period: int | None) -> bool:
    return period is not None and not step % period


def _as_score(answer: Any) -> float:
    is_array = hasattr(answer, "dtype") and hasattr(answer, "shape")
    value = answer.item() if is_array and np.prod(answer.shape) == 1 else answer
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(
            f"run: validate returned {answer!r:.60}. Return one number, which is lower for a "
            "better model, such as a mean loss or an accuracy with a minus sign."
        )
    return float(value)
