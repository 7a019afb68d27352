"""Writes checkpoints in the background, through Orbax's manager."""

import contextlib
import logging
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow._elementwise import without_key_type
from jaxflow.control.training.checkpoints import names
from jaxflow.control.training.checkpoints.folder import PREFIX, Folder, orbax
from jaxflow.control.training.checkpoints.reading import VERSION, Manifest, Stored, parsed
from jaxflow.control.training.checkpoints.summaries import summaries
from jaxflow.control.training.parts import Parts
from jaxflow.control.training.processes import ProcessGroup
from jaxflow.errors import CheckpointError

_log = logging.getLogger("jaxflow")
_savers = weakref.WeakValueDictionary[str, "Saver"]()


class _Pinned:
    """An Orbax preservation policy, for checkpoints that stay however many newer ones there are."""

    numbers: Sequence[int | None] = ()

    def should_preserve(self, checkpoints: Sequence[Any], **_: Any) -> list[bool]:
        return [each.step in self.numbers for each in checkpoints]


class Saver:
    """A checkpoint's number is its step, unless that would put it before an older one."""

    def __init__(
        self,
        folder: Folder,
        keep: int | None,
        processes: ProcessGroup,
        parts: Parts,
        resumed: Stored | None,
    ) -> None:
        ocp, self.folder, self._processes = orbax(), folder, processes
        self._labels, self._paths = names.labels_of(parts), names.paths_of(parts)
        if processes.leads:
            folder.remove_unfinished()
        policies, self._pinned = ocp.checkpoint_managers, _Pinned()
        process_options = folder.process_options(processes.is_shared)
        options = ocp.CheckpointManagerOptions(
            step_prefix=PREFIX,
            preservation_policy=policies.AnyPreservationPolicy(
                [policies.LatestN(keep), self._pinned]
            ),
            temporary_path_class=folder.commit_class(),
            multiprocessing_options=process_options,
            lightweight_initialize=True,
            save_root_metadata=False,
        )
        handlers = {
            "carry": folder.array_handler(processes.is_shared),
            "job": ocp.JsonCheckpointHandler("job.json", multiprocessing_options=process_options),
        }
        self._manager = ocp.CheckpointManager(folder.path, options=options, item_handlers=handlers)
        logging.getLogger("absl").addFilter(_is_not_about_merging)
        self._number = self._manager.latest_step() or 0
        self._step, self._is_told, self.has_failed = 0, False, False
        newest = resumed.number if resumed else self._number
        self._damaged = [number for number in self._manager.all_steps() if number > newest]
        stored = resumed.manifest if resumed else None
        self._best = stored.best if stored else None
        self._finite = stored.finite if stored else None
        # An array that has never been finite, such as a placeholder or a mask, has not diverged.
        levels = [summary.level for summary in summaries(parts.arrays)]
        self._levels = stored.levels if stored and stored.levels is not None else levels
        if resumed:
            self._watch(resumed.number, resumed.manifest.step, levels)
        _savers[str(folder)] = self

    def save(self, step: int, parts: Parts, handle: str, progress: Any, is_best: bool) -> None:
        """Returns once the arrays may be overwritten."""
        self.wait()
        arrays = list(map(without_key_type, parts.arrays))
        found = summaries(arrays)
        checksums, levels = [each.checksum for each in found], [each.level for each in found]
        self._step, self._number = step, max(step, self._number + 1)
        self._best = self._number if is_best else self._best
        self._watch(self._number, step, levels)
        self._pinned.numbers = [self._best, *(self._finite or ())[:1], *self._damaged]
        manifest = Manifest(
            *(VERSION, step, handle, self._labels, self._paths, checksums, progress),
            best=self._best,
            finite=self._finite,
            levels=self._levels,
        )
        args = orbax().args
        items = {"job": args.JsonSave(manifest.as_json())}
        if tree := self._stored(arrays):
            items["carry"] = args.PyTreeSave(tree)
        self._guarded(self._manager.save, self._number, args=args.Composite(**items), force=True)

    def wait(self) -> None:
        """Until the last checkpoint is durable. Raises if it could not be written."""
        self._guarded(self._manager.wait_until_finished)

    def close(self) -> None:
        _savers.pop(str(self.folder), None)
        with contextlib.suppress(CheckpointError):  # A job that ends well has waited already.
            self._guarded(self._manager.close)

    def _stored(self, arrays: list[jax.Array]) -> Any:
        """Orbax refuses arrays with no entries, and those of one process among several."""
        paths = names.on_disk(path for path, x in zip(self._paths, arrays, strict=True) if x.size)
        arrays = [_in_whole_bytes(array) for array in arrays if array.size]
        is_local = not self._processes.is_shared and (
            jax.process_count() > 1 or all(len(array.devices()) == 1 for array in arrays)
        )
        return names.nested(paths, jax.device_get(arrays) if is_local else arrays)

    def _watch(self, number: int, step: int, levels: list[int]) -> None:
        """Keeps track of the last checkpoint before the carry diverged."""
        self._levels = list(map(min, self._levels, levels))
        worse = [n for n, level in enumerate(levels) if level > self._levels[n]]
        if worse and not self._is_told and self._processes.leads:
            kept = "No earlier checkpoint is finite."
            if self._finite:
                kept = (
                    "The last checkpoint before that is kept: jaxflow.control.load("
                    f"{str(self.folder)!r}, step={self._finite[1]})."
                )
            name, value = parsed(self._labels[worse[0]])[0], ("inf", "NaN")[levels[worse[0]] - 1]
            place = f"carry {name}".strip()
            _log.warning("At step %s the %s holds %s. %s", f"{step:,}", place, value, kept)
        self._is_told = bool(worse)
        self._finite = self._finite if worse else [number, step]

    def _guarded(self, action: Any, *arguments: Any, **options: Any) -> None:
        try:
            action(*arguments, **options)
        except Exception as error:  # Orbax reports a full disk as one of several types.
            self.has_failed = True
            if not self._processes.is_shared:
                with contextlib.suppress(OSError):
                    self.folder.remove_unfinished()
            raise CheckpointError(
                f"run: could not save step {self._step:,} in {self.folder}: {error!s:.400}\n"
                "Earlier checkpoints are intact. Check the free space and permissions."
            ) from error


def _in_whole_bytes(array: jax.Array) -> jax.Array:
    """Orbax lacks some of the integers that are narrower."""
    is_narrow = jnp.issubdtype(array.dtype, jnp.integer) and jnp.iinfo(array.dtype).bits < 8
    return array.astype(jnp.int8) if is_narrow else array


def wait_for_saves(folder: Folder) -> None:
    """So that a callback finds the checkpoint of its own step."""
    if saver := _savers.get(str(folder)):
        saver.wait()


def _is_not_about_merging(record: logging.LogRecord) -> bool:
    """Without OCDBT, Orbax warns on every save that it has nothing to merge."""
    text = record.getMessage()
    return not ("Skipping merge of OCDBT" in text and f"{PREFIX}_" in text)
