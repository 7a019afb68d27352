"""Rows whose data stays on the host."""

import collections
import io
import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.wide.cases import (
    Case,
    Size,
    endless,
    row,
    shuffled,
    stacked,
    with_grain,
    with_tf_data,
)
from benchmarks.wide.in_memory import rebatched
from jaxflow.data import Dataset, from_iterable, from_npy, from_source


def batches(ds: Dataset, batch: int) -> Dataset:
    return ds.shuffle(0).repeat().batch(batch)


def one_by_one(source: Any, batch: int, f: Callable[[Any], Any] = lambda x: x) -> dict[str, Any]:
    def by_hand() -> Iterator[np.ndarray]:
        for indices in shuffled(len(source), batch):
            yield np.stack([f(source[index]) for index in indices.tolist()])

    return {"NumPy": by_hand} | with_grain(source, batch, f)


def token_files(size: Size, folder: Path, count: int) -> Case:
    window, length = size.width * 4, size.rows * size.width // count + size.width * 4
    paths = [folder / f"{number}.npy" for number in range(count)]
    for number, path in enumerate(paths):
        np.save(path, np.random.default_rng(number).integers(0, 50_000, length, np.uint16))

    def by_hand() -> Iterator[np.ndarray]:
        files, rng = (
            [np.asarray(np.load(x, mmap_mode="r")) for x in paths],
            np.random.default_rng(0),
        )
        windows = np.lib.stride_tricks.sliding_window_view(files[0], window)
        while True:
            starts = rng.integers(0, length - window, size.batch)
            if count == 1:
                yield windows[starts]
            else:
                pairs = zip(
                    rng.integers(0, count, size.batch).tolist(), starts.tolist(), strict=True
                )
                yield np.stack([files[n][start : start + window] for n, start in pairs])

    return Case(
        lambda: batches(from_npy(paths).sliding_window(window), size.batch), {"NumPy": by_hand}
    )


@row("from_npy, windows")
def _(size: Size, folder: Path) -> Case:
    return token_files(size, folder, 1)


@row("from_npy, windows of 200 files")
def _(size: Size, folder: Path) -> Case:
    return token_files(size, folder, 200)


@row("from_npy, windows of 700 files")
def _(size: Size, folder: Path) -> Case:
    return token_files(size, folder, 700)


@row("from_npy, filter")
def _(size: Size, folder: Path) -> Case:
    np.save(path := folder / "rows.npy", size.values())

    def by_hand() -> Iterator[np.ndarray]:
        x = np.asarray(np.load(path, mmap_mode="r"))
        blocks = (x[index] for index in shuffled(len(x), 2048))
        return rebatched((block[block[:, 0] < 0.5] for block in blocks), size.batch)

    return Case(
        lambda: from_npy(path).shuffle(0).repeat().filter(lambda x: x[0] < 0.5).batch(size.batch),
        {"NumPy": by_hand},
    )


@row("from_source, a list")
def _(size: Size, _: Path) -> Case:
    rows = list(size.values())
    return Case(lambda: batches(from_source(rows), size.batch), one_by_one(rows, size.batch))


def parsed(record: bytes) -> np.ndarray:
    return np.frombuffer(record, np.float32)


@row("host_map")
def _(size: Size, _: Path) -> Case:
    records = [x.tobytes() for x in size.values()]
    return Case(
        lambda: batches(from_source(records).host_map(parsed), size.batch),
        one_by_one(records, size.batch, parsed),
    )


@row("host_map, filter")
def _(size: Size, _: Path) -> Case:
    records = [x.tobytes() for x in size.values()]

    def build() -> Dataset:
        rows = from_source(records).shuffle(0).repeat().host_map(parsed)
        return rows.filter(lambda x: x[0] < 0.5).batch(size.batch)

    def by_hand() -> Iterator[np.ndarray]:
        indices = itertools.chain.from_iterable(x.tolist() for x in shuffled(len(records), 1000))
        rows = (parsed(records[index]) for index in indices)
        return stacked((x for x in rows if x[0] < 0.5), size.batch)

    return Case(build, {"NumPy": by_hand})


@row("from_iterable")
def _(size: Size, _: Path) -> Case:
    x = size.values()

    def generate() -> Iterator[np.ndarray]:
        yield from x

    return Case(
        lambda: from_iterable(generate).repeat().batch(size.batch),
        {"NumPy": lambda: stacked(endless(generate), size.batch)},
    )


@row("from_iterable, shuffle buffer, host_map")
def _(size: Size, _: Path) -> Case:
    records = [x.tobytes() for x in size.values()]

    def by_hand() -> Iterator[np.ndarray]:
        buffer, rng = records[:1000], np.random.default_rng(0)
        slots = endless(lambda: rng.integers(0, len(buffer), 1000).tolist())
        for slot, record in zip(slots, itertools.cycle(records)):
            yield parsed(buffer[slot])
            buffer[slot] = record

    return Case(
        lambda: from_iterable(records).repeat().shuffle(0, 1000).host_map(parsed).batch(size.batch),
        {"NumPy": lambda: stacked(by_hand(), size.batch)},
    )


@row("from_source, 20 ms of latency")
def _(size: Size, _: Path) -> Case:
    class Remote(list[np.ndarray]):
        def __getitem__(self, index: Any) -> Any:
            time.sleep(0.02)
            return super().__getitem__(index)

    source, batch = Remote(size.values()), size.batch // 8

    def by_hand() -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(16) as pool:
            for indices in shuffled(len(source), 32):
                yield np.stack(list(pool.map(source.__getitem__, indices)))

    peers = {"a thread pool": lambda: rebatched(by_hand(), batch)} | with_grain(source, batch)
    peers.pop("Grain, no threads", None)
    return Case(lambda: batches(from_source(source, threads=16), batch), peers, round_seconds=0.8)


def photos(size: Size) -> list[bytes]:
    """JPEGs of smooth noise, which compress about as well as photographs."""
    from PIL import Image

    side, rng, files = 64 if size.name == "small" else 256, np.random.default_rng(0), []
    for _ in range(256):
        coarse = Image.fromarray(rng.integers(0, 256, (side // 8, side // 8, 3), np.uint8))
        coarse.resize((side, side), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return files * 16


def on_a_thread_pool(files: list[bytes], decode: Callable[[bytes], Any]) -> dict[str, Any]:
    """Each core fills whole batches, and one more batch is always waiting."""
    cores, first = os.cpu_count() or 1, decode(files[0])

    def filled(indices: np.ndarray) -> np.ndarray:
        batch = np.empty((len(indices), *first.shape), first.dtype)
        for place, index in enumerate(indices.tolist()):
            batch[place] = decode(files[index])
        return batch

    def by_hand() -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(cores) as pool:
            coming = collections.deque[Future[np.ndarray]]()
            for indices in shuffled(len(files), 32):
                coming.append(pool.submit(filled, indices))
                if len(coming) > cores:
                    yield coming.popleft().result()

    return {"a thread pool": by_hand}


@row("JPEG, by Pillow", "PIL")
def _(size: Size, _: Path) -> Case:
    from PIL import Image

    def decode(data: bytes) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(data)))

    files = photos(size)
    return Case(
        lambda: batches(from_source(files).host_map(decode), 32),
        one_by_one(files, 32, decode) | on_a_thread_pool(files, decode),
    )


@row("JPEG, by simplejpeg", "PIL", "simplejpeg")
def _(size: Size, _: Path) -> Case:
    from simplejpeg import decode_jpeg

    def tf_data(tf: Any) -> Any:
        records = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)).repeat()
        return records.map(tf.io.decode_jpeg, tf.data.AUTOTUNE).batch(32)

    files = photos(size)
    return Case(
        lambda: batches(from_source(files).host_map(decode_jpeg), 32),
        one_by_one(files, 32, decode_jpeg)
        | on_a_thread_pool(files, decode_jpeg)
        | with_tf_data(tf_data),
    )


@row("Hugging Face", "datasets")
def _(size: Size, folder: Path) -> Case:
    import datasets

    datasets.disable_progress_bars()
    x = size.values()[:24_000]
    datasets.Dataset.from_dict({"x": x, "label": np.arange(len(x))}).save_to_disk(folder / "rows")
    rows = datasets.load_from_disk(folder / "rows")

    def own_iterator() -> Iterator[Any]:
        mixed = rows.shuffle(0, keep_in_memory=True).with_format("numpy")
        return endless(lambda: mixed.iter(size.batch, drop_last_batch=True))

    return Case(lambda: batches(from_source(rows), size.batch), {"its own iter": own_iterator})


@row("ArrayRecord", "array_record", "grain")
def _(size: Size, folder: Path) -> Case:
    import grain
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(path := str(folder / "records"), "group_size:1")
    for x in size.values()[:20_000]:
        writer.write(x.tobytes())
    writer.close()
    source = grain.sources.ArrayRecordDataSource(path)
    return Case(
        lambda: batches(from_source(source).host_map(parsed), size.batch),
        with_grain(source, size.batch, parsed),
    )


@row("HDF5, windows", "h5py")
def _(size: Size, folder: Path) -> Case:
    import h5py

    x = h5py.File(folder / "rows.h5", "w").create_dataset("x", data=size.values())

    def by_hand() -> Iterator[np.ndarray]:
        for starts in shuffled(size.rows - 16, size.batch):
            yield np.stack([x[start : start + 16] for start in starts.tolist()])

    return Case(lambda: batches(from_source(x).sliding_window(16), size.batch), {"NumPy": by_hand})
