"""Whole loops inside one CUDA graph, which jaxflow will ask for only once it is seen to help."""

import dataclasses
from collections.abc import Callable
from unittest import mock

from benchmarks.accelerator.comparison import Comparison, PyTree, Settings
from benchmarks.timing import Contender
from jaxflow._programs.compiling import BoundedJit
from jaxflow.control import _chunks

LOOPS_IN_GRAPHS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CONVOLUTION,CUSTOM_CALL,CONDITIONAL,WHILE"
    )
}
"""As `compiler_options`. XLA's default leaves out the last two."""


def with_run_in_graphs(row: Callable[[Settings], Comparison], settings: Settings) -> Comparison:
    """That row, with the program that steps through a block compiled so. Peers are unchanged."""
    comparison, default = row(settings), _chunks.KEEPING
    in_graphs = BoundedJit(default.function, **default.options, compiler_options=LOOPS_IN_GRAPHS)

    def start() -> Contender:
        contender = comparison.ours.start()

        def take(steps: int) -> PyTree:
            with mock.patch.object(_chunks, "KEEPING", in_graphs):
                return contender(steps)

        return take

    return dataclasses.replace(comparison, ours=dataclasses.replace(comparison.ours, start=start))
