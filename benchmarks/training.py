"""`run` with a large carry, and its saves, each beside what one would write by hand."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf

CARRY_BYTES = 400 * 10**6
STEPS, ROUNDS, SAVES = 200, 5, 11
DATA = jf.data.range(10**6).map(jnp.sin)


def start(leaves: int) -> list[jax.Array]:
    make = jax.jit(lambda n: jnp.arange(CARRY_BYTES // 4 // leaves, dtype=float) + n)
    return jax.block_until_ready([make(n) for n in range(leaves)])


def step(carry: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    return [0.99 * weights + x for weights in carry], x


donating = jax.jit(step, donate_argnums=0)


def by_loop(carry: Any, steps: int, look: Callable[[int, Any], Any] | None = None) -> Any:
    for number, x in enumerate(np.sin(np.arange(steps, dtype=np.float32)), 1):
        carry, _ = donating(carry, x)
        if look is not None:
            look(number, jax.block_until_ready(carry))
    return carry


def by_run(carry: Any, steps: int, **options: Any) -> Any:
    return jf.control.run(step, carry, DATA, until_step=steps, progress=False, **options).carry


def reads_it(result: Any) -> None:
    float(result.carry[0][0])


WAYS: dict[str, Callable[[Any, int], Any]] = {
    "a loop over a donating step": by_loop,
    "`run`": by_run,
    "`run`, with a callback that reads the carry every 10 steps": lambda carry, steps: by_run(
        carry, steps, every=10, callback=reads_it
    ),
    "`run(donate=True)`": lambda carry, steps: by_run(carry, steps, donate=True),
}


def timed(call: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    jax.block_until_ready(call(*arguments))
    return time.perf_counter() - began


def peak_in_carries(name: str, leaves: int) -> float:
    command = [sys.executable, "-m", "benchmarks.training", name, str(leaves)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def report_peak(name: str, leaves: str) -> None:
    def peak() -> int:
        kilobytes = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * kilobytes

    jax.block_until_ready(WAYS[name]([jnp.zeros(9) for _ in range(int(leaves))], 1))
    before, carry = peak(), start(int(leaves))
    jax.block_until_ready(WAYS[name](carry, 40))
    print((peak() - before) / CARRY_BYTES)


def large_carry(peaks: dict[tuple[str, int], float]) -> None:
    print("| arrays | way | time / loop's | first call / loop's | peak, in carries |")
    print("|--:|---|--:|--:|--:|")
    for leaves in (1, 100):
        rounds = []
        for number in range(1 + ROUNDS):
            times = []
            for way in WAYS.values():
                if not number:
                    jax.clear_caches()
                times.append(timed(way, start(leaves), STEPS))
            rounds.append([each / times[0] for each in times])
        later = map(statistics.median, zip(*rounds[1:], strict=True))
        for name, first, ratio in zip(WAYS, rounds[0], later, strict=True):
            print(f"| {leaves} | {name} | {ratio:.2f} | {first:.2f} | {peaks[name, leaves]:.1f} |")


def pause(marks: list[float], period: int) -> float:
    """How much longer the two steps around a save take than any others, in milliseconds."""
    spans = np.subtract(marks[2:], marks[:-2])
    return 1e3 * (np.median(spans[period - 2 :: period]) - np.median(spans))


def saves(period: int = 30) -> None:
    import orbax.checkpoint as ocp

    def mark(number: int, folder: str, marks: list[float]) -> None:
        """The last save is left to finish in good time, so that the disk's speed does not count."""
        if number % period == period // 2:
            while any(Path(folder).glob("*tmp*")):
                time.sleep(0.05)
            time.sleep(0.3)
        marks.append(time.perf_counter())

    def with_orbax(leaves: int, folder: str, marks: list[float]) -> None:
        def look(number: int, carry: Any) -> None:
            if not number % period:
                manager.save(number, args=ocp.args.PyTreeSave(carry))
            mark(number, folder, marks)

        # Uncompressed, as ours are. Compressing would take the cores from the steps.
        handler = ocp.PyTreeCheckpointHandler(use_compression=False)
        options = ocp.CheckpointManagerOptions(max_to_keep=3)
        with ocp.CheckpointManager(folder, options=options, item_handlers=handler) as manager:
            by_loop(start(leaves), SAVES * period + 2, look)

    def with_run(leaves: int, folder: str, marks: list[float]) -> None:
        options = {"every": 1, "save_every": period, "checkpoint_dir": folder}
        by_run(
            start(leaves),
            SAVES * period + 2,
            callback=lambda x: mark(x.step, folder, marks),
            **options,
        )

    print("\n| arrays | Orbax's pause, ms | `run`'s pause, ms | ratio |\n|--:|--:|--:|--:|")
    for leaves in (1, 100):
        pauses = []
        for way in (with_orbax, with_run):
            with tempfile.TemporaryDirectory() as folder:
                way(leaves, folder, marks := [])
            pauses.append(pause(marks, period))
        print(f"| {leaves} | {pauses[0]:.0f} | {pauses[1]:.0f} | {pauses[1] / pauses[0]:.2f} |")


def main() -> None:
    # First, since a new process starts with its parent's peak.
    peaks = {(name, leaves): peak_in_carries(name, leaves) for name in WAYS for leaves in (1, 100)}
    print(f"jax {jax.__version__}; {jax.devices()[0].device_kind}\n")
    large_carry(peaks)
    saves()


if __name__ == "__main__":
    report_peak(*sys.argv[1:]) if sys.argv[1:] else main()
