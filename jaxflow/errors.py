"""The exception types. A bad argument is a plain `ValueError` or `TypeError`."""

from typing import Any


class OutOfRangeError(IndexError):
    """An element past the end of a dataset was asked for."""


class HandleError(ValueError):
    """A string handle is damaged, too new, or belongs to another pipeline."""


class StaleIncarnationError(ValueError):
    """An incarnation id is not that of the `MultiDeviceIterator` state it came with."""


class StreamError(ValueError):
    """A stream could not go on, for a reason that only its values showed."""

    result: Any = None
    """From `fold` or `run`, the work done before that."""


class ReadError(RuntimeError):
    """An element on the host could not be read or decoded, or does not fit the dataset's spec."""

    index: int = 0
    """Its number in the source, or in the input of `host_map`."""
    result: Any = None
    """From `fold` or `run`, the work done before it."""


class GraphError(ValueError):
    """A dataflow graph is malformed, unreadable, or needs something that is not supported."""


class CheckpointError(OSError):
    """A checkpoint could not be written or read."""

    result: Any = None
    """After a failed save, the `Result` that was to be saved."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `jaxflow.control.run`."""

    result: Any
    """The `Result` as of the last finished chunk."""
