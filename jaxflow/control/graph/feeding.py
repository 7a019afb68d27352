"""Checks a placeholder's argument, and converts it if that changes no value but by rounding."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import is_same_or_wider_kind
from jaxflow.control.graph.nodes import is_static
from jaxflow.data.core.spec import fits

Shape = tuple[int | None, ...]
"""`None` matches any size."""


@dataclasses.dataclass(frozen=True)
class Feed:
    """What a placeholder takes. Without a dtype that is any pytree."""

    name: str
    dtype: Any
    shape: Shape | None

    def __call__(self, value: Any) -> Any:
        if self.dtype is None:
            value = jax.tree.map(self._narrowed, value)
        else:
            value = _converted(self.name, value, jax.dtypes.canonicalize_dtype(self.dtype, True))
        if self.shape is not None and not fits(np.shape(value), self.shape):
            raise ValueError(
                f"Input {self.name!r} has shape {np.shape(value)}, but the graph takes "
                f"{self.shape}. To run it on a batch of inputs, use jax.vmap."
            )
        return value

    def described(self) -> str:
        """Such as `float32[?, 3]`, or `float32[...]` for any shape."""
        if self.dtype is None and self.shape is None:
            return "any pytree"
        sizes = (
            ["..."] if self.shape is None else ["?" if x is None else str(x) for x in self.shape]
        )
        return f"{'any' if self.dtype is None else self.dtype}[{', '.join(sizes)}]"

    def _narrowed(self, leaf: Any) -> Any:
        if not is_static(leaf):
            return leaf
        return _converted(self.name, leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))


def _converted(name: str, value: Any, dtype: Any) -> Any:
    on_device = isinstance(value, jax.Array)
    array = value if on_device else np.asarray(value)
    if array.dtype == dtype and not (on_device and jax.typeof(array).weak_type):
        return array
    to_integer = jnp.issubdtype(dtype, jnp.integer)
    traced = isinstance(array, jax.core.Tracer)
    may_wrap = traced and to_integer and not np.can_cast(array.dtype, dtype)
    narrows = not is_same_or_wider_kind(dtype, array.dtype)
    if narrows or (may_wrap and not jax.typeof(array).weak_type):
        raise TypeError(
            f"Input {name!r} has dtype {array.dtype}, but the graph takes {dtype}. Convert it."
        )
    if traced:
        return jnp.asarray(array, dtype)
    array = np.asarray(array)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    lost = converted != array if to_integer else np.isfinite(array) & ~np.isfinite(converted)
    if lost.any():
        raise ValueError(
            f"Input {name!r} holds {array[lost].flat[0]}, which does not fit the graph's {dtype}. "
            "Scale it; for a 64-bit placeholder, turn on jax_enable_x64."
        )
    return converted
