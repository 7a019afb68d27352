"""Data on the host: a 4 GB token file, reading beside computing, and loading a CSV file."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import grain
import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from benchmarks.timing import compare_in_turns, drain, heading, medians

TOKENS, WINDOW, BATCH = 2_000_000_000, 1024, 64

MEMORY = f"""if True:
    import itertools, re, sys, numpy as np, jaxflow as jf
    windows = jf.data.from_npy(np.memmap(sys.argv[1], np.uint16, "r")).sliding_window({WINDOW})
    peak = 0
    for batch in itertools.islice(windows.shuffle(0).repeat().batch({BATCH}), 5000):
        peak = max(peak, int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]))
    print(peak // 1000)"""


def token_file(path: Path, size: int) -> np.memmap:
    piece = np.random.default_rng(0).integers(0, 50_000, size // 100, np.uint16)
    with path.open("wb") as file:
        for _ in range(100):
            piece.tofile(file)
    tokens = np.memmap(path, np.uint16, "r")
    tokens[::2048].max()  # warms the page cache
    return tokens


def by_hand(tokens: np.ndarray) -> Iterator[jax.Array]:
    windows, rng = (
        np.lib.stride_tricks.sliding_window_view(tokens, WINDOW),
        np.random.default_rng(0),
    )
    while True:
        yield jax.device_put(windows[rng.integers(0, len(windows), BATCH)])


def by_grain(tokens: np.ndarray, threads: int) -> Any:
    windows = grain.MapDataset.source(np.lib.stride_tricks.sliding_window_view(tokens, WINDOW))
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
    return drain(windows.shuffle(0).repeat().batch(BATCH).to_iter_dataset(options))


def measure_tokens(folder: Path) -> None:
    tokens = token_file(folder / "large", TOKENS)
    ours = drain(jf.data.from_npy(tokens).sliding_window(WINDOW).shuffle(0).repeat().batch(BATCH))
    plain = np.asarray(tokens)
    compare_in_turns("Python loop", "NumPy", "4 GB", lambda: drain(by_hand(plain)), ours, 7)
    for threads in 0, 1, 4, 16:
        peer = partial(by_grain, plain, threads)
        compare_in_turns("Python loop", f"Grain, {threads} threads", "4 GB", peer, ours, 2)
    if sys.platform == "linux":
        token_file(folder / "small", TOKENS // 10)
        for name in "small", "large":
            peak = subprocess.check_output([sys.executable, "-c", MEMORY, folder / name], text=True)
            print(f"\nPeak anonymous memory on the {name} file: {peak.strip()} MB")


class Slow:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> np.ndarray:
        time.sleep(self.seconds)
        return np.full(256, index, np.float32)


READINGS = {
    "`from_source`": jf.data.from_source,
    "`from_source`, `filter`": lambda x: jf.data.from_source(x).filter(lambda x: x[0] >= 0),
    "`from_iterable`": lambda x: jf.data.from_iterable(lambda: map(x.__getitem__, range(len(x)))),
    "`filter`, `host_map`": lambda x: (
        jf.data.range(len(x)).filter(jnp.isreal).host_map(x.__getitem__, threads=1)
    ),
}


def measure_overlap(name: str, depth: int, steps: int) -> None:
    def step(h: jax.Array, x: jax.Array) -> Any:
        return jax.lax.fori_loop(0, depth, lambda _, h: jnp.tanh(h @ h + x), h), None

    def train(ds: jf.data.Dataset) -> Any:
        return jf.control.run(step, jnp.eye(256), ds, until_step=steps, progress=False).carry

    in_memory = jf.data.from_arrays(np.ones((steps, 256), np.float32))
    train(in_memory)
    each = medians({"alone": partial(train, in_memory)}, 3)["alone"] / steps
    on_host = READINGS[name](source := Slow(each))
    # Sleeping overshoots, and converting a row takes time: make the whole read as long as a step.

    def read() -> None:
        drain(on_host)(steps)

    read()
    source.seconds -= medians({"read": read}, 3)["read"] / steps - each
    train(on_host)
    times = medians(
        {"step": partial(train, in_memory), "read": read, "both": partial(train, on_host)}, 3
    )
    each_alone = ", ".join(
        f"{name} {seconds / steps * 1e3:.2f} ms" for name, seconds in times.items()
    )
    ratio = times["both"] / max(times["step"], times["read"])
    print(f"\n{name}: {each_alone}: {ratio:.2f} x the slower")


def measure_csv(path: Path) -> None:
    numbers = ", ".join(f"round(random() * 100, 3) AS x{n}" for n in range(6))
    rows = f"SELECT TIMESTAMP '2020-01-01' + INTERVAL (n) MINUTE AS time, n, {numbers}"
    duckdb.sql(f"{rows} FROM range(1000000) t(n)").write_csv(str(path))
    times = medians(
        {
            "DuckDB": lambda: duckdb.connect().read_csv(str(path)).fetchnumpy(),
            "from_csv": partial(jf.data.from_csv, path),
            "from_csv with time=": partial(jf.data.from_csv, path, time="time"),
        }
    )
    print()
    for name, seconds in times.items():
        print(f"{name}: {seconds * 1e3:.0f} ms, {seconds / times['DuckDB']:.2f} x DuckDB's")


def main() -> None:
    heading("grain", "duckdb")
    with tempfile.TemporaryDirectory() as folder:
        measure_tokens(Path(folder))
        for name in READINGS:
            measure_overlap(name, depth=3, steps=1000)
            measure_overlap(name, depth=40, steps=100)
        measure_csv(Path(folder, "rows.csv"))


if __name__ == "__main__":
    main()
