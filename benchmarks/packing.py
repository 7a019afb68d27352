"""`pack` and `pad` on documents of real lengths, against Grain and NumPy; and how they scale."""

import itertools
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf

DOCUMENTS, LENGTH, BATCH, ROUNDS = 20_000, 2048, 16, 7
NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def corpus(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Log-normal lengths, with a median of 200 and a tail past 20,000."""
    random = np.random.default_rng(0)
    offsets = np.cumsum([0, *(random.lognormal(np.log(200), 1.3, count).astype(int) + 1)])
    return random.integers(1, 50_000, offsets[-1], np.int32), offsets


def on_disk(tokens: np.ndarray, folder: str) -> np.ndarray:
    np.save(path := Path(folder, f"{len(tokens)}.npy"), tokens)
    return np.load(path, mmap_mode="r")


def looped(batches: Iterable[Any]) -> Any:
    for batch in batches:  # noqa: B007
        pass
    return batch


def folded(ds: jf.data.Dataset, **options: Any) -> Any:
    """Every entry of every batch is read."""
    zeros = jax.tree.map(jnp.zeros_like, ds.element_spec)
    return jf.control.fold(partial(jax.tree.map, jnp.add), zeros, ds, **options)[0]


def seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def compare(task: str, peer: Callable[[], Any], ours: dict[str, jf.data.Dataset]) -> None:
    calls = [peer, *(partial(read, ds) for ds in ours.values() for read in (looped, folded))]
    jax.clear_caches()
    first, *rounds = ([seconds(call) for call in calls] for _ in range(1 + ROUNDS))
    theirs, *times = map(statistics.median, zip(*rounds, strict=True))
    cells = iter(
        f"{theirs / x:.1f} ({theirs / y:.1f})" for x, y in zip(times, first[1:], strict=True)
    )
    for name in ours:
        print(
            f"| {task} | {name} | {theirs * 1e3:.0f} | {next(cells)} | {next(cells)} |", flush=True
        )


def by_grain(documents: list[np.ndarray], whole: bool) -> Any:
    """Its first-fit takes no document longer than a row, so those are cut beforehand."""
    if whole:
        documents = [x[n : n + LENGTH] for x in documents for n in range(0, len(x), LENGTH)]
    source = grain.MapDataset.source([{"tokens": x} for x in documents]).shuffle(0)
    packer = grain.experimental.ConcatThenSplitIterDataset
    if whole:
        packer = partial(grain.experimental.FirstFitPackIterDataset, num_packing_bins=8)
    rows = packer(source.to_iter_dataset(NO_THREADS), length_struct={"tokens": LENGTH})
    return rows.batch(BATCH, drop_remainder=True)


def padded_by_hand(documents: list[np.ndarray]) -> Iterable[Any]:
    order = np.random.default_rng(0).permutation(len(documents))
    for numbers in order.reshape(-1, BATCH).tolist():
        tokens, mask = np.zeros((BATCH, LENGTH), np.int32), np.zeros((BATCH, LENGTH), bool)
        for row, number in enumerate(numbers):
            kept = documents[number][:LENGTH]
            tokens[row, : len(kept)], mask[row, : len(kept)] = kept, True
        yield jax.device_put((tokens, mask))


def against_peers(folder: str) -> None:
    tokens, offsets = corpus(DOCUMENTS)
    documents = np.split(tokens, offsets[1:-1])
    sources = {
        "`from_ragged`, memory": jf.data.from_ragged(tokens, offsets).shuffle(0),
        "`from_ragged`, file": jf.data.from_ragged(on_disk(tokens, folder), offsets).shuffle(0),
        "a list of arrays": jf.data.from_source(documents).shuffle(0),
    }
    print(f"{len(tokens):,} tokens; the longest document has {np.diff(offsets).max():,}\n")
    print("| task | from | peer, ms | loop (first) | `fold` (first) |\n|---|---|--:|--:|--:|")
    for task, whole in ("end to end", False), ("whole documents", True):
        peer = by_grain(documents, whole)
        ours = {
            k: x.pack(LENGTH, whole_documents=whole).batch(BATCH, True) for k, x in sources.items()
        }
        compare(task, partial(looped, peer), ours)
    fills = [
        np.mean([batch[name] > 0 for batch in batches])
        for batches, name in [
            (peer, "tokens_segment_ids"),
            (ours["a list of arrays"], "segment_ids"),
        ]
    ]
    ours = {k: x.pad(LENGTH, too_long="truncate").batch(BATCH) for k, x in sources.items()}
    compare("`pad`, against NumPy", lambda: looped(padded_by_hand(documents)), ours)
    print(f"\nWhole documents fill {fills[0]:.2%} of Grain's rows, and {fills[1]:.2%} of ours.")


def scaling(folder: str, steps: int = 250) -> None:
    print("\n| from | whole | documents | µs a batch | scratch, MB | handle |")
    print("|---|---|--:|--:|--:|--:|")
    corpora = [corpus(count) for count in (DOCUMENTS, 10 * DOCUMENTS)]
    for name, whole in itertools.product(["memory", "file"], [False, True]):
        for tokens, offsets in corpora:
            stored = tokens if name == "memory" else on_disk(tokens, folder)
            rows = jf.data.from_ragged(stored, offsets).shuffle(0).repeat()
            ds = rows.pack(LENGTH, whole_documents=whole).batch(BATCH)
            call = partial(folded, ds, steps=steps)
            each = statistics.median([seconds(call) for _ in range(ROUNDS + 1)][1:]) / steps
            if name == "memory":
                compiled = jax.jit(partial(folded, steps=steps)).lower(ds).compile()
                scratch = compiled.memory_analysis().temp_size_in_bytes
            else:
                tracemalloc.start()
                call()
                scratch = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
            handle = ds.to_string_handle(jf.control.fold(lambda *_: (), (), ds, steps=steps)[1])
            figures = f"{each * 1e6:.0f} | {scratch / 1e6:.1f} | {len(handle)}"
            print(f"| {name} | {whole} | {len(offsets) - 1:,} | {figures} |", flush=True)


def main() -> None:
    print(f"jax {jax.__version__}, grain {grain.__version__}; {jax.devices()[0].device_kind}")
    with tempfile.TemporaryDirectory() as folder:
        against_peers(folder)
        scaling(folder)


if __name__ == "__main__":
    main()
