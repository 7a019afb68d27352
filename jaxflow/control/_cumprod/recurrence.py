"""Solves `t[k + 1] = t[k] * factor[k] + term[k]` in parallel, with a sequential loop's results.

Blocks of eight are summarised, a scan of the summaries gives each block's first value, and the
rest follow from it in order. Regrouping can overflow or underflow where a loop would not, so each
block's last value is checked against the next one's first, and rows that fail are repaired.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")

_BLOCK = 8  # One vector of float32 on a CPU. Filling a block costs its square.
_SCANNED = 8  # Longer scans are blocked again, which compiles and runs faster.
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
            remedy = self._zeroed if self.steps.term is None else self._in_order
            firsts = self._repaired(firsts, remedy)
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
        whole = self._part(steps, 0, blocks * _BLOCK)
        split = jax.tree.map(lambda x: x.reshape(self._resized(blocks, _BLOCK)), whole)

        def member(number: int) -> Steps:
            index = self._mirrored(number, _BLOCK)
            return jax.tree.map(
                lambda x: jax.lax.index_in_dim(x, index, self.axis + 1, keepdims), split
            )

        return [member(number) for number in range(_BLOCK)]

    def _start(self) -> jax.Array:
        return jnp.full_like(self._part(self.steps.factor, 0, 1), self.steps.term is None)

    # The parallel solution

    def _firsts(self) -> jax.Array:
        """The value before each whole block, and after the last."""
        if not self._blocks:
            return self._start()
        summaries = _stored(lambda x: functools.reduce(Steps.then, self._members(x)), self.steps)
        if self._blocks > _SCANNED:
            coarser = dataclasses.replace(self, steps=summaries)
            firsts = _stored(lambda x: dataclasses.replace(self, steps=x)._firsts(), summaries)
            return coarser._filled(firsts, self._blocks + 1, inclusive=False)
        totals = jax.lax.associative_scan(Steps.then, summaries, self.reverse, self.axis)
        parts = [self._start(), totals.factor if totals.term is None else totals.term]
        return jnp.concatenate(parts[::-1] if self.reverse else parts, self.axis)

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

    def _sound(self, firsts: jax.Array) -> jax.Array:
        """For each row, whether every block leads to the first value of the next."""
        steps, info = self.steps, jnp.finfo(firsts.dtype)
        before, after = self._part(firsts, 0, self._blocks), self._part(firsts, 1, self._blocks + 1)
        ends = self._ends(steps, before)
        if steps.term is None:
            tolerance = 256 * info.eps * jnp.abs(ends)
        else:  # Terms may cancel, so errors are judged against their sizes, and more loosely.
            sizes = self._ends(jax.tree.map(jnp.abs, steps), jnp.abs(before))
            tolerance = 4 * np.sqrt(info.eps) * sizes
        # Within rounding of the smallest number, one side may have been flushed to zero.
        near = jnp.abs(after - ends) <= tolerance + info.tiny * (1 + 256 * info.eps)
        same = (after == ends) | (jnp.isnan(after) & jnp.isnan(ends))
        return (near & jnp.isfinite(ends) | same).all(self.axis, keepdims=True)

    def _repaired(self, firsts: jax.Array, remedy: Callable[[jax.Array], jax.Array]) -> jax.Array:
        sound = self._sound(firsts)
        return jax.lax.cond(
            sound.all(), lambda x: x, lambda x: jnp.where(sound, x, remedy(x)), firsts
        )

    def _zeroed(self, firsts: jax.Array) -> jax.Array:
        """The usual fault: the scan recovered from a zero, where a loop's product stays there."""
        ends = self._ends(self.steps, self._part(firsts, 0, self._blocks))
        zeros = jnp.where(ends == 0, self._positions(ends.shape, self.axis), self._blocks)
        later = self._positions(firsts.shape, self.axis) > zeros.min(self.axis, keepdims=True)
        return self._repaired(jnp.where(later, 0, firsts), self._in_order)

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


def _stored(compute: Callable[[Steps], T], steps: Steps) -> T:
    """`compute(steps)`, kept in memory. XLA would compute it anew inside each of its readers.

    The CPU backend drops `optimization_barrier` before it fuses, so this is a branch that is always
    taken, on a condition that XLA cannot see through.
    """
    compute = jax.jit(compute)  # so that it is traced once
    corner = steps.factor[(0,) * steps.factor.ndim]
    return jax.lax.cond(
        (corner != 0) | (corner != 1),
        compute,
        lambda x: jax.tree.map(jnp.zeros_like, compute(x)),
        steps,
    )
