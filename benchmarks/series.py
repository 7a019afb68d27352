"""A panel of many series: loading it beside Polars, and its windows beside those of one series."""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import polars

import jaxflow as jf
from benchmarks.timing import medians

CONTEXT, HORIZON, BATCH, STEPS = 56, 14, 256, 2000
OPTIONS: Any = {"time": "day", "group": "shop"}


def write_panel(count: int, folder: Path) -> None:
    """Daily series of 1,000 rows on average, which all end on one day."""
    random = np.random.default_rng(0)
    lengths = random.integers(10, 1991, count)
    series = np.repeat(np.arange(count), lengths)
    days = np.arange(len(series)) - np.repeat(np.cumsum(lengths), lengths)
    frame = polars.DataFrame(
        {
            "shop": polars.Series([f"shop_{n:05}" for n in random.permutation(count)])[series],
            "day": np.datetime64("2025-01-01") + days.astype("m8[D]"),
            "sold": random.gamma(2, 20, len(series)).round(2),
            "price": random.random(len(series)).round(2),
        }
    )
    frame.sort("shop", "day").write_csv(folder / "sorted.csv")
    frame.sort("day", maintain_order=True).write_csv(folder / "by date.csv")
    frame[random.permutation(len(frame))].write_csv(folder / "shuffled.csv")
    frame.sort("day", maintain_order=True).write_parquet(folder / "by date.parquet")


def by_polars(path: Path) -> Any:
    is_csv = path.suffix == ".csv"
    frame = polars.read_csv(path, try_parse_dates=True) if is_csv else polars.read_parquet(path)
    return frame.sort("shop", "day")


def by_jaxflow(path: Path) -> jf.data.Dataset:
    return (jf.data.from_csv if path.suffix == ".csv" else jf.data.from_parquet)(path, **OPTIONS)


def measured(call: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """Seconds, and the gigabytes by which the process's peak memory grew."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    jax.block_until_ready(call(*arguments))
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


def in_new_process(call: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, call, *arguments).result()


def scaled(element: Any) -> Any:
    (past, future), (mean, std) = element
    return jnp.where(past.mask, (past.value - mean) / std, 0), (future - mean) / std


def folded(ds: jf.data.Dataset) -> Any:
    """Every entry of every batch is read."""
    zeros = jax.tree.map(jnp.zeros_like, ds.element_spec)
    return jf.control.fold(add, zeros, ds, steps=STEPS)[0]


add = jax.jit(partial(jax.tree.map, jnp.add))


def verbs(path: Path) -> None:
    ds, frame = by_jaxflow(path), by_polars(path)
    train = ds.split(at="2024-12-01")[0].map(lambda row: row["sold"])
    stats = train.series_stats()
    windows = train.forecast_windows(CONTEXT, HORIZON, min_context=7)
    pairs = windows.with_series((stats.mean, stats.std)).map(scaled)
    one = jf.data.from_arrays(train.to_arrays()).forecast_windows(CONTEXT, HORIZON)
    orders = {
        "one": one.shuffle(0).repeat(),
        "shuffle": pairs.shuffle(0).repeat(),
        "sample": pairs.sample(0, per_series=True),
    }
    calls = {name: partial(folded, each.batch(BATCH)) for name, each in orders.items()}
    jax.block_until_ready([call() for call in calls.values()])
    times = medians(calls)
    for name in "shuffle", "sample":
        each = (f"{times[x] / STEPS * 1e6:.1f} µs" for x in ("one", name))
        print(f"| windows, by {name} | {' | '.join(each)} | {times[name] / times['one']:.2f} | |")
    sold, is_early = polars.col("sold"), polars.col("day") < polars.date(2024, 12, 1)
    moments = [getattr(sold, x)().alias(x) for x in stats._fields]
    calls = {
        "theirs": lambda: frame.filter(is_early).group_by("shop").agg(moments),
        "ours": lambda: ds.split(at="2024-12-01")[0].map(lambda row: row["sold"]).series_stats(),
    }
    theirs, ours = medians(calls, 3).values()
    print(f"| split and statistics | {theirs:.2f} s | {ours:.2f} s | {ours / theirs:.2f} | |")


def main(counts: list[int]) -> None:
    print(f"jax {jax.__version__}, polars {polars.__version__}; {jax.devices()[0].device_kind}")
    for count in counts:
        print(f"\n| {count:,} series | peer | jaxflow | jaxflow / peer | peak memory, GB |")
        print("|---|--:|--:|--:|--:|")
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write_panel, count, Path(folder))
            for path in sorted(Path(folder).iterdir()):
                theirs, ours = (in_new_process(load, path) for load in (by_polars, by_jaxflow))
                times = f"{theirs[0]:.2f} s | {ours[0]:.2f} s | {ours[0] / theirs[0]:.2f}"
                print(f"| {path.name} | {times} | {theirs[1]:.2f}; {ours[1]:.2f} |", flush=True)
            in_new_process(verbs, Path(folder, "by date.parquet"))


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [3_000, 30_000])
