"""Keyed pseudorandomness made of integer arithmetic alone, which no JAX setting can change.

Every constant and step here decides the order of users' data, and so is part of the stored format.
"""

import enum
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.wide import u64

GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio; odd, so multiplying loses nothing
u32 = np.uint32
Cell = tuple[jax.Array, jax.Array]


class Purpose(enum.IntEnum):
    """Keeps verbs that are given the same key independent of each other."""

    SHUFFLE = 1
    SPLIT = 2
    RANDOM_MAP = 3
    BUFFER = 4
    DRAIN = 5
    HOST_MAP = 6
    SAMPLE = 7


def _scramble(x: jax.Array) -> jax.Array:
    """The SplitMix64 finaliser: a bijection on uint64 in which each bit affects every other."""
    x = (x ^ (x >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> u64(27))) * u64(0x94D049BB133111EB)
    return x ^ (x >> u64(31))


def secret(key: jax.Array, purpose: Purpose, epoch: jax.Array) -> jax.Array:
    """64 bits per epoch. The key is scrambled first, so seed + 1 is unrelated to epoch + 1."""
    xp = wide.namespace(epoch)
    state = xp.asarray(u64(purpose * GOLDEN % 2**64))
    for words in xp.asarray(key).reshape(-1, 2):
        state = _scramble(state ^ wide.unpack(words, xp))
    return _scramble(state + epoch * u64(GOLDEN))


def element_key(secret: jax.Array, index: jax.Array) -> jax.Array:
    """Key data `[..., 2]` that differs for every index under one secret."""
    return wide.pack(bits(secret, index))


def bits(secret: jax.Array, index: Any) -> jax.Array:
    return _scramble(_scramble(secret + index * u64(GOLDEN)) ^ secret)


def unsharded(index: jax.Array, shard: tuple[int, int]) -> jax.Array:
    """An index into a shard as one into the whole, so that no two shards draw the same keys."""
    return index * u64(shard[0]) + u64(shard[1])


def draws(
    key: jax.Array,
    purpose: Purpose,
    epoch: jax.Array,
    first: jax.Array,
    count: int,
    shard: tuple[int, int] = (1, 0),
    xp: Any = jnp,
) -> Any:
    """`element_key` for `count` indices in a row. The epoch and the first index are words."""
    with wide.arithmetic():
        index = unsharded(wide.unpack(first, xp) + xp.arange(count, dtype=u64), shard)
        return element_key(secret(key, purpose, wide.unpack(epoch, xp)), index)


@pytree
class Grid:
    """Near-square, with a cell for each of `size` indices. Its last row may be short."""

    size: Any = static()
    width: Any = static()
    height: Any = static()
    rounds: Any = static()
    most_rounds: int = static()
    """Of all the grids that are stacked with it."""
    varying, largest = ("size", "width", "height", "rounds"), ("most_rounds",)

    @classmethod
    def of(cls, size: int) -> "Grid":
        # Rotating an odd number of cells is an even permutation; an even width reaches odd ones.
        width = (math.isqrt(max(size - 1, 0)) + 2) // 2 * 2
        # Cells stay related through a round with chance about 1/sqrt(size): small grids need more.
        rounds = 2 * min(4 + 256 // (size - 1).bit_length() ** 2, 32) if size > 1 else 0
        return cls(size, width, -(-size // width), rounds, rounds)


def permute(secret: jax.Array, index: jax.Array, grid: Grid) -> jax.Array:
    """Where a pseudorandom permutation of the grid's cells sends each index.

    Rounds alternately rotate every row and every column within its own length, by a keyed hash of
    its number. Each is a bijection on exactly those cells, so there is no table and no retry loop.
    """
    if not (rounds := grid.rounds if isinstance(grid.rounds, int) else grid.most_rounds):
        return index
    size, wide_width, wide_height = map(wide.number, (grid.size, grid.width, grid.height))
    width, height = wide_width.astype(u32), wide_height.astype(u32)
    last_width = (size - (wide_height - u64(1)) * wide_width).astype(u32)
    xp = wide.namespace(index)
    high, low = (secret >> u64(32)).astype(u32), secret.astype(u32)

    def rotate(cell: jax.Array, line: jax.Array, length: jax.Array, salt: jax.Array) -> jax.Array:
        x = (line ^ (low + salt)) * u32(0x21F0AAAD)
        x = ((x ^ (x >> u32(16))) + (high ^ salt)) * u32(0x735A2D97)
        x = (x ^ (x >> u32(15))) * u32(0x846CA68B)
        turn = (x.astype(u64) * length.astype(u64) >> u64(32)).astype(u32)
        return xp.minimum(cell - turn, cell + (length - turn))  # Below zero, a uint32 is huge.

    def two_rounds(cell: Cell, step: Any) -> tuple[Cell, None]:
        (row, column), (number, salts) = cell, step
        column = rotate(column, row, xp.where(row == height - u32(1), last_width, width), salts[0])
        row = rotate(row, column, xp.where(column < last_width, height, height - u32(1)), salts[1])
        if isinstance(grid.rounds, int):
            return (row, column), None
        is_due = number < grid.rounds.astype(u32)
        return (xp.where(is_due, row, cell[0]), xp.where(is_due, column, cell[1])), None

    row, column = (part.astype(u32) for part in wide.divide(index, grid.width, below=grid.size))
    numbers = np.arange(rounds, dtype=u32)
    steps = numbers[::2], ((numbers + u32(1)) * u32(GOLDEN >> 32)).reshape(-1, 2)
    blank = low * u32(0)  # Under shard_map, a carry must vary over devices from the start.
    cell = row + blank, column + blank
    if xp is np:
        for step in zip(*steps, strict=True):
            cell = two_rounds(cell, step)[0]
    else:  # A real loop: unrolled, XLA copies all the rounds into every read of their result.
        cell, _ = jax.lax.scan(two_rounds, cell, jax.tree.map(jnp.asarray, steps))
    return cell[0].astype(u64) * wide_width + cell[1].astype(u64)
