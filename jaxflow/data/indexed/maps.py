"""Users' functions, applied to each element."""

import dataclasses
from typing import Any

import jax

from jaxflow._tracing import AnyFunction, identity, once_per_function
from jaxflow.data._arrays import narrowed
from jaxflow.data._spec import Element, Spec
from jaxflow.data.indexed import hashing
from jaxflow.data.indexed.base import (
    History,
    Operator,
    Plan,
    Request,
    Unary,
    derive,
    pytree,
    static,
)


@once_per_function
def _traced(function: AnyFunction) -> AnyFunction:
    """Under jit, every later use shares the trace made when the pipeline was built."""

    def as_array(path: Any, leaf: Any) -> jax.Array:
        return narrowed(f"map: the function's result{jax.tree_util.keystr(path)}", leaf)

    def mapped(*args: Element) -> Element:
        return jax.tree.map_with_path(as_array, function(*args))

    return jax.jit(mapped)


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A function of one element, compared by identity whatever its own `==` does."""

    original: AnyFunction

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and identity(other.original) == identity(self.original)

    def __hash__(self) -> int:
        return hash(identity(self.original))

    def over(self, axes: int) -> AnyFunction:
        function = _traced(self.original)
        for _ in range(axes):
            function = jax.vmap(function)
        return function


@pytree
class Map(Unary):
    function: Function = static()

    def assemble(self, plan: Plan, axes: int) -> Element:
        return self.function.over(axes)(self.upstream.assemble(plan, axes))


@pytree
class RandomMap(Unary):
    key: jax.Array
    function: Function = static()

    def locate(self, request: Request) -> Plan:
        each = request.each()
        secret = hashing.secret(self.key, hashing.Purpose.RANDOM_MAP, each.epoch)
        return self.upstream.locate(request), hashing.element_key(secret, each.index)

    def assemble(self, plan: Plan, axes: int) -> Element:
        rows, key_data = plan
        return self.function.over(axes)(self.upstream.assemble(rows, axes), _as_key(key_data))


def _as_key(data: jax.Array) -> jax.Array:
    # Always threefry: the other kinds of key draw different numbers under vmap.
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def map_elements(upstream: Operator, function: AnyFunction) -> Operator:
    spec = _result_spec("map", function, upstream.outline.spec.tree())
    return Map(derive("map", [upstream], spec=spec), upstream, Function(function))


def random_map(upstream: Operator, function: AnyFunction, key: jax.Array) -> Operator:
    key_spec = jax.eval_shape(_as_key, jax.ShapeDtypeStruct((2,), key.dtype))
    spec = _result_spec("random_map", function, upstream.outline.spec.tree(), key_spec)
    outline = derive("random_map", [upstream], spec=spec, gains=History.VARIES)
    return RandomMap(outline, upstream, key, Function(function))


def _result_spec(verb: str, function: AnyFunction, *arguments: Element) -> Spec:
    if not callable(function):
        raise TypeError(f"{verb}: got {function!r:.60}. Pass a function first.")
    try:
        spec = Spec.of(jax.eval_shape(_traced(function), *arguments))
    except Exception as error:
        error.add_note(
            f"{verb} traced this function with JAX, passing the element as one argument: "
            f"{Spec.of(arguments[0])}"
        )
        raise
    if not spec.leaves:
        raise ValueError(f"{verb}: the function returned {spec}. Return at least one array.")
    return spec
