"""Against NumPy indexing, and against a hand-written scan that is given its indices."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.timing import Contender, compare, drain, heading
from benchmarks.workloads import WORKLOADS, Params, Workload, by_fold, train_step


def numpy_batches(workload: Workload) -> Iterator[jax.Array]:
    items = workload.series()
    if workload.window:  # Each window is contiguous in this view, so indexing it is a memcpy.
        items = np.lib.stride_tricks.sliding_window_view(items, workload.window, 0).swapaxes(1, 2)
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(workload.count)
        for start in range(0, workload.count - workload.batch + 1, workload.batch):
            yield jax.device_put(items[order[start : start + workload.batch]])


def scan_with_free_indices(workload: Workload, series: jax.Array) -> Contender:
    params = workload.params()

    @functools.cache
    def indices(steps: int) -> jax.Array:
        return jax.random.randint(jax.random.key(0), (steps, workload.batch), 0, workload.count)

    @jax.jit
    def train(params: Params, series: jax.Array, indices: jax.Array) -> Params:
        def body(params: Params, starts: jax.Array) -> tuple[Params, None]:
            return train_step(params, workload.read(series, starts)), None

        return jax.lax.scan(body, params, indices)[0]

    return lambda steps: train(params, series, indices(steps))


def main() -> None:
    heading("numpy")
    for workload in WORKLOADS:
        ds = workload.dataset()
        peer = drain(numpy_batches(workload))
        compare("Python loop", "NumPy + device_put", workload.name, peer, drain(ds))
        series = max(jax.tree.leaves(ds), key=np.size)  # the same buffer for both
        peer = scan_with_free_indices(workload, series)
        ours = by_fold(train_step, workload.params(), ds)
        compare("training", "scan, indices free", workload.name, peer, ours)


if __name__ == "__main__":
    main()
