"""Rows whose data is on the device."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from benchmarks.wide.cases import Case, Size, endless, row, shuffled, with_tf_data
from jaxflow.data import Dataset, from_arrays

WINDOW = 16


def indexed(
    size: Size,
    build: Callable[[], Dataset],
    arrays: Any,
    gather: Callable[[Any, Any], Any] = lambda x, index: x[index],
    count: int | None = None,
) -> Case:
    """`gather(arrays, indices)` makes a batch by hand, in NumPy or in JAX."""

    def indices() -> Iterator[np.ndarray]:
        return shuffled(count or size.rows, size.batch)

    return Case(
        lambda: build().shuffle(0).repeat().batch(size.batch),
        {"NumPy": lambda: (gather(arrays, index) for index in indices())},
        (gather, arrays, indices),
    )


def windows_at(x: Any, starts: Any) -> Any:
    return x[starts[:, None] + np.arange(WINDOW)]


@row("from_arrays")
def _(size: Size, _: Path) -> Case:
    x = size.values()
    case = indexed(size, lambda: from_arrays(x), x)
    case.peers |= with_tf_data(
        lambda tf: (
            tf.data.Dataset.range(len(x))
            .shuffle(len(x))
            .repeat()
            .batch(size.batch)
            .map(lambda index: tf.gather(x, index), tf.data.AUTOTUNE)
        )
    )
    return case


@row("from_table", "duckdb", "pyarrow")
def _(size: Size, _: Path) -> Case:
    import pyarrow

    columns = {f"c{n}": column.copy() for n, column in enumerate(size.values().T[:24])}
    return indexed(
        size,
        lambda: jf.data.from_table(pyarrow.table(columns)),
        columns,
        lambda x, index: {name: column[index] for name, column in x.items()},
    )


@row("from_segments, sliding_window")
def _(size: Size, _: Path) -> Case:
    x = size.values()
    lengths = [len(series) for series in np.split(x, 50)]
    starts = np.flatnonzero(np.arange(len(x)) % lengths[0] <= lengths[0] - WINDOW)
    return indexed(
        size,
        lambda: jf.data.from_segments(np.split(x, 50)).sliding_window(WINDOW),
        (x, starts),
        lambda x, index: windows_at(x[0], x[1][index]),
        len(starts),
    )


@row("split, forecast_windows")
def _(size: Size, _: Path) -> Case:
    def gather(x: Any, index: Any) -> Any:
        windows = windows_at(x, index)
        return windows[:, :-4], windows[:, -4:]

    def build() -> Dataset:
        return from_arrays(x).split([0.8, 0.2])[0].forecast_windows(WINDOW - 4, 4)

    return indexed(size, build, x := size.values(), gather, size.rows * 4 // 5 - WINDOW)


@row("map, random_map")
def _(size: Size, _: Path) -> Case:
    x, rng = size.values(), np.random.default_rng(0)

    def noisy(x: Any, key: Any) -> Any:
        return x + jax.random.uniform(key, x.shape)

    def gather(x: Any, index: Any) -> Any:
        if isinstance(x, np.ndarray):
            return x[index] * 2 + rng.random((len(index), size.width), np.float32)
        return noisy(x[index] * 2, jax.random.key(index[0]))

    return indexed(
        size, lambda: from_arrays(x).map(lambda x: x * 2).random_map(noisy, 1), x, gather
    )


@row("range, zip, enumerate")
def _(size: Size, _: Path) -> Case:
    def build() -> Dataset:
        return jf.data.zip(from_arrays(x), jf.data.range(len(x))).enumerate()

    return indexed(size, build, x := size.values(), lambda x, index: (index, (x[index], index)))


@row("concatenate")
def _(size: Size, _: Path) -> Case:
    x = size.values()
    return indexed(size, lambda: jf.data.concatenate(map(from_arrays, np.split(x, 4))), x)


@row("mix")
def _(size: Size, _: Path) -> Case:
    def build() -> Dataset:
        inputs = (from_arrays(part).shuffle(n).repeat() for n, part in enumerate(np.split(x, 2)))
        return jf.data.mix(inputs, [1, 1]).batch(size.batch)

    case = indexed(size, build, x := size.values())
    case.build = build
    return case


@row("select, skip, take, shard, cache")
def _(size: Size, _: Path) -> Case:
    x, chosen = size.values(), np.random.default_rng(0).permutation(size.rows)
    kept = x[chosen[10:-10:2]]

    def build() -> Dataset:
        return from_arrays(x).select(chosen).skip(10).take(len(x) - 20).shard(2, 0).cache()

    return indexed(size, build, kept, count=len(kept))


def rebatched(blocks: Iterator[np.ndarray], batch: int) -> Iterator[np.ndarray]:
    rest = next(blocks)
    for block in blocks:
        rest = np.concatenate([rest, block])
        whole = len(rest) - len(rest) % batch
        yield from rest[:whole].reshape(-1, batch, *rest.shape[1:])
        rest = rest[whole:]


def streamed(size: Size, verbs: Callable[[Dataset], Dataset], by_hand: Any) -> Case:
    """`by_hand` does to a block of shuffled rows what `verbs` do to the dataset."""
    x = size.values()
    return Case(
        lambda: verbs(from_arrays(x).shuffle(0).repeat()).batch(size.batch, drop_remainder=True),
        {"NumPy": lambda: rebatched((by_hand(x[i]) for i in shuffled(len(x), 2048)), size.batch)},
    )


@row("filter")
def _(size: Size, _: Path) -> Case:
    return streamed(size, lambda ds: ds.filter(lambda x: x[0] < 0.5), lambda x: x[x[:, 0] < 0.5])


@row("scan, take_while")
def _(size: Size, _: Path) -> Case:
    def verbs(ds: Dataset) -> Dataset:
        differences = ds.scan(lambda last, x: (x, x - last), jnp.zeros(size.width))
        return differences.take_while(lambda x: x[0] < 2)

    return streamed(size, verbs, lambda x: np.diff(x, axis=0)[: np.append(x[:, 0], 2).argmax()])


@row("flat_map")
def _(size: Size, _: Path) -> Case:
    return streamed(
        size,
        lambda ds: ds.flat_map(lambda x: jnp.stack([x, -x])),
        lambda x: np.stack([x, -x], 1).reshape(-1, size.width),
    )


@row("shuffle buffer")
def _(size: Size, _: Path) -> Case:
    x, rng = size.values(), np.random.default_rng(0)

    def by_hand() -> Iterator[np.ndarray]:
        buffer = x[:4096].copy()
        for start in itertools.cycle(range(0, len(x) - size.batch, size.batch)):
            slots = rng.choice(len(buffer), size.batch, replace=False)
            yield buffer[slots]
            buffer[slots] = x[start : start + size.batch]

    def tf_data(tf: Any) -> Any:
        return tf.data.Dataset.from_tensor_slices(x).repeat().shuffle(4096).batch(size.batch)

    return Case(
        lambda: from_arrays(x).repeat().shuffle(0, 4096).batch(size.batch),
        {"NumPy": by_hand} | with_tf_data(tf_data),
    )


@row("unfold")
def _(size: Size, _: Path) -> Case:
    first = size.values()[0]

    def by_hand() -> Iterator[np.ndarray]:
        batch = np.tile(first, (size.batch, 1))
        while True:
            batch = batch.copy()
            for n in range(size.batch):
                batch[n] = 3.9 * batch[n - 1] * (1 - batch[n - 1])
            yield batch

    return Case(
        lambda: jf.data.unfold(lambda x: (3.9 * x * (1 - x), x), first).batch(size.batch),
        {"NumPy": by_hand},
    )


@row("pack")
def _(size: Size, _: Path) -> Case:
    tokens = (size.values() * 1000).astype(np.int32)
    real = np.arange(size.width) <= tokens[:, :1] % size.width
    documents, length = jf.data.Masked(tokens, real), 4 * size.width

    def labelled(packed: np.ndarray) -> dict[str, np.ndarray]:
        starts, place = packed[..., 1] > 0, np.arange(length, dtype=np.int32)
        starts[:, 0] = True
        positions = place - np.maximum.accumulate(starts * place, 1)
        ids = starts.cumsum(1, np.int32)
        return {"tokens": packed[..., 0], "segment_ids": ids, "positions": positions}

    def flat() -> Iterator[np.ndarray]:
        for index in shuffled(len(tokens), 2048):
            yield np.stack([tokens[index][real[index]], np.nonzero(real[index])[1] == 0], -1)

    def by_hand() -> Iterator[Any]:
        return (labelled(x.reshape(-1, length, 2)) for x in rebatched(flat(), length * size.batch))

    return Case(
        lambda: from_arrays(documents).shuffle(0).repeat().pack(length).batch(size.batch),
        {"NumPy": lambda: endless(by_hand)},
    )
