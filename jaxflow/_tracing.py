"""What jaxflow needs to know about JAX traces, and how it caches them."""

import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

AnyFunction = Callable[..., Any]

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller runs under jit, scan, vmap, grad or another transformation."""
    return not get_opaque_trace_state() == _EAGER  # noqa: SIM201 (the type defines only __eq__)


def identity(function: AnyFunction) -> Hashable:
    """A token for this very function, valid while it lives."""
    if inspect.ismethod(function):  # `obj.method` is a new object on every access
        return id(function.__self__), id(function.__func__)
    return id(function)


def once_per_function(
    build: Callable[[AnyFunction], AnyFunction],
) -> Callable[[AnyFunction], AnyFunction]:
    """Caches `build(function)` for as long as the caller keeps `function` alive.

    A static jit argument would pin every lambda ever passed, with the arrays it closes over.
    """
    cache: dict[Hashable, AnyFunction] = {}

    def lookup(function: AnyFunction) -> AnyFunction:
        token = identity(function)
        if token not in cache:
            refer: Any = weakref.WeakMethod if inspect.ismethod(function) else weakref.ref
            try:
                reference = refer(function, lambda _: cache.pop(token, None))
            except TypeError:  # Cannot be weakly referenced, so it stays pinned.
                cache[token] = build(lambda *args: function(*args))
            else:
                cache[token] = build(lambda *args: reference()(*args))
        return cache[token]

    return lookup
