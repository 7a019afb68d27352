"""What a row of the matrix is. Add one by decorating a function with `@row`."""

import dataclasses
import importlib.util
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxflow as jf

Batches = Callable[[], Iterable[Any]]
"""Starts an endless series of batches."""


class Size(NamedTuple):
    name: str
    rows: int
    width: int
    batch: int

    def values(self, seed: int = 0) -> np.ndarray:
        return np.random.default_rng(seed).random((self.rows, self.width), np.float32)


SIZES = Size("small", 10_000, 8, 32), Size("large", 100_000, 200, 256)


@dataclasses.dataclass
class Case:
    build: Callable[[], jf.data.Dataset]
    """Makes the pipeline, which is endless and batched."""
    peers: dict[str, Batches]
    gather: tuple[Callable[[Any, Any], Any], Any, Batches] | None = None
    """For a hand-written `lax.scan`: a function of arrays and indices, the arrays, the indices."""
    round_seconds: float = 0.12
    """It must be several times as long as a block takes to read."""


class Row(NamedTuple):
    make: Callable[[Size, Path], Case]
    needs: tuple[str, ...]


ROWS: dict[str, Row] = {}


def row(name: str, *needs: str) -> Callable[[Any], Any]:
    """Registers a function of a size and a scratch folder. `needs` are the modules it imports."""
    return lambda make: ROWS.setdefault(name, Row(make, needs)).make


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def shuffled(count: int, batch: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    while True:
        yield from rng.permutation(count)[: count - count % batch].reshape(-1, batch)


def stacked(rows: Iterable[Any], batch: int) -> Iterator[np.ndarray]:
    rows = iter(rows)
    while True:
        yield np.stack(list(itertools.islice(rows, batch)))


def endless(start: Batches) -> Iterator[Any]:
    while True:
        yield from start()


def with_grain(source: Any, batch: int, function: Any = None) -> dict[str, Batches]:
    """Grain with no threads, and with its default of 16."""

    def start(threads: int) -> Iterable[Any]:
        import grain

        rows = grain.MapDataset.source(source).shuffle(0).repeat()
        rows = rows.map(function) if function else rows
        options = grain.ReadOptions(threads, 500 if threads else 0)
        return rows.to_iter_dataset(options).batch(batch)

    peers: dict[str, Batches] = {"Grain": lambda: start(16), "Grain, no threads": lambda: start(0)}
    return peers if is_installed("grain") else {}


def with_tf_data(build: Callable[[Any], Any]) -> dict[str, Batches]:
    """`build` gets the `tensorflow` module."""

    def start() -> Iterable[Any]:
        import tensorflow as tf

        return build(tf).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()

    return {"tf.data": start} if is_installed("tensorflow") else {}
