"""Shares records out among threads, and finds how many threads pay."""

import collections
import math
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxflow.data.host.steps import Step
from jaxflow.data.host.workers import Pool

_CORES = max(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 2)
_MAX_THREADS = max(32, _CORES)
_LEVELS = sorted({1, _CORES, min(4 * _CORES, _MAX_THREADS), _MAX_THREADS})
_CHEAP_SECONDS = 2e-5  # Handing such a record to a thread costs more than it does.
_SLICE_SECONDS, _REMOTE_SLICE_SECONDS = 1e-3, 2e-2
_RECENT = 4


class _Block(NamedTuple):
    cost: float
    """The seconds for each record."""
    busy: float
    """How many cores were at work."""


class _Slices:
    """Deals a range out to threads, in order."""

    def __init__(self, start: int, end: int) -> None:
        self.end, self._start, self._lock = end, start, threading.Lock()

    def take(self, length: int) -> range:
        """It is empty once none is left."""
        with self._lock:
            start, self._start = self._start, self._start + length
            return range(start, min(start + length, self.end))

    def end_at(self, end: int) -> None:
        with self._lock:
            self.end = min(self.end, end)

    def close(self) -> None:
        with self._lock:
            self._start = self.end


class Sharing:
    """For the steps behind one stage. It learns from each block that it shares out."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._at_least = max(step.threads or 1 for step in steps)
        self._adapts = any(step.threads is None for step in steps)
        is_remote = any(step.is_remote for step in steps)
        self._slice_seconds = _REMOTE_SLICE_SECONDS if is_remote else _SLICE_SECONDS
        self._level, self._latency = 1, math.inf
        self._recent = collections.deque[_Block](maxlen=_RECENT)
        """Blocks at this level. Other work on the machine slows some, so the best counts."""
        self._trial: tuple[int, collections.deque[_Block]] | None = None
        """While another level is tried: the one before, and its blocks."""
        self._blocks, self._next_trial, self._trials = 0, 1, 0
        self.lock = threading.RLock()
        """For callers that must not share out the same records twice at once."""

    def run(
        self, work: Callable[[int, int], int], first: int, end: int, longest: int, pool: Pool
    ) -> int:
        """Calls `work(start, stop)` over `range(first, end)`, until one returns less than `stop`.

        Returns the lowest such result, or `end`. No slice is longer than `longest`.
        """
        size, slices, latencies = end - first, _Slices(first, end), list[float]()
        threads = min(max(_LEVELS[self._level] if self._adapts else 1, self._at_least), size)
        if threads > 1:
            longest = min(-(-size // (2 * threads)), longest)

        def worker() -> float:
            """Gives the processor time that it took."""
            latency, cpu = self._latency, time.thread_time()
            with pool.outside_jax():
                while part := slices.take(min(int(self._slice_seconds / latency) + 1, longest)):
                    began = time.perf_counter()
                    if (reached := work(part.start, part.stop)) < part.stop:
                        slices.end_at(reached)
                    latency = max(time.perf_counter() - began, 1e-9) / len(part)
                    latencies.append(latency)
            return time.thread_time() - cpu

        began = time.perf_counter()
        helpers = [pool.submit(worker) for _ in range(threads - 1)]
        try:
            cpu = worker()
            with pool.outside_jax():
                cpu += sum(x.result() for x in helpers if x and not x.cancel())
        finally:
            slices.close()
        if latencies:
            self._latency = sorted(latencies)[(len(latencies) - 1) // 2]
            self._learn(size, time.perf_counter() - began, cpu)
        pool.latency = self._latency if self._adapts or self._at_least > 1 else 0
        return slices.end

    def _learn(self, size: int, seconds: float, cpu: float) -> None:
        """Only trying tells whether a function holds the GIL, so the next levels are tried."""
        self._blocks += 1
        self._recent.append(_Block(seconds / size, cpu / seconds))
        level, best = self._level, min(self._recent)
        if self._trial is not None:
            (before, its_blocks), self._trial = self._trial, None
            costs = [block.cost for block in its_blocks]
            # More threads must clearly pay, since they take cores from the training step.
            if best.cost > (0.9 * min(costs) if level > before else statistics.median(costs)):
                self._level, self._recent = before, its_blocks
                self._next_trial = self._blocks + min(2**self._trials, 64)
        elif self._latency < _CHEAP_SECONDS:
            self._move_to(0)
        elif all(block.busy < 0.3 for block in self._recent):  # It mostly waits.
            self._move_to(min(level + 1, len(_LEVELS) - 1))
        elif size >= 8 and self._blocks >= self._next_trial:
            choices = []
            if level + 1 < len(_LEVELS) and best.busy < 0.75 * _CORES:
                choices.append(level + 1)
            if level > 1 or (level == 1 and best.busy < 1.3):
                choices.append(level - 1)
            if choices:
                self._trials += 1
                self._trial = level, self._recent
                self._move_to(choices[self._trials % len(choices)])

    def _move_to(self, level: int) -> None:
        if level != self._level:
            self._level, self._recent = level, collections.deque(maxlen=_RECENT)
