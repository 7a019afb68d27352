"""The processes that run one job together, which agree through JAX's own collectives."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


class ProcessGroup:
    """All processes if the job's arrays span them, and otherwise this one alone."""

    def __init__(self, arrays: Any) -> None:
        devices: set[Any] = set()
        for leaf in jax.tree.leaves(arrays):
            sharding = leaf.sharding if isinstance(leaf, jax.Array) else leaf
            if isinstance(sharding, jax.sharding.Sharding) and not sharding.is_fully_addressable:
                devices |= sharding.device_set
        members = {device.process_index for device in devices}
        self.is_shared = bool(members)
        if members and len(members) < jax.process_count():
            raise ValueError(
                f"run: the mesh covers {len(members)} of the {jax.process_count()} processes. "
                "Use a mesh over all of them, or fold."
            )
        self.leads = not members or jax.process_index() == 0
        """Whether this process locks the folder of checkpoints, and shows the bar."""

    def poll(self, *numbers: int) -> list[list[int]]:
        """For each number given, what every member gave. Waits for all of them."""
        if not self.is_shared:
            return [[number] for number in numbers]
        words = np.array([divmod(number, 2**32) for number in numbers], np.uint32)
        high, low = multihost_utils.process_allgather(words).astype(np.uint64).T
        return (high << np.uint64(32) | low).tolist()

    def require_all(self, action: Callable[[], T], error: Callable[[int], BaseException]) -> T:
        """Every member returns, or every member raises: its own error, or one for a process."""
        failed = True
        try:
            result, failed = action(), False
        finally:
            (failures,) = self.poll(failed)
        if any(failures):
            raise error(failures.index(1))
        return result
