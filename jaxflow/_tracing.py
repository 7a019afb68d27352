"""What jaxflow needs to know about JAX traces, and how it caches them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state

AnyFunction = Callable[..., Any]
T = TypeVar("T")

WIDE_DTYPES = {np.dtype(x) for x in (np.float64, np.int64, np.uint64, np.complex128)}
"""Those that JAX narrows unless x64 is on."""

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller runs under jit, scan, vmap, grad or another transformation."""
    return not get_opaque_trace_state() == _EAGER  # noqa: SIM201 (the type defines only __eq__)


def varying_axes(value: Any) -> frozenset[Any]:
    """The `shard_map` axes along which a value differs between devices."""
    return jax.typeof(value).manual_axis_type.varying


def keeping_64_bits(values: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """What was traced under a local `jax.enable_x64` may be transformed after that has ended."""
    dtypes = {getattr(getattr(value, "aval", value), "dtype", None) for value in values}
    return jax.enable_x64(True) if dtypes & WIDE_DTYPES else contextlib.nullcontext()


_OPENED: "weakref.WeakKeyDictionary[ClosedJaxpr, ClosedJaxpr]" = weakref.WeakKeyDictionary()


def with_constants_as_arguments(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The same computation, taking `closed.consts` first, so that no cache keeps them alive.

    One jaxpr always gives the same result, which can therefore be a static argument.
    """
    if closed not in _OPENED:
        evaluate = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        _OPENED[closed] = jax.make_jaxpr(evaluate)(closed.consts, *closed.in_avals)
    return _OPENED[closed]


def referable(function: AnyFunction) -> AnyFunction:
    """The function itself or, if it cannot be weakly referenced, a wrapper that can."""
    return function if type(function).__weakrefoffset__ else functools.partial(function)


def once_per_function(build: Callable[[AnyFunction], T]) -> Callable[[AnyFunction], T]:
    """Caches `build(function)` by identity, for as long as the caller keeps `function` alive.

    `function` must be `referable`, and `build` gets a weak proxy of it. A static jit argument
    would instead pin every lambda ever passed, with the arrays that it closes over.
    """
    cache: dict[int, T] = {}

    def lookup(function: AnyFunction) -> T:
        token = id(function)
        if token not in cache:
            cache[token] = build(weakref.proxy(function))
            weakref.finalize(function, cache.pop, token, None)
        return cache[token]

    return lookup
