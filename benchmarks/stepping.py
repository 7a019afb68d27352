"""Times short jobs, in which compiling and each call's fixed cost count, and large batches."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf
from benchmarks import timing

HORIZON = 8
OPTIMIZER = optax.adam(1e-3)


class Job(NamedTuple):
    """An MLP that forecasts from shuffled windows."""

    name: str
    rows: int
    columns: int
    context: int
    batch: int
    hidden: int
    steps: int

    def series(self) -> np.ndarray:
        return np.random.default_rng(0).random((self.rows, self.columns), np.float32)

    def carry(self) -> Any:
        sizes = self.context * self.columns, self.hidden, HORIZON * self.columns
        random = np.random.default_rng(1)
        params = [
            jnp.asarray(random.normal(0, 0.05, shape), "f4") for shape in itertools.pairwise(sizes)
        ]
        return params, OPTIMIZER.init(params)


JOBS = [
    Job("small", 5_000, 1, 24, 32, 16, 100),
    Job("medium", 50_000, 4, 48, 64, 64, 300),
    Job("large", 1_000_000, 8, 96, 256, 128, 1000),
]


def step(carry: Any, batch: Any) -> Any:
    (params, moments), (past, future) = carry, batch

    def loss(params: Any) -> jax.Array:
        hidden = jnp.tanh(past.reshape(len(past), -1) @ params[0])
        return jnp.mean((hidden @ params[1] - future.reshape(len(future), -1)) ** 2)

    updates, moments = OPTIMIZER.update(jax.grad(loss)(params), moments)
    return optax.apply_updates(params, updates), moments


def by_fold(job: Job) -> Callable[[Any, int], Any]:
    """A function that trains a carry on the rows before an origin."""
    source, jitted = jf.data.from_arrays(job.series()), jax.jit(step)

    def train(carry: Any, origin: int) -> Any:
        past = source.split([origin, job.rows - origin])[0]
        ds = past.forecast_windows(job.context, HORIZON).shuffle(origin).repeat().batch(job.batch)
        return jf.control.fold(jitted, carry, ds, steps=job.steps)[0]

    return train


def by_scan(job: Job) -> Callable[[Any, int], Any]:
    series = jnp.asarray(job.series())

    @jax.jit
    def scan(carry: Any, series: jax.Array, starts: jax.Array) -> Any:
        def window(start: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(series, start, job.context + HORIZON)

        def body(carry: Any, starts: jax.Array) -> Any:
            windows = jax.vmap(window)(starts)
            return step(carry, (windows[:, : job.context], windows[:, job.context :])), None

        return jax.lax.scan(body, carry, starts)[0]

    def train(carry: Any, origin: int) -> Any:
        count, wanted = origin - job.context - HORIZON + 1, job.steps * job.batch
        random = np.random.default_rng(origin)
        epochs = [random.permutation(count) for _ in range(-(-wanted // count))]
        starts = np.concatenate(epochs)[:wanted].astype(np.int32)
        return scan(carry, series, starts.reshape(job.steps, job.batch))

    return train


def seconds(call: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    jax.block_until_ready(call(*arguments))
    return time.perf_counter() - began


def first_and_later_folds(job: Job) -> None:
    carry, origins = job.carry(), itertools.count(job.rows // 2, 37)
    firsts, laters = [], []
    for _ in range(5):
        first, later = [], []
        for make in (by_scan, by_fold):
            jax.clear_caches()
            train = make(job)
            first.append(seconds(train, carry, next(origins)))
            later.append(statistics.median(seconds(train, carry, next(origins)) for _ in range(3)))
        firsts.append(first)
        laters.append(later)
    timing.report("a new pipeline and model", "lax.scan", job.name, firsts)
    timing.report("a later fold of a backtest", "lax.scan", job.name, laters)


def large_batches(name: str, values: np.ndarray, window: int, batch: int, folder: Path) -> None:
    """A `window` of 1 stands for plain rows."""
    add = jax.jit(lambda total, batch: total + batch.sum(dtype=jnp.float32))
    np.save(path := folder / f"{name}.npy", values)

    def by_hand(array: np.ndarray) -> Iterator[np.ndarray]:
        if window > 1:
            array = np.moveaxis(np.lib.stride_tricks.sliding_window_view(array, window, 0), -1, 1)
        random, whole = np.random.default_rng(0), len(array) // batch * batch
        while True:
            yield from (array[x] for x in random.permutation(len(array))[:whole].reshape(-1, batch))

    def feeding(start: Callable[[], Any]) -> timing.Contender:
        def take(steps: int) -> jax.Array:
            total = jnp.float32(0)
            for each in itertools.islice(start(), steps):
                total = add(total, each)
            return total

        return take

    sources = {
        "memory": (values, jf.data.from_arrays(values)),
        ".npy": (np.load(path, mmap_mode="r"), jf.data.from_npy(path)),
    }
    for place, (array, source) in sources.items():
        ds = (source.sliding_window(window) if window > 1 else source).shuffle(0).repeat()
        ds = ds.batch(batch)
        workload = f"{name}, {values[:window].nbytes * batch / 1e6:.1f} MB"
        theirs, ours = feeding(lambda array=array: by_hand(array)), feeding(ds.iterate)
        timing.compare(f"a jitted step, from {place}", "NumPy", workload, theirs, ours)


def predictions(rows: int, width: int, hidden: int) -> None:
    random = np.random.default_rng(0)
    values = random.random((rows, width), np.float32)
    weights = [jnp.asarray(random.random(x, np.float32)) for x in ((width, hidden), (hidden, 10))]
    model, ds = (
        jax.jit(lambda x: jnp.tanh(x @ weights[0]) @ weights[1]),
        jf.data.from_arrays(values),
    )

    def by_hand() -> np.ndarray:
        return np.concatenate([model(values[n : n + 256]) for n in range(0, rows, 256)])

    calls = {"theirs": by_hand, "ours": lambda: jf.control.predict(model, ds)}
    np.testing.assert_allclose(calls["ours"](), by_hand(), rtol=1e-4)
    workload = f"{rows:,} rows of {width}"
    timing.report("predict", "a jitted function", workload, [timing.medians(calls).values()])


def main() -> None:
    timing.heading("optax")
    for job in JOBS:
        first_and_later_folds(job)
    predictions(5000, 16, 32)
    predictions(5000, 64, 128)
    predictions(5000, 256, 256)
    predictions(10**6, 64, 128)
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        large_batches("windows", random.random((200_000, 32), np.float32), 144, 128, folder)
        large_batches("rows", random.random((20_000, 1024), np.float32), 1, 256, folder)
        large_batches("images", random.integers(0, 255, (1500, 224, 224, 3), "u1"), 1, 64, folder)


if __name__ == "__main__":
    main()
