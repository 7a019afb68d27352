"""Lets each process read the tokens of its own packed rows alone."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxflow.data.core.metadata import map_inputs
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.stream import Chained, Stream
from jaxflow.data.host.boundary import HostStream, runs_on_host
from jaxflow.data.host.combining import chosen
from jaxflow.data.host.drawing import Draw, Drawn
from jaxflow.data.host.nodes import decoder_of, records_from, steps_of
from jaxflow.data.ops.batch import StreamBatch
from jaxflow.data.ops.map_elements import StreamMap
from jaxflow.data.ops.random_map import StreamRandomMap
from jaxflow.data.ops.shuffle import Buffered


@pytree
class _OwnRows(HostStream, Chained):
    """Packed rows on their way into batches. Those that other processes take are left empty."""

    is_own: tuple[bool, ...] = static()
    """For each place in a batch. A state is always between two batches."""

    def records(self, state: Any, epoch: int) -> Draw:
        inner, places = records_from(self.upstream, state, epoch), itertools.cycle(self.is_own)

        def draw(count: int) -> Drawn:
            drawn = inner(count)
            rows: list[Any] = [
                chosen(row) if next(places) else [] for row in drawn.records.payloads
            ]
            return drawn._replace(records=drawn.records._replace(payloads=rows))

        return draw

    @property
    def decoder(self) -> Any:
        return decoder_of(self.upstream).filling


def only(stream: Any, sharding: jax.NamedSharding) -> Stream | None:
    """None unless packed rows of known lengths are batched, and nothing looks at a whole batch."""
    if not isinstance(stream, StreamBatch):
        passes = (
            stream.passes_elements
            and isinstance(stream, Chained)
            and not isinstance(stream, Buffered)
        )
        return _over(stream, only(stream.upstream, sharding) if passes else None)
    rows = sharding.update(spec=jax.P(*sharding.spec[:1]))
    is_own = np.zeros(stream.batch_size, bool)
    for index in rows.addressable_devices_indices_map(is_own.shape).values():
        is_own[index] = True
    return _over(stream, _thinned(stream.upstream, tuple(is_own.tolist())))


def _thinned(stream: Any, is_own: tuple[bool, ...]) -> Stream | None:
    if isinstance(stream, StreamMap | StreamRandomMap):
        return _over(stream, _thinned(stream.upstream, is_own))
    if not runs_on_host(stream) or decoder_of(stream).filling is None:
        return None
    if not all(step.is_free or step.filling for step in steps_of(stream)):
        return None
    return _OwnRows(stream.meta, stream.source_info, stream, is_own)


def _over(stream: Stream, upstream: Stream | None) -> Stream | None:
    return None if upstream is None else map_inputs(lambda _: upstream, stream)
