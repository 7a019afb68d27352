import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import values

import jaxflow as jf

RECORDED = Path(__file__).parent / "recorded"
CASES = json.loads((RECORDED / "sliding_window.json").read_text())
ERRORS = json.loads((RECORDED / "sliding_window_errors.json").read_text())


def window(case):
    source = jf.data.from_arrays(np.arange(case["n"]))
    return source.sliding_window(
        case["size"], case["shift"], case["stride"], case["drop_remainder"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("n", sorted({case["n"] for case in CASES}))
def test_windows_are_tensorflows(n):
    cases = [case for case in CASES if case["n"] == n]
    datasets = [window(case) for case in cases]
    assert [len(ds) for ds in datasets] == [len(case["windows"]) for case in cases]
    read_all = jax.jit(lambda many: [ds.batch(len(ds))[0] if ds else None for ds in many])
    for case, windows in zip(cases, jax.device_get(read_all(datasets)), strict=True):
        if windows is None:
            continue
        if case["drop_remainder"]:
            assert windows.tolist() == case["windows"], case
        else:
            assert [row[real].tolist() for row, real in zip(*windows, strict=True)] == case[
                "windows"
            ]
            assert not windows.value[~windows.mask].any()


@pytest.mark.parametrize("case", ERRORS, ids=str)
def test_what_tensorflow_refuses_is_refused(case):
    culprit = next(name for name in ("size", "shift", "stride") if case[name] < 1)
    with pytest.raises(ValueError, match=f"{culprit} is {case[culprit]}"):
        window(case)


def test_huge_parameters_do_not_overflow():
    ds = jf.data.range(5)
    assert values(ds.sliding_window(2, shift=2**62)) == [[0, 1]]
    assert values(ds.sliding_window(1, stride=2**62)) == [[0], [1], [2], [3], [4]]
    assert len(ds.sliding_window(2**40)) == 0
    assert values(ds.sliding_window(2, 4, 2**62, False)).mask == [[True, False]] * 2
    with pytest.raises(ValueError, match="span"):
        ds.sliding_window(2**40, stride=2**40)


def test_windows_stay_inside_each_of_many_series():
    lengths = np.random.default_rng(0).integers(0, 12, 5000)
    series = [100 * n + np.arange(length) for n, length in enumerate(lengths)]
    expected = [s[i : i + 4].tolist() for s in series for i in range(0, len(s) - 3, 2)]
    assert values(jf.data.from_segments(series).sliding_window(4, shift=2)) == expected


def test_seams_bound_windows_but_not_batches():
    three = jf.data.range(3)
    for ds in (three.repeat(2), jf.data.concatenate([three, three])):
        assert values(ds.sliding_window(2)) == [[0, 1], [1, 2]] * 2
        assert values(ds.batch(2)) == [[0, 1], [2, 0], [1, 2]]


def test_endless_series_that_are_all_too_short_have_no_windows():
    assert list(jf.data.range(2).repeat().sliding_window(3)) == []


@pytest.mark.parametrize(
    ("verb", "lose"),
    [
        ("shuffle", lambda ds: ds.shuffle(0)),
        ("shard", lambda ds: ds.shard(2, 0)),
        ("batch", lambda ds: ds.batch(2).map(lambda x: x + 1).cache()),
        ("split with a key", lambda ds: ds.split([0.5, 0.5], key=0)[0]),
        ("mix", lambda ds: jf.data.mix([ds.repeat(), ds.repeat()], [1, 1])),
    ],
)
def test_windows_over_lost_boundaries_are_refused(verb, lose):
    ds = lose(jf.data.from_segments([np.arange(6), np.arange(8)]))
    with pytest.raises(ValueError, match=f"sliding_window: .*{verb} has lost"):
        ds.sliding_window(2)
