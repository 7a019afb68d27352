"""The table of ops, and how one is called.

An op is a function of its inputs, with a keyword parameter for each attribute that it honours.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._tracing import AnyFunction
from jaxflow.control.graph.lists import NeedsLength, Prefix
from jaxflow.control.graph.nodes import Index, Noted, NotStatic, is_static, plain
from jaxflow.errors import GraphError

F = TypeVar("F", bound=AnyFunction)

_MAX_FOLDED = 4096  # entries; a larger result is left to compiled code


@dataclasses.dataclass(frozen=True)
class Op:
    function: AnyFunction
    only: Mapping[str, Collection[Any]] = dataclasses.field(default_factory=dict)
    """Attributes that are supported with some values only, and those values."""
    idle: Collection[str] = ()
    """Attributes that have no effect on the result."""
    raw: bool = False
    """Whether it takes values as they are, and sees to its own folding."""
    custom: bool = False
    takes_prefix: bool = False
    """Whether an input may be a `Prefix`."""

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        try:
            return dict(inspect.signature(self.function).parameters)
        except ValueError:  # a built-in
            return {}

    def takes(self, attribute: str) -> bool:
        parameters = self.parameters
        return attribute in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())

    def __call__(self, attributes: Mapping[str, Any], *inputs: Any) -> "Outputs":
        for value in () if self.takes_prefix else inputs:
            if isinstance(value, Prefix):
                raise NeedsLength(value)
        if self.raw:
            return Outputs(self.function(*inputs, **attributes))
        return Outputs(folded(functools.partial(self.function, **attributes), *inputs))


def folded(function: AnyFunction, *inputs: Any) -> Any:
    """`function(*inputs)`, computed at trace time if the inputs are known and the result small."""
    call = functools.partial(function, *map(plain, inputs))
    if not all(map(is_static, inputs)):
        return call()
    if any(leaf.size > _MAX_FOLDED for leaf in jax.tree.leaves(jax.eval_shape(call))):
        return call()
    with jax.ensure_compile_time_eval():
        return jax.tree.map(_on_host, call())


def _on_host(value: Any) -> Any:
    # A custom op may close over traced values.
    return value if isinstance(value, jax.core.Tracer) else np.asarray(value)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """An op's result. A graph numbers its outputs; a function names them, and numbers a list."""

    result: Any

    def __getitem__(self, index: Index) -> Any:
        result = self.result
        several = isinstance(result, list | tuple) and not isinstance(result, Noted)
        if isinstance(index, tuple):
            if several and index[0] in getattr(result, "_fields", ()):
                return getattr(result, index[0])
            if several and isinstance(result, tuple):
                raise GraphError(
                    f"A function reads an op's output {index[0]!r} by name. Have the custom op "
                    "return a NamedTuple with that field, or a list if that output is one."
                )
            index = index[1]
        outputs = result if several else [result]
        if index >= len(outputs):
            raise GraphError(f"Output {index} is read from a node that has {len(outputs)}.")
        return outputs[index]


OPS: dict[str, Op] = {}


def op(*names: str, **options: Any) -> Callable[[F], F]:
    """Registers a function under TensorFlow's names for it. `options` are fields of `Op`."""

    def register(function: F) -> F:
        OPS.update(dict.fromkeys(names, Op(function, **options)))
        return function

    return register


def on_padding(function: AnyFunction) -> AnyFunction:
    """For a raw op that keeps its first input's entries where they are, padding or not."""

    @functools.wraps(function)
    def call(x: Any, **attributes: Any) -> Any:
        if isinstance(x, Prefix):
            return dataclasses.replace(x, padded=function(x.padded, **attributes))
        return folded(functools.partial(function, **attributes), x)

    return call


def simple(**functions: AnyFunction) -> None:
    """Ops with no attributes."""
    for name, function in functions.items():
        OPS[name] = Op(functools.partial(_positional, function))


def _positional(function: AnyFunction, /, *inputs: Any) -> Any:
    return function(*map(jnp.asarray, inputs))


def static(value: Any, role: str) -> Any:
    """A value that decides a shape, as Python numbers."""
    if not is_static(value):
        raise NotStatic(
            f"its {role} depends on the values of inputs or of a loop, but JAX needs shapes at "
            "trace time. Take it from an input's shape, or pass that input as a Python or NumPy "
            "integer from outside jit."
        )
    return value.tolist()


def integers(value: Any, role: str) -> list[int]:
    """Like `static`, for a scalar or a vector."""
    return np.ravel(static(value, role)).astype(np.int64).tolist()


def integer(value: Any, role: str) -> int:
    (number,) = integers(value, role)
    return number


def axis_of(x: Any, axis: Any) -> int:
    """An input that names an axis of `x`, counted from the front."""
    return range(x.ndim)[integer(axis, "axis")]


def is_integer(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.integer))


def as_indices(indices: Any) -> jax.Array:
    """Signed and of at least 32 bits, so that they compare rightly with any size."""
    return jnp.asarray(indices, np.promote_types(indices.dtype, np.int32))
