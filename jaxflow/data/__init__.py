"""Datasets: immutable pytrees, read through a small separate state."""

from jaxflow.data._constructors import (
    concatenate,
    from_arrays,
    from_segments,
    mix,
    range,
    unfold,
    zip,
)
from jaxflow.data._dataset import Dataset
from jaxflow.data._masked import Masked, masked_mean
from jaxflow.data._multi_device import MultiDeviceIterator
from jaxflow.data._resume import resume
from jaxflow.data.indexed.iterator import Iterator
from jaxflow.data.indexed.reading import State
from jaxflow.data.indexed.shards import ShardState
from jaxflow.data.streams.reading import StreamState

__all__ = [
    "Dataset",
    "Iterator",
    "Masked",
    "MultiDeviceIterator",
    "ShardState",
    "State",
    "StreamState",
    "concatenate",
    "from_arrays",
    "from_segments",
    "masked_mean",
    "mix",
    "range",
    "resume",
    "unfold",
    "zip",
]
