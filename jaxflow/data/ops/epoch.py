"""One pass of `repeat`, alone."""

from typing import Any

import jax

from jaxflow.data.core import leaks, wide
from jaxflow.data.core.arguments import integer_scalar
from jaxflow.data.core.indexed import Plan, Reordering, Request
from jaxflow.data.core.metadata import Lineage, derive
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.stream import Chained, Pipeline, Pulled, Stream, derive_stream
from jaxflow.data.handles.rebatching import one_for_one
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.host.drawing import Draw
from jaxflow.data.host.nodes import RecordStream, records_from


@pytree
class Epoch(Reordering):
    number: jax.Array
    varying = ("number",)

    def locate(self, request: Request) -> Plan:
        epoch = request.xp.broadcast_to(wide.unpack(self.number, request.xp), request.index.shape)
        return self.upstream.locate(request.at(request.index, epoch=epoch))

    def reached(self, count: int) -> list[int]:
        return [count]


@pytree
class StreamEpoch(RecordStream, Chained):
    number: jax.Array
    passes_elements = True
    pulls_input_once = True

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        return self.upstream.pull(state, self.number, requested, capacity)

    def input_epoch(self, state: Any, epoch: int) -> int:
        return wide.int_of(self.number)

    def records(self, state: Any, epoch: int) -> Draw:
        return records_from(self.upstream, state, self.input_epoch(state, epoch))


def build(upstream: Pipeline, n: Any) -> Built:
    words = jax.device_put(wide.words_of(integer_scalar("epoch", "n", n)))
    if Lineage.REPEATED in upstream.meta.lineage:
        raise ValueError(
            "epoch: this dataset already repeats, so it is unclear which pass is meant. "
            "Call epoch(n) in place of repeat, as in ds.shuffle(key).epoch(n)."
        )
    leaks.require_fixed_members("epoch", upstream.meta)
    changes: Any = {"loses": Lineage.VARIES | Lineage.RESHUFFLES, "marks": ()}
    last = stage("epoch", n=words)
    if isinstance(upstream, Stream):
        return StreamEpoch(*derive_stream("epoch", [upstream], **changes), upstream, words), last
    return Epoch(derive("epoch", [upstream], **changes), upstream, words), last


declare("epoch", Trait.ANY_BATCH_SIZE, one_for_one)
