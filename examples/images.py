"""Trains a convnet on a folder of JPEGs, in which each class has a folder of its own.

The host decodes and crops each image, with seeded randomness, and the device does mixup. A file
that cannot be decoded is logged and masked. With no folder, it draws some striped pictures first.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import jaxflow as jf

SIDE, BATCH, CHANNELS = 32, 32, (3, 16, 32)


def draw_pictures(folder, count=600):
    """Stripes in three directions, of many sizes and colours, and one file that is cut short."""
    rng, directions = np.random.default_rng(0), {"across": 0, "slanted": 0.8, "upright": 1.6}
    for number in range(count):
        name, angle = list(directions.items())[number % 3]
        rows, columns = np.indices(rng.integers(48, 160, 2))
        wave = np.sin((rows * np.cos(angle) + columns * np.sin(angle)) * rng.uniform(0.15, 0.4))
        pixels = (
            128 + wave[..., None] * rng.uniform(30, 100, 3) + rng.normal(0, 8, (*wave.shape, 3))
        )
        (path := folder / name / f"{number}.jpg").parent.mkdir(exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:700])


def decode(record, rng=None):
    """A random square of the image or, with no `rng`, the middle one."""
    path, label = record
    with Image.open(path) as image:
        side = min(image.size) * (1 if rng is None else rng.uniform(0.6, 1))
        left, top = ((size - side) * (0.5 if rng is None else rng.random()) for size in image.size)
        crop = image.convert("RGB").resize((SIDE, SIDE), box=(left, top, left + side, top + side))
    return {"image": np.asarray(crop), "label": label}


def predict(params, images):
    x = images / 128 - 1
    for kernel in params["kernels"]:
        layout = "NHWC", "HWIO", "NHWC"
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, layout))
    return x.mean((1, 2)) @ params["head"]


def train(images, classes, steps):
    def mixup(batch, key):
        # `filled` puts a real image in each masked place, so no blank one is mixed in.
        rows, share = batch.filled(), jax.random.beta(key, 0.2, 0.2)
        pair = rows["image"].astype(jnp.float32), jax.nn.one_hot(rows["label"], classes)
        mixed = jax.tree.map(lambda x: share * x + (1 - share) * x[::-1], pair)
        return jf.data.Masked(mixed, batch.mask)

    def loss(params, batch):
        images, targets = batch.value
        errors = optax.softmax_cross_entropy(predict(params, images), targets)
        return jf.data.masked_mean(errors, batch.mask)

    def step(carry, batch):
        value, grads = jax.value_and_grad(loss)(carry[0], batch)
        updates, moments = optimizer.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), moments), {"loss": value}

    crops = images.shuffle(1).host_map(decode, key=2, on_error="mask")
    batches = crops.repeat().batch(BATCH).random_map(mixup, 3).distribute()
    kernels = [
        jax.nn.initializers.he_normal()(jax.random.key(n), (3, 3, *CHANNELS[n : n + 2]))
        for n in range(len(CHANNELS) - 1)
    ]
    params, optimizer = (
        {"kernels": kernels, "head": jnp.zeros((CHANNELS[-1], classes))},
        optax.adam(1e-2),
    )
    return jf.control.run(step, (params, optimizer.init(params)), batches, until_step=steps).carry[
        0
    ]


def evaluate(params, images):
    def count(totals, batch):
        right = predict(params, batch.value["image"]).argmax(-1) == batch.value["label"]
        return totals + jnp.stack([(right & batch.mask).sum(), batch.mask.sum()])

    batches = images.host_map(decode, on_error="mask").batch(BATCH, drop_remainder=False)
    return jf.control.fold(count, jnp.zeros(2, int), batches)[0].tolist()


def main(folder=None, steps=150):
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            draw_pictures(folder := Path(scratch))
        paths = sorted(x for x in folder.glob("*/*") if x.suffix.lower() in (".jpg", ".jpeg"))
        if not paths:
            raise SystemExit(f"No JPEG is in a folder of {folder}. Give each class a folder there.")
        classes = sorted({path.parent.name for path in paths})
        images = jf.data.from_source([(path, classes.index(path.parent.name)) for path in paths])
        training, test = images.split([0.8, 0.2], key=0)
        right, total = evaluate(train(training, len(classes), steps), test)
    print(f"{right} of {total} test images are right, among {len(classes)} classes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=150)
    main(**vars(parser.parse_args()))
