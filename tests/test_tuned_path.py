"""What makes reading fast and small, checked on the compiled programs rather than by a clock."""

import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, equations

import jaxflow as jf

ROWS = np.random.default_rng(0).random((200_000, 3), np.float32)


def double(x):
    return x * 2


def add_all(total, element):
    return total + sum(leaf.sum() for leaf in jax.tree.leaves(element))


CHAINS = {
    "plain": lambda ds: ds,
    "maps": lambda ds: ds.map(double).random_map(lambda x, key: x, 0).enumerate(),
    "zip": lambda ds: jf.data.zip(ds, ds.map(double)),
    "split": lambda ds: ds.split([0.5, 0.5], context=8)[1].skip(1).take(900),
    "seams": lambda ds: jf.data.concatenate([ds, ds.repeat(2)]),
}


@pytest.mark.parametrize("pieces", [1, 5])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_batch_of_windows_is_read_as_slices(chain, pieces):
    source = jf.data.from_segments(np.split(ROWS, pieces))
    ds = CHAINS[chain](source).forecast_windows(12, 4).shuffle(0).repeat().batch(8)
    jaxpr = jax.make_jaxpr(lambda ds: ds.next(ds.init()))(ds)
    reads = [e for e in equations(jaxpr) if e.invars and e.invars[0].aval.shape == ROWS.shape]
    slices = [e.params["slice_sizes"] for e in reads if e.primitive.name == "gather"]
    assert set(slices) == {(16, 3)}


def lanes(ds):
    def lane(seed):
        return jf.control.fold(add_all, 0.0, ds.shuffle(seed).repeat().batch(8), steps=seed)

    return jax.vmap(lane)(jnp.arange(16))


def scanned(ds):
    ds = ds.shuffle(0).repeat().batch(8)
    return jax.lax.scan(lambda state, _: ds.next(state)[::-1], ds.init(), length=4)


@pytest.mark.usefixtures("on_cpu")  # The scratch memory is the CPU compiler's.
@pytest.mark.parametrize("program", [lanes, scanned])
def test_the_source_is_an_argument_and_is_never_copied_or_permuted(program):
    def scratch_bytes(rows):
        ds = jf.data.from_segments(np.split(rows, 2)).map(double).sliding_window(64)
        lowered = jax.jit(program).lower(ds)
        assert len(lowered.as_text()) < 200_000
        memory = lowered.compile().memory_analysis()
        assert memory.argument_size_in_bytes >= rows.nbytes
        return memory.temp_size_in_bytes

    assert scratch_bytes(ROWS) <= scratch_bytes(ROWS[:20_000]) + 1024


def test_new_data_keys_boundaries_and_epochs_compile_nothing():
    def use(seed, cut):
        source = jf.data.from_segments(np.split(ROWS[:100] + seed, [cut]))
        ds = source.map(double).sliding_window(4).shuffle(seed).epoch(seed).batch(2)
        _, state = jf.control.fold(add_all, np.float32(0), ds, steps=seed)
        return ds.next(state), ds[seed], list(ds.iterate(state))

    with compilations() as first:
        use(1, 30)
    with compilations() as second:
        use(2, 60)
    assert first
    assert not second


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays("cpu"))


@pytest.mark.usefixtures("on_cpu")  # The budget is made for a CPU's cache.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "at_first", "ahead"), [(8, 32, 32), (1024, 10, 21), (2048, 5, 4), (16_384, 1, 1)]
)
def test_iteration_reads_ahead_within_its_budget(batch, at_first, ahead):
    ds = jf.data.from_arrays(ROWS).sliding_window(64).shuffle(0).repeat().batch(batch)
    one = batch * 64 * 3 * 4
    before, iterator = live_bytes(), iter(ds)
    next(iterator)
    assert live_bytes() - before < one  # the first batch waits for no other
    held = [live_bytes() - before for _ in itertools.islice(iterator, 6)]
    assert (at_first - 1) * one <= max(held) <= 32 * 2**20 + one
    assert sum(1 for _ in itertools.islice(iterator, 300)) == 300  # past those that NumPy plans
    held = [live_bytes() - before for _ in itertools.islice(iterator, 6)]
    assert ahead * one <= max(held) <= 32 * 2**20 + one


def test_fold_does_not_keep_a_step_or_its_arrays_alive():
    def make_step():
        weights = jnp.ones(3)
        return lambda total, row: total + row @ weights, weakref.ref(weights)

    step, weights = make_step()
    assert jf.control.fold(step, 0.0, jf.data.from_arrays(np.ones((2, 3))))[0] == 6
    del step
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("length", [256, 288, 300])
def test_an_eager_next_of_a_stream_reads_ahead_unnoticed(length):
    ds = jf.data.range(2 * length).filter(lambda x: x % 2 == 1).scan(lambda n, x: (n + 1, x), 0)
    states, seen = [ds.init()], []
    while not ds.done(states[-1]):
        element, state = ds.next(states[-1])
        states.append(state)
        seen.append(int(element))
    assert seen == list(range(1, 2 * length, 2))
    assert [int(x) for x in ds.iterate(states[-3])] == seen[-2:]
    assert int(ds.next(states[-9])[0]) == seen[-8]
    with pytest.raises(jf.OutOfRangeError):
        ds.next(states[-1])


def test_reading_ahead_delivers_what_comes_before_a_fault():
    left, right = (jf.data.range(n).filter(lambda x: x >= 0) for n in (270, 280))
    ds = jf.data.zip(left, right)
    state = ds.init()
    for expected in range(270):
        (element, _), state = ds.next(state)
        assert element == expected
    with pytest.raises(jf.StreamError):
        ds.next(state)
