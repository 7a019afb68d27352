"""Loops that compile together with their data."""

from jaxflow.control._fold import fold

__all__ = ["fold"]
