"""`run`, with its bar and a recorded loss, against a bare `fold`; and the cost of handles."""

import timeit
from functools import partial

import jax
import numpy as np

import jaxflow as jf
from benchmarks.timing import heading, report, seconds, steps_per_round
from benchmarks.workloads import WORKLOADS, Params, by_fold, step_and_loss, train_step

RUN_SECONDS = 2.0
ROUNDS = 15


def by_run(params: Params, ds: jf.data.Dataset, steps: int) -> Params:
    return jf.control.run(step_and_loss, params, ds, until_step=steps).carry


def handles() -> None:
    print("\n| series of 1,000 rows | handle, characters | restoring it, µs |\n|--:|--:|--:|")
    for count in (2, 20_000):
        series = jf.data.from_segments([np.zeros(1000, np.float32)] * count)
        ds = series.split([0.8, 0.2])[0].forecast_windows(96, 24).shuffle(0).repeat().batch(64)
        far = ds.init()._replace(position=jax.numpy.array([count, 0], np.uint32))
        handle = ds.to_string_handle(far)
        best = min(timeit.repeat(partial(ds.from_string_handle, handle), number=200)) / 200
        print(f"| {count:,} | {len(handle)} | {best * 1e6:.0f} |")


def main() -> None:
    heading("tqdm")
    for workload in WORKLOADS:
        params, ds = workload.params(), workload.dataset()
        pair = by_fold(train_step, params, ds), partial(by_run, params, ds)
        steps = steps_per_round(pair[0], RUN_SECONDS)
        pair[1](1)  # compiles
        rounds = [[seconds(each, steps) / steps for each in pair] for _ in range(ROUNDS)]
        report("`run`", "bare `fold`", workload.name, rounds)
    handles()


if __name__ == "__main__":
    main()
