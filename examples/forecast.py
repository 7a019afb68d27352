"""Forecasts Seattle's temperature a day ahead, training in a compiled loop."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from vega_datasets import local_data

import jaxflow as jf

CONTEXT, HORIZON = 96, 24  # hours seen, hours forecast
optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, decay_steps=4000))


def same_hour_yesterday(past):
    return past[..., -24:]


def predict(params, past):
    """Yesterday's temperatures, corrected by a small network that sees day-to-day changes."""
    changes = past[..., 24:] - past[..., :-24]
    return same_hour_yesterday(past) + jnp.tanh(changes @ params["hidden"]) @ params["output"]


def train_step(carry, batch):
    (params, optimizer_state), (past, future) = carry, batch
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((predict(p, past) - future) ** 2))(params)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    return (optax.apply_updates(params, updates), optimizer_state), {"loss": loss}


def mean_absolute_error(forecast, windows):
    """Over every window exactly once: the last batch is padded, and its mask keeps that out."""

    def add(total, batch):
        (past, future), mask = batch
        return total + jf.data.masked_mean(abs(forecast(past) - future), mask) * mask.sum()

    total, _ = jf.control.fold(add, 0.0, windows.batch(256, drop_remainder=False))
    return float(total) / len(windows)


def load(csv, column, time):
    if csv is None:
        # The clocks went forward in March, so one hour is missing from the year.
        hourly = local_data.seattle_temps().set_index("date")["temp"].asfreq("h").interpolate()
        return jf.data.from_arrays(hourly)
    table = jf.data.from_csv(csv, columns=column, time=time)
    name = max(table.element_spec)
    print(f"Forecasting {name!r} of {list(table.element_spec)}; a day is taken to be 24 rows.")
    series = table.map(lambda row: row[name].astype(float))
    if len(series) < 400 or np.isnan(series.to_arrays()).any():
        raise ValueError(f"{csv} has {len(series)} rows. It needs 400, with no value missing.")
    return series


def main(plot_path, checkpoint_dir=None, csv=None, column=None, time=None):
    unit = " F" if csv is None else ""

    # Split in time. The test part borrows CONTEXT earlier rows, which never become targets.
    train, test = load(csv, column, time).split([0.8, 0.2], context=CONTEXT)
    seen = train.to_arrays()
    mean, std = seen.mean(), seen.std()
    train, test = (
        part.map(lambda x: (x - mean) / std).forecast_windows(CONTEXT, HORIZON)
        for part in (train, test)
    )

    # No window is stored: each batch is 64 slices of the series, read inside the loop.
    batches = train.shuffle(0).repeat(40).batch(64, drop_remainder=True)
    params = {
        "hidden": jax.random.normal(jax.random.key(0), (CONTEXT - 24, 64)) / 8,
        "output": jnp.zeros((64, HORIZON)),
    }
    # run is fold in chunks, with a progress bar, metrics and, if asked, checkpoints.
    carry = params, optimizer.init(params)
    result = jf.control.run(train_step, carry, batches, checkpoint_dir=checkpoint_dir)
    params, _ = result.carry
    print(f"Trained for {result.step:,} steps on {len(train):,} windows.")

    forecasts = {"model": lambda past: predict(params, past), "yesterday": same_hour_yesterday}
    print(f"Mean absolute error on {len(test):,} later windows:")
    for name, forecast in forecasts.items():
        print(f"  {name}: {mean_absolute_error(forecast, test) * std:.3f}{unit}")

    figure = Figure(figsize=(9, 6), layout="constrained")
    above, below = figure.subplots(2)
    hours, (past, future) = np.arange(1 - CONTEXT, HORIZON + 1), test[0]
    above.plot(hours, jnp.append(past, future) * std + mean, color="0.3", label="actual")
    pasts, futures = test.to_arrays()
    for name, forecast in forecasts.items():
        above.plot(hours[CONTEXT:], forecast(past) * std + mean, "--", label=name)
        below.plot(hours[CONTEXT:], abs(forecast(pasts) - futures).mean(0) * std, label=name)
    above.set(title="The first test window", xlabel="steps from now", ylabel=unit.strip())
    below.set(title="All test windows", xlabel="steps ahead", ylabel=f"mean absolute error{unit}")
    below.set_ylim(bottom=0)
    figure.legend(handles=above.lines, loc="outside lower center", ncols=3)
    figure.savefig(plot_path)
    print(f"Saved {plot_path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="forecast.png", help="where to save the plot")
    parser.add_argument("--checkpoint-dir", help="save and resume here; needs Orbax")
    parser.add_argument("--csv", help="forecast a series in this file instead")
    parser.add_argument("--column", help="which of its columns; by default the last by name")
    parser.add_argument("--time", help="a column to order its rows by")
    try:
        main(*vars(parser.parse_args()).values())
    except (ValueError, FileNotFoundError) as error:
        parser.exit(1, f"{error}\n")
