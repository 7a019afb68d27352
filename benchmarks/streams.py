"""`filter` against tf.data and Grain, as whole passes; and how it scales."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

import jaxflow as jf
from benchmarks.timing import compiled, medians

ROWS, WIDTH, BATCH = 1_000_000, 32, 256
SAMPLE = 50_000  # Per-element peers read this many rows, and their time is scaled up.
PASSES = 10  # Vectorised tf.data reads them this often, which spreads the cost of starting it.
NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def exhaust(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def summed(ds: jf.data.Dataset) -> Any:
    """Every entry of every element is read."""
    zeros = jax.tree.map(jnp.zeros_like, ds.element_spec)
    return jf.control.fold(partial(jax.tree.map, jnp.add), zeros, ds)[0]


def filtered(rows: Any, share: float) -> jf.data.Dataset:
    return jf.data.from_arrays(rows).filter(lambda row: row[0] < share).batch(BATCH, True)


def vectorised(rows: tf.Tensor, share: float, size: int) -> tf.data.Dataset:
    def kept(start: tf.Tensor) -> tf.Tensor:
        block = rows[start : start + size]
        return tf.boolean_mask(block, block[:, 0] < share)

    blocks = tf.data.Dataset.range(0, ROWS, size).repeat(PASSES)
    blocks = blocks.map(kept, num_parallel_calls=tf.data.AUTOTUNE)
    return blocks.rebatch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def in_graph(ds: tf.data.Dataset) -> Callable[[], Any]:
    """The counterpart of `fold`: no batch passes through Python."""
    return tf.function(lambda: ds.reduce(tf.zeros((BATCH, WIDTH)), tf.add))


def show(task: str, times: dict[str, float]) -> None:
    for name, seconds in times.items():
        ratio = seconds / times["jaxflow"]
        print(f"| {task} | {name} | {seconds * 1e3:,.1f} | {ratio:,.1f} |", flush=True)


def measure_filter(rows: np.ndarray, share: float) -> None:
    ds, tensor = filtered(rows, share), tf.constant(rows)
    by_element = tf.data.Dataset.from_tensor_slices(rows[:SAMPLE]).filter(lambda x: x[0] < share)
    by_grain = grain.MapDataset.source(rows[:SAMPLE]).filter(lambda row: row[0] < share)
    calls = {
        "jaxflow": partial(compiled(summed, ds)[0], ds),
        "tf.data, per element": in_graph(by_element.batch(BATCH, drop_remainder=True)),
        "Grain, per element": partial(exhaust, by_grain.to_iter_dataset(NO_THREADS).batch(BATCH)),
    }
    for size in 4096, 16_384, 65_536:
        calls[f"tf.data, slices of {size:,}"] = in_graph(vectorised(tensor, share, size))
    for call in calls.values():
        call()
    times = medians(calls, 7)
    for name in times:
        times[name] *= ROWS / SAMPLE if "element" in name else 1 / PASSES if "slices" in name else 1
    show(f"filter {share:.0%}", times)


def measure_scaling(name: str, build: Callable[[int], jf.data.Dataset], size: int) -> None:
    for count in size, 10 * size:
        ds = build(count)
        jax.clear_caches()
        executable, compiling = compiled(summed, ds)
        seconds = medians({name: partial(executable, ds)}, 5)[name]
        scratch = executable.memory_analysis().temp_size_in_bytes
        print(
            f"| {name} | {count:,} | {seconds * 1e3:.1f} | {scratch / 1e6:.2f} | {compiling:.1f} |"
        )


def random_rows(count: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, WIDTH), np.float32)


def main() -> None:
    print(f"jax {jax.__version__}, tensorflow {tf.__version__}, grain {grain.__version__}\n")
    print("| task | by | ms a pass | time / jaxflow's |\n|---|---|--:|--:|")
    for rows, share in itertools.product([random_rows(ROWS)], [0.5, 0.01]):
        measure_filter(rows, share)
    print("\n| task | inputs | ms | scratch, MB | compiling, s |\n|---|--:|--:|--:|--:|")
    measure_scaling("filter", lambda n: filtered(random_rows(n), 0.5), ROWS)


if __name__ == "__main__":
    main()
