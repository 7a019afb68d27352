"""Against datarax, which also fetches in compiled code."""

import jax
import jax.numpy as jnp
from datarax.pipeline import Pipeline
from datarax.sources.memory_source import MemorySource, MemorySourceConfig
from flax import nnx

from benchmarks.timing import Contender, compare, drain, heading
from benchmarks.workloads import WORKLOADS, Workload, by_fold, by_scan, fetch_step

Batch = dict[str, jax.Array]


class ReadWindows(nnx.Module):
    """datarax has no compiled windows, so it shuffles their starts and this stage slices."""

    def __init__(self, workload: Workload, series: jax.Array) -> None:
        self.read = workload.read
        self.series = nnx.Variable(series)

    def __call__(self, batch: Batch) -> Batch:
        return {"x": self.read(self.series[...], batch["x"])}


def pipeline(workload: Workload, series: jax.Array) -> Pipeline:
    data = {"x": jnp.arange(workload.count) if workload.window else series}
    return Pipeline(
        source=MemorySource(MemorySourceConfig(shuffle=True), data=data, rngs=nnx.Rngs(0)),
        stages=[ReadWindows(workload, series)] if workload.window else [],
        batch_size=workload.batch,
        rngs=nnx.Rngs(0),
        num_epochs=None,
    )


def scan(pipeline: Pipeline, blank: jax.Array) -> Contender:
    def step(total: jax.Array, batch: Batch) -> tuple[jax.Array, None]:
        return fetch_step(total, batch["x"]), None

    # As a pure function: Pipeline.scan alone spends milliseconds a call in Python, and under
    # nnx.jit it returns a copy of the source.
    graph, state = nnx.split(pipeline)

    @jax.jit(static_argnums=1)
    def compiled(state: nnx.State, steps: int) -> jax.Array:
        return nnx.merge(graph, state, copy=True).scan(step, length=steps, init_carry=blank)[0]

    return lambda steps: compiled(state, steps)


def main() -> None:
    heading("datarax")
    for workload in WORKLOADS:
        series, blank = jnp.asarray(workload.series()), workload.blank()
        ds = workload.dataset(series)
        peer = drain(batch["x"] for batch in pipeline(workload, series))
        compare("Python loop", "datarax", workload.name, peer, drain(ds))
        peer = scan(pipeline(workload, series), blank)
        for task, ours in [("fetch in fold", by_fold), ("fetch in scan", by_scan)]:
            compare(task, "datarax", workload.name, peer, ours(fetch_step, blank, ds))


if __name__ == "__main__":
    main()
