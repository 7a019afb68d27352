"""Ambiguous spellings and bad arguments fail when the pipeline is built, and say what to do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import values

import jaxflow as jf
from jaxflow.data import concatenate, from_segments, mix


def noise(x, key):
    return x + jax.random.uniform(key)


def nest(ds, verb, times):
    return functools.reduce(lambda inner, _: verb(inner), range(times), ds)


VALUE_ERRORS = [
    (lambda ds: ds.batch(4), "10 elements in batches of 4 leave 2 over.*drop_remainder"),
    (lambda ds: ds.batch(0), "size is 0"),
    (lambda ds: ds.shuffle(0).take(5).repeat(), r"repeat: take or skip .*split\("),
    (lambda ds: ds.shuffle(0).batch(2).skip(1).map(abs).repeat(2), "repeat: take or skip"),
    (lambda ds: ds.shuffle(0).skip(5).epoch(1), "epoch: take or skip"),
    (lambda ds: ds.shuffle(0).split([5, 5]), "after shuffle.*key=key"),
    (lambda ds: ds.shuffle(0).epoch(1).split([5, 5]), "after shuffle"),
    (lambda ds: ds.repeat(2).split([0.5, 0.5]), "after repeat"),
    (lambda ds: ds.sliding_window(2).split([0.5, 0.5]), "overlap.*context="),
    (lambda ds: ds.forecast_windows(2, 1, shift=2).cache().split([2, 2], key=0), "overlap"),
    (lambda ds: ds.split([5, 5], key=0, context=1), "context=1"),
    (lambda ds: ds.split([5, 5], context=2)[1].split([0.5, 0.5], key=0), "look-back rows"),
    (lambda ds: ds.split([5, 4]), "add up to 9 but the dataset has 10"),
    (lambda ds: ds.split([0.5, 0.4]), "add up to 0.9"),
    (lambda ds: ds.split([1.5, -0.5]), "negative"),
    (lambda ds: ds.split([np.nan, 1.0]), "nan"),
    (lambda ds: ds.repeat(2).epoch(0), "already repeats"),
    (lambda ds: ds.epoch(-1), "n is -1"),
    (lambda ds: ds.shuffle(0).cache(), "Put cache first"),
    (lambda ds: ds.random_map(noise, 0).cache(), "Put cache first"),
    (lambda ds: ds.repeat().cache(), "before repeat"),
    (lambda ds: ds.repeat().shuffle(0), r"shuffle\(key\).repeat\(\)"),
    (lambda ds: ds.shuffle(-1), "seed is -1"),
    (lambda ds: ds.shuffle(2**32), "seed is 4294967296"),
    (lambda ds: ds.shuffle(jax.random.split(jax.random.key(0))), "one key"),
    (lambda ds: ds.repeat(-1), "None for endless"),
    (lambda ds: ds.repeat(2**62), "limit is 2"),
    (lambda ds: ds.repeat(2**30).enumerate(), "would wrap int32"),
    (lambda ds: ds.take(-1), "n is -1"),
    (lambda ds: ds.shard(3, 3), "index is 3 but there are 3"),
    (lambda ds: ds.map(lambda x: None), "returned None"),
    (lambda ds: jf.data.zip(ds, ds.take(9)), r"\[10, 9\] differ.*take\(9\)"),
    (lambda ds: jf.data.zip(), "no datasets"),
    (lambda ds: concatenate([ds.repeat(), ds]), "input 0 is endless"),
    (lambda ds: concatenate([ds, ds.batch(2)]), r"int32\[2\] but input 0 has int32\[\]"),
    (lambda ds: concatenate([ds.repeat(2**30), ds]).sliding_window(2), "before repeat"),
    (lambda ds: mix([ds.repeat(), ds.map(jnp.sin).repeat()], [1, 1]), r"float32\[\] but"),
    (lambda ds: mix([ds.repeat(), ds], [1, 1]), "input 1 ends after 10"),
    (lambda ds: mix([ds.repeat()] * 2, [1]), "1 weights for 2"),
    (lambda ds: mix([ds.repeat()] * 2, [0, 0]), "not all 0"),
    (lambda ds: mix([ds.repeat()] * 2, [1, np.nan]), "nan"),
    (lambda ds: mix([ds.repeat()] * 2, [1, 1e-12]), "differ by a factor"),
    (lambda ds: from_segments([np.zeros(2), np.zeros((2, 3))]), r"segment 1 .*float32\[3\]"),
    (lambda ds: from_segments([]), "no series"),
    (lambda ds: nest(ds, lambda x: x.skip(0), 300), "201 deep"),
    (lambda ds: nest(ds, lambda x: concatenate([x, x]), 60), "8191 operators"),
]

TYPE_ERRORS = [
    (lambda ds: ds.batch(2.0), "size is 2.0"),
    (lambda ds: ds.batch(True), "size is True"),
    (lambda ds: ds.batch(2, "yes"), "drop_remainder is 'yes'"),
    (lambda ds: ds.sliding_window([2]), r"size is \[2\]"),
    (lambda ds: ds.sliding_window(2, np.array([1, 2])), "shift is array"),
    (lambda ds: ds.shuffle(None), "key is None"),
    (lambda ds: ds.split(0.8), r"\[0.8, 0.2\]"),
    (lambda ds: ds.random_map(0, 0), "function first"),
    (lambda ds: ds.map(lambda x: "label"), "dtype <U5"),
    (lambda ds: ds.enumerate().map(lambda n, x: x), "as one argument"),
    (lambda ds: jax.jit(ds.take)(3), "n is a traced value"),
    (lambda ds: jf.data.zip((ds, ds)), r"zip\(a, b\)"),
    (lambda ds: jf.data.zip(ds, np.arange(10)), "from_arrays"),
    (lambda ds: jf.data.from_arrays({"x": ds.shuffle(0)}), "got a Dataset"),
    (lambda ds: mix([ds.repeat()] * 2, {0: 0.5, 1: 0.5}), "list of numbers"),
    (lambda ds: concatenate(ds.repeat()), "list of datasets"),
    (lambda ds: from_segments(np.zeros((2, 3))), "list of series"),
    (lambda ds: len(ds.repeat()), "endless"),
]


@pytest.mark.parametrize(
    ("error", "build", "message"),
    [(ValueError, *case) for case in VALUE_ERRORS] + [(TypeError, *case) for case in TYPE_ERRORS],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(error, build, message):
    with pytest.raises(error, match=message):
        build(jf.data.range(10))


def test_the_unambiguous_neighbours_of_refused_spellings_work():
    ds = jf.data.range(10)
    first, second = values(ds.shuffle(0).repeat().take(10).repeat(2).batch(10))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10))
    assert values(ds.shuffle(0).epoch(0).take(3).cache().repeat(2)) == first[:3] * 2
    assert values(ds.sliding_window(2, shift=2).split([4, 1])[1]) == [[8, 9]]


def test_the_deepest_pipeline_runs():
    ds = nest(jf.data.range(4), lambda x: x.map(jnp.negative), 198).batch(2)
    assert jf.control.fold(jnp.add, jnp.zeros(2, int), ds)[0].tolist() == [2, 4]
    assert [batch.tolist() for batch in ds] == [[0, 1], [2, 3]]
