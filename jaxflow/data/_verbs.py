"""Chooses the operator for a verb: the indexed one where it can, and otherwise the stream's."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxflow.data._reading import Pipeline, is_on_host
from jaxflow.data.core.outline import require_decoded
from jaxflow.data.host import iterables, operators
from jaxflow.data.host.in_order import HostInOrder
from jaxflow.data.indexed import batch as indexed_batch
from jaxflow.data.indexed import combine, maps, order, slicing
from jaxflow.data.indexed import windows as indexed_windows
from jaxflow.data.indexed.base import Operator
from jaxflow.data.streams import grouping, packing, selecting
from jaxflow.data.streams import maps as stream_maps
from jaxflow.data.streams import order as stream_order
from jaxflow.data.streams.base import Stream
from jaxflow.data.streams.sources import InOrder, in_order

S = TypeVar("S", bound=Stream)

_REMEDIES = {
    "len": "Count its elements with fold, or stop when done(state).",
    "ds[i]": "Iterate it, or use skip(i).take(1).",
    "shuffle": "Pass buffer_size, or shuffle before it becomes a stream, which needs no buffer.",
    "split": "Split before it becomes a stream.",
    "select": "Select before it becomes a stream, or use take, skip, shard or filter.",
    "cache": "Cache before it becomes a stream.",
}


def indexed_only(verb: str, pipeline: Pipeline) -> Operator:
    if isinstance(pipeline, Stream):
        raise (TypeError if verb in ("len", "ds[i]") else ValueError)(
            f"{verb}: this dataset is a stream, so its length and the place of each element are "
            f"known only by reading it in order. {_REMEDIES[verb]}"
        )
    return pipeline


def as_stream(pipeline: Pipeline) -> Stream:
    if isinstance(pipeline, Stream):
        return pipeline
    return in_order(pipeline, HostInOrder if is_on_host(pipeline) else InOrder)


def _either(if_indexed: Callable[..., Operator], if_stream: Callable[..., Stream]) -> Any:
    def build(upstream: Pipeline, *arguments: Any) -> Pipeline:
        return (if_stream if isinstance(upstream, Stream) else if_indexed)(upstream, *arguments)

    return build


def _streaming(build: Callable[..., S]) -> Callable[..., S]:
    return lambda upstream, *arguments: build(as_stream(upstream), *arguments)


batch = _either(indexed_batch.batch, grouping.batch)
enumerate_elements = _either(combine.enumerate_elements, stream_maps.enumerate_elements)
epoch = _either(order.epoch, stream_order.epoch)
host_map = _either(operators.host_map, iterables.host_map)
map_elements = _either(maps.map_elements, stream_maps.map_elements)
random_map = _either(maps.random_map, stream_maps.random_map)
repeat = _either(order.repeat, stream_order.repeat)
shard = _either(slicing.shard, selecting.shard)
skip = _either(slicing.skip, selecting.skip)
take = _either(slicing.take, stream_maps.take)
windows = _either(indexed_windows.windows, grouping.windows)

filter_elements = _streaming(selecting.filter_elements)
pack = _streaming(packing.pack)
scan = _streaming(stream_maps.scan)
take_while = _streaming(stream_maps.take_while)
unbatch = _streaming(selecting.unbatch)


def buffered_shuffle(upstream: Pipeline, key: jax.Array, buffer_size: int) -> Stream:
    if isinstance(upstream, Operator) and not upstream.outline.endless:
        raise ValueError(
            f"shuffle: buffer_size is {buffer_size}, but this dataset is indexed, and is shuffled "
            "whole with no buffer. Leave buffer_size out."
        )
    require_decoded("shuffle", upstream.outline)  # Its buffer is on the device.
    return stream_order.shuffle(as_stream(upstream), key, buffer_size)
