"""Against Grain, reading without threads as its docs advise for data in memory."""

import grain
import numpy as np

from benchmarks.timing import compare, drain, heading
from benchmarks.workloads import WORKLOADS, Workload


def batches(workload: Workload) -> grain.IterDataset:
    series = workload.series()

    def read(start: int) -> np.ndarray:
        return series[start : start + workload.window] if workload.window else series[start]

    ds = grain.MapDataset.range(workload.count).shuffle(0).repeat().map(read).batch(workload.batch)
    return ds.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def main() -> None:
    heading("grain")
    for workload in WORKLOADS:
        peer, ours = drain(batches(workload)), drain(workload.dataset())
        compare("Python loop", "Grain", workload.name, peer, ours)


if __name__ == "__main__":
    main()
