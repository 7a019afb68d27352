"""Solves `t[k + 1] = t[k] * factor[k] + term[k]` in parallel, with a sequential loop's results.

Blocks of eight are summarised, a scan of the summaries gives each block's first value, and the
rest follow from it in order. Regrouping can overflow or underflow where a loop would not, so each
block's last value is checked against the next one's first, and rows that fail are redone in order.

Summaries are kept in 64 bits. In 32, products of factors near 1 all round the same way, and the
error grows with the length.
"""

import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BLOCK = 8  # One vector of float32 on a CPU. Filling a block costs its square.
_CPU_STRETCHES = 4
_GATHERED = 256  # Along a longer last axis, XLA's CPU gather does not vectorise.


class Steps(NamedTuple):
    """Without terms, `t` starts at 1 and is a product; with them, it starts at 0."""

    factor: jax.Array
    term: jax.Array | None = None

    def apply(self, value: jax.Array) -> jax.Array:
        return value * self.factor if self.term is None else value * self.factor + self.term

    def then(self, later: "Steps") -> "Steps":
        term = None if self.term is None else later.apply(self.term)
        return Steps(self.factor * later.factor, term)


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """Blocks are counted from where the scan starts, so a short one can only come last.

    Under vmap the repairs would always run. Give it the lanes as one more axis instead.
    """

    steps: Steps
    axis: int
    """Not negative."""
    reverse: bool
    platform: str | None

    def solve(self, inclusive: bool) -> jax.Array:
        """`t` before each step or, if `inclusive`, after it."""
        if not self.steps.factor.size:
            return self.steps.factor
        sharding = jax.typeof(self.steps.factor).sharding
        if sharding.mesh.explicit_axes:  # Let the compiler lay out the blocks.
            return jax.sharding.auto_axes(
                lambda steps: dataclasses.replace(self, steps=steps).solve(inclusive),
                axes=sharding.mesh.explicit_axes,
                out_sharding=sharding,
            )(self.steps)
        firsts = self._firsts()
        if jnp.issubdtype(firsts.dtype, jnp.inexact) and self._blocks:
            firsts = self._repaired(firsts)
        return self._filled(firsts, self._length, inclusive)

    # Layout

    @property
    def _length(self) -> int:
        return self.steps.factor.shape[self.axis]

    @property
    def _blocks(self) -> int:
        return self._length // _BLOCK

    def _part(self, tree: Any, start: int, stop: int) -> Any:
        """A slice along the axis, counted in the scan's direction."""

        def part(x: jax.Array) -> jax.Array:
            size = x.shape[self.axis]
            bounds = (size - stop, size - start) if self.reverse else (start, stop)
            return jax.lax.slice_in_dim(x, *bounds, axis=self.axis)

        return jax.tree.map(part, tree)

    def _mirrored(self, index: Any, size: int) -> Any:
        return size - 1 - index if self.reverse else index

    def _positions(self, shape: tuple[int, ...], axis: int) -> jax.Array:
        return self._mirrored(jax.lax.broadcasted_iota(jnp.int32, shape, axis), shape[axis])

    def _resized(self, *sizes: int) -> tuple[int, ...]:
        shape = self.steps.factor.shape
        return (*shape[: self.axis], *sizes, *shape[self.axis + 1 :])

    def _members(self, steps: Steps, keepdims: bool = False) -> list[Steps]:
        """The first step of every whole block, then the second, and so on."""
        blocks = steps.factor.shape[self.axis] // _BLOCK
        first = steps.factor.shape[self.axis] % _BLOCK * self.reverse

        def member(number: int) -> Steps:
            # Slices of a reshaped part would make XLA copy that part first.
            start = (first + self._mirrored(number, _BLOCK)) * bool(blocks)
            bounds = start, max(start + (blocks - 1) * _BLOCK + 1, start), _BLOCK, self.axis
            own = jax.tree.map(lambda x: jax.lax.slice_in_dim(x, *bounds), steps)
            return (
                jax.tree.map(lambda x: jnp.expand_dims(x, self.axis + 1), own) if keepdims else own
            )

        return [member(number) for number in range(_BLOCK)]

    def _start(self) -> jax.Array:
        return jnp.full_like(self._part(self.steps.factor, 0, 1), self.steps.term is None)

    # The parallel solution

    def _firsts(self) -> jax.Array:
        """The value before each whole block, and after the last."""
        if not self._blocks:
            return self._start()
        dtype = self.steps.factor.dtype
        with jax.enable_x64(True):
            members = jax.tree.map(lambda x: x.astype(self._wide(dtype)), self._members(self.steps))
            totals = self._scanned(functools.reduce(Steps.then, members))
            values = (totals.factor if totals.term is None else totals.term).astype(dtype)
        parts = [self._start(), values]
        return jnp.concatenate(parts[::-1] if self.reverse else parts, self.axis)

    def _wide(self, dtype: Any) -> Any:
        has_doubles = self.platform in ("cpu", "cuda", "rocm")
        if dtype == np.float32 and (has_doubles or self.platform == "tpu"):  # It emulates them.
            return np.float64
        return np.complex128 if dtype == np.complex64 and has_doubles else dtype

    def _scanned(self, summaries: Steps) -> Steps:
        """Each summary joined to all before it.

        A CPU compiles each level of `associative_scan` slowly, and gains little by it. There the
        scan joins a few long stretches, each of which a loop has gone through.
        """
        length = -(-self._blocks // _CPU_STRETCHES) if self.platform == "cpu" else 1
        if length == 1:
            return jax.lax.associative_scan(Steps.then, summaries, self.reverse, self.axis)
        within, ends = self._looped(summaries, length), range(length, self._blocks, length)
        totals = [self._part(within, end - 1, end) for end in ends]
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *totals)
        through = jax.lax.associative_scan(Steps.then, stacked)
        place, result = self._positions(within.factor.shape, self.axis), within
        for number, end in enumerate(ends):
            joined = jax.tree.map(operator.itemgetter(number), through).then(within)
            result = jax.tree.map(functools.partial(jnp.where, place >= end), joined, result)
        return result

    def _looped(self, summaries: Steps, length: int) -> Steps:
        """One loop through all rows as they lie in memory, which starts anew at each stretch."""
        shape = summaries.factor.shape
        flat = jax.tree.map(lambda x: x.reshape(-1, math.prod(shape[self.axis + 1 :])), summaries)

        def visit(state: Any, step: Steps) -> Any:
            before, block, since = state
            total = jax.tree.map(functools.partial(jnp.where, since > 0), before.then(step), step)
            block, since = block + 1, since + 1
            ends_row = block == self._blocks
            since = jnp.where(ends_row | (since == length), 0, since)
            return (total, jnp.where(ends_row, 0, block), since), total

        start = jax.tree.map(operator.itemgetter(0), flat), np.int32(0), np.int32(0)
        totals = jax.lax.scan(visit, start, flat, reverse=self.reverse)[1]
        return jax.tree.map(lambda x: x.reshape(shape), totals)

    def _filled(self, firsts: jax.Array, count: int, inclusive: bool) -> jax.Array:
        """The first `count` values. Each way is one fused loop, and neither pads the input."""
        whole = self._blocks * _BLOCK
        if count != whole and (self.axis < firsts.ndim - 1 or count <= _GATHERED):
            return self._gathered(firsts, 0, count, inclusive)
        values = self._advanced(
            jnp.expand_dims(self._part(firsts, 0, self._blocks), self.axis + 1),
            self._members(self.steps, keepdims=True),
            self._positions(self._resized(self._blocks, _BLOCK), self.axis + 1),
            inclusive,
        ).reshape(self._resized(whole))
        if count == whole:
            return values
        result = jnp.zeros_like(values, shape=self._resized(count))
        for start, part in (0, values), (whole, self._gathered(firsts, whole, count, inclusive)):
            offset = count - start - part.shape[self.axis] if self.reverse else start
            result = jax.lax.dynamic_update_slice_in_dim(result, part, offset, self.axis)
        return result

    def _gathered(self, firsts: jax.Array, start: int, stop: int, inclusive: bool) -> jax.Array:
        def take(values: jax.Array, index: jax.Array) -> jax.Array:
            index = self._mirrored(index, values.shape[self.axis])
            return jnp.take(values, index, self.axis, mode="clip")

        block = (start + self._positions((stop - start,), 0)) // _BLOCK
        members = [
            jax.tree.map(functools.partial(take, index=block * _BLOCK + number), self.steps)
            for number in range(_BLOCK)
        ]
        place = self._positions(self._resized(stop - start), self.axis) % _BLOCK
        return self._advanced(take(firsts, block), members, place, inclusive)

    @staticmethod
    def _advanced(
        values: jax.Array, members: list[Steps], place: jax.Array, inclusive: bool
    ) -> jax.Array:
        for number, step in enumerate(members if inclusive else members[:-1]):
            values = jnp.where(place + int(inclusive) > number, step.apply(values), values)
        return values

    # Checking and repairing

    def _ends(self, steps: Steps, firsts: jax.Array) -> jax.Array:
        return functools.reduce(lambda value, step: step.apply(value), self._members(steps), firsts)

    def _repaired(self, firsts: jax.Array) -> jax.Array:
        """Finds each row's first block that ends in zero, or does not lead to the next."""
        steps, info, blocks = self.steps, jnp.finfo(firsts.dtype), self._blocks
        before, after = self._part(firsts, 0, blocks), self._part(firsts, 1, blocks + 1)
        ends = self._ends(steps, before)
        if steps.term is None:
            tolerance = 256 * info.eps * jnp.abs(ends)
        else:  # Terms may cancel, so errors are judged against their sizes, and more loosely.
            sizes = self._ends(jax.tree.map(jnp.abs, steps), jnp.abs(before))
            tolerance = 4 * np.sqrt(info.eps) * sizes
        # Within rounding of the smallest number, one side may have been flushed to zero.
        near = jnp.abs(after - ends) <= tolerance + info.tiny * (1 + 256 * info.eps)
        same = (after == ends) | (jnp.isnan(after) & jnp.isnan(ends))
        # A zero counts as twice its block's number, and a fault as one more than that.
        place = 2 * self._positions(ends.shape, self.axis)
        events = jnp.where(near & jnp.isfinite(ends) | same, 2 * blocks, place + 1)
        if steps.term is None:
            # The scan may recover from a zero. A loop stays there, unless a factor is not finite.
            is_spoilt = jnp.isnan(self._ends(steps, jnp.zeros_like(ends)))
            events = jnp.where(ends == 0, place, events)
            events = jnp.where(is_spoilt, -1, events)
        event = events.min(self.axis, keepdims=True)
        firsts = jnp.where(
            self._positions(firsts.shape, self.axis) > jnp.abs(event >> 1), 0, firsts
        )
        is_sound = event & 1 == 0
        return jax.lax.cond(
            is_sound.all(), lambda x: x, lambda x: jnp.where(is_sound, x, self._in_order(x)), firsts
        )

    def _in_order(self, firsts: jax.Array) -> jax.Array:
        """The last resort: one block after another."""
        axis = self.axis

        def visit(number: jax.Array, state: Any) -> Any:
            value, firsts = state
            start = self._length - _BLOCK * (number + 1) if self.reverse else _BLOCK * number
            block = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, start, _BLOCK, axis),
                self.steps,
            )
            value = self._ends(block, value)
            index = self._mirrored(number + 1, self._blocks + 1)
            return value, jax.lax.dynamic_update_index_in_dim(firsts, value, index, axis)

        return jax.lax.fori_loop(0, self._blocks, visit, (self._part(firsts, 0, 1), firsts))[1]
