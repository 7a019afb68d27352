"""The work that `run` has finished, and the operations that extend, save and restore it."""

import contextlib
import dataclasses
import functools
import logging
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow._interrupts import interrupts_deferred, signals_held
from jaxflow._tracing import AnyFunction
from jaxflow.control.training import metrics
from jaxflow.control.training.checkpoints import reading
from jaxflow.control.training.checkpoints.folder import Folder
from jaxflow.control.training.checkpoints.saving import Saver, wait_for_saves
from jaxflow.control.training.donation import Donation
from jaxflow.control.training.parts import Parts
from jaxflow.control.training.processes import ProcessGroup
from jaxflow.control.training.results import Best, Result, Validation
from jaxflow.control.training.step import traced_step
from jaxflow.data._dataset import Dataset, reader_of
from jaxflow.data.core.placing import home_of, placed_at
from jaxflow.data.read.base import AnyState
from jaxflow.errors import CheckpointError, HandleError, ReadError

_START_ANEW = "For a new job, pass another checkpoint_dir."
_log = logging.getLogger("jaxflow")


class _Done(NamedTuple):
    step: int
    parts: Parts
    state: AnyState
    validation: Validation = Validation.of()
    best: Best[Any] | None = None
    is_scored: bool = False
    """Whether the last score is of this step."""
    calls_back: bool = False
    """Whether the callback is due at this step."""


class Job:
    """The finished work. It advances in one assignment, so Ctrl-C always finds it consistent."""

    def __init__(
        self, step: AnyFunction, carry: Any, ds: Dataset, state: AnyState, donate: bool
    ) -> None:
        self._ds, self._reader = ds, reader_of("run", ds)
        self._step, self._metrics, parts = traced_step("run", step, step, carry, self._reader)
        self._log = metrics.MetricsLog("run", self._metrics)
        self._donation = Donation(self._step, parts, donate)
        self._donation.take(parts, (self._step.closure, self._reader, state))
        self._like = dataclasses.replace(parts, arrays=list(map(reading.target, parts.arrays)))
        self.done = _Done(self._reader.position("run", state), parts, state)
        self._unsettled: list[jax.Array] | None = None
        """The carry at the cursor, while a chunk is under way."""
        self.resumed: reading.Stored | None = None
        self.saver: Saver | None = None

    def use(
        self, folder: Folder, keep: int | None, changed: frozenset[str], processes: ProcessGroup
    ) -> Saver:
        """Resumes from the folder's newest whole checkpoint, if it has any, and saves there."""
        self._processes, numbers = processes, folder.numbers()
        (newest,) = processes.poll(max(numbers, default=0))
        if len(set(newest)) > 1:
            raise CheckpointError(
                f"run: the processes found checkpoints at steps {newest} in {folder}. "
                "Pass a checkpoint_dir that all of them share."
            )
        if numbers:
            restore = functools.partial(self._restore, folder, changed)
            remedy = "To start again, pass another checkpoint_dir."
            self.resumed = reading.newest_whole("run", folder, numbers, restore, remedy)
            self._recall(self.resumed)
        self.saver = Saver(folder, keep, processes, self.done.parts, self.resumed)
        return self.saver

    def _restore(self, folder: Folder, changed: Any, number: int) -> reading.Stored:
        def opened() -> AnyState:
            try:
                state = self._ds.from_string_handle(stored.manifest.handle, changed)
            except HandleError as error:
                message = f"run: cannot resume from {stored.path}. {error} {_START_ANEW}"
                raise HandleError(message) from None
            stored.require_fit(self._like, _START_ANEW)
            return state

        def refusal(process: int) -> Exception:
            return CheckpointError(f"run: process {process} cannot resume from {folder / number}.")

        processes, read = self._processes, functools.partial(reading.Stored, "run", folder, number)
        stored = processes.require_all(read, reading.damaged_elsewhere)
        state = processes.require_all(opened, refusal)
        self._donation.release(self.done.parts)
        parts = stored.carry(self._like, processes)
        self._donation.take_restored()
        self.done = _Done(self._reader.position("run", state), parts, state)
        return stored

    def _recall(self, stored: reading.Stored) -> None:
        manifest, done, progress = stored.manifest, self.done, stored.manifest.progress
        validation = Validation.of(progress.get("steps", ()), progress.get("scores", ()))
        flags = progress.get("scored", False), progress.get("callback", False)
        self.done = _Done(done.step, done.parts, done.state, validation, None, *flags)
        if manifest.best is not None:
            try:
                self.done = self.done._replace(best=self._best(validation, stored.folder))
            except CheckpointError as error:
                _log.warning("The carry with the best score is lost. %s", error)
        if self._processes.leads:
            before = f", which was step {manifest.step:,}" * (manifest.step != done.step)
            _log.warning("Resuming from step %s%s, in %s.", f"{done.step:,}", before, stored.folder)

    def start(self, last_step: int | None) -> None:
        parts, state = self.done.parts, self.done.state
        home = home_of((parts, self._reader, state, self._step.closure))
        self._cursor = self._reader.cursor("run", state, last_step)
        self._stepper = self._step.over(self._cursor, home, self._donation.between_blocks)
        self.done = self.done._replace(parts=placed_at(parts, home), state=self._cursor.state)
        self.first_step, self._saved = self.done.step, self._version()

    def close(self) -> None:
        """Stops reading ahead."""
        self._cursor.close()

    def has_more(self) -> bool:
        return self._cursor.has_more()

    def advance(self, steps: int) -> int:
        """Begins up to that many steps of a chunk, and says how many. Call `has_more` first."""
        with self._unbroken():
            # If this call fails, the whole chunk is abandoned.
            arrays, self._unsettled = self._unsettled, None
            if arrays is None:
                self.done = self.done._replace(parts=self._donation.owned(self.done.parts))
                arrays = self._donation.for_chunk(self.done.parts)
            row = self._cursor.position - self.first_step
            try:
                stepped = self._stepper.advance(arrays, steps)
            except ReadError:  # That comes before the block's steps, so the earlier ones stand.
                self._unsettled = arrays
                raise
            self._log.write(row, stepped.count, stepped.metrics)
            self._unsettled = stepped.arrays
        return stepped.count

    def settle(self) -> None:
        """Waits for the steps that have been begun, which then count as done."""
        with self._unbroken():
            arrays, self._unsettled = self._unsettled, None
            if arrays is None:
                return
            done, cursor = self.done, self._cursor
            if cursor.position > done.step:
                done = _Done(cursor.position, done.parts, cursor.state, done.validation, done.best)
            parts = dataclasses.replace(done.parts, arrays=jax.block_until_ready(arrays))
            self._log.collect()
            self.done = done._replace(parts=parts)

    def _unbroken(self) -> contextlib.AbstractContextManager[None]:
        """A donated carry is gone as soon as a chunk starts, so no signal may abandon that."""
        return signals_held() if self._donation.is_on else contextlib.nullcontext()

    @property
    def is_lost(self) -> bool:
        """Whether a chunk failed after it had begun to overwrite the carry."""
        return any(array.is_deleted() for array in self.done.parts.arrays)

    def showing_carry(self) -> contextlib.AbstractContextManager[None]:
        """For users' code that sees the carry."""
        return self._donation.showing_carry(self.done.parts)

    def add_score(self, score: float) -> None:
        steps, scores = self.done.validation
        validation = Validation.of(np.append(steps, self.done.step), np.append(scores, score))
        with interrupts_deferred():
            self.done = self.done._replace(validation=validation, is_scored=True)
            if self.is_best:
                best = self._best(validation, self.saver.folder if self.saver else None)
                self.done = self.done._replace(best=best)

    @property
    def is_best(self) -> bool:
        return self.done.is_scored and not self.done.validation.since_best

    def _best(self, validation: Validation, folder: Folder | None) -> Best[Any]:
        """That of the scores so far: the present carry, or else one that is in the folder."""
        if self.is_best and not (self._donation.is_given and folder):
            self._donation.keep(self.done.parts)
            return Best(validation, self.done.parts.whole)
        assert folder is not None
        steps = validation.steps[: len(validation.steps) - validation.since_best].tolist()
        best = Best(validation, functools.partial(_scored_carry, folder, steps, self._like))
        if not self._donation.is_given:
            _ = best.carry  # A better score will delete its checkpoint.
        return best

    def expect_callback(self) -> None:
        self.done = self.done._replace(calls_back=True)

    def save(self) -> None:
        """Begins to save whatever is new since the last checkpoint."""
        if self.saver is None or self._saved == self._version():
            return
        done = self.done
        progress = {
            "steps": done.validation.steps.tolist(),
            "scores": list(map(repr, done.validation.scores.tolist())),  # JSON has no NaN.
            "scored": done.is_scored,
            "callback": done.calls_back,
            "metrics": metrics.encode_latest(self._latest_metrics()[0], self._metrics),
        }
        with interrupts_deferred():
            handle = self._ds.to_string_handle(done.state)
            self.saver.save(done.step, done.parts, handle, progress, self.is_best)
            self._donation.keep_for_save(done.parts)
            self._saved = self._version()

    def finish_saving(self) -> None:
        self.save()
        if self.saver is not None:
            with interrupts_deferred():
                self.saver.wait()

    def _version(self) -> tuple[int, int]:
        return self.done.step, len(self.done.validation.scores)

    def metrics(self) -> Any:
        return self._log.first(self.done.step - self.first_step)

    def _latest_metrics(self) -> tuple[Any, int]:
        """This call's, or before its first step those that the checkpoint has; and their number."""
        if self.resumed is None or self.done.step > self.first_step:
            return self.metrics(), self.done.step - self.first_step
        stored = self.resumed.manifest.progress.get("metrics")
        return metrics.decode_latest(stored, self._metrics, self.done.step)

    def result(self, for_callback: bool = False) -> Result[Any]:
        step, parts, state, validation, best, *_ = self.done
        own = self.metrics(), step - self.first_step
        rows, count = self._latest_metrics() if for_callback else own
        return Result(parts.whole(), state, rows, step - count, step, validation, best)


def _scored_carry(folder: Folder, steps: list[int], like: Parts) -> Any:
    """The carry that was validated at the last of those steps."""

    def read(number: int) -> Any:
        processes = ProcessGroup([target.sharding for target in like.arrays])
        return reading.Stored("run", folder, number).carry(like, processes).whole()

    wait_for_saves(folder)
    manifests = reading.manifests("run", folder).items()
    numbers = [n for n, x in manifests if x.progress.get("scored") and x.progress["steps"] == steps]
    if not numbers:
        raise CheckpointError(f"run: {folder} no longer has the checkpoint of step {steps[-1]:,}.")
    return reading.newest_whole("run", folder, numbers, read, "Restore it from a copy.")
