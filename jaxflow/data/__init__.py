"""Datasets: immutable pytrees, read through a small separate state."""

import typing

from jaxflow.data import _habits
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
from jaxflow.data._host import from_iterable, from_npy, from_source
from jaxflow.data._multi_device import MultiDeviceIterator
from jaxflow.data._ragged import from_ragged
from jaxflow.data._resume import resume
from jaxflow.data._tables import from_csv, from_parquet, from_table
from jaxflow.data.core.masked import Masked, masked_mean
from jaxflow.data.devices.state import ShardState
from jaxflow.data.read.indexed import State
from jaxflow.data.read.iterator import Iterator
from jaxflow.data.read.statistics import SeriesStats
from jaxflow.data.read.streams import StreamState

__all__ = [
    "Dataset",
    "Iterator",
    "Masked",
    "MultiDeviceIterator",
    "SeriesStats",
    "ShardState",
    "State",
    "StreamState",
    "concatenate",
    "from_arrays",
    "from_csv",
    "from_iterable",
    "from_npy",
    "from_parquet",
    "from_ragged",
    "from_segments",
    "from_source",
    "from_table",
    "masked_mean",
    "mix",
    "range",
    "resume",
    "unfold",
    "zip",
]

if not typing.TYPE_CHECKING:

    def __getattr__(name: str) -> typing.NoReturn:
        raise _habits.no_function(name)

    def __dir__() -> list[str]:
        return __all__
