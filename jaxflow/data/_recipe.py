"""How a dataset was built, in the user's terms. Handles record this rather than the operators,
so that the operators can change without changing the stored format."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxflow._tracing import AnyFunction
from jaxflow.data.core import wide
from jaxflow.data.core.function import Pinned
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.indexed import tables
from jaxflow.data.indexed.base import Operator


@pytree
class Stage:
    """One call of a verb. A recipe lists each stage after the stages of its inputs."""

    verb: str = static()
    settings: tuple[tuple[str, Any], ...] = static()
    words: dict[str, Any]
    """Settings that are uint32 arrays. They are leaves, so a new value never retraces."""
    function: Pinned | None = static()
    vocabulary: tuple[tuple[str, tuple[Any, ...]], ...] = static(default=())
    made: Any = static(default=None)
    """For display: the result's outline, and whether it is a stream."""
    called: str | None = static(default=None)
    """For display: what the user called, where handles store another verb."""

    left_out: tuple[str, ...] = static(default=())
    """For display: the columns of a table that its elements lack."""
    calendar_gaps: bool = static(default=False)
    """Whether a table's `max_gap` follows the calendar."""

    def fields(self) -> dict[str, Any]:
        """Every setting as a concrete value, in the order that handles store them."""
        fields = dict(self.settings)
        for name, words in self.words.items():
            if isinstance(words, jax.core.Tracer) or words.ndim != 1:
                raise TypeError(
                    f"The {name} of {self.verb} is traced or batched, so it cannot be recorded in "
                    "a handle. Use handles outside jit and vmap, on one dataset at a time."
                )
            fields[name] = wide.int_of(words) if len(words) == 2 else jax.device_get(words).tolist()
        return fields


Recipe = tuple[Stage, ...]


def stage(
    verb: str, function: AnyFunction | None = None, /, called: str | None = None, **settings: Any
) -> Stage:
    words = {k: v for k, v in settings.items() if isinstance(v, jax.Array | np.ndarray)}
    fixed = tuple((k, v) for k, v in settings.items() if k not in words)
    return Stage(verb, fixed, words, None if function is None else Pinned(function), called=called)


def source_stage(
    verb: str, source: Operator, vocabulary: Mapping[str, Any] | None = None, **details: Any
) -> Stage:
    """`details` are further fields of the stage."""
    lengths, digest = source.segments().lengths, None
    if len(lengths) > 1:  # Digested once, here, so that handles take constant time.
        first_bytes = hashlib.sha256(lengths.astype(">i8").tobytes()).digest()[:8]
        digest = tables.store(np.frombuffer(first_bytes, ">u4").astype(np.int64))
    spec = source.outline.spec
    own = stage("source", length=source.size, spec=spec, segments=len(lengths), boundaries=digest)
    words = tuple((vocabulary or {}).items())
    return dataclasses.replace(own, vocabulary=words, called=verb, **details)


def vocabulary_of(verb: str, recipe: Recipe) -> dict[str, tuple[Any, ...]]:
    found: dict[str, tuple[Any, ...]] = {}
    for name, values in (entry for each in recipe for entry in each.vocabulary):
        if found.setdefault(name, values) != values:
            raise ValueError(
                f"{verb}: the codes of column {name!r} mean {found[name]!s:.100} in one input and "
                f"{values!s:.100} in another. Read the tables in one call, and split the result."
            )
    return found
