"""The loader, which owns all that reading host data takes: threads, read-ahead and the cache."""

import math
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.metadata import Node
from jaxflow.data.host.cache import Cache
from jaxflow.data.host.nodes import steps_of
from jaxflow.data.host.steps import Step
from jaxflow.data.host.workers import Pool
from jaxflow.errors import ReadError

T = TypeVar("T")

_BLOCK_SECONDS = 0.03
_WAVES = 8  # Threads idle at the end of a block, so each should get several records.
_MAX_GROWTH = 8


class Loader:
    """For one reading: a loop, a call of `next`, or a callback.

    Its threads end when it is closed. Its cache goes on to the pipeline's next loader, so that
    continuing from a state reads nothing twice.
    """

    def __init__(self, cache: Cache, reads_ahead: bool = False) -> None:
        self.cache, self.reads_ahead, self.pool = cache, reads_ahead, Pool()
        self.name = object()
        """Stands for it, without keeping it alive."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.close()

    def ahead(self, items: Iterator[T]) -> Iterator[T]:
        """The same items. Each is made on a thread while the one before is used."""
        coming = self.pool.submit(next, items, None)
        while coming and (item := coming.result()) is not None:
            coming = self.pool.submit(next, items, None)
            yield item


class Pace:
    """The length of the next block: long enough to be cheap, and short enough to come soon."""

    def __init__(self, limit: int, fixed: int | None = None) -> None:
        self.limit, self.is_fixed = limit, fixed is not None
        self.length = min(fixed or 1, limit)

    def update(self, loader: Loader, count: int, seconds: float, nbytes: int = 0) -> None:
        """After reading `count` elements took that long, and that many bytes."""
        if not self.is_fixed:
            target = max(_BLOCK_SECONDS, _WAVES * loader.pool.latency)
            share = max(seconds / target, nbytes / (2 * BLOCK_BYTES), 1 / _MAX_GROWTH)
            # Powers of two keep it steady, and tend to be multiples of the number of threads.
            self.length = min(2 ** max(round(math.log2(max(count, 1) / share)), 0), self.limit)


def cache_of(pipeline: Node) -> Cache:
    """It is kept with the last step, which a dataset keeps through `jit` and further verbs."""
    steps = steps_of(pipeline)
    return steps[0].cache if steps else Cache()


def begin_reading(steps: Sequence[Step], is_at_start: bool) -> None:
    """What has failed is tried again, and a pass from the start reads everything anew.

    Any step may have a cache in use: host data that a later `host_map` gets back from the device is
    read as a pipeline of its own.
    """
    for step in dict.fromkeys(steps):
        step.cache.drop_failures()
        if is_at_start:
            step.cache.begin_pass()
            step.begin_pass()


def recorded_error(pipeline: Node, fault: int) -> ReadError | None:
    """The error that a fault stands for, if this pipeline has met it."""
    errors = (step.cache.error_for(fault) for step in steps_of(pipeline))
    return next(filter(None, errors), None)


def prepare_for_callbacks(pipeline: Node) -> None:
    for step in steps_of(pipeline):
        step.prepare_for_callbacks()
