"""The training driver: compiled chunks, with the host looking in between them."""

import contextlib
import os
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from jaxflow._interrupts import interrupts_deferred
from jaxflow._tracing import AnyFunction, is_tracing
from jaxflow.control.training.checkpoints import Checkpoints
from jaxflow.control.training.job import Job, Result
from jaxflow.control.training.processes import ProcessGroup
from jaxflow.control.training.progress import Progress
from jaxflow.data._dataset import Dataset, reader_of
from jaxflow.data.core import ends
from jaxflow.data.core.arguments import flag, function, whole_number
from jaxflow.data.core.spec import Element
from jaxflow.data.read.base import AnyState
from jaxflow.errors import CheckpointError, Interrupted

Carry = TypeVar("Carry")

_CHUNK_SECONDS = 0.2
_MAX_GROWTH = 8
_SAVE_SECONDS = 30.0


def run(
    step: Callable[[Carry, Element], tuple[Carry, Any]],
    carry: Carry,
    ds: Dataset,
    *,
    state: AnyState | None = None,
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
    step, reader = function("run", "step", step), reader_of("run", ds)
    if callback is not None and not callable(callback):
        raise TypeError(f"run: callback is {callback!r:.60}. Pass a function of the result.")
    every = None if every is None else whole_number("run", "every", every, minimum=1)
    progress, meta = flag("run", "progress", progress), reader.pipeline.meta
    last_step = None if meta.endless else reader.length
    if until_step is not None:
        until_step = whole_number("run", "until_step", until_step)
        if meta.endless and until_step > meta.size:
            raise ends.past_the_end("run", meta.size, meta.endless)
        last_step = min(until_step, meta.size)

    if not meta.size:
        raise _nothing_to_train_on(ds)
    state = ds.init() if state is None else state
    processes = ProcessGroup((carry, reader, reader.pipeline.sharding))
    if processes.is_shared:
        _require_one_job(processes, ds, state, last_step, every)
    checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir, ds, processes)
    job = Job(step, carry, reader, state, last_step, checkpoints)
    try:
        bar = Progress(progress and processes.leads, job.first_step, last_step)
        with contextlib.closing(bar), contextlib.closing(job):
            _drive(job, processes, last_step, every, callback, bar)
    except KeyboardInterrupt as cause:
        interrupted = Interrupted(f"run stopped after step {job.done.step:,}.")
        _rescue(
            job, interrupted, not processes.is_shared or isinstance(cause, _InterruptedTogether)
        )
        raise interrupted from None
    except Exception as error:
        _rescue(job, error, not processes.is_shared and not isinstance(error, CheckpointError))
        raise
    if not job.done.step and last_step != 0:
        raise _nothing_to_train_on(ds)
    return job.result()


def _nothing_to_train_on(ds: Dataset) -> ValueError:
    return ValueError(
        "run: the dataset is empty, so there is nothing to train on. Check that its series are "
        f"long enough for its windows and batches, and that any filter keeps something.\n{ds!r}"
    )


class _InterruptedTogether(KeyboardInterrupt):
    """Every process has stopped at the same step."""


def _drive(
    job: Job,
    processes: ProcessGroup,
    last_step: int | None,
    every: int | None,
    callback: AnyFunction | None,
    bar: Progress,
) -> None:
    """Whatever depends on a clock, a signal or the callback is decided by all processes."""
    pace, save_at = 1, time.monotonic() + _SAVE_SECONDS
    while last_step is None or job.done.step < last_step:
        before, started = job.done.step, time.perf_counter()
        steps = min(pace, job.longest_chunk)
        if last_step is not None:
            steps = min(steps, last_step - before)
        if every is not None:
            steps = min(steps, every - before % every)
        with interrupts_deferred() as was_pressed:
            if not (taken := job.advance(steps)):
                break  # A stream has ended.
            bar.advance(taken, job.metrics())
            rate = taken / (time.perf_counter() - started)
            pace = max(min(int(rate * _CHUNK_SECONDS), pace * _MAX_GROWTH), 1)
            paces, overdue, pressed = processes.poll(
                pace, time.monotonic() >= save_at, was_pressed()
            )
            if any(pressed):
                raise _InterruptedTogether
        pace = min(paces)

        if every is not None and job.done.step % every:
            continue
        if every is not None or any(overdue):
            job.save()
            save_at = time.monotonic() + _SAVE_SECONDS
        stop, failed = False, True
        try:
            if callback is not None:
                with bar.set_aside():
                    stop = _asks_to_stop(callback(job.result()))
            failed = False
        finally:
            stops, failures = processes.poll(stop, failed)
        if any(failures):
            raise RuntimeError(f"run: the callback raised in process {failures.index(1)}.")
        if any(stops):
            break
    job.save()


def _require_one_job(
    processes: ProcessGroup, ds: Dataset, state: AnyState, *schedule: int | None
) -> None:
    """Processes that shuffled differently would lose some rows and double others."""
    job = f"{ds.to_string_handle(state)} {schedule}"
    (checksums,) = processes.poll(zlib.crc32(job.encode()))
    if others := [n for n, checksum in enumerate(checksums) if checksum != checksums[0]]:
        raise ValueError(
            f"run: processes {others} differ from process 0 in the pipeline, state, until_step or "
            "every. Give all the same keys and the whole data; distribute shares out the rows."
        )


def _asks_to_stop(answer: Any) -> bool:
    # A callback that happens to return a score would otherwise end the training.
    value = answer.item() if getattr(answer, "size", None) == 1 else answer
    if value is not None and not (isinstance(value, int) and value in (0, 1)):
        raise TypeError(
            f"run: callback returned {answer!r:.60}. Return True to stop, or False or None."
        )
    return bool(value)


def _rescue(job: Job, error: Any, can_save: bool) -> None:
    """Whatever ended the run, the finished work leaves with the exception.

    A process that stops on its own cannot save it, because saving waits for the others.
    """
    with contextlib.suppress(AttributeError):
        error.result = job.result()
        error.add_note(
            f"This exception's .result holds the work up to step {job.done.step:,}; in a notebook "
            "or REPL that is sys.last_value.result."
        )
    if can_save:
        try:
            job.save()
            if folder := job.saved_in:
                error.add_note(f"That step is saved in {folder}. Run again to resume from it.")
        except (KeyboardInterrupt, CheckpointError) as problem:
            error.add_note(f"That step may not have been saved: {problem!r}")
