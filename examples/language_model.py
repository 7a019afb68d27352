"""Trains a small character model on packed lines of text, mixing two sources by weight.

    python examples/language_model.py TEXT [OTHER_TEXT]

With one file, the sources are its short lines and its long ones.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf

CONTEXT, WIDTH, ROW, LONGEST = 8, 128, 128, 256
Params = dict[str, jax.Array]


def documents(path: Path) -> jf.data.Dataset:
    """A padded row of bytes for each line, or for each part of a very long one."""
    lines = [line + b"\n" for line in path.read_bytes().splitlines() if line.strip()]
    parts = [line[n : n + LONGEST] for line in lines for n in range(0, len(line), LONGEST)]
    if len(parts) < 20:
        raise SystemExit(f"{path} has {len(parts)} lines of text. Pass a file with at least 20.")
    tokens = np.array(parts).view(np.uint8).reshape(len(parts), -1)
    mask = np.arange(tokens.shape[1]) < np.array([[len(part)] for part in parts])
    return jf.data.from_arrays(jf.data.Masked(tokens, mask))


def losses(params: Params, row: dict[str, jax.Array]) -> jax.Array:
    """Predicts each byte from those before it, but never from another document's."""
    tokens, hidden = row["tokens"].astype(jnp.int32), params["bias"]
    for distance in range(1, CONTEXT + 1):
        seen = params["embeddings"][distance - 1, jnp.roll(tokens, distance)]
        hidden += jnp.where((row["positions"] >= distance)[:, None], seen, 0)
    logits = jax.nn.relu(hidden) @ params["readout"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens)


def main(*paths: Path, steps: int = 1000) -> None:
    splits = [documents(path).split([0.9, 0.1], key=0) for path in paths]
    sources = [train.shuffle(number) for number, (train, _) in enumerate(splits)]
    if len(sources) == 1:
        typical = np.median(
            [line.mask.sum() for line in jax.device_get(list(sources[0].take(500)))]
        )
        sources = [
            sources[0].filter(lambda line: line.mask.sum() >= typical),
            sources[0].filter(lambda line: line.mask.sum() <= typical),
        ]
    packed = [source.repeat().pack(ROW) for source in sources]
    batches = jf.data.mix(packed, [0.75, 0.25]).batch(16)

    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    def step(carry: tuple[Params, optax.OptState], batch: dict[str, jax.Array]) -> tuple:
        def loss(params: Params) -> jax.Array:
            each = jax.vmap(losses, (None, 0))(params, batch)
            return jf.data.masked_mean(each, batch["segment_ids"] > 0)

        value, gradient = jax.value_and_grad(loss)(carry[0])
        updates, moments = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), moments), {"loss": value}

    params = {
        "embeddings": 0.1 * jax.random.normal(jax.random.key(0), (CONTEXT, 256, WIDTH)),
        "bias": jnp.full(WIDTH, 0.1),
        "readout": jnp.zeros((WIDTH, 256)),
    }
    params, _ = jf.control.run(
        step, (params, optimizer.init(params)), batches, until_step=steps
    ).carry

    def score(totals: jax.Array, row: dict[str, jax.Array]) -> jax.Array:
        real = row["segment_ids"] > 0
        return totals + jnp.stack([jnp.where(real, losses(params, row), 0).sum(), real.sum()])

    for path, (_, held_out) in zip(paths, splits, strict=True):
        rows = held_out.pack(ROW, whole_documents=True)
        (total, count), _ = jf.control.fold(score, jnp.zeros(2), rows)
        print(f"{path.name}: {total / count / np.log(2):.2f} bits per byte on {count:.0f} held out")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("other_text", type=Path, nargs="?")
    main(*filter(None, vars(parser.parse_args()).values()))
