"""A user's JAX function, applied to each element with a key of its own."""

from typing import Any

import jax
import numpy as np

from jaxflow.data.core import hashing, wide
from jaxflow.data.core.arguments import Key, function, key_words
from jaxflow.data.core.function import Function, trace
from jaxflow.data.core.indexed import Plan, Request, Unary
from jaxflow.data.core.metadata import Lineage, derive, require_decoded
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import Pipeline, Pulled, Stateful, Stream, derive_stream
from jaxflow.data.handles.rebatching import one_for_one
from jaxflow.data.handles.recipe import Built, Recipe, keyed_stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.ops.shared.columns import laid_out_for
from jaxflow.data.ops.shared.functions import mapped


@pytree
class RandomMap(Unary):
    function: Function
    key: jax.Array
    moves_rows, varying = False, ("key",)

    def locate(self, request: Request) -> Plan:
        each = request.each()
        secret = hashing.secret(self.key, hashing.Purpose.RANDOM_MAP, each.epoch)
        index = hashing.unsharded(each.index, self.meta.shard)
        return self.upstream.locate(request), hashing.element_key(secret, index)

    def assemble(self, plan: Plan, axes: int) -> Element:
        rows, key_data = plan
        return self.function.over(axes, self.upstream.assemble(rows, axes), as_key(key_data))


@pytree
class StreamRandomMap(Stateful):
    """The state is the position, and then the input's."""

    function: Function
    key: jax.Array
    has_row_counters = moves_rows = False

    def start(self) -> Any:
        return wide.zero(), self.upstream.start()

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        block, count, inner, fault = self.upstream.pull(state[1], epoch, requested, capacity)
        words = hashing.draws(
            self.key, hashing.Purpose.RANDOM_MAP, epoch, state[0], capacity, self.meta.shard
        )
        block = self.function.over(1, block, as_key(words))
        return Pulled(block, count, (wide.plus(state[0], count), inner), fault)


def as_key(data: jax.Array) -> jax.Array:
    # Always threefry: the other kinds of key draw different numbers under vmap.
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def build(upstream: Pipeline, recipe: Recipe, f: Any, key: Key) -> Built:
    verb = "random_map"
    f, words = function(verb, "f", f), key_words(verb, key)
    last = keyed_stage(recipe, verb, f, key, words)
    require_decoded(verb, upstream.meta)
    key_type = jax.eval_shape(as_key, jax.ShapeDtypeStruct((2,), np.uint32))
    traced = trace(verb, f, Spec.of((upstream.meta.spec.tree(), key_type)))
    upstream = laid_out_for(traced, upstream)
    changes = {"gains": Lineage.VARIES, **mapped(upstream.meta, traced)}
    if isinstance(upstream, Stream):
        fields = derive_stream(verb, [upstream], **changes)
        return StreamRandomMap(*fields, upstream, traced, words), last
    return RandomMap(derive(verb, [upstream], **changes), upstream, traced, words), last


declare("random_map", Trait.MAP | Trait.ANY_BATCH_SIZE, one_for_one)
