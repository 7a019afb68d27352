"""Every row and its target. To add one, write a function that gives a `Comparison`, and list it."""

from functools import partial

from benchmarks.accelerator import control, forecasting, gathers, jpegs, large_steps, streams
from benchmarks.accelerator.comparison import Group, Row, Target
from benchmarks.accelerator.cuda_graphs import LOOPS_IN_GRAPHS, with_run_in_graphs
from benchmarks.workloads import LARGE_CUMPRODS

STREAM = Target(least=0.7, goal=0.9)
GATHER = Target(least=0.5, goal=0.8)
LARGE_STEP = Target(least=0.95, goal=0.99)
OPTAX = ("optax",)
# By default XLA compiles and tries many Triton kernels for each product of a large model.
CUBLAS_ONLY = "--xla_gpu_enable_triton_gemm=false"
FORECAST_IN_GRAPHS = partial(with_run_in_graphs, forecasting.beside_scan)
GRADIENT_IN_GRAPHS = partial(control.while_loop_gradient, own_options=LOOPS_IN_GRAPHS)


def _cumprod_row(shape: tuple[int, ...], axis: int) -> Row:
    name = f"cumprod-{'x'.join(map(str, shape))}-axis{axis}"
    return Row(name, partial(control.cumprod, shape, axis), Target(least=1, goal=2))


GROUPS = [
    Group(
        [
            Row("forecast-scan", forecasting.beside_scan, Target(least=1, goal=1.5), OPTAX),
            Row("forecast-dataloader", forecasting.beside_loader, Target(least=10, goal=50), OPTAX),
            Row("stream-filter", streams.after_filter, STREAM, OPTAX),
            Row("stream-scan", streams.after_scan, STREAM, OPTAX),
            Row("stream-shuffle-buffer", streams.after_shuffle_buffer, STREAM, OPTAX),
            Row("stream-pack", streams.after_pack, STREAM, OPTAX),
            Row("gather-windows", gathers.windows, GATHER),
            Row("gather-images", gathers.images, GATHER),
        ]
    ),
    Group(
        [
            Row("graph-forecast-scan", FORECAST_IN_GRAPHS, Target(least=1, goal=1.5), OPTAX),
            Row("graph-while-loop-gradient", GRADIENT_IN_GRAPHS, Target(least=1.5, goal=3)),
        ]
    ),
    Group(
        [
            Row("convnet-memory", large_steps.convnet_from_memory, LARGE_STEP, OPTAX),
            Row("convnet-npy", large_steps.convnet_from_npy, LARGE_STEP, OPTAX),
        ],
        CUBLAS_ONLY,
    ),
    Group(
        [
            Row("transformer-memory", large_steps.transformer_from_memory, LARGE_STEP, OPTAX),
            Row("transformer-npy", large_steps.transformer_from_npy, LARGE_STEP, OPTAX),
            Row(
                "transformer-token-file", large_steps.transformer_from_token_file, LARGE_STEP, OPTAX
            ),
        ],
        CUBLAS_ONLY,
    ),
    Group(
        [
            Row("jpeg", jpegs.decoded, Target(least=1, goal=2), ("PIL",)),
            Row("while-loop-gradient", control.while_loop_gradient, Target(least=1.5, goal=3)),
            *(_cumprod_row(shape, axis) for shape, axis in LARGE_CUMPRODS),
        ]
    ),
]
