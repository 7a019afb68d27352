"""Pipelines that a later release corrected. golden/ has their handles as jaxflow 0.1 made them."""

import datetime

import jax
import numpy as np
import pandas as pd

import jaxflow as jf


def with_gap(*lengths):
    times = np.concatenate([100 * n + np.arange(length) for n, length in enumerate(lengths)])
    table = jf.data.from_table(pd.DataFrame({"t": times, "y": times}), time="t", max_gap=1)
    return table.map(lambda row: row["y"])


def monthly(max_gap):
    frame = pd.DataFrame({"t": pd.date_range("2020-01", periods=48, freq="MS"), "y": range(48)})
    return jf.data.from_table(frame, time="t", max_gap=max_gap)


def with_key(x, key):
    return x, jax.random.key_data(key)


def pipelines():
    shard = jf.data.range(40).shard(4, 1)
    return {
        "split across gaps": with_gap(50, 50).split([0.8, 0.2])[0].shuffle(0).repeat(),
        "gaps, no split": with_gap(50, 50).sliding_window(3).shuffle(0),
        "gaps, random split": with_gap(50, 50).split([0.8, 0.2], key=0)[1],
        "gaps, same cut": with_gap(1, 99).split([0.8, 0.2])[1],
        "sharded noise": shard.random_map(with_key, 0),
        "sharded noise, stream": shard.filter(lambda x: x > 1).random_map(with_key, 0),
        "monthly rows": monthly("1 month").shuffle(0),
        "monthly windows": monthly("1 month").sliding_window(2),
    }


def monthly_windows_as_before():
    return monthly(datetime.timedelta(days=30)).sliding_window(2)


def train(ds, until_step, checkpoint_dir):
    def step(total, y):
        return total + y, None

    return jf.control.run(
        step, 0, ds, until_step=until_step, checkpoint_dir=checkpoint_dir, progress=False
    )
