"""What jaxflow needs to know about JAX traces."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

AnyFunction = Callable[..., Any]

WIDE_DTYPES = {np.dtype(x) for x in (np.float64, np.int64, np.uint64, np.complex128)}
"""Those that JAX narrows unless x64 is on."""

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the caller runs under jit, scan, vmap, grad or another transformation."""
    return not get_opaque_trace_state() == _EAGER  # noqa: SIM201 (the type defines only __eq__)


def is_debugging() -> bool:
    """Under `jax.disable_jit`, users' functions are called with concrete values."""
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


@contextlib.contextmanager
def allowing_nans() -> Iterator[None]:
    """For a program whose results are data or padding, which `jax_debug_nans` must not judge."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def varying_axes(value: Any) -> frozenset[Any]:
    """The `shard_map` axes along which a value differs between devices."""
    return jax.typeof(value).manual_axis_type.varying


def keeping_64_bits(values: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """What was traced under a local `jax.enable_x64` may be transformed after that has ended."""
    dtypes = {getattr(getattr(value, "aval", value), "dtype", None) for value in values}
    return jax.enable_x64(True) if dtypes & WIDE_DTYPES else contextlib.nullcontext()


def referable(function: AnyFunction) -> AnyFunction:
    """The function itself or, if it cannot be weakly referenced, a wrapper that can."""
    return function if type(function).__weakrefoffset__ else functools.partial(function)
