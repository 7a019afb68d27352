"""DLinear on ETTh1 with look-back 336 and horizon 96, after Zeng et al. 2023.

ETTh1.csv is published at https://github.com/zhouhaoyi/ETDataset (CC BY-ND 4.0).
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflow as jf

CONTEXT, HORIZON, KERNEL = 336, 96, 25
ROWS = [8640, 2880, 2880]  # 12, 4 and 4 months of hours
EPOCHS, BATCH = 10, 32


def moving_average():
    """The matrix that smooths a window, repeating its end values past the edges."""
    neighbours = np.arange(CONTEXT)[:, None] + np.arange(KERNEL) - KERNEL // 2
    return np.eye(CONTEXT, dtype=np.float32)[neighbours.clip(0, CONTEXT - 1)].mean(axis=1)


SMOOTH = moving_average()


def predict(params, past):
    """One linear map for the trend and one for the rest, shared by all channels."""
    trend = SMOOTH @ past
    return params["trend"] @ trend + params["seasonal"] @ (past - trend) + params["bias"]


def repeat_last_value(_, past):
    return past[:, -1:]


@jax.jit(static_argnums=0)
def mean_squared_error(forecast, params, windows):
    def add(total, batch):
        (past, future), mask = batch
        return (
            total + jf.data.masked_mean((forecast(params, past) - future) ** 2, mask) * mask.sum()
        )

    total, _ = jf.control.fold(add, 0.0, windows.batch(256, drop_remainder=False))
    return total / len(windows)


def main(path):
    rows = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(1, 8), max_rows=sum(ROWS))
    seen = rows[: ROWS[0]]
    series = jf.data.from_arrays((rows - seen.mean(axis=0)) / seen.std(axis=0))
    train, validation, test = (
        part.forecast_windows(CONTEXT, HORIZON) for part in series.split(ROWS, context=CONTEXT)
    )
    print(f"{len(train)} training, {len(validation)} validation and {len(test)} test windows")

    batches = train.shuffle(0).batch(BATCH, drop_remainder=True)
    optimizer = optax.adam(optax.exponential_decay(5e-3, len(batches), 0.5, staircase=True))

    def train_step(carry, batch):
        (params, optimizer_state), (past, future) = carry, batch
        grads = jax.grad(lambda params: jnp.mean((predict(params, past) - future) ** 2))(params)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state

    average = jnp.full((HORIZON, CONTEXT), 1 / CONTEXT, jnp.float32)
    params = {"trend": average, "seasonal": average, "bias": jnp.zeros((HORIZON, 1))}
    carry, candidates = (params, optimizer.init(params)), []
    for epoch in range(EPOCHS):
        carry, _ = jf.control.fold(train_step, carry, batches.epoch(epoch))
        error = mean_squared_error(predict, carry[0], validation)
        candidates.append((error, carry[0]))
        print(f"epoch {epoch}: validation MSE {error:.5f}")

    _, best = min(candidates, key=lambda candidate: candidate[0])
    print(f"repeat last value: test MSE {mean_squared_error(repeat_last_value, None, test):.5f}")
    print(f"DLinear: test MSE {mean_squared_error(predict, best, test):.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", help="the path of ETTh1.csv, as published")
    main(parser.parse_args().csv)
