"""`while_loop` against `lax.while_loop`, Equinox's checkpointed loop and a scan of known length."""

from functools import partial
from typing import Any

import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from benchmarks.timing import compiled, medians

LANES = 16


def step(h: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.tanh(h @ weights) + h * 0.01


def by_loop(loop: Any, weights: jax.Array, h: jax.Array, steps: jax.Array) -> jax.Array:
    _, last = loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, step(c[1], weights)), (0, h))
    return jnp.square(last).sum()


def by_scan(length: int, weights: jax.Array, h: jax.Array, _: jax.Array) -> jax.Array:
    last, _ = jax.lax.scan(lambda h, _: (step(h, weights), None), h, length=length)
    return jnp.square(last).sum()


def measure(rows: int, width: int, steps: int) -> None:
    rng = np.random.default_rng(0)
    weights = jnp.array(rng.normal(size=(width, width)) / np.sqrt(width), jnp.float32)
    arguments = weights, jnp.ones((rows, width)), jnp.int32(steps)
    bounded = partial(equinox.internal.while_loop, kind="checkpointed", max_steps=steps)
    losses = {
        "lax.while_loop": partial(by_loop, jax.lax.while_loop),
        "lax.scan": partial(by_scan, steps),
        "Equinox": partial(by_loop, bounded),
        "jaxflow": partial(by_loop, jf.control.while_loop),
        "jaxflow, max_steps": partial(by_loop, partial(jf.control.while_loop, max_steps=steps)),
    }
    forward = {name: compiled(loss, *arguments)[0] for name, loss in losses.items()}
    del losses["lax.while_loop"]
    backward = {k: compiled(jax.value_and_grad(f, (0, 1)), *arguments) for k, f in losses.items()}
    values = medians({name: partial(f, *arguments) for name, f in forward.items()})
    gradients = medians({name: partial(f, *arguments) for name, (f, _) in backward.items()})
    for name, (executable, compiling) in backward.items():
        scratch = executable.memory_analysis().temp_size_in_bytes
        print(
            f"| {rows} x {width} | {steps:,} | {name} | "
            f"{values[name] / values['lax.while_loop']:.2f} | {gradients[name] * 1e3:.3f} | "
            f"{gradients[name] / gradients['lax.scan']:.2f} | {scratch / 1e3:,.0f} | "
            f"{compiling:.2f} |",
            flush=True,
        )


def measure_lanes() -> None:
    """The same program on lanes that stop at different steps."""
    lanes = jax.vmap(partial(by_loop, jf.control.while_loop), (None, 0, 0))
    gradient = jax.jit(jax.grad(lambda *arguments: lanes(*arguments).sum()))
    calls = {
        str(n): partial(gradient, jnp.eye(32), jnp.ones((LANES, 8, 32)), counts)
        for n in (5, 200, 20_000)
        for counts in [jnp.linspace(0, n, LANES).astype(jnp.int32)]
    }
    jax.block_until_ready(calls["5"]())
    for steps, seconds in medians(calls, 5).items():
        print(f"vmap, longest of {LANES} lanes {steps} steps: {seconds * 1e3:.2f} ms")


def main() -> None:
    print(f"jax {jax.__version__}, equinox {equinox.__version__}\n")
    print(
        "| carry | steps | loop | forward / lax.while_loop | gradient, ms | gradient / scan | "
        "gradient's scratch, kB | compiling it, s |\n|---|--:|---|--:|--:|--:|--:|--:|"
    )
    for rows, width in (8, 32), (1, 16), (64, 128):
        for steps in 5, 200, 20_000:
            measure(rows, width, steps)
    print()
    measure_lanes()


if __name__ == "__main__":
    main()
