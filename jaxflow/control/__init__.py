"""Loops that compile together with their data."""

from jaxflow.control._cumprod.front import cumprod
from jaxflow.control._fold import fold
from jaxflow.control._predict import predict
from jaxflow.control._while_loop import while_loop
from jaxflow.control.graph.builder import Graph
from jaxflow.control.graph.lowered import Lowered
from jaxflow.control.graph.nodes import Operation, Value
from jaxflow.control.graph.tensorflow.importing import import_graph_def
from jaxflow.control.training.load import Checkpoint, load
from jaxflow.control.training.results import Best, Result, Validation
from jaxflow.control.training.run import run

__all__ = [
    "Best",
    "Checkpoint",
    "Graph",
    "Lowered",
    "Operation",
    "Result",
    "Validation",
    "Value",
    "cumprod",
    "fold",
    "import_graph_def",
    "load",
    "predict",
    "run",
    "while_loop",
]
