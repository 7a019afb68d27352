"""Start-up time and memory as the rows grow tenfold, each measured in a new process."""

import itertools
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax

import jaxflow as jf
from benchmarks.workloads import Workload, fetch_step

SIZES = (1_000_000, 10_000_000)
PROCESSES = 5

IMPORT = """if True:
    import time, jax
    times = [time.perf_counter()]
    import jaxflow as jf
    times.append(time.perf_counter())
    jf.data, jf.control
    print(times[1] - times[0], time.perf_counter() - times[1])"""


def imports() -> None:
    """After JAX's own, and with bytecode cached, as pip leaves it."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-E", "-X", f"pycache_prefix={folder}", "-c", IMPORT]
        runs = [subprocess.check_output(command).split() for _ in range(PROCESSES + 1)][1:]
    alone, rest = (statistics.median(map(float, times)) * 1e3 for times in zip(*runs, strict=True))
    print(f"\n`import jaxflow`: {alone:.1f} ms; first use of `data` and `control`: {rest:.0f} ms")


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(action())
    return time.perf_counter() - start, result


def measure(rows: int) -> dict[str, float]:
    workload = Workload("windows of 512", rows, 8, 512, 64)
    series, blank = workload.series(), workload.blank()
    baseline = peak_megabytes()
    build, ds = timed(lambda: workload.dataset(series))
    iterator = iter(ds)
    first, _ = timed(lambda: next(iterator))
    fold, _ = timed(lambda: jf.control.fold(fetch_step, blank, ds, steps=1))
    for batch in itertools.islice(iterator, 5000):
        batch.block_until_ready()
    jax.block_until_ready(jf.control.fold(fetch_step, blank, ds, steps=5000))
    source = series.nbytes / 1e6
    beyond = peak_megabytes() - baseline - source
    return {
        "build, with the copy to the device, s": build,
        "a bare `device_put` of the series, s": timed(lambda: jax.device_put(series))[0],
        "first batch, with its compilation, s": first,
        "compiling `fold`, s": fold,
        "source, MB": source,
        "all windows, if expanded, MB": workload.count * 512 * source / rows,
        "peak memory beyond the source, compiler included, MB": beyond,
        "state, bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(iterator.state)),
    }


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = [pool.map(measure, [rows] * PROCESSES, chunksize=1) for rows in SIZES]
    print("| |", " | ".join(f"{rows:,} rows" for rows in SIZES), "|\n|---|--:|--:|")
    for name in runs[0][0]:
        medians = (statistics.median(run[name] for run in same_size) for same_size in runs)
        cells = (f"{value:.3f}" if name.endswith(", s") else f"{value:,.0f}" for value in medians)
        print(f"| {name} |", " | ".join(cells), "|")
    imports()


if __name__ == "__main__":
    main()
