"""Shuffling, and the epochs that renew it."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflow.data.core import hashing, leaks, wide
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.outline import History, Mark, Outline, derive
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
    return Shuffle(derive("shuffle", [upstream], **shuffled(upstream.outline)), upstream, key)


def shuffled(upstream: Outline) -> dict[str, Any]:
    """What shuffling changes in an outline."""
    gains = History.SHUFFLED | History.REORDERED | History.VARIES
    return {"gains": gains if upstream.endless else gains | History.RESHUFFLES, "cycles": ()}


def repeated(upstream: Outline, count: int | None) -> dict[str, Any]:
    """What repeating changes in an outline, besides its size."""
    leaks.require_fixed_members("repeat", upstream)
    if count == 1:
        return {"gains": History.REPEATED}
    absorbed = History.RESHUFFLES if count is None else History.NONE
    return {
        "gains": History.REPEATED,
        "loses": History.OVERLAPS_IN_ONE_PASS | absorbed,
        "marks": [mark and Mark.POSITION_IN_EPOCH for mark in upstream.marks],
    }


def repeat(upstream: Operator, count: int | None) -> Operator:
    if upstream.outline.endless and count != 0:
        return upstream
    endless = count is None and upstream.size > 0
    outline = derive(
        "repeat",
        [upstream],
        size=MAX_COUNT if endless else upstream.size * (count or 0),
        endless=endless,
        **repeated(upstream.outline, count),
    )
    return Repeat(outline, upstream, count)


def one_pass(upstream: Outline) -> dict[str, Any]:
    """What `epoch` changes in an outline."""
    if History.REPEATED in upstream.history:
        raise ValueError(
            "epoch: this dataset already repeats, so it is unclear which pass is meant. "
            "Call epoch(n) in place of repeat, as in ds.shuffle(key).epoch(n)."
        )
    leaks.require_fixed_members("epoch", upstream)
    return {"loses": History.VARIES | History.RESHUFFLES, "marks": ()}


def epoch(upstream: Operator, number: jax.Array) -> Operator:
    return Epoch(derive("epoch", [upstream], **one_pass(upstream.outline)), upstream, number)
