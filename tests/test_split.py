import jax
import numpy as np
import pytest
from helpers import values
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxflow as jf


@pytest.mark.parametrize("lent", [0, 2, 5, 9, 1000])
def test_no_target_belongs_to_two_parts(lent):
    series = [np.arange(40), 100 + np.arange(60)]
    own = [set(values(part)) for part in jf.data.from_segments(series).split([0.5, 0.25, 0.25])]
    assert own[0] == {*range(20), *range(100, 130)}
    parts = jf.data.from_segments(series).split([0.5, 0.25, 0.25], context=lent)
    for number, part in enumerate(parts):
        past, future = values(part.map(lambda x: x + 0).cache().forecast_windows(5, 2))
        targets = set(np.ravel(future))
        assert targets <= own[number]
        assert not set(np.ravel(past)) & set().union(*own[number + 1 :])
        if number and lent >= 5:
            assert targets == own[number]


def test_lent_rows_stay_lent_in_a_second_split():
    _, rest = jf.data.range(20).split([10, 10], context=6)
    first, second = rest.split([10, 6], context=2)
    assert values(first.forecast_windows(2, 1))[1] == [[10], [11], [12], [13]]
    assert values(second.forecast_windows(2, 1))[1] == [[n] for n in range(14, 20)]


@pytest.mark.parametrize("halves", [[0.5, 0.5], [20, 20]])
def test_splitting_twice_is_splitting_in_three(halves):
    ds = jf.data.range(200)
    twice = ds.split([0.8, 0.2], context=30)[1].split(halves, context=30)
    for part, same in zip(twice, ds.split([0.8, 0.1, 0.1], context=30)[1:], strict=True):
        assert values(part.forecast_windows(8, 2)) == values(same.forecast_windows(8, 2))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.data())
def test_counts_are_exact_and_shared_fairly_among_segments(lengths, data):
    total = sum(lengths)
    cuts = sorted(data.draw(st.lists(st.integers(0, total), min_size=1, max_size=3)))
    counts = np.diff([0, *cuts, total])
    series = [100 * n + np.arange(length) for n, length in enumerate(lengths)]
    parts = [values(part) for part in jf.data.from_segments(series).split(counts)]
    assert [len(part) for part in parts] == counts.tolist()
    for n, rows in enumerate(series):
        pieces = [[row for row in part if row // 100 == n] for part in parts]
        assert [row for piece in pieces for row in piece] == rows.tolist()
        assert abs(len(pieces[0]) * total - counts[0] * len(rows)) <= total


@pytest.mark.parametrize(
    ("n", "fractions", "sizes"),
    [(10, [0.7, 0.1, 0.2], [7, 1, 2]), (100, [0.29, 0.71], [29, 71]), (4, [1 / 3] * 3, [1, 2, 1])],
)
def test_fractions_cut_at_the_nearest_row(n, fractions, sizes):
    assert [len(part) for part in jf.data.range(n).split(fractions)] == sizes


def test_a_random_split_keeps_its_members_in_every_epoch():
    train, test = jf.data.range(50).split([0.8, 0.2], key=1)
    assert sorted(values(train) + values(test)) == list(range(50))
    assert sorted(values(test)) != list(range(40, 50))
    epochs = values(test.shuffle(1).repeat(5).batch(10))
    assert {frozenset(epoch) for epoch in epochs} == {frozenset(values(test))}


def test_a_random_map_before_split_still_varies_by_epoch():
    noise = jf.data.range(10).random_map(lambda _, key: jax.random.bits(key), 0)
    assert len(set(values(noise.split([5, 5], key=0)[0].repeat(4)))) == 20
