"""Convnets trained by `fold`, `run` and `while_loop`, against a Python loop over a jitted step."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from benchmarks.timing import medians

STEPS, BATCH = 100, 32
Model = tuple[Any, Callable[[Any, jax.Array], jax.Array], tuple[int, ...]]
"""Its parameters, its function of those and a batch, and the shape of one input."""


def by_hand(layout: str, wrap: Callable[[Any], Any] = lambda f: f, **options: Any) -> Model:
    inputs, kernel = layout.split()
    extent = {"H": 28, "W": 28} if "H" in inputs else {"W": 256}
    groups = options.get("feature_group_count", 1)
    rng, ones = np.random.default_rng(0), (1,) * len(extent)
    shape = [{"I": 16 // groups, "O": 16}.get(axis, 3) for axis in kernel]
    weights = [jnp.asarray(rng.normal(0, 0.1, shape), jnp.float32) for _ in range(3)]

    @wrap
    def layer(x: jax.Array, w: jax.Array) -> jax.Array:
        numbers = inputs, kernel, inputs
        settings = {"window_strides": ones, "padding": "SAME", "dimension_numbers": numbers}
        return jax.nn.relu(jax.lax.conv_general_dilated(x, w, **settings | options))

    def apply(weights: Any, x: jax.Array) -> jax.Array:
        for w in weights:
            x = layer(x, w)
        return x

    return weights, apply, tuple((extent | {"C": 16})[axis] for axis in inputs[1:])


def with_custom_vjp(layer: Any) -> Any:
    custom = jax.custom_vjp(layer)
    custom.defvjp(lambda *x: (layer(*x), x), lambda x, g: jax.vjp(layer, *x)[1](g))
    return custom


def with_flax() -> Model:
    nn = importlib.import_module("flax.linen")
    pool = partial(nn.max_pool, window_shape=(2, 2), strides=(2, 2))
    layers = nn.Conv(16, (3, 3)), nn.relu, pool, nn.Conv(32, (3, 3), 2), nn.relu
    model = nn.Sequential([*layers, nn.ConvTranspose(8, (3, 3), (2, 2))])
    return model.init(jax.random.key(0), jnp.ones((1, 28, 28, 3))), model.apply, (28, 28, 3)


def with_equinox(rank: int) -> Model:
    eqx = importlib.import_module("equinox")
    keys = jax.random.split(jax.random.key(0), 3)
    sizes = zip((3, 16, 16), keys, strict=True)
    layers = [eqx.nn.Conv(rank, size, 16, 3, padding=1, key=key) for size, key in sizes]

    def apply(layers: Any, x: jax.Array) -> jax.Array:
        for layer in layers:
            x = jax.nn.relu(jax.vmap(layer)(x))
        return x

    return layers, apply, (3, 28, 28) if rank == 2 else (3, 256)


MODELS: dict[str, Callable[[], Model]] = {
    "2-D, channels last": partial(by_hand, "NHWC HWIO"),
    "2-D, channels first": partial(by_hand, "NCHW OIHW"),
    "1-D, channels last": partial(by_hand, "NWC WIO"),
    "1-D, channels first, dilated": partial(by_hand, "NCW OIW", rhs_dilation=(4,)),
    "strided": partial(by_hand, "NCHW OIHW", window_strides=(2, 2)),
    "1-D, depthwise": partial(by_hand, "NCW OIW", feature_group_count=16),
    "in `jit`": partial(by_hand, "NCHW OIHW", jax.jit),
    "in `remat`": partial(by_hand, "NCHW OIHW", jax.checkpoint),
    "in `custom_vjp`": partial(by_hand, "NCHW OIHW", with_custom_vjp),
    "Flax, pooled and transposed": with_flax,
    "Equinox, 2-D": partial(with_equinox, 2),
    "Equinox, 1-D": partial(with_equinox, 1),
}


def measure(name: str) -> None:
    params, apply, shape = MODELS[name]()
    batches = jax.random.normal(jax.random.key(1), (STEPS, BATCH, *shape))
    ds, listed = jf.data.from_arrays(batches), list(batches)

    @jax.jit
    def step(params: Any, x: jax.Array) -> Any:
        grads = jax.grad(lambda p: jnp.mean(apply(p, x) ** 2))(params)
        return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads)

    def python_loop() -> Any:
        result = params
        for x in listed:
            result = step(result, x)
        return result

    def next_step(loop: tuple[jax.Array, Any]) -> Any:
        return loop[0] + 1, step(loop[1], batches[loop[0]])

    def with_no_metrics(params: Any, x: jax.Array) -> Any:
        return step(params, x), None

    calls = {
        "Python": python_loop,
        "fold": lambda: jf.control.fold(step, params, ds),
        "run": lambda: jf.control.run(with_no_metrics, params, ds, progress=False).carry,
        "while_loop": lambda: jf.control.while_loop(lambda x: x[0] < STEPS, next_step, (0, params)),
    }
    for call in calls.values():
        call()
    alone, *others = medians(calls, 5).values()
    ratios = " | ".join(f"{seconds / alone:.2f}" for seconds in others)
    print(f"| {name} | {alone / STEPS * 1e3:.1f} | {ratios} |", flush=True)


def main(names: list[str]) -> None:
    print(f"jax {jax.__version__}; {jax.devices()[0].device_kind}\n")
    print("| model | Python loop, ms a step | `fold` | `run` | `while_loop` |")
    print("|---|--:|--:|--:|--:|")
    for name in names or MODELS:
        measure(name)


if __name__ == "__main__":
    main(sys.argv[1:])
