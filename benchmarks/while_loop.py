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


def reading(weights: jax.Array, xs: jax.Array, by_scan: bool) -> jax.Array:
    if by_scan:
        return jax.lax.scan(lambda h, x: (step(h + x, weights), None), xs[0], xs)[0].sum()
    return jf.control.while_loop(
        lambda c: c[0] < len(xs), lambda c: (c[0] + 1, step(c[1] + xs[c[0]], weights)), (0, xs[0])
    )[1].sum()


def writing(weights: jax.Array, xs: jax.Array, by_scan: bool) -> jax.Array:
    def body(carry: Any) -> Any:
        t, h = carry[0], step(carry[1], weights)
        return t + 1, h, carry[2].at[t].set(h)

    if by_scan:
        rows = jax.lax.scan(lambda h, _: (step(h, weights),) * 2, xs[0], length=len(xs))[1]
    else:
        start = 0, xs[0], jnp.zeros_like(xs)
        rows = jf.control.while_loop(lambda c: c[0] < len(xs), body, start)[2]
    return jnp.square(rows).sum()


def measure_rows(loss: Any, steps: int) -> None:
    """The gradient of a loop that touches one row of a long array at each step."""
    arguments = jnp.eye(32) * 0.9, jnp.full((steps, 8, 32), 0.1)
    both = {
        name: compiled(jax.grad(partial(loss, by_scan=name == "scan"), (0, 1)), *arguments)[0]
        for name in ("scan", "jaxflow")
    }
    scan, ours = medians({name: partial(f, *arguments) for name, f in both.items()}).values()
    scratch = [round(f.memory_analysis().temp_size_in_bytes / 1e3) for f in both.values()]
    print(
        f"{loss.__name__} {steps:,} rows: {ours * 1e3:.1f} ms, {scan / ours:.2f} of scan's speed; "
        f"scratch of scan and jaxflow, kB: {scratch}"
    )


def measure_large_carry() -> None:
    carry, ds = jax.ShapeDtypeStruct((6_250_000,), np.float32), jf.data.range(10**6).map(jnp.sin)

    def update(c: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.tanh(c * x)

    def folded(steps: int | None, c: jax.Array) -> jax.Array:
        return jf.control.fold(update, c, ds, steps=steps)[0].sum()

    def scanned(c: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda c, x: (update(c, x), None), c, jnp.arange(3.0))[0].sum()

    losses = {
        "scan of 3 steps": scanned,
        **{f"fold, steps={steps}": partial(folded, steps) for steps in (3, 1000, None)},
        "while_loop": lambda c: jf.control.while_loop(lambda c: c[0] < 2, jnp.sin, c).sum(),
    }
    for name, loss in losses.items():
        scratch = compiled(jax.grad(loss), carry)[0].memory_analysis().temp_size_in_bytes
        print(f"A gradient over a 25 MB carry, {name}: {scratch / 1e6:,.0f} MB")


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
    for loss in reading, writing:
        for steps in 300, 3000:
            measure_rows(loss, steps)
    measure_large_carry()


if __name__ == "__main__":
    main()
