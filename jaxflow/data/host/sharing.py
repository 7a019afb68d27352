"""Shares records out among threads, and finds how many threads pay."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence

from jaxflow.data.host.steps import Step
from jaxflow.data.host.workers import Pool

_CORES = max(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 2)
_MAX_THREADS = max(32, _CORES)
_LEVELS = sorted({1, _CORES, min(4 * _CORES, _MAX_THREADS), _MAX_THREADS})
_CHEAP_SECONDS = 2e-5  # Handing such a record to a thread costs more than it does.
_SLICE_SECONDS, _REMOTE_SLICE_SECONDS = 1e-3, 2e-2


class Sharing:
    """For the steps behind one stage. It learns from each block that it shares out."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._at_least = max(step.threads or 1 for step in steps)
        self._adapts = any(step.threads is None for step in steps)
        is_remote = any(step.is_remote for step in steps)
        self._slice_seconds = _REMOTE_SLICE_SECONDS if is_remote else _SLICE_SECONDS
        self._level, self._latency = 1, math.inf
        self._trial: tuple[int, float] | None = None
        """While another level is tried: the one before, and its seconds for each record."""
        self._blocks, self._next_trial, self._trials = 0, 1, 0
        self.lock = threading.RLock()
        """For callers that must not share out the same records twice at once."""

    def run(
        self, work: Callable[[int, int], int], first: int, end: int, longest: int, pool: Pool
    ) -> int:
        """Calls `work(start, stop)` over `range(first, end)`, until one returns less than `stop`.

        Returns the lowest such result, or `end`. No slice is longer than `longest`.
        """
        size = end - first
        threads = min(max(_LEVELS[self._level] if self._adapts else 1, self._at_least), size)
        if threads > 1:
            longest = min(-(-size // (2 * threads)), longest)
        lock, begun, latencies = threading.Lock(), first, list[float]()

        def worker() -> float:
            nonlocal begun, end
            latency, cpu = self._latency, time.thread_time()
            with pool.outside_jax():
                while True:
                    length = min(int(self._slice_seconds / latency) + 1, longest)
                    with lock:
                        start, begun = begun, begun + length
                    if start >= (stop := min(start + length, end)):
                        return time.thread_time() - cpu
                    began = time.perf_counter()
                    if (reached := work(start, stop)) < stop:
                        with lock:
                            end = min(end, reached)
                    latency = max(time.perf_counter() - began, 1e-9) / (stop - start)
                    latencies.append(latency)

        began = time.perf_counter()
        helpers = [pool.submit(worker) for _ in range(threads - 1)]
        try:
            cpu = worker()
            with pool.outside_jax():
                cpu += sum(x.result() for x in helpers if x and not x.cancel())
        finally:
            begun = first + size
        if latencies:
            self._latency = sorted(latencies)[(len(latencies) - 1) // 2]
            self._learn(size, time.perf_counter() - began, cpu)
        pool.latency = self._latency if threads > 1 or self._adapts or self._at_least > 1 else 0
        return end

    def _learn(self, size: int, seconds: float, cpu: float) -> None:
        """Only trying tells whether a function holds the GIL, so the next levels are tried."""
        cost, busy, level = seconds / size, cpu / seconds, self._level
        self._blocks += 1
        if self._trial is not None:
            (before, its_cost), self._trial = self._trial, None
            if cost > its_cost * (0.9 if level > before else 1):
                self._level, self._next_trial = before, self._blocks + min(2**self._trials, 64)
        elif self._latency < _CHEAP_SECONDS:
            self._level = 0
        elif busy < 0.3:  # It mostly waits.
            self._level = min(level + 1, len(_LEVELS) - 1)
        elif size >= 8 and self._blocks >= self._next_trial:
            more = [level + 1] * (level + 1 < len(_LEVELS) and busy < 0.75 * _CORES)
            fewer = [level - 1] * (level > 1 or (level == 1 and busy < 1.3))
            if choices := more + fewer:
                self._trials += 1
                self._trial, self._level = (level, cost), choices[self._trials % len(choices)]
