"""`jax.jit`, with a bound on the compiled code that outlives the pipelines it was made for.

A plain `jax.jit` keeps an executable for each of the last few thousand structures that it has met.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxflow._tracing import AnyFunction

_RECENT = 96
"""How many compiled functions are kept that nothing else holds. Each takes a few megabytes."""


class BoundedJit:
    """A jitted function whose first argument is a pytree with attributes, such as a pipeline.

    That object holds the code that it last ran, so that no number of others can evict it.
    """

    def __init__(self, function: AnyFunction, **options: Any) -> None:
        self.function, self.options = function, options

    def __call__(self, owner: Any, *arguments: Any) -> Any:
        return self.jitted(owner)(owner, *arguments)

    def eval_shape(self, owner: Any, *arguments: Any) -> Any:
        return self.jitted(owner).eval_shape(owner, *arguments)

    def jitted(self, owner: Any, variant: Hashable = None) -> Any:
        """`variant` is whatever else in the arguments makes for other code, such as a step."""

        def look_up() -> Any:
            if getattr(owner, "is_private", False):  # It holds what no cache may keep.
                return self.fresh()
            return _jitted(self, jax.tree.structure(owner), variant)

        return self._held_by(owner, variant, look_up)

    def shared(self, owner: Any, variant: Hashable) -> Any:
        """For a function that does not take the `owner`, so that `variant` alone tells its code."""
        return self._held_by(owner, variant, lambda: _jitted(self, None, variant))

    def _held_by(self, owner: Any, variant: Hashable, look_up: Callable[[], Any]) -> Any:
        held = vars(owner).get("_compiled") or vars(owner).setdefault("_compiled", _Held())
        last = held.get(self)
        if last is None or last[0] != variant:
            last = held[self] = variant, look_up()
        return last[1]

    def fresh(self) -> Any:
        """JAX keeps the traces and executables of this new function only while it lives."""
        function = functools.wraps(self.function)(functools.partial(self.function))
        return jax.jit(function, **self.options)


def bounded_jit(*static_argnums: int) -> Callable[[AnyFunction], BoundedJit]:
    return functools.partial(BoundedJit, static_argnums=static_argnums)


def per_structure(function: Callable[[Any], int]) -> Callable[[Any], int]:
    """Remembers a size that takes tracing to work out, for all pytrees of one structure."""
    as_shape = BoundedJit(lambda owner: jax.numpy.zeros((0, function(owner))))
    return lambda owner: as_shape.eval_shape(owner).shape[1]


class _Held(dict[BoundedJit, tuple[Hashable, Any]]):
    def __reduce__(self) -> Any:
        return _Held, ()  # A copy of the owner looks its code up again.


@functools.lru_cache(_RECENT)
def _jitted(entry: BoundedJit, structure: Any, variant: Hashable) -> Any:
    return entry.fresh()
