"""Lets a carry hold more than arrays, as the models of Equinox and Flax do."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from jaxflow.control._ties import untie
from jaxflow.data.core.arrays import narrowed
from jaxflow.data.core.placing import home_of, placed_at
from jaxflow.data.core.pytree import pytree, static

NUMBER = bool | int | float | complex


@dataclasses.dataclass(frozen=True, eq=False)
class Fixed:
    """A leaf of the carry that is no array, such as an Equinox model's activation function."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fixed) or type(other.value) is not type(self.value):
            return False
        return other.value is self.value or bool(other.value == self.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


@pytree
class Parts:
    """A carry, as the arrays that go round the loop and all that stays the same."""

    arrays: list[Any]
    """Or, where a checkpoint is to fill them in, their types."""
    structure: Any = static()
    fixed: tuple[Fixed | None, ...] = static()
    """For each leaf; `None` where the next array goes."""

    def join(self) -> Any:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if leaf is None else leaf.value for leaf in self.fixed]
        return jax.tree.unflatten(self.structure, leaves)

    def whole(self) -> Any:
        """The carry as users know it."""
        return untie(self.join())

    def tree(self) -> Any:
        """The carry with `None` for each fixed leaf."""
        blank = tuple(leaf and Fixed(None) for leaf in self.fixed)
        return dataclasses.replace(self, fixed=blank).join()


def separate(carry: Any, moving: Sequence[bool]) -> Parts:
    """Arrays go round the loop, and so do Python numbers where `moving` is true."""
    named, structure = jax.tree.flatten_with_path(carry)
    arrays, fixed = [], list[Fixed | None]()
    for (path, leaf), moves in zip(named, moving, strict=True):
        if isinstance(leaf, np.ndarray | np.generic):
            leaf = narrowed(f"run: carry{keystr(path)}", leaf)
        if isinstance(leaf, jax.Array) or (moves and isinstance(leaf, NUMBER)):
            arrays.append(jnp.asarray(leaf))
            fixed.append(None)
        elif _is_constant(leaf):
            fixed.append(Fixed(leaf))
        else:
            raise TypeError(
                f"run: carry{keystr(path)} has type {type(leaf).__name__}, whose contents would be "
                "neither trained nor saved. Use arrays, in dicts or in a class registered as a "
                "pytree (jax.tree_util.register_dataclass); let step close over any settings."
            )
    return Parts(arrays, structure, tuple(fixed))


def _is_constant(leaf: Any) -> bool:
    """A function, or a value that is immutable by Python's convention of hashing by value."""
    if isinstance(leaf, jax.Ref):
        return False
    is_function = callable(leaf) and (
        hasattr(leaf, "__name__") or isinstance(leaf, functools.partial)
    )
    hasher: object = type(leaf).__hash__
    return is_function or hasher not in (None, object.__hash__)


def stable_carry(carry: Any, step: Callable[[Parts], Parts], data: Any) -> Parts:
    """The carry in the form that `step` (an abstract one) keeps, so that it compiles only once."""
    paths = [path for path, _ in jax.tree.leaves_with_path(carry)]
    # A number that is an object's attribute may be a setting that the model branches on, such as
    # Equinox's `inference`. It stays a Python value unless the step turns out to change it.
    moving = [not any(isinstance(key, GetAttrKey) for key in path) for path in paths]
    parts = separate(carry, moving)
    while True:
        parts = placed_at(parts, home_of((parts, data)))
        after = step(parts)
        if after.fixed != parts.fixed:
            for path, old, new in zip(paths, parts.fixed, after.fixed, strict=True):
                values = [leaf.value for leaf in (old, new) if leaf is not None]
                if old != new and not all(isinstance(value, NUMBER) for value in values):
                    raise TypeError(
                        f"run: step changed carry{keystr(path)} from {_show(old)} to {_show(new)}. "
                        "Only arrays and numbers can change in a compiled loop."
                    )
            moving = [old != new for old, new in zip(parts.fixed, after.fixed, strict=True)]
            parts = separate(parts.join(), moving)
            continue
        arrays = list(map(_promoted, parts.arrays, after.arrays))
        if all(map(operator.is_, arrays, parts.arrays)):
            return parts
        parts = dataclasses.replace(parts, arrays=arrays)


def _promoted(array: jax.Array, after: Any) -> jax.Array:
    """What began as a Python number takes the dtype that the step gives it."""
    if jax.typeof(array).weak_type and (array.dtype != after.dtype or not after.weak_type):
        inexact = [jnp.issubdtype(x.dtype, jnp.inexact) for x in (array, after)]
        # 0.5 must not become 0; kept as a float, it is reported as a change of dtype.
        return jnp.asarray(array, array.dtype if inexact == [True, False] else after.dtype)
    return array


def _show(leaf: Fixed | None) -> str:
    return "an array" if leaf is None else repr(leaf.value)
