"""Loops that compile together with their data."""

from jaxflow.control._cumprod import cumprod
from jaxflow.control._fold import fold
from jaxflow.control._job import Result
from jaxflow.control._run import run
from jaxflow.control._while_loop import while_loop

__all__ = ["Result", "cumprod", "fold", "run", "while_loop"]
