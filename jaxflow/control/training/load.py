"""Opens a checkpoint with no dataset."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow.control._ties import tie
from jaxflow.control.training.checkpoints import reading
from jaxflow.control.training.checkpoints.folder import Folder, Location
from jaxflow.control.training.checkpoints.reading import (
    Stored,
    newest_whole,
    parsed,
    target,
)
from jaxflow.control.training.checkpoints.saving import wait_for_saves
from jaxflow.control.training.parts import NUMBER, Fixed, Parts
from jaxflow.control.training.processes import ProcessGroup
from jaxflow.data.core.arguments import whole_number
from jaxflow.data.core.spec import path_name
from jaxflow.errors import CheckpointError


class Checkpoint(NamedTuple):
    """What `load` returns; its docstring has an example."""

    carry: Any
    """The carry as it was saved."""
    step: int
    """How many steps had been done."""
    handle: str
    """The dataset's position, for its `from_string_handle`."""


def load(
    checkpoint_dir: Location, like: Any = None, *, step: int | Literal["best"] | None = None
) -> Checkpoint:
    """A checkpoint that `run` saved, for inference or to start another job. It writes nothing.

    Args:
        checkpoint_dir: The folder that `run` was given.
        like: A carry of the same structure, whose arrays may be `jax.ShapeDtypeStruct`s. The result
            has its classes, constants and shardings. Without it, the result is nested dicts of
            NumPy arrays under the carry's own names, with positions as "0", "1" and so on.
        step: Which checkpoint: the newest by default, that of a step, or "best".

    Raises:
        CheckpointError: If there is no such checkpoint, or it is damaged.
        ValueError: If `like` has other names, shapes or dtypes.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     step = lambda carry, x: ({"total": carry["total"] + x}, None)
    ...     ds = jf.data.range(5)
    ...     _ = jf.control.run(step, {"total": 0}, ds, checkpoint_dir=folder, progress=False)
    ...     checkpoint = jf.control.load(folder)
    >>> checkpoint.step, int(checkpoint.carry["total"])
    (5, 10)
    """
    if isinstance(step, str) and step != "best":
        raise ValueError(f'load: step is {step!r:.60}. Pass a number, or "best".')
    step = step if step is None or isinstance(step, str) else whole_number("load", "step", step)
    folder = Folder("load", checkpoint_dir)
    wait_for_saves(folder)

    def read(number: int) -> Checkpoint:
        stored = Stored("load", folder, number)
        if like is None:
            return Checkpoint(stored.as_dicts(), stored.manifest.step, stored.manifest.handle)
        parts = _targets(like, stored.manifest.carry)
        stored.require_fit(parts, "Pass the whole carry as `like`, or leave it out.")
        carry = stored.carry(parts, ProcessGroup([x.sharding for x in parts.arrays])).whole()
        return Checkpoint(carry, stored.manifest.step, stored.manifest.handle)

    return newest_whole("load", folder, _candidates(folder, step), read, "Restore it from a copy.")


def _candidates(folder: Folder, step: int | str | None) -> list[int]:
    if not (numbers := folder.numbers() if folder.path.is_dir() else []):
        raise CheckpointError(
            f"load: {folder} holds no checkpoint. Pass the folder that run had as checkpoint_dir."
        )
    if step is None:
        return numbers
    manifests = reading.manifests("load", folder)
    if step == "best":
        found = [x.best for x in list(manifests.values())[:1] if x.best is not None]
    else:
        found = [n for n in numbers if (manifests[n].step if n in manifests else n) == step]
    if manifests and not found:
        steps = [manifest.step for manifest in reversed(manifests.values())]
        problem = "scores, which run's validate gives" if step == "best" else f"step {step:,}"
        raise CheckpointError(f"load: {folder} has no {problem}. Its steps are {steps!s:.400}.")
    return found or numbers


def _targets(like: Any, labels: list[str]) -> Parts:
    """A Python number is an array if it was stored as one, and then takes the stored dtype."""
    dtypes = {name: dtype for name, dtype, _ in map(parsed, labels)}
    named, structure = jax.tree.flatten_with_path(tie(like))
    arrays, fixed = list[Any](), list[Fixed | None]()
    for path, leaf in named:
        is_number = isinstance(leaf, NUMBER) and not hasattr(leaf, "dtype")
        dtype = dtypes.get(path_name(path), "key<")
        if is_number and not dtype.startswith("key<"):
            is_same = jax.typeof(leaf).dtype == dtype
            leaf = target(leaf) if is_same else jax.ShapeDtypeStruct((), jnp.dtype(dtype))
        is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
        arrays += [target(leaf)] if is_array else []
        fixed.append(None if is_array else Fixed(leaf))
    return Parts(arrays, structure, tuple(fixed))
