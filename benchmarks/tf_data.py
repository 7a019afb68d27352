"""Against tf.data, as its guide writes windows and as an expert would."""

from functools import partial

import jax
import tensorflow as tf

from benchmarks.timing import Contender, compare_in_turns, drain, heading
from benchmarks.workloads import WORKLOADS, Params, Workload, by_fold, train_step


def idiomatic(workload: Workload) -> tf.data.Dataset:
    ds, size = tf.data.Dataset.from_tensor_slices(workload.series()), workload.window
    if size:
        ds = ds.window(size, shift=1, drop_remainder=True).flat_map(lambda w: w.batch(size))
    return ds.shuffle(10_000).repeat().batch(workload.batch).prefetch(tf.data.AUTOTUNE)


def tuned(workload: Workload) -> tf.data.Dataset:
    series = tf.constant(workload.series())

    def read(starts: tf.Tensor) -> tf.Tensor:
        if workload.window:
            starts = starts[:, None] + tf.range(workload.window, dtype=tf.int64)
        return tf.gather(series, starts)

    starts = tf.data.Dataset.range(workload.count).shuffle(workload.count).repeat()
    batches = starts.batch(workload.batch, drop_remainder=True)
    return batches.map(read, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def train_from(batches: tf.data.Dataset, start: Params) -> Contender:
    step, iterator = jax.jit(train_step), batches.as_numpy_iterator()

    def train(steps: int) -> Params:
        params = start
        for _ in range(steps):
            params = step(params, next(iterator))
        return params

    return train


def loop_over(batches: tf.data.Dataset) -> Contender:
    return drain(batches.as_numpy_iterator())


def main() -> None:
    heading("tensorflow-cpu")
    for workload in WORKLOADS:
        ds, params, name = workload.dataset(), workload.params(), workload.name
        for build in (idiomatic, tuned):
            peer = partial(loop_over, build(workload))
            compare_in_turns("Python loop", f"tf.data, {build.__name__}", name, peer, drain(ds))
        peer = partial(train_from, tuned(workload), params)
        compare_in_turns("training", "tf.data, tuned", name, peer, by_fold(train_step, params, ds))


if __name__ == "__main__":
    main()
