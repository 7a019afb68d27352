"""Chooses the reader for a pipeline."""

import jax

from jaxflow.data.core.allocator import keep_freed_blocks
from jaxflow.data.core.metadata import Lineage
from jaxflow.data.core.stream import Pipeline, Stream
from jaxflow.data.ops.distribute import distributed
from jaxflow.data.read.base import Reader
from jaxflow.data.read.host_indexed import IndexedHostReader
from jaxflow.data.read.host_streams import StreamHostReader
from jaxflow.data.read.indexed import IndexedReader
from jaxflow.data.read.streams import StreamReader


def reader_for(pipeline: Pipeline, sharding: jax.NamedSharding | None = None) -> Reader:
    keep_freed_blocks()
    on_host, pipeline = Lineage.ON_HOST in pipeline.meta.lineage, distributed(pipeline, sharding)
    if isinstance(pipeline, Stream):
        return (StreamHostReader if on_host else StreamReader)(pipeline)
    return (IndexedHostReader if on_host else IndexedReader)(pipeline)
