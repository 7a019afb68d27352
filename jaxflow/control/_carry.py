"""What a loop's carry must obey."""

from typing import Any

import jax

from jaxflow._tracing import varying_axes


def require_unchanged(verb: str, before: Any, after: Any) -> None:
    """Raises unless a step returned a carry of the structure, shapes and dtypes it was given."""
    named, structure = jax.tree.flatten_with_path(before)
    require_structure(verb, structure, after)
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


def require_structure(verb: str, structure: object, after: Any) -> None:
    returned: object = jax.tree.structure(after)
    if returned != structure:
        remedy = "(carry, metrics)" if verb == "run" else "the carry alone"
        raise TypeError(
            f"{verb}: step was given a carry {structure} but returned {returned}. "
            f"Return {remedy}, and keep the same structure."
        )
