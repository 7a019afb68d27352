import numpy as np
import pytest

import jaxflow as jf


def mixed(weights):
    count = len(weights)
    inputs = [jf.data.range(10**6).map(lambda x, n=n: (n, x)).repeat() for n in range(count)]
    return jf.data.mix(inputs, weights)


@pytest.mark.parametrize(
    "weights",
    [
        [1],
        [0.7, 0.3],
        [1, 0, 2],
        [1e-4, 1],
        [np.pi, np.e, 2**0.5],
        [1] * 13,
        [1, 1, 2, 3, 5, 8, 13, 21, 34],
        np.random.default_rng(0).random(20) ** 4,
    ],
    ids=lambda weights: f"{len(weights)} inputs",
)
def test_every_prefix_has_its_shares_and_no_input_skips_a_row(weights):
    n = 50_000
    source, row = map(np.asarray, mixed(weights).batch(n)[0])
    for number, share in enumerate(np.divide(weights, np.sum(weights))):
        drawn = np.cumsum(source == number)
        assert np.abs(drawn - share * np.arange(1, n + 1)).max() < 2
        assert row[source == number].tolist() == list(range(drawn[-1]))


def test_shares_hold_far_along():
    start = 10**15 + 10
    source, row = map(np.asarray, mixed([0.7, 0.3]).skip(start).batch(10)[0])
    assert row[source == 0].tolist() == list(range(7, 14))
    assert row[source == 1].tolist() == list(range(3, 6))
