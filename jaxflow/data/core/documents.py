"""What documents are, wherever they are kept: arrays of any length, or dicts of such arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.spec import Spec

MAX_LENGTH = 2**31 - 1
"""Of a document that is split over rows."""


def checked_too_long(verb: str, too_long: Any, choices: Sequence[str]) -> str:
    if too_long not in choices:
        raise ValueError(f"{verb}: too_long is {too_long!r:.60}. Pass one of {list(choices)}.")
    return too_long


def kept_lengths(lengths: Any, length: int, too_long: str) -> Any:
    """How many tokens of each document go into rows of `length`."""
    xp = wide.namespace(lengths)
    if too_long == "truncate":
        return xp.minimum(lengths, length)
    return xp.where(lengths > length, 0, lengths) if too_long == "drop" else lengths


def too_long_for(verb: str, tokens: int, length: int) -> str:
    """What follows a document's name in an error."""
    others = '"split", "truncate" or "drop"' if verb == "pack" else '"truncate"'
    return (
        f"has {tokens:,} tokens, and a row of {verb} has {length:,}. Make the rows longer, or pass "
        f"too_long={others}."
    )


def widest_type(dtypes: Sequence[Any]) -> Any:
    """NumPy would make floats of int64 and uint64."""
    dtype = functools.reduce(np.promote_types, dtypes)
    are_whole = all(np.dtype(each).kind in "biu" for each in dtypes)
    return np.dtype(np.int64) if are_whole and dtype.kind == "f" else dtype


def common_token(verb: str, tokens: Sequence[Spec]) -> Spec:
    """One that holds the tokens of all these sources, which may be stored in different widths."""
    forms = {(each.structure, *(shape for shape, _ in each.leaves)) for each in tokens}
    if len(forms) > 1:
        raise ValueError(
            f"{verb}: the sources' tokens differ: {', '.join(dict.fromkeys(map(str, tokens)))}. "
            "Give all the same fields."
        )

    def widest(*leaves: Any) -> jax.ShapeDtypeStruct:
        dtype = widest_type([leaf.dtype for leaf in leaves])
        return jax.ShapeDtypeStruct(leaves[0].shape, jax.dtypes.canonicalize_dtype(dtype))

    return Spec.of(jax.tree.map(widest, *(each.tree() for each in tokens)))
