"""Loops that compile together with their data."""

from jaxflow.control._fold import fold
from jaxflow.control._run import Result, run

__all__ = ["Result", "fold", "run"]
