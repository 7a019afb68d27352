"""Trains a small byte model on three corpora of packed text, on all devices. It can be killed.

    python examples/language_model.py PROSE.txt CODE.txt ANSWERS.tsv --folder job
    python examples/language_model.py PROSE.txt CODE.txt ANSWERS.tsv --folder job --batch-size 32

The second command continues the first from the very next row, at twice the batch size. Each line
is a document. What comes before a tab is a prompt, which the model reads but is not trained on.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf

CONTEXT, WIDTH, LENGTH = 8, 128, 128
Params = dict[str, jax.Array]
Rows = dict[str, jax.Array]


def corpus(path: Path, folder: Path) -> jf.data.Dataset:
    """Tokenizes a file once, and maps the result from the disk, so it may be larger than memory."""
    tokens, loss, offsets = (folder / f"{path.name}.{name}" for name in ("tokens", "loss", "npy"))
    if not offsets.exists():
        lengths = [0]
        with path.open("rb") as lines, tokens.open("wb") as text, loss.open("wb") as flags:
            for line in filter(bytes.strip, lines):
                prompt = line.find(b"\t") + 1
                lengths.append(text.write(line))
                flags.write(bytes(prompt) + b"\1" * (len(line) - prompt))
        if len(lengths) <= 20:
            raise SystemExit(f"{path} has {len(lengths) - 1} lines of text. Pass one with 20.")
        np.save(partial := folder / "partial.npy", np.cumsum(lengths))
        partial.rename(offsets)  # Last, so that a kill leaves nothing that looks finished.
    values = {"tokens": np.memmap(tokens, np.uint8, "r"), "loss": np.memmap(loss, bool, "r")}
    return jf.data.from_ragged(values, np.load(offsets, mmap_mode="r"))


def losses(params: Params, rows: Rows) -> jax.Array:
    """Predicts each byte from those before it, but never from another document's."""
    tokens, hidden = rows["tokens"].astype(jnp.int32), params["bias"][None, None]
    for distance in range(1, CONTEXT + 1):
        seen = params["embeddings"][distance - 1, jnp.roll(tokens, distance, axis=1)]
        hidden += jnp.where((rows["positions"] >= distance)[..., None], seen, 0)
    logits = jax.nn.relu(hidden) @ params["readout"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens)


def main(paths: list[Path], folder: Path, batch_size: int = 16, rows: int = 16_000) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    splits = [corpus(path, folder).split([0.9, 0.1], key=0) for path in paths]
    packed = [train.shuffle(n).repeat().pack(LENGTH) for n, (train, _) in enumerate(splits)]
    # The last quarter is mostly answers. It is counted in rows, so it holds at any batch size.
    weights = {0: [0.6, 0.3, 0.1], rows * 3 // 4: [0.2, 0.2, 0.6]}
    batches = jf.data.mix(packed, weights).batch(batch_size).distribute()
    optimizer = optax.scale_by_adam()

    def step(carry: dict, batch: Rows) -> tuple[dict, dict]:
        def loss(params: Params) -> jax.Array:
            return jf.data.masked_mean(losses(params, batch), batch["loss"])  # Padding is false.

        value, gradient = jax.value_and_grad(loss)(carry["params"])
        updates, moments = optimizer.update(gradient, carry["moments"])
        rate = optax.cosine_decay_schedule(0.01, rows)(carry["rows"])
        params = jax.tree.map(lambda x, update: x - rate * update, carry["params"], updates)
        return {"params": params, "moments": moments, "rows": carry["rows"] + batch_size}, {
            "loss": value
        }

    params = {
        "embeddings": 0.1 * jax.random.normal(jax.random.key(0), (CONTEXT, 256, WIDTH)),
        "bias": jnp.full(WIDTH, 0.1),
        "readout": jnp.zeros((WIDTH, 256)),
    }
    result = jf.control.run(
        step,
        {"params": params, "moments": optimizer.init(params), "rows": 0},
        batches,
        until_step=rows // batch_size,
        checkpoint_dir=folder / "checkpoints",
        save_every=20,
        changed="batch",
    )
    trained = int(result.carry["rows"])
    print(f"Trained on {trained:,} rows; this run began at step {result.first_step}.")

    def scored(batch: Rows) -> tuple[jax.Array, jax.Array]:
        each = jnp.where(batch["loss"], losses(result.carry["params"], batch), 0)
        return each.sum(axis=1), batch["loss"].sum(axis=1)

    for path, (_, held_out) in zip(paths, splits, strict=True):
        total, count = jf.control.predict(scored, held_out.pack(LENGTH, whole_documents=True), 16)
        print(f"{path.name}: {total.sum() / count.sum() / np.log(2):.2f} bits per byte, held out")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", type=Path, nargs=3, help="prose, code, and prompts with answers")
    parser.add_argument("--folder", type=Path, required=True, help="for tokens and checkpoints")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rows", type=int, default=16_000, help="how many to train on")
    main(**vars(parser.parse_args()))
