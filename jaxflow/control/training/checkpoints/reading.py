"""Reads checkpoints of either version."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import operator
import re
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import is_key, without_key_type
from jaxflow.control.training.checkpoints import names
from jaxflow.control.training.checkpoints.folder import Folder, orbax
from jaxflow.control.training.checkpoints.summaries import summaries
from jaxflow.control.training.parts import Parts
from jaxflow.control.training.processes import ProcessGroup
from jaxflow.data.handles import encoding
from jaxflow.errors import CheckpointError

VERSION = 2
T = TypeVar("T")

_LABEL = re.compile(r"(?:(.*):)?([^:]+)\[([0-9,]*)\]", re.DOTALL)
_log = logging.getLogger("jaxflow")


class Damaged(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Manifest:
    version: int
    step: int
    handle: str
    carry: list[str]
    """The label of each array."""
    paths: list[names.Path]
    checksums: list[int]
    progress: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the job knows besides its carry and position."""
    best: int | None = None
    """The number of the checkpoint with the best score."""
    finite: list[int] | None = None
    """The number and step of the last checkpoint that had not diverged."""
    levels: list[int] | None = None
    """For each array, the lowest `Summary.level` that it has had."""

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"crc32": _crc_of(vars(self))}


def _as_stored(array: Any, dtype: Any) -> Any:
    """Integers of a few bits are written as bytes."""
    return array if array.dtype == jnp.dtype(dtype) else array.astype(jnp.dtype(dtype))


def _crc_of(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


class Stored:
    """One checkpoint. Whatever is wrong with its files raises `Damaged`."""

    def __init__(self, verb: str, folder: Folder, number: int) -> None:
        self.verb, self.folder, self.number, self.path = verb, folder, number, folder / number
        try:
            self.manifest = self._manifest()
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError) as error:
            raise Damaged(f"job.json: {error!r:.300}") from error

    def _manifest(self) -> Manifest:
        file = self.path / "job.json"
        fields = json.loads((file if file.exists() else self.path / "job/job.json").read_bytes())
        if fields["version"] > VERSION:
            raise CheckpointError(
                f"{self.verb}: {self.path} has format version {fields['version']}, but this "
                f"jaxflow reads up to version {VERSION}. Upgrade jaxflow."
            )
        if fields["version"] == 1:
            handle, labels = fields["handle"], fields["carry"]
            step = encoding.decode(handle, len(handle)).position
            paths = names.distinct(x.split(".") if x else [] for x, *_ in map(parsed, labels))
            return Manifest(1, step, handle, labels, paths, fields["crc32"])
        if fields.pop("crc32") != _crc_of(fields):
            raise ValueError("it does not match its checksum")
        return Manifest(**fields)

    def require_fit(self, like: Parts, remedy: str) -> None:
        labels = self.manifest.carry, names.labels_of(like)
        for stored, own in itertools.zip_longest(*labels, fillvalue="nothing more"):
            if stored != own:
                raise ValueError(
                    f"{self.verb}: cannot use {self.path}. Its carry has {stored} where this one "
                    f"has {own}. {remedy}"
                )

    def carry(self, like: Parts, processes: ProcessGroup) -> Parts:
        """`like` holds `target`s. Each process reads only the shards that it holds."""
        raw = [jax.eval_shape(without_key_type, x) if is_key(x) else x for x in like.arrays]
        wanted = [(x.shape, x.dtype, own.sharding) for x, own in zip(raw, like.arrays, strict=True)]
        arrays = processes.require_all(lambda: self._read(wanted), damaged_elsewhere)
        self._verify(arrays)
        for number, own in enumerate(like.arrays):  # In place, so that no two copies exist.
            arrays[number] = _placed(arrays[number], own)
        return dataclasses.replace(like, arrays=arrays)

    def as_dicts(self) -> Any:
        wanted = [
            ((*shape, 2), np.uint32, None) if dtype.startswith("key<") else (shape, dtype, None)
            for _, dtype, shape in map(parsed, self.manifest.carry)
        ]
        self._verify(arrays := self._read(wanted))
        return names.nested(self.manifest.paths, arrays)

    def _read(self, wanted: list[tuple[Any, Any, Any]]) -> list[Any]:
        """Takes a shape, dtype and sharding for each array. Without a sharding it gives NumPy."""
        ocp, is_first_version = orbax(), self.manifest.version == 1
        numbers = [[str(number)] for number in range(len(wanted))]
        paths = numbers if is_first_version else names.on_disk(self.manifest.paths)
        options = {
            tuple(path): ocp.RestoreArgs(restore_type=np.ndarray)
            if sharding is None or is_first_version  # Its checksums are of whole arrays.
            else ocp.ArrayRestoreArgs(sharding=sharding, global_shape=shape)
            for path, (shape, _, sharding) in zip(paths, wanted, strict=True)
            if 0 not in shape
        }
        tree = names.nested(list(map(list, options)), options.values())
        try:
            if options:
                handler = self.folder.array_handler(is_shared=False)
                tree = handler.restore(self.path / "carry", args=ocp.args.PyTreeRestore(tree, tree))
            return [
                np.empty(shape, jnp.dtype(dtype))
                if 0 in shape
                else _as_stored(functools.reduce(operator.getitem, path, tree), dtype)
                for path, (shape, dtype, _) in zip(paths, wanted, strict=True)
            ]
        except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax reports a damaged file as one of many types.
            raise Damaged(f"{error!s:.400}") from error

    def _verify(self, arrays: list[Any]) -> None:
        if self.manifest.version == 1:
            found = [zlib.crc32(np.ravel(array).view(np.uint8).data) for array in arrays]
        else:
            found = [summary.checksum for summary in summaries(arrays)]
        if found != self.manifest.checksums:
            raise Damaged("its arrays do not match their checksums")


def manifests(verb: str, folder: Folder) -> dict[int, Manifest]:
    """Those that can be read, by the numbers of their checkpoints and newest first."""
    found = {}
    for number in folder.numbers():
        with contextlib.suppress(Damaged):
            found[number] = Stored(verb, folder, number).manifest
    return found


def damaged_elsewhere(process: int) -> Damaged:
    return Damaged(f"process {process} could not read it")


def newest_whole(
    verb: str, folder: Folder, numbers: list[int], read: Callable[[int], T], remedy: str
) -> T:
    """What `read` gives for the first of those checkpoints that is not damaged."""
    damage: list[Damaged] = []
    for number in numbers:
        try:
            found = read(number)
        except Damaged as error:
            damage.append(error.with_traceback(None))  # It would hold the arrays that were read.
            continue
        for passed, reason in zip(numbers, damage, strict=False):
            _log.warning("Passing over the damaged checkpoint %s: %s", folder / passed, reason)
        return found
    which = f"none of the {len(numbers)} checkpoints in {folder} can be read; the newest gave"
    if len(numbers) == 1:
        which = f"the checkpoint {folder / numbers[0]} is damaged"
    raise CheckpointError(f"{verb}: {which}: {damage[0]}. {remedy}") from damage[0]


def parsed(label: str) -> tuple[str, str, tuple[int, ...]]:
    """A label's path, dtype and shape."""
    if not (match := _LABEL.fullmatch(label)):
        raise ValueError(f"{label!r} is no label of an array")
    return match[1] or "", match[2], tuple(int(n) for n in match[3].split(",") if n)


def target(like: Any) -> jax.ShapeDtypeStruct:
    """All that restoring needs to know of an array, so that the array itself can be freed."""
    if isinstance(like, jax.ShapeDtypeStruct):
        is_abstract = isinstance(getattr(like.sharding, "mesh", None), jax.sharding.AbstractMesh)
        mesh = jax.sharding.get_mesh()
        sharding = like.sharding
        if is_abstract:  # As `jax.eval_shape` gives under a mesh.
            sharding = None if mesh.empty else sharding.update(mesh=mesh)
        kind: Any = like
    else:
        kind = jax.typeof(like)
        sharding = like.sharding if getattr(like, "committed", False) else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _placed(array: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """With the type and placement of `like`, so that the step computes just as it did before."""
    if not isinstance(stored := array, jax.Array):
        if like.sharding is None:
            array = jax.device_put(stored)
        else:
            array = jax.make_array_from_callback(stored.shape, like.sharding, stored.__getitem__)
    if is_key(like):
        return jax.random.wrap_key_data(array, dtype=like.dtype)
    if like.weak_type:
        options = {"new_dtype": like.dtype, "weak_type": True, "sharding": None}
        return jax.lax.convert_element_type_p.bind(array, **options)
    return array
