"""Checks of the numbers and keys that users pass."""

import contextlib
import operator
from collections.abc import Mapping, Set
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._tracing import AnyFunction, referable

Key = int | np.integer[Any] | jax.Array | np.ndarray[Any, Any]

MAX_COUNT = 2**63 - 1


def whole_number(verb: str, name: str, value: Any, minimum: int = 0) -> int:
    """`value` as a Python int that is known when the pipeline is built."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{verb}: {name} is a traced value, but it decides a length or a shape. "
            "Pass a Python int (under jit, as a static argument)."
        )
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{verb}: {name} is {value!r}. Pass a single integer.")
    if not minimum <= number <= MAX_COUNT:
        raise ValueError(f"{verb}: {name} is {number}. Pass an integer from {minimum} to 2**63-1.")
    return number


def integer_scalar(verb: str, name: str, value: Any, minimum: int = 0) -> int | jax.Array:
    """Like `whole_number`, but a traced integer scalar passes through."""
    if not isinstance(value, jax.core.Tracer):
        return whole_number(verb, name, value, minimum)
    if value.shape or not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{verb}: {name} is a traced {value.dtype}{list(value.shape)}. Pass a single integer."
        )
    return jnp.asarray(value)


def flag(verb: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{verb}: {name} is {value!r}. Pass True or False.")
    return bool(value)


def function(verb: str, name: str, value: Any) -> AnyFunction:
    if not callable(value):
        raise TypeError(f"{verb}: {name} is {value!r:.60}. Pass the function first.")
    return referable(value)


def reals(verb: str, name: str, value: Any, example: str) -> list[Any]:
    """A sequence of concrete numbers, as Python ints and floats."""
    ordered = not isinstance(value, Mapping | Set)
    try:
        numbers = [np.asarray(item).item() for item in value] if ordered else None
    except (TypeError, ValueError):
        numbers = None
    if numbers is None or not all(isinstance(x, Real) and not isinstance(x, bool) for x in numbers):
        raise TypeError(f"{verb}: {name} is {value!r}. Pass a list of numbers, such as {example}.")
    return [x if isinstance(x, int) else float(x) for x in numbers]


def key_words(verb: str, key: Any) -> jax.Array:
    """The uint32 data of a key. Seed `s` has the data of a default `jax.random.key(s)`."""
    # A key that is known stays so inside jit, where verbs can then still check their results.
    is_traced = isinstance(key, jax.core.Tracer)
    with contextlib.nullcontext() if is_traced else jax.core.eval_context():
        return _key_words(verb, key)


def _key_words(verb: str, key: Any) -> jax.Array:
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.shape:
                raise ValueError(
                    f"{verb}: got keys of shape {key.shape}. Pass one key, or vmap over them."
                )
            return jax.random.key_data(key)
        if key.dtype == np.uint32 and key.shape in ((2,), (4,)):  # from jax.random.PRNGKey
            return jnp.array(key)
    elif not isinstance(key, int | np.integer):
        raise TypeError(f"{verb}: key is {key!r:.60}. Pass a JAX key, or a seed such as 0.")
    seed = integer_scalar(verb, "the seed", key, minimum=-MAX_COUNT)
    if not isinstance(seed, int):
        return jnp.stack([jnp.uint32(0), seed.astype(jnp.uint32)])
    if not 0 <= seed < 2**32:
        raise ValueError(f"{verb}: the seed is {seed}. Pass one in [0, 2**32), or a JAX key.")
    return jax.device_put(np.array([0, seed], np.uint32))
