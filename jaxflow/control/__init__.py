"""Loops that compile together with their data."""

from jaxflow.control._cumprod import cumprod
from jaxflow.control._fold import fold
from jaxflow.control._job import Result
from jaxflow.control._run import run
from jaxflow.control._while_loop import while_loop
from jaxflow.control.graph.builder import Graph
from jaxflow.control.graph.lowered import Lowered
from jaxflow.control.graph.nodes import Operation, Value
from jaxflow.control.graph.tensorflow.importing import import_graph_def

__all__ = [
    "Graph",
    "Lowered",
    "Operation",
    "Result",
    "Value",
    "cumprod",
    "fold",
    "import_graph_def",
    "run",
    "while_loop",
]
