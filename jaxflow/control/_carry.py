"""What a loop's carry must obey."""

from typing import Any

import jax

from jaxflow._tracing import varying_axes


def require_unchanged(verb: str, before: Any, after: Any) -> None:
    """Raises unless a step returned a carry of the structure, shapes and dtypes it was given."""
    require_structure(verb, before, after)
    named = jax.tree.leaves_with_path(before)
    for (path, old), new in zip(named, jax.tree.leaves(after), strict=True):
        if axes := tuple(varying_axes(new) - varying_axes(old)):
            raise TypeError(
                f"{verb}: under shard_map, step makes carry{jax.tree_util.keystr(path)} vary over "
                f"{axes}. Start it as jax.lax.pcast(value, {axes}, to='varying')."
            )
        old, new = jax.typeof(old), jax.typeof(new)
        # A Python scalar takes the dtype that the step gives it, as in lax.scan.
        if old.shape != new.shape or (old.dtype != new.dtype and not old.weak_type):
            raise TypeError(
                f"{verb}: step changed carry{jax.tree_util.keystr(path)} from "
                f"{old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}. "
                "Start the carry with the shape and dtype that the step returns."
            )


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
        f"{verb}: step changed the structure of carry{jax.tree_util.keystr(path)} from "
        f"{old!s:.400} to {new!s:.400}. Return {returns}, and keep the same structure, static "
        "fields such as a model's train or eval mode included."
    )


def _one_level(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
