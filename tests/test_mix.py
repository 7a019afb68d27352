import jax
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


SCHEDULE = {0: [3, 1, 0], 7: [1, 1, 1], 20: [0, 0, 1], 26: [0.2, 0.5, 0.3]}
KINDS = {
    "indexed": lambda ds: ds,
    "stream": lambda ds: ds.filter(lambda _: True),
    "objects": lambda ds: jf.data.from_iterable(ds.to_arrays()),
}


def scheduled(kind, weights):
    inputs = [KINDS[kind](jf.data.from_arrays(np.arange(100) + 100 * n)) for n in range(3)]
    return jf.data.mix([ds.repeat() for ds in inputs], weights)


@pytest.mark.parametrize("kind", KINDS)
def test_each_phase_has_its_shares_and_every_input_goes_on_where_it_was(kind):
    source, row = np.divmod(scheduled(kind, SCHEDULE).take(90).to_arrays(), 100)
    for number in range(3):
        assert row[source == number].tolist() == list(range((source == number).sum()))
    for (start, weights), stop in zip(SCHEDULE.items(), [7, 20, 26, 90], strict=True):
        plain = scheduled("indexed", weights).take(stop - start).to_arrays() // 100
        assert source[start:stop].tolist() == plain.tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("finish", [lambda ds: ds.batch(4), lambda ds: ds.batch(4).pack(4)])
def test_a_schedule_may_change_beyond_the_position_and_nowhere_else(kind, finish):
    def after(steps, weights):
        ds = finish(scheduled(kind, weights))
        return ds.to_string_handle(jf.control.fold(lambda *_: (), (), ds, steps=steps)[1])

    def opens(handle, weights):
        ds = finish(scheduled(kind, weights))
        return ds.next(ds.from_string_handle(handle))[0]

    handle, first = after(4, SCHEDULE), {0: SCHEDULE[0], 7: SCHEDULE[7]}
    later = first | {16: [1, 0, 0]}
    expected = scheduled("indexed", later).skip(16).take(4).to_arrays()
    assert jax.tree.leaves(opens(handle, later))[-1].tolist() == expected.tolist()
    opens(handle, first), opens(after(1, SCHEDULE[0]), SCHEDULE)
    for weights in first | {15: [1, 0, 0]}, SCHEDULE[0], first | {7: [1, 2, 1]}:
        with pytest.raises(jf.HandleError, match="weights of a mix differ"):
            opens(handle, weights)


def test_a_long_schedule_far_along():
    schedule = {10**12 * n: [1 + n % 2, 2 - n % 2] for n in range(1000)}
    inputs = [jf.data.range(10**9).map(lambda x, n=n: (n, x)).repeat() for n in range(2)]
    source, row = jf.data.mix(inputs, schedule).skip(998 * 10**12).batch(3)[0]
    assert (source.tolist(), row.tolist()) == ([1, 0, 1], [0, 0, 1])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({5: [1, 1]}, "Add an entry for 0"),
        ({0: [1, 1], -1: [1, 2]}, "is -1"),
        ({0: [1, 1], 4: [1]}, "1 weights"),
    ],
)
def test_a_bad_schedule_is_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        jf.data.mix([jf.data.range(3).repeat()] * 2, weights)
