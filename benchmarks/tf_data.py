"""Against tf.data, as its guide writes windows and as an expert would."""

import jax
import tensorflow as tf

from benchmarks.timing import Contender, compare, drain, heading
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


def main() -> None:
    heading("tensorflow-cpu")
    for workload in WORKLOADS:
        ds, params = workload.dataset(), workload.params()
        for build in (idiomatic, tuned):
            peer = drain(build(workload).as_numpy_iterator())
            compare("Python loop", f"tf.data, {build.__name__}", workload.name, peer, drain(ds))
        peer = train_from(tuned(workload), params)
        compare("training", "tf.data, tuned", workload.name, peer, by_fold(train_step, params, ds))


if __name__ == "__main__":
    main()
