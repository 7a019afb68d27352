"""Users' functions, applied to each element."""

from typing import Any

import jax

from jaxflow._tracing import AnyFunction
from jaxflow.data.core import hashing
from jaxflow.data.core.function import Function, trace
from jaxflow.data.core.outline import History, Outline, derive
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.indexed.base import Operator, Plan, Request, Unary


@pytree
class Map(Unary):
    function: Function

    def assemble(self, plan: Plan, axes: int) -> Element:
        return self.function.over(axes, self.upstream.assemble(plan, axes))


@pytree
class RandomMap(Unary):
    function: Function
    key: jax.Array

    def locate(self, request: Request) -> Plan:
        each = request.each()
        secret = hashing.secret(self.key, hashing.Purpose.RANDOM_MAP, each.epoch)
        index = hashing.unsharded(each.index, self.outline.shard)
        return self.upstream.locate(request), hashing.element_key(secret, index)

    def assemble(self, plan: Plan, axes: int) -> Element:
        rows, key_data = plan
        return self.function.over(axes, self.upstream.assemble(rows, axes), as_key(key_data))


def as_key(data: jax.Array) -> jax.Array:
    # Always threefry: the other kinds of key draw different numbers under vmap.
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def trace_map(verb: str, f: AnyFunction, element: Spec) -> Function:
    return trace(verb, f, Spec.of((element.tree(),)))


def trace_random_map(f: AnyFunction, element: Spec) -> Function:
    key = jax.eval_shape(as_key, jax.ShapeDtypeStruct((2,), jax.numpy.uint32))
    return trace("random_map", f, Spec.of((element.tree(), key)))


def mapped(upstream: Outline, function: Function) -> dict[str, Any]:
    """What a map changes in an outline."""
    return {"spec": function.result, "marks": function.marks(upstream.marks)}


def map_elements(upstream: Operator, f: AnyFunction) -> Operator:
    function = trace_map("map", f, upstream.outline.spec)
    outline = derive("map", [upstream], **mapped(upstream.outline, function))
    return Map(outline, upstream, function)


def random_map(upstream: Operator, f: AnyFunction, key: jax.Array) -> Operator:
    function = trace_random_map(f, upstream.outline.spec)
    outline = derive(
        "random_map", [upstream], gains=History.VARIES, **mapped(upstream.outline, function)
    )
    return RandomMap(outline, upstream, function, key)
