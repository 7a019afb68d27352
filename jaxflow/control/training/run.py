"""`run`: checks a job, sets it up, and sees that its work survives whatever ends it."""

import contextlib
import logging
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxflow._tracing import is_tracing
from jaxflow.control.training.checkpoints.folder import Folder, Location
from jaxflow.control.training.driver import Driver, Schedule
from jaxflow.control.training.job import Job
from jaxflow.control.training.processes import ProcessGroup
from jaxflow.control.training.progress import Progress
from jaxflow.control.training.results import Result
from jaxflow.control.training.termination import Termination
from jaxflow.data._dataset import Dataset, reader_of
from jaxflow.data.core import ends
from jaxflow.data.core.arguments import flag, function, whole_number
from jaxflow.data.core.spec import Element
from jaxflow.data.handles.changes import Changed, checked_changes
from jaxflow.data.read import storing
from jaxflow.data.read.base import AnyState
from jaxflow.errors import CheckpointError, Interrupted

Carry = TypeVar("Carry")

_log = logging.getLogger("jaxflow")


def run(
    step: Callable[[Carry, Element], tuple[Carry, Any]],
    carry: Carry,
    ds: Dataset,
    *,
    state: AnyState | None = None,
    until_step: int | None = None,
    every: int | None = None,
    callback: Callable[[Result[Carry]], Any] | None = None,
    validate: Callable[[Carry], Any] | None = None,
    patience: int | None = None,
    checkpoint_dir: Location | None = None,
    keep: int | None = 3,
    save_every: int | None = None,
    changed: Changed = (),
    donate: bool = False,
    progress: bool = True,
) -> Result[Carry]:
    """Trains in compiled chunks. Run again with its `checkpoint_dir`, it goes on where it stopped.

    Args:
        step: A pure function that gives `carry, metrics = step(carry, element)`.
        carry: The model and whatever else the step changes. A checkpoint takes its place.
        ds: The data.
        state: Where to start in it. A checkpoint takes its place.
        until_step: Stops once this many elements have been used, counted from the start of `ds`.
        every: At each multiple of this step count, and at the end, it validates, saves and then
            calls `callback`.
        callback: Takes the `Result` so far, and returns true to stop. After a restart it is asked
            again before any step.
        validate: Takes the carry, and returns a score that is lower for a better model.
        patience: Stops after this many scores in a row with none better.
        checkpoint_dir: Where to save and resume: a folder, or any location that Orbax takes.
        keep: How many of the newest checkpoints stay, or None for all. The best stays too.
        save_every: The steps between saves. By default it saves at `every`, and by the clock.
        changed: What differs on purpose from the checkpoint's dataset: "batch", "data" or "map".
        donate: Whether to give up the arrays of `carry`, so that only one copy exists. What
            `callback` and `validate` get is then valid only until they return.
        progress: Whether to show a progress bar.

    Raises:
        Interrupted: On Ctrl-C. Its `.result` holds the work done, as that of any exception does.
        HandleError: If the checkpoint is of another pipeline, or of other data.
        CheckpointError: If the folder is in use, or a checkpoint cannot be read or written.

    >>> def step(total, x):
    ...     return total + x, {"total": total + x}
    >>> result = jf.control.run(step, 0, jf.data.range(10), until_step=4, progress=False)
    >>> int(result.carry), result.metrics["total"].tolist()
    (6, [0, 1, 3, 6])
    """
    if is_tracing():
        raise TypeError("run drives its loop from Python. Inside jit, vmap or grad, use fold.")
    step, reader = function("run", "step", step), reader_of("run", ds)
    for name, value, given in ("callback", callback, "result"), ("validate", validate, "carry"):
        if value is not None and not callable(value):
            raise TypeError(f"run: {name} is {value!r:.60}. Pass a function of the {given}.")
    counts = {"every": every, "save_every": save_every, "patience": patience, "keep": keep}
    every, save_every, patience, keep = (
        None if count is None else whole_number("run", name, count, minimum=1)
        for name, count in counts.items()
    )
    if patience is not None and (validate is None or every is None):
        raise ValueError(f"run: patience is {patience}, in scores. Pass validate and every too.")
    if save_every is not None and checkpoint_dir is None:
        raise ValueError(f"run: save_every is {save_every:,}, so pass a checkpoint_dir to save in.")
    progress, donate = flag("run", "progress", progress), flag("run", "donate", donate)
    changes = checked_changes("run", changed)
    schedule = Schedule(_last_step(ds, until_step), every, save_every, patience)
    state = ds.init() if state is None else state
    processes = ProcessGroup((carry, reader, reader.pipeline.sharding))
    if processes.is_shared:
        _require_one_job(processes, ds, state, (schedule, keep, not validate, not callback))

    with contextlib.ExitStack() as stack:
        termination = stack.enter_context(
            Termination(checkpoint_dir is not None, processes.is_shared)
        )
        folder = None if checkpoint_dir is None else _claimed(checkpoint_dir, processes, stack)
        with termination.breaking_off():
            job = Job(step, carry, ds, state, donate)
            del carry
            if folder is not None:
                stack.callback(job.use(folder, keep, changes, processes).close)
        job.start(schedule.last_step)
        bar = Progress(progress and processes.leads, job.first_step, schedule.last_step)
        driver = Driver(job, schedule, validate, callback, processes, termination, bar)
        # The reading is stopped after any last save, since a source may be slow to let go.
        stack.callback(lambda: None if termination.ends_the_process else job.close())
        try:
            with contextlib.closing(bar):
                driver.drive()
        except BaseException as cause:
            # Reading may have stopped in the middle of a chunk, whose steps so far are sound.
            with contextlib.suppress(Exception, KeyboardInterrupt):
                job.settle()
            error = cause
            if isinstance(cause, KeyboardInterrupt):
                error = Interrupted(f"run stopped after step {job.done.step:,}.")
            _rescue(job, error, can_save=driver.is_agreed or not processes.is_shared)
            if error is cause:
                raise
            raise error from None
    if not job.done.step and schedule.last_step != 0:
        raise _nothing_to_train_on(ds)
    return job.result()


def _last_step(ds: Dataset, until_step: Any) -> int | None:
    reader = reader_of("run", ds)
    meta = reader.pipeline.meta
    until_step = None if until_step is None else whole_number("run", "until_step", until_step)
    if not meta.size:
        raise _nothing_to_train_on(ds)
    if until_step is None:
        return None if meta.endless else reader.length
    if meta.endless and until_step > meta.size:
        raise ends.past_the_end("run", meta.size, meta.endless)
    return min(until_step, meta.size)


def _nothing_to_train_on(ds: Dataset) -> ValueError:
    return ValueError(
        "run: the dataset is empty, so there is nothing to train on. Check that its series are "
        f"long enough for its windows and batches, and that any filter keeps something.\n{ds!r}"
    )


def _require_one_job(processes: ProcessGroup, ds: Dataset, state: AnyState, options: Any) -> None:
    """Processes that shuffled differently would lose some rows and double others."""
    handle = storing.to_handle(reader_of("run", ds), ds._recipe, state, reads_host=False)
    (checksums,) = processes.poll(zlib.crc32(f"{handle} {options}".encode()))
    if others := [n for n, checksum in enumerate(checksums) if checksum != checksums[0]]:
        raise ValueError(
            f"run: processes {others} differ from process 0 in the pipeline, data, state or "
            "options. Give all the same keys and the whole data; distribute shares out the rows."
        )


def _claimed(location: Location, processes: ProcessGroup, stack: contextlib.ExitStack) -> Folder:
    """The folder, which no other job can use until the stack is closed."""
    folder = Folder("run", location)
    if processes.leads and jax.process_index():
        raise ValueError(
            f"run: process {jax.process_index()} is training alone, and only process 0 can "
            "write checkpoints so. Call distribute() on the dataset, so that all train together."
        )

    def claim() -> None:
        folder.create()
        if processes.leads:
            stack.enter_context(folder.locked())

    processes.require_all(
        claim, lambda n: CheckpointError(f"run: process {n} cannot use {folder}.")
    )
    return folder


def _rescue(job: Job, error: Any, can_save: bool) -> None:
    """Whatever ended the run, the finished work leaves with the exception.

    A process that stops on its own cannot save it, because saving waits for the others.
    """
    if job.is_lost:
        error.add_note("The step was overwriting the carry, so only checkpoints hold the work.")
        return
    with contextlib.suppress(AttributeError):
        error.result = job.result()
        error.add_note(
            f"This exception's .result holds the work up to step {job.done.step:,}; in a notebook "
            "or REPL that is sys.last_value.result."
        )
    if can_save and job.saver is not None and not job.saver.has_failed:
        try:
            job.finish_saving()
            if job.done.step > job.first_step:
                error.add_note(f"That step is saved in {job.saver.folder}. Run again to resume.")
        except (KeyboardInterrupt, CheckpointError) as problem:
            error.add_note(f"That step may not have been saved: {problem!r}")
            _log.warning("Step %s may not have been saved: %r", f"{job.done.step:,}", problem)
