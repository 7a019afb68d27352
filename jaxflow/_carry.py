"""What a loop's carry must obey."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def require_unchanged(verb: str, before: Any, after: Any) -> None:
    """Raises unless a step returned a carry of the structure, shapes and dtypes it was given."""
    require_structure(verb, before, after)
    require_types(verb, before, [jax.typeof(leaf) for leaf in jax.tree.leaves(after)], promote=True)


def require_types(verb: str, before: Any, after: Sequence[Any], promote: bool) -> None:
    """With `promote`, a Python scalar may take the dtype that the step gives it."""
    for (path, leaf), new in zip(jax.tree.leaves_with_path(before), after, strict=True):
        old = jax.typeof(leaf)
        if old.shape != new.shape or (old.dtype != new.dtype and not (promote and old.weak_type)):
            raise TypeError(
                f"{verb}: {_noun(verb)} changed carry{jax.tree_util.keystr(path)} from "
                f"{old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}. "
                f"Start the carry with the shape and dtype that the {_noun(verb)} returns."
            )


def promoted(leaf: Any, result: Any) -> Any:
    """A Python scalar takes the dtype that the step gives it, as in `lax.scan`."""
    if jax.typeof(leaf).weak_type and jnp.issubdtype(result.dtype, jnp.number):
        dtype = jnp.result_type(leaf, result.dtype)
        if dtype != jax.typeof(leaf).dtype:
            return jax.lax.convert_element_type(leaf, dtype)
    return leaf


def as_strong_as(array: jax.Array, like: Any) -> jax.Array:
    """With no weak type, unless the type `like` has one.

    A carry whose weak types changed from one block to the next would compile the step again.
    """
    is_weaker = jax.typeof(array).weak_type and not like.weak_type
    return jnp.asarray(array, array.dtype) if is_weaker else array


def require_structure(verb: str, before: Any, after: Any, path: tuple[Any, ...] = ()) -> None:
    """Raises if the pytree structure differs, naming the innermost node where it does."""
    if len({jax.tree.structure(before), jax.tree.structure(after)}) == 1:
        return
    (old_children, old), (new_children, new) = _one_level(before), _one_level(after)
    if old == new:
        for (key, old_child), (_, new_child) in zip(old_children, new_children, strict=True):
            require_structure(verb, old_child, new_child, path + key)
    returns = "(carry, metrics)" if verb == "run" else "the carry alone"
    raise TypeError(
        f"{verb}: {_noun(verb)} changed the structure of carry{jax.tree_util.keystr(path)} "
        f"from {old!s:.400} to {new!s:.400}. Return {returns}, and keep the same structure, "
        "static fields such as a model's train or eval mode included."
    )


def _one_level(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)


def _noun(verb: str) -> str:
    return "body" if verb == "while_loop" else "step"
