"""Trains one forecaster on all devices in two styles: pmap, and jit over a mesh.

To try it on a CPU, simulate devices: JAX_NUM_CPU_DEVICES=4 python examples/data_parallel.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf

CONTEXT, HORIZON, BATCH_PER_DEVICE, EPOCHS = 32, 8, 16, 10


def windows():
    series = np.sin(np.arange(3000) / 7) + np.random.default_rng(0).normal(0, 0.1, 3000)
    return jf.data.from_arrays(series).forecast_windows(CONTEXT, HORIZON)


def loss(weights, batch, axis_name=None):
    """The mean over the real rows of all devices; padding counts for nothing."""
    past, future = batch.filled()
    return jf.data.masked_mean((past @ weights - future) ** 2, batch.mask, axis_name=axis_name)


def with_pmap():
    """Each device fetches batches of its own, and an epoch is one call."""

    def epoch(weights, it, state):
        def step(loop):
            weights, state = loop
            batch, state = it.next(state)
            grads = jax.lax.pmean(jax.grad(loss)(weights, batch, "devices"), "devices")
            return weights - 0.1 * grads, state

        # Every device sees `done` at the same step, so none is left waiting in the pmean.
        return jax.lax.while_loop(lambda loop: ~it.done(loop[1]), step, (weights, state))[0]

    train = jax.pmap(epoch, "devices", in_axes=(0, None, 0))
    weights = np.zeros((jax.local_device_count(), CONTEXT, HORIZON), np.float32)
    batches = windows().shuffle(0).batch(BATCH_PER_DEVICE, drop_remainder=False)
    for n in range(EPOCHS):
        it = jf.data.MultiDeviceIterator(batches.epoch(n))
        weights = train(weights, it, it.init())
    return np.asarray(weights)[0]


def with_mesh():
    """The step is written for one device, and each batch is a global array."""

    def step(weights, batch):
        value, grads = jax.value_and_grad(loss)(weights, batch)
        return weights - 0.1 * grads, {"loss": value}

    size = BATCH_PER_DEVICE * jax.device_count()
    batches = windows().shuffle(0).batch(size, drop_remainder=False).repeat(EPOCHS).distribute()
    return np.asarray(jf.control.run(step, jnp.zeros((CONTEXT, HORIZON)), batches).carry)


def main(distributed):
    if distributed:
        jax.distributed.initialize()
    everything = windows().batch(len(windows()), drop_remainder=False)[0]
    results = {"pmap": with_pmap(), "mesh": with_mesh()}
    if jax.process_index() == 0:
        for style, weights in results.items():
            print(f"{style}: loss {loss(weights, everything):.5f} on {jax.device_count()} devices")
        print(f"largest difference in a weight: {abs(results['pmap'] - results['mesh']).max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distributed", action="store_true", help="join a cluster of hosts")
    main(parser.parse_args().distributed)
