"""An imported loop against a TensorFlow session and `lax.while_loop`; and the time to lower."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

import jaxflow as jf
from benchmarks.timing import medians

STEPS = 20_000
v1 = tf.compat.v1


def loop(library: Any, while_loop: Any, h: Any, weights: Any, steps: Any) -> Any:
    def body(i: Any, h: Any) -> Any:
        return i + 1, library.tanh(h @ weights) + 1

    return while_loop(lambda i, _: i < steps, body, (0, h))[1]


def lax_loop(cond: Any, body: Any, init: Any) -> Any:
    return jax.lax.while_loop(lambda c: cond(*c), lambda c: body(*c), init)


def measure_loop(version: int) -> None:
    rng = np.random.default_rng(0)
    h, weights = (rng.normal(size=(n, 32)).astype(np.float32) / 32 for n in (8, 32))
    v1.enable_control_flow_v2() if version == 2 else v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        fed = v1.placeholder("float32", h.shape, "h"), v1.placeholder("int32", (), "steps")
        last = tf.identity(loop(tf, tf.while_loop, fed[0], weights, fed[1]), "last")
    imported = jf.control.import_graph_def(graph.as_graph_def(), ["h", "steps"], ["last"])
    by_hand = jax.jit(lambda h, steps: loop(jnp, lax_loop, h, weights, steps))
    with v1.Session(graph=graph) as session:
        calls = {
            "TensorFlow": partial(session.run, last, {fed[0]: h, fed[1]: STEPS}),
            "lax": partial(by_hand, h, STEPS),
            "jaxflow": lambda: imported(h, STEPS)[0],
        }
        for call in calls.values():
            np.testing.assert_allclose(call(), calls["TensorFlow"](), atol=1e-5)
        theirs, floor, ours = (seconds * 1e3 for seconds in medians(calls, 21).values())
    print(
        f"| version {version} | {theirs:.1f} | {floor:.1f} | {ours:.1f} | {theirs / ours:.1f} | "
        f"{ours / floor:.2f} |"
    )


def measure_lowering(size: int) -> None:
    """One loop whose body is a chain, with a condition in every hundred nodes."""
    g = jf.control.Graph()
    x = g.placeholder("x", jnp.float32)
    merge = g.merge(g.enter(x, "loop"))
    last, live = g.switch(merge, g.loop_cond(g.apply(lambda x: x < 9, merge)))
    while (count := len(g.operations)) < size:
        for _ in range(96):
            live = g.apply(jnp.sin, live)
        no, yes = g.switch(live, g.apply(partial(jnp.less, count), live))
        live = g.merge(no, g.apply(jnp.cos, yes))
    g.next_iteration(live, to=merge)
    start = time.perf_counter()
    function = g.lower([x], [g.exit(last)])
    planned = time.perf_counter()
    jax.jit(function).lower(0.0)
    done = time.perf_counter()
    per_node = (done - start) / size * 1e6
    print(f"| {size:,} | {planned - start:.3f} | {done - planned:.2f} | {per_node:.0f} |")


def main() -> None:
    print(f"jax {jax.__version__}, tensorflow {tf.__version__}\n")
    print(
        "| control flow | session, ms | lax, ms | jaxflow, ms | session / jaxflow | jaxflow / lax |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for version in 1, 2:
        measure_loop(version)
    print("\n| nodes | lower, s | tracing to StableHLO, s | µs per node |\n|--:|--:|--:|--:|")
    for size in 1_000, 3_000, 10_000:
        measure_lowering(size)


if __name__ == "__main__":
    main()
