"""A directory of checkpoints, each a carry and a handle. docs/formats.md defines the format."""

import dataclasses
import itertools
import json
import logging
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import is_key, without_key_type
from jaxflow.control.training.parts import Parts
from jaxflow.control.training.processes import ProcessGroup, to_host
from jaxflow.data._dataset import Dataset
from jaxflow.data.core import wide
from jaxflow.data.core.spec import Spec
from jaxflow.data.handles.encoding import DamagedHandle
from jaxflow.data.read.base import AnyState
from jaxflow.errors import CheckpointError, HandleError

VERSION = 1
KEPT = 3

_log = logging.getLogger("jaxflow")


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(
        self, directory: str | os.PathLike[str], ds: Dataset, processes: ProcessGroup
    ) -> None:
        try:
            import orbax.checkpoint as ocp
        except ImportError as error:
            raise ImportError(
                "run: checkpoint_dir needs Orbax, which is jaxflow's `checkpoint` extra. "
                "Install it with: pip install orbax-checkpoint"
            ) from error
        if "://" in os.fspath(directory) or not os.fspath(directory):
            raise ValueError(
                f"run: checkpoint_dir is {directory!r}. Pass the path of a local or mounted folder."
            )
        if processes.leads and jax.process_index():
            raise ValueError(
                f"run: process {jax.process_index()} is training alone, and only process 0 can "
                "write checkpoints. Call distribute() on the dataset, so that all train together."
            )
        self.directory = Path(directory).expanduser().resolve()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(
                f"run: cannot make the folder {self.directory} ({error.strerror}). "
                "Pass another checkpoint_dir."
            ) from error
        self._ds, self._processes = ds, processes
        self._args = ocp.args
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        # With OCDBT, Orbax globs the path: under "runs/[64, 64]" it saves what it cannot restore.
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
        self._orbax = ocp.Checkpointer(handler, multiprocessing_options=alone)
        logging.getLogger("absl").addFilter(_is_not_about_merging)
        self._has_read_back = False

    def restore(self, like: Parts) -> tuple[Parts, AnyState] | None:
        """The newest checkpoint that is whole. Changes nothing on disk if it raises."""
        found, damaged = None, []
        for _, folder in reversed(self._listing()):
            try:
                found = self._read(folder, like)
                break
            except _Damaged as error:
                damaged.append((folder, error))
        # One bad checkpoint is a torn copy. When all of several fail, the fault is elsewhere.
        if found is None and len(damaged) > 1:
            raise CheckpointError(
                f"run: none of the {len(damaged)} checkpoints in {self.directory} can be read; "
                f"the newest gave: {damaged[0][1]}. To start again, pass another checkpoint_dir."
            ) from damaged[0][1]
        (steps,) = self._processes.poll(0 if found is None else wide.int_of(found[1].position))
        if len(set(steps)) > 1:
            raise CheckpointError(
                f"run: the processes found checkpoints at steps {steps} in {self.directory}. "
                "Pass a checkpoint_dir that all of them share."
            )
        for folder, reason in damaged if self._processes.leads else []:
            names = (folder.with_suffix(f".damaged{n}") for n in itertools.count(1))
            aside = folder.rename(next(name for name in names if not name.exists()))
            _log.warning("Passing over a damaged checkpoint, now at %s: %s", aside, reason)
        return found

    def save(self, step: int, parts: Parts, state: AnyState) -> None:
        """Either adds a whole checkpoint and drops the oldest, or changes nothing."""
        handle, labels = self._ds.to_string_handle(state), _labels(parts)
        arrays, failure = [to_host(without_key_type(array)) for array in parts.arrays], None
        try:
            if self._processes.leads:
                self._write(step, handle, labels, arrays)
        except Exception as error:  # Orbax reports a full disk as one of several types.
            self._remove_partial()
            failure = error
        if any(self._processes.poll(failure is not None)[0]):
            raise CheckpointError(
                f"run: could not save step {step:,} in {self.directory}: "
                f"{failure or 'see process 0'!s:.400}\n"
                "Earlier checkpoints are intact. Check the free space and permissions."
            ) from failure

    def _write(self, step: int, handle: str, labels: list[str], arrays: list[Any]) -> None:
        job = {
            "version": VERSION,
            "handle": handle,
            "carry": labels,
            "crc32": list(map(_checksum, arrays)),
        }
        partial = self.directory / f"jaxflow_{step}.partial"
        self._remove_partial()
        partial.mkdir()
        if tree := _stored(arrays):
            self._orbax.save(partial / "carry", self._args.PyTreeSave(tree))
        (partial / "job.json").write_text(json.dumps(job, indent=1))
        if not self._has_read_back:  # Better to learn now than after a crash that it fails.
            self._load(partial, arrays, job["crc32"])
            self._has_read_back = True
        partial.rename(partial.with_suffix(""))
        for _, old in self._listing()[:-KEPT]:
            old.rename(old.with_suffix(".partial"))  # so that a kill leaves no half of one
        self._remove_partial()

    def _listing(self) -> list[tuple[int, Path]]:
        matches = (re.fullmatch(r"jaxflow_([0-9]+)", x.name) for x in self.directory.iterdir())
        return sorted((int(match[1]), self.directory / match[0]) for match in matches if match)

    def _remove_partial(self) -> None:
        for folder in self.directory.glob("jaxflow_*.partial"):
            shutil.rmtree(folder, ignore_errors=True)

    def _read(self, folder: Path, like: Parts) -> tuple[Parts, AnyState]:
        try:
            job = json.loads((folder / "job.json").read_bytes())
            newer = job["version"] > VERSION
            if not newer:
                handle, labels, checksums = str(job["handle"]), list(job["carry"]), job["crc32"]
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError) as error:
            raise _Damaged(f"job.json: {error!r}") from error
        if newer:
            raise CheckpointError(
                f"run: {folder} has format version {job['version']}, but this jaxflow reads up to "
                f"version {VERSION}. Upgrade jaxflow."
            )
        try:
            state = self._ds.from_string_handle(handle)
        except DamagedHandle as error:
            raise _Damaged(error) from error
        except HandleError as error:
            raise HandleError(f"run: cannot resume from {folder}. {error} {_START_ANEW}") from None
        for stored, own in itertools.zip_longest(labels, _labels(like), fillvalue="nothing more"):
            if stored != own:
                raise ValueError(
                    f"run: cannot resume from {folder}. Its carry has {stored} where this one "
                    f"has {own}. {_START_ANEW}"
                )
        arrays = self._load(folder, list(map(without_key_type, like.arrays)), checksums)
        return dataclasses.replace(like, arrays=list(map(_placed, arrays, like.arrays))), state

    def _load(self, folder: Path, like: list[Any], checksums: object) -> list[Any]:
        arrays = [np.empty(x.shape, x.dtype) for x in like]
        if tree := _stored(arrays):
            try:
                tree = self._orbax.restore(folder / "carry", self._args.PyTreeRestore(tree))
            except (MemoryError, PermissionError):
                raise
            except Exception as error:
                raise _Damaged(f"{error!s:.400}") from error
        arrays = [np.asarray(tree.get(str(n), blank)) for n, blank in enumerate(arrays)]
        if list(map(_checksum, arrays)) != checksums:
            raise _Damaged("its arrays do not match their checksums")
        return arrays


_START_ANEW = "For a new job, pass another checkpoint_dir."


def _is_not_about_merging(record: logging.LogRecord) -> bool:
    """Without OCDBT, Orbax warns on every save that it has nothing to merge."""
    text = record.getMessage()
    return not ("Skipping merge of OCDBT" in text and "jaxflow_" in text)


def _labels(parts: Parts) -> list[str]:
    return Spec.of(parts.tree()).labels()


def _stored(arrays: list[Any]) -> dict[str, Any]:
    """Orbax refuses arrays with no entries, and those need no storing."""
    return {str(number): array for number, array in enumerate(arrays) if array.size}


def _checksum(array: np.ndarray[Any, Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _placed(stored: np.ndarray[Any, Any], like: jax.Array) -> jax.Array:
    """With the type and placement of `like`, so that the step computes just as it did before."""
    if like.committed:
        sharding = without_key_type(like).sharding
        array = jax.make_array_from_callback(stored.shape, sharding, lambda part: stored[part])
    else:
        array = jax.device_put(stored)
    if is_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return like.at[...].set(array) if jax.typeof(like).weak_type else array
