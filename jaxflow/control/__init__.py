"""Loops that compile together with their data."""

from jaxflow.control._fold import fold
from jaxflow.control._job import Result
from jaxflow.control._run import run

__all__ = ["Result", "fold", "run"]
