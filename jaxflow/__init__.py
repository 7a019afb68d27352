"""Datasets as pure iterator states that compile into a JAX training loop."""

from jaxflow import control, data
from jaxflow.errors import (
    CheckpointError,
    GraphError,
    HandleError,
    Interrupted,
    OutOfRangeError,
    ReadError,
    StaleIncarnationError,
    StreamError,
)

__all__ = [
    "CheckpointError",
    "GraphError",
    "HandleError",
    "Interrupted",
    "OutOfRangeError",
    "ReadError",
    "StaleIncarnationError",
    "StreamError",
    "control",
    "data",
]
__version__ = "0.1.0"
