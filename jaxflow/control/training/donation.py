"""Lets the step overwrite the carry in place, and copies only what someone else still holds."""

import collections
import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxflow._elementwise import without_key_type
from jaxflow._jaxprs import equations_in
from jaxflow._tracing import is_debugging
from jaxflow.control._stepping import TracedStep
from jaxflow.control.training.parts import Parts
from jaxflow.data.core.placing import copied
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import is_large

_SMALL_BYTES = 2**24  # Copying this for each chunk costs little, and outlives a chunk that fails.
_CALLBACKS = {"debug_callback", "io_callback", "pure_callback"}

_copied_in_parallel = jax.jit(lambda arrays: arrays)  # Twice as quick as `copied`, once compiled.


class Donation:
    def __init__(self, step: TracedStep, parts: Parts, is_given: bool) -> None:
        """The carry `is_given` if its caller has said `donate`."""
        # A callback in the step may raise, and the work before that chunk must then survive.
        is_bulky = Spec.of(parts.arrays).nbytes > _SMALL_BYTES
        is_worthwhile = is_bulky and not _calls_back(step.closure.program.jaxpr)
        self.is_on = (is_given or is_worthwhile) and not is_debugging()
        """Whether a chunk overwrites the carry that the last one left."""
        self.between_blocks = self.is_on or (is_large(parts.arrays) and not is_debugging())
        """Whether each block overwrites its carry, which otherwise begins a chunk as a copy."""
        self.is_given, self._held = is_given, set[int]()

    def keep(self, parts: Parts) -> None:
        """These arrays must stay valid."""
        self._held = set(range(len(parts.arrays)))

    def keep_for_save(self, parts: Parts) -> None:
        """A CPU's arrays are written from where they lie. XLA would copy them, but more slowly."""
        if parts.arrays and _platform(parts) == "cpu":
            self.keep(parts)

    def take(self, parts: Parts, others: Any) -> None:
        """The caller's carry. An array that it has twice, or that `others` use, is copied."""
        if self.is_on and self.is_given:
            self._held = _shared(parts.arrays, others)
        else:
            self.keep(parts)

    def release(self, parts: Parts) -> None:
        """Frees what the caller gave up, before a checkpoint takes its place."""
        for number, array in enumerate(parts.arrays):
            if number not in self._held:
                array.delete()

    def take_restored(self) -> None:
        """Nobody else has the arrays of a checkpoint."""
        self._held = set()

    @contextlib.contextmanager
    def showing_carry(self, parts: Parts) -> Iterator[None]:
        """For users' code, which may keep an array or a view of it. Its references tell."""
        if not self.is_on or self.is_given:
            yield
            return
        known = _live(parts)
        before = _references(known)
        yield
        now = _live(parts) | known
        known.clear()  # So each array is counted just as it was before.
        kept = {_kind(now[key]) for key, n in _references(now).items() if n > before.get(key, 0)}
        self._held |= {n for n, array in enumerate(parts.arrays) if _kind(array) in kept}

    def for_chunk(self, parts: Parts) -> list[jax.Array]:
        """The arrays that a chunk starts from. Call `owned` first."""
        return copied(parts.arrays) if self.between_blocks and not self.is_on else parts.arrays

    def owned(self, parts: Parts) -> Parts:
        """The carry in arrays that may be overwritten."""
        held, self._held = sorted(self._held), set()
        if not (self.is_on and held):
            return parts
        copies = dict(zip(held, _copied_in_parallel([parts.arrays[n] for n in held]), strict=True))
        arrays = [copies.get(n, array) for n, array in enumerate(parts.arrays)]
        return dataclasses.replace(parts, arrays=arrays)


def _calls_back(jaxpr: Any) -> bool:
    return any(each.primitive.name in _CALLBACKS for each in equations_in(jaxpr))


def _shared(arrays: list[jax.Array], others: Any) -> set[int]:
    seen = {_address(leaf) for leaf in jax.tree.leaves(others) if isinstance(leaf, jax.Array)}
    addresses = list(map(_address, arrays))
    counts = collections.Counter([*seen, *addresses])
    return {number for number, address in enumerate(addresses) if counts[address] > 1}


def _address(array: jax.Array) -> int:
    return without_key_type(array).addressable_data(0).unsafe_buffer_pointer()


def _platform(parts: Parts) -> str:
    return next(iter(parts.arrays[0].devices())).platform


def _live(parts: Parts) -> dict[int, Any]:
    return {id(array): array for array in (*jax.live_arrays(_platform(parts)), *parts.arrays)}


def _references(arrays: dict[int, Any]) -> dict[int, int]:
    return {key: sys.getrefcount(array) for key, array in arrays.items()}


def _kind(array: Any) -> int:
    """The same for arrays that share memory: the bytes on each device."""
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
