"""Times one case by each interface, and its peers by theirs."""

import functools
import gc
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from benchmarks.timing import Contender, seconds
from benchmarks.wide.cases import Batches, Case

FIRST_STEPS = 10
_SCAN_LENGTH = 256


class Times(NamedTuple):
    first: float
    """Seconds from nothing built and nothing compiled to the tenth step."""
    steady: float
    """Seconds for each later step."""


class Cell(NamedTuple):
    ours: Times
    peer: str
    """The quickest in the steady state."""
    first_ratio: float
    steady_ratio: float
    peers: dict[str, Times]


def step(total: jax.Array, batch: Any) -> jax.Array:
    return total + sum(leaf.sum(dtype=leaf.dtype) for leaf in jax.tree.leaves(batch))


def python_loop(start: Batches) -> Contender:
    batches, jitted = iter(start()), jax.jit(step)

    def take(steps: int) -> jax.Array:
        return functools.reduce(jitted, itertools.islice(batches, steps), jnp.float32(0))

    return take


def eager_next(ds: jf.data.Dataset) -> Contender:
    def batches() -> Any:
        state = ds.init()
        while True:
            batch, state = ds.next(state)
            yield batch

    return python_loop(batches)


def by_fold(ds: jf.data.Dataset) -> Contender:
    state, jitted = ds.init(), jax.jit(step)

    def take(steps: int) -> jax.Array:
        nonlocal state
        total, state = jf.control.fold(jitted, jnp.float32(0), ds, state=state, steps=steps)
        return total

    return take


def by_run(ds: jf.data.Dataset) -> Contender:
    state, done, jitted = ds.init(), 0, jax.jit(lambda total, batch: (step(total, batch), None))

    def take(steps: int) -> jax.Array:
        nonlocal state, done
        options: Any = {"state": state, "until_step": done + steps, "progress": False}
        result = jf.control.run(jitted, jnp.float32(0), ds, **options)
        state, done = result.state, result.step
        return result.carry

    return take


def by_scan(gather: Any, arrays: Any, start: Batches) -> Contender:
    arrays, indices = jax.device_put(arrays), iter(start())

    @jax.jit
    def scan(total: jax.Array, arrays: Any, block: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda n, index: (step(n, gather(arrays, index)), None), total, block)[
            0
        ]

    def take(steps: int) -> jax.Array:
        total = jnp.float32(0)
        for _ in range(-(-steps // _SCAN_LENGTH)):
            total = scan(total, arrays, np.stack(list(itertools.islice(indices, _SCAN_LENGTH))))
        return total

    return take


def put_on_all_devices(start: Batches) -> Contender:
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
    # Waiting keeps collectives from piling up, which stalls simulated devices.
    return waiting(python_loop(lambda: (jax.device_put(batch, sharding) for batch in start())))


def waiting(take: Contender) -> Contender:
    return lambda steps: [
        jax.block_until_ready(take(min(8, steps - done))) for done in range(0, steps, 8)
    ]


INTERFACES: dict[str, Callable[[jf.data.Dataset], Contender]] = {
    "loop": lambda ds: python_loop(lambda: ds),
    "next": eager_next,
    "fold": by_fold,
    "run": by_run,
    "distribute": lambda ds: waiting(python_loop(ds.distribute)),
}


def timed(duration: float, start: Callable[[], Contender], multiple: int = 1) -> Times:
    """Each contender runs alone, since one with threads would read ahead on another's time."""
    gc.collect()
    jax.clear_caches()
    started: list[Contender] = []
    first = seconds(lambda steps: started.append(start()) or started[0](steps), FIRST_STEPS)
    steps, rounds = 8 * multiple, list[tuple[float, int]]()
    while len(rounds) < 3:
        taken = seconds(started[0], steps)
        rounds += [(taken, steps)] * (taken > duration / 2)
        steps = -(-int(steps * min(duration / taken, 16) + 1) // multiple) * multiple
    taken, steps = map(
        sum, zip(*rounds[1:], strict=True)
    )  # The first may compile, or drain a buffer.
    return Times(first, taken / steps)


def measure(case: Case, interfaces: list[str]) -> dict[str, Cell]:
    @functools.cache
    def peers(loop: Callable[[Batches], Contender]) -> dict[str, Times]:
        return {
            name: timed(case.round_seconds, functools.partial(loop, start))
            for name, start in case.peers.items()
        }

    @functools.cache
    def scan() -> dict[str, Times]:
        gather = case.gather
        return (
            {"lax.scan": timed(case.round_seconds, lambda: by_scan(*gather), _SCAN_LENGTH)}
            if gather
            else {}
        )

    def cell(interface: str) -> Cell:
        others = peers(put_on_all_devices if interface == "distribute" else python_loop)
        others = others | scan() if interface in ("fold", "run") else others
        ours = timed(case.round_seconds, lambda: INTERFACES[interface](case.build()))
        best = min(others, key=lambda name: others[name].steady)
        first = min(times.first for times in others.values())
        return Cell(ours, best, first / ours.first, others[best].steady / ours.steady, others)

    return {interface: cell(interface) for interface in interfaces}
