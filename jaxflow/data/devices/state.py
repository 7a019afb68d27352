"""The state of a `MultiDeviceIterator`, as words on devices and as numbers on the host."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._html import shortened
from jaxflow.data.core import wide
from jaxflow.data.core.arrays import is_concrete
from jaxflow.data.core.wide import u64

WORDS = 6
INDEX, LOWEST, _OVERRUN, _INCARNATION = slice(0, 2), slice(2, 4), 4, 5


class _Fields(NamedTuple):
    words: jax.Array
    """For each shard, uint32: its next element, the lowest that any shard has left (two words
    each), whether it has overrun, and the incarnation. One array is the cheapest to dispatch."""
    streams: Any = None
    """For a stream, each shard's own `StreamState`, at the start of its next round."""


class ShardState(_Fields):
    """A position for each local shard, along a leading axis. Get one from `init`.

    >>> it = jf.data.MultiDeviceIterator(jf.data.range(4), jax.devices()[:2])
    >>> it.next(it.init())[1]
    <ShardState: next elements [2, 3], incarnation 1>
    """

    @functools.cached_property
    def positions(self) -> "Positions":
        words = np.asarray(self.words)
        return Positions(
            tuple(map(wide.int_of, words[:, INDEX])),
            min(map(wide.int_of, words[:, LOWEST])),
            int(words[0, _INCARNATION]),
            bool(words[:, _OVERRUN].any()),
        )

    def known_at(self, positions: "Positions") -> Self:
        """Eager calls check each state, and fetching it would make the host wait for devices."""
        vars(self)["positions"] = positions
        return self

    @property
    def incarnation_id(self) -> Any:
        """1 after `init`, and one more after each `reinit`."""
        if isinstance(self.words, jax.core.Tracer):
            return self.words.reshape(-1, WORDS)[0, _INCARNATION]
        return self.positions.incarnation

    def __repr__(self) -> str:
        if not is_concrete(self.words) or self.words.shape[1:] != (WORDS,):
            return f"ShardState(words={self.words!r}, streams={self.streams!r})"
        indices, _, incarnation, overrun = self.positions
        return (
            f"<ShardState: next elements {shortened(str(list(indices)), 120)}, "
            f"incarnation {incarnation}{', overrun' * overrun}>"
        )


class Positions(NamedTuple):
    """A state as Python numbers."""

    indices: tuple[int, ...]
    lowest: int
    """Every shard carries this, so that all agree on the end without communicating."""
    incarnation: int
    overrun: bool = False

    def words(self) -> np.ndarray[Any, Any]:
        shared = [*divmod(self.lowest, 2**32), self.overrun, self.incarnation]
        return np.array([[*divmod(index, 2**32), *shared] for index in self.indices], np.uint32)

    def advanced(self, size: int, shards: int) -> "Positions":
        """As `advance` leaves them."""
        indices = tuple(index + shards if index < size else index for index in self.indices)
        return Positions(indices, self.lowest + shards, self.incarnation)


def advance(words: jax.Array, size: Any, shards: int, endless: bool) -> tuple[Any, Any, jax.Array]:
    """Whether this shard has an element, whether any has, and the next words. `size` is uint64."""
    index, lowest = wide.unpack(words[INDEX]), wide.unpack(words[LOWEST])
    live = ~has_overrun(words) & ((index if endless else lowest) < size)
    real = live & (index < size)
    index = wide.pack(jnp.where(real, index + u64(shards), index))
    lowest = wide.pack(jnp.where(live, lowest + u64(shards), lowest))
    flags = jnp.stack([(~live).astype(jnp.uint32), words[_INCARNATION]])
    return real, live, jnp.concatenate([index, lowest, flags])


def has_overrun(words: jax.Array) -> jax.Array:
    return words[..., _OVERRUN] > 0
