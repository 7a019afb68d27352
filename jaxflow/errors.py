"""The exception types. A bad argument is a plain `ValueError` or `TypeError`."""


class OutOfRangeError(IndexError):
    """An element past the end of a dataset was asked for."""
