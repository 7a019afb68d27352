"""Shuffling, and the epochs that renew it."""

import jax
import jax.numpy as jnp

from jaxflow.data.core import hashing, wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.outline import History, Outline, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed.base import Operator, Plan, Request, Unary
from jaxflow.data.indexed.segments import Segments


@pytree
class Shuffle(Unary):
    key: jax.Array

    def locate(self, request: Request) -> Plan:
        request = request.each()
        secret = hashing.secret(self.key, hashing.Purpose.SHUFFLE, request.epoch)
        return self.upstream.locate(request.at(hashing.permute(secret, request.index, self.size)))

    def segments(self) -> Segments:
        return self.segments_lost_by("shuffle")


@pytree
class Repeat(Unary):
    count: int | None = static()

    def locate(self, request: Request) -> Plan:
        request = request.unbroken()
        passes, index = wide.divide(request.index, self.upstream.size, below=self.size)
        epoch = pass_number(request.epoch, self.count, passes)
        return self.upstream.locate(request.at(index, epoch=epoch))

    def segments(self) -> Segments:
        return self.upstream.segments().repeat(self.size)


def pass_number(epoch: jax.Array, count: int | None, passes: jax.Array) -> jax.Array:
    """Numbering passes like digits makes repeat(a).repeat(b) the same as repeat(a * b)."""
    return epoch * u64(hashing.GOLDEN if count is None else count) + passes


@pytree
class Epoch(Unary):
    number: jax.Array

    def locate(self, request: Request) -> Plan:
        epoch = jnp.broadcast_to(wide.unpack(self.number), request.index.shape)
        return self.upstream.locate(request.at(request.index, epoch=epoch))


def shuffle(upstream: Operator, key: jax.Array) -> Operator:
    if upstream.outline.endless:
        raise ValueError(
            "shuffle: endless data has no permutation. Shuffle first, as in "
            "ds.shuffle(key).repeat(), which gives a new order in every epoch; or pass "
            "buffer_size."
        )
    gains = History.SHUFFLED | History.VARIES | History.RESHUFFLES
    return Shuffle(derive("shuffle", [upstream], gains=gains), upstream, key)


def repeat(upstream: Operator, count: int | None) -> Operator:
    require_fixed_members("repeat", upstream.outline)
    if upstream.outline.endless and count != 0:
        return upstream
    endless = count is None and upstream.size > 0
    outline = derive(
        "repeat",
        [upstream],
        size=MAX_COUNT if endless else upstream.size * (count or 0),
        endless=endless,
        gains=History.REPEATED,
        loses=History.RESHUFFLES if count is None else History.NONE,
    )
    return Repeat(outline, upstream, count)


def require_one_pass(upstream: Outline) -> None:
    if History.REPEATED in upstream.history:
        raise ValueError(
            "epoch: this dataset already repeats, so it is unclear which pass is meant. "
            "Call epoch(n) in place of repeat, as in ds.shuffle(key).epoch(n)."
        )
    require_fixed_members("epoch", upstream)


def epoch(upstream: Operator, number: jax.Array) -> Operator:
    require_one_pass(upstream.outline)
    outline = derive("epoch", [upstream], loses=History.VARIES | History.RESHUFFLES)
    return Epoch(outline, upstream, number)


def require_fixed_members(verb: str, upstream: Outline) -> None:
    if History.CUTS_SHUFFLE in upstream.history:
        raise ValueError(
            f"{verb}: take or skip after shuffle would select other rows in every epoch, so "
            "held-out rows would leak. For a fixed random subset use "
            "ds.split([n, len(ds) - n], key=key) and shuffle the part; to limit the number of "
            f"steps, put take or skip after {verb}."
        )
