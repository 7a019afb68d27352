"""The place that holds a job's checkpoints: its path, its lock, and getting it onto the disk."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxflow.errors import CheckpointError

PREFIX = "jaxflow"
Location = str | os.PathLike[str]


def orbax(verb: str = "run") -> Any:
    try:
        import orbax.checkpoint as ocp
    except ImportError as error:
        raise ImportError(
            f"{verb}: checkpoints need Orbax, which is in jaxflow's `checkpoint` extra. "
            "Install it with: pip install orbax-checkpoint filelock"
        ) from error
    return ocp


class Folder:
    def __init__(self, verb: str, location: Location) -> None:
        self._ocp = orbax(verb)
        from etils import epath

        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise ValueError(f"{verb}: checkpoint_dir is {location!r:.60}. Pass a folder's path.")
        self.is_local = "://" not in (text := os.fspath(location))
        self.path: Any = epath.Path(Path(text).expanduser().resolve() if self.is_local else text)
        self.names = self._ocp.path.step.standard_name_format(step_prefix=PREFIX)

    def __reduce__(self) -> Any:
        return Folder, ("load", str(self))

    def __str__(self) -> str:
        return os.fspath(self.path)

    def __truediv__(self, number: int) -> Any:
        return self.path / self.names.build_name(number)

    def numbers(self) -> list[int]:
        """Those of its checkpoints, newest first."""
        return sorted((each.step for each in self.names.find_all(self.path)), reverse=True)

    def process_options(self, is_shared: bool) -> Any:
        me = jax.process_index()
        options = {} if is_shared else {"primary_host": me, "active_processes": {me}}
        return self._ocp.options.MultiprocessingOptions(**options)

    def array_handler(self, is_shared: bool) -> Any:
        handlers = self._ocp.type_handlers
        return self._ocp.PyTreeCheckpointHandler(
            # OCDBT takes the path for a pattern and a URL. Under "runs/[64, 64]" it loses arrays.
            use_ocdbt=not re.search(r"[][*?#%|]", str(self)),
            use_compression=False,  # Weights hardly shrink, and it takes ten times as long.
            multiprocessing_options=self.process_options(is_shared),
            type_handler_registry=handlers.create_type_handler_registry(
                (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False)),
                (jax.Array, handlers.ArrayHandler(array_metadata_store=None)),
            ),
        )

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(
                f"run: cannot make the folder {self} ({error.strerror or error}). "
                "Pass another checkpoint_dir."
            ) from error

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system holds the lock, so it ends with the process. Object stores have none."""
        if not self.is_local:
            yield
            return
        import filelock

        file = Path(self.path, f".{PREFIX}.lock")
        lock = filelock.FileLock(file, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise CheckpointError(
                f"run: another job is using {self}. Stop it, or pass another checkpoint_dir."
            ) from None
        except OSError as error:
            raise CheckpointError(
                f"run: cannot write in {self} ({error.strerror}). Pass another checkpoint_dir; "
                "jaxflow.control.load reads a checkpoint without writing."
            ) from error
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                file.unlink()
            lock.release()

    def remove_unfinished(self) -> None:
        """What a killed job was writing. Orbax's own clean-up would take others' folders too."""
        for path in self.path.iterdir():
            if re.fullmatch(rf"{PREFIX}_\d+\.(partial|orbax-checkpoint-tmp.*)", path.name):
                path.rmtree(missing_ok=True)

    def commit_class(self) -> Any:
        """Orbax leaves its small files and its renaming in the cache, which a power cut empties.

        It deletes older checkpoints only once this class has finished.
        """
        if not self.is_local or os.name != "posix":
            return None

        class Flushed(self._ocp.path.atomicity.AtomicRenameTemporaryPath):  # type: ignore
            async def finalize(self) -> None:
                _flush(*Path(self.get()).rglob("*"))
                await super().finalize()
                final = Path(self.get_final())
                _flush(*final.iterdir(), final, final.parent)

        return Flushed


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot.
                raise
        finally:
            os.close(descriptor)
