"""What it costs to trace functions at every call, and the memory that many pipelines leave."""

import itertools
import resource
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf
from benchmarks.timing import medians

ROWS = np.random.default_rng(0).normal(size=(4096, 32)).astype(np.float32)


def repeated_calls() -> None:
    optimizer, ds = optax.adam(1e-3), jf.data.from_arrays(ROWS).batch(128)
    weights = [jnp.eye(32)] * 4
    carry = weights, optimizer.init(weights)

    def step(carry: Any, x: jax.Array) -> Any:
        def loss(weights: Any) -> jax.Array:
            h = x
            for w in weights:
                h = jax.nn.relu(h @ w)
            return jnp.mean((h - x) ** 2)

        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    jitted, batches = jax.jit(step), jnp.asarray(ROWS).reshape(-1, 128, 32)
    calls = {
        "`lax.scan` over a new lambda": lambda: jax.lax.scan(
            lambda c, x: (step(c, x), None), carry, batches
        ),
        "`fold` over a new lambda": lambda: jf.control.fold(lambda c, x: step(c, x), carry, ds),
        "`fold` over a jitted step": lambda: jf.control.fold(jitted, carry, ds),
    }
    for call in calls.values():
        call()
    print("| 32 Adam steps of a four-layer MLP, called again | ms |\n|---|--:|")
    for name, seconds in medians(calls, 5).items():
        print(f"| {name} | {seconds * 1e3:.1f} |")


def many_pipelines(distinct: bool, count: int = 500) -> None:
    def use(offset: float) -> None:
        ds = jf.data.from_arrays(ROWS).map(lambda x: x * 2 + offset).shuffle(0).batch(32)
        list(itertools.islice(ds, 2))

    def peak() -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 10**6

    use(-1.0)
    before, start = peak(), time.perf_counter()
    for number in range(count):
        use(float(number * distinct))
    each = (time.perf_counter() - start) / count * 1e3
    body = "another constant" if distinct else "the same body"
    print(f"| {count}, each with {body} | {each:.1f} | {peak() - before} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        many_pipelines(sys.argv[1] == "distinct")
    else:
        repeated_calls()
        print("\n| pipelines with new lambdas | ms each | memory left, MB |")
        print("|---|--:|--:|", flush=True)
        for kind in "same", "distinct":
            subprocess.run([sys.executable, "-m", "benchmarks.functions", kind], check=True)
