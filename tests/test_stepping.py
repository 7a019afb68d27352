"""The step is compiled apart from the pipeline, once, and goes through blocks that others make."""

import gc

import jax
import jax.numpy as jnp
import model
import numpy as np
import pytest
from helpers import across_cpus, assert_same, compilations, cpus, equations
from pipelines import VERBS, series

import jaxflow as jf
from jaxflow.control import fold, predict, run
from jaxflow.data import from_arrays, from_iterable, from_npy
from jaxflow.data.read import plan_cursor, stream_cursor

ROWS = np.arange(512, dtype=np.int32)


def digest(carry, element):
    for leaf in jax.tree.leaves(element):
        carry = carry * np.uint32(31) + leaf.astype(np.uint32).sum(dtype=np.uint32)
    return carry


def digest_of(elements):
    carry = np.uint32(0)
    with np.errstate(over="ignore"):
        for element in elements:
            carry = digest(carry, jax.tree.map(np.asarray, element))
    return int(carry)


def steps_compiled(lines):
    return sum("jit(chunk)" in line for line in lines)


def by_fold(ds):
    return int(fold(digest, np.uint32(0), ds)[0])


def by_run(ds):
    return int(run(lambda c, x: (digest(c, x), c), np.uint32(0), ds, progress=False).carry)


# Pipelines that differ with `n` in keys, counts, or where a source is split or selected.
FAMILIES = {
    "split": lambda rows, n: (
        rows.split([n / 512, 1 - n / 512])[0].forecast_windows(3, 2).shuffle(n).batch(4, False)
    ),
    "split at random": lambda rows, n: rows.split([n / 512, 1 - n / 512], key=n)[1],
    "select": lambda rows, n: rows.select(list(range(n, 0, -1))).batch(3, True),
    "counts": lambda rows, n: rows.skip(n // 2).take(n).repeat(n % 5 + 1),
    "filter": lambda rows, n: rows.take(n).shuffle(n).filter(is_odd).batch(2, True),
    "buffer": lambda rows, n: rows.filter(is_odd).shuffle(n, buffer_size=n).take(n),
}


def is_odd(x):
    return x % 2 == 1


@pytest.mark.parametrize("source", [from_arrays, from_npy])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("read", [by_fold, by_run])
def test_keys_counts_and_splits_share_one_step(read, family, source):
    jax.clear_caches()
    with compilations() as lines:
        for n in 9, 40, 333:
            expected = digest_of(FAMILIES[family](model.from_arrays(ROWS), n))
            assert read(FAMILIES[family](source(ROWS), n)) == expected
    assert steps_compiled(lines) == 1


@pytest.mark.accelerator
def test_a_later_fold_of_a_backtest_compiles_nothing():
    rows = from_arrays(ROWS)
    by_fold(FAMILIES["split"](rows, 100))
    with compilations() as lines:
        assert by_fold(FAMILIES["split"](rows, 200)) != by_fold(FAMILIES["split"](rows, 300))
    assert not lines


def test_so_do_iterables_distributed_data_and_predictions():
    jax.clear_caches()
    with compilations() as lines:
        for n in 8, 56:
            assert by_fold(from_iterable(range(n))) == digest_of(ROWS[:n])
            batches = from_arrays(ROWS).take(n).batch(4).distribute(across_cpus(2))
            assert by_fold(batches) == digest_of(ROWS[:n].reshape(-1, 4))
            assert_same(predict(jnp.negative, from_arrays(ROWS).take(n), 4), -ROWS[:n])
    assert steps_compiled(lines) == 3


@pytest.fixture
def short_blocks(monkeypatch):
    """NumPy plans a few blocks of a few elements, and a compiled planner the rest."""
    monkeypatch.setattr(plan_cursor, "_BLOCK_BYTES", 128)
    monkeypatch.setattr(plan_cursor, "_PIECE_BYTES", 16)
    monkeypatch.setattr(plan_cursor, "_COMPILING_BYTES", 8)
    monkeypatch.setattr(plan_cursor, "_LEAST_COMPILED_BYTES", 1)
    monkeypatch.setattr(plan_cursor, "_SHORT_STEP", 0)
    monkeypatch.setattr(stream_cursor, "_MAX_BLOCK", 4)
    plan_cursor._history_of.cache_clear()
    yield
    plan_cursor._history_of.cache_clear()


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("verb", VERBS)
def test_the_compiled_planner_takes_over_unnoticed(verb):
    ds, expected = (VERBS[verb](x, series(x, [14, 9])).repeat().take(70) for x in (jf.data, model))
    with compilations() as lines:
        assert by_fold(ds) == digest_of(expected)
    assert plan_cursor._history_of(jax.tree.structure(ds._reader)).is_compiled
    assert steps_compiled(lines) <= 1


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("source", ["indexed", "stream", "host", "host stream"])
@pytest.mark.parametrize("committed", ["nothing", "carry", "data", "weight", "mesh is set"])
def test_every_block_runs_the_same_copy_of_the_step(source, committed):
    def on_device(name, value):
        return jax.device_put(value, cpus(2)[1]) if name == committed else value

    weight, rows = on_device("weight", jnp.float32(2)), on_device("data", ROWS[:99])
    mesh = across_cpus(2).mesh if committed == "mesh is set" else None
    jax.clear_caches()
    with jax.set_mesh(mesh), compilations() as lines:
        ds = from_npy(ROWS[:99]) if "host" in source else from_arrays(rows)
        ds = ds.filter(lambda x: x >= 0) if "stream" in source else ds.shuffle(0)
        (total, count), _ = fold(
            lambda c, x: (c[0] + weight * x, c[1] + 1), (on_device("carry", 0.0), 0), ds
        )
    assert (total, count) == (2 * ROWS[:99].sum(), 99)
    assert steps_compiled(lines) == 1
    assert sum("jit(_pull)" in line for line in lines) == (source == "stream")


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.filter(lambda x: x >= 0)])
def test_so_it_does_where_a_carry_comes_back_split(then):
    ds = then(from_arrays(ROWS).shuffle(0)).batch(8, True).distribute(across_cpus(2))
    jax.clear_caches()
    with compilations() as lines:
        assert fold(jnp.add, np.zeros(8, np.int32), ds)[0].sum() == ROWS.sum()
    assert steps_compiled(lines) == 1


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_host_stream_is_read_in_every_way_while_a_mesh_is_set(kind):
    with jax.set_mesh(across_cpus(2, kind).mesh):
        ds = from_npy(ROWS[:9]).filter(is_odd)
        first, state = ds.next(ds.init())
        assert [int(first), int(ds.next(state)[0])] == [1, 3]
        assert [int(x) for x in ds] == [1, 3, 5, 7]
        assert fold(jnp.add, 0, ds, state=state)[0] == 15
        assert run(lambda c, x: (c + x, x), 0, ds, every=3, progress=False).carry == 16


def test_a_costly_map_is_not_run_on_a_long_block_for_a_few_steps():
    def wide(x):
        return jnp.sin(x * np.arange(2048, dtype=np.float32)).sum()

    ds = jf.data.range(10**6).filter(is_odd).map(wide)
    assert len(ds._reader.cursor("fold", None, 2).peek(2).block) > 100_000
    pull = jax.jit(lambda state: stream_cursor._pull(ds._reader, state, np.int32(2), 2**17))
    sizes = [x.aval.size for each in equations(pull.trace(ds.init()).jaxpr) for x in each.outvars]
    assert max(sizes) <= 1024 * 2048
    np.testing.assert_allclose(fold(jnp.add, 0.0, ds, steps=2)[0], wide(1) + wide(3), atol=1e-3)


@pytest.mark.parametrize("check", [jax.debug_nans, jax.debug_infs])
def test_debugging_for_nans_judges_the_step_and_not_the_padding(check):
    ds = from_arrays(np.arange(1, 41.0)).filter(lambda x: x > 3).map(lambda x: (x / x, 1 / x))
    with check(True):
        assert fold(lambda c, x: c + x[0] + 0 * x[1], 0.0, ds)[0] == 37
        with pytest.raises(FloatingPointError):
            fold(lambda c, x: (c + jnp.stack([0.0, 1.0])) / (x[0] - 1), jnp.zeros(2), ds.take(1))


@pytest.mark.usefixtures("short_blocks")
def test_a_second_ctrl_c_during_a_read_keeps_and_names_the_steps_before_it(monkeypatch):
    has_more = plan_cursor.PlanCursor.has_more

    def pressed(cursor):
        if cursor.position > 20:
            raise KeyboardInterrupt
        return has_more(cursor)

    monkeypatch.setattr(plan_cursor.PlanCursor, "has_more", pressed)
    monkeypatch.setattr(plan_cursor, "_COMPILING_BYTES", 2**30)
    with pytest.raises(jf.Interrupted, match="after step 24") as caught:
        run(lambda c, x: (c + x, x), 0, jf.data.range(999), donate=True, progress=False)
    assert caught.value.result.carry == sum(range(24))
    assert caught.value.result.metrics.tolist() == list(range(24))


@pytest.mark.parametrize("carry_width", [1, 2**19])
@pytest.mark.parametrize("every", [None, 4])
def test_a_step_that_only_adds_up_large_elements_pulls_them_itself(every, carry_width):
    def wide(n, count):
        numbers = jf.data.range(count).filter(lambda x: x % n > 0)
        return numbers.map(lambda x: x + jnp.zeros(2**14, jnp.int32))

    def step(total, x):
        return total + x[0], x[-1]

    start, expected = jnp.zeros(carry_width, jnp.int32), [x for x in range(50) if x % 3]
    jax.clear_caches()
    with compilations() as lines:
        result = run(step, start, wide(3, 50), every=every, progress=False)
    assert sum("jit(pulling_chunk)" in line for line in lines) == 1
    assert not steps_compiled(lines)
    assert result.metrics.tolist() == expected
    assert result.carry[-1] == sum(expected)
    with pytest.raises(jf.StreamError, match="after 33 elements") as caught:
        fold(lambda c, x: step(c, x[0])[0], start, jf.data.zip(wide(3, 50), wide(3, 60)))
    assert caught.value.result[0][-1] == sum(expected)
    assert not start.any()


def test_a_model_on_large_elements_is_still_compiled_once():
    weights = jnp.ones(2**14)
    jax.clear_caches()
    with compilations() as lines:
        for count in 4, 9:
            ds = jf.data.range(count).filter(is_odd).map(lambda x: x * weights)
            assert fold(lambda c, x: c + x @ weights, 0.0, ds)[0] == (count // 2) ** 2 * 2**14
    assert steps_compiled(lines) == 1


LARGE = 2**18 + 8


@pytest.mark.accelerator
@pytest.mark.parametrize("make", [jnp.zeros, lambda size: np.zeros(size, np.float32)])
def test_fold_overwrites_its_own_carry_and_never_the_caller_s(make):
    def count_carries(x):
        alive.append(sum(array.size == LARGE for array in jax.live_arrays()) - others)
        return x

    def step(carry, x):
        return carry[0] + x, carry[1] - x, jax.random.fold_in(carry[2], x)

    gc.collect()
    start, key, alive = make(LARGE), jax.random.key(0), []
    others = sum(array.size == LARGE for array in jax.live_arrays())
    ds = jf.data.from_source(list(range(300))).host_map(count_carries)
    (up, down, last), _ = fold(step, (start, start, key), ds)
    assert set(np.unique(up)) == set(np.unique(-down)) == {sum(range(300))}
    assert not start.any()
    assert last != key
    assert max(alive[100:]) <= 4  # The two arrays, and for a moment the two that they become.


@pytest.mark.usefixtures("short_blocks")
def test_states_of_a_large_buffer_stay_valid():
    def buffered(data, width):
        rows = data.range(30).filter(lambda n: n >= 0).map(lambda n: n + np.zeros(width, np.int32))
        return rows.shuffle(1, buffer_size=7).map(lambda row: row[0])

    ds, expected, states = buffered(jf.data, 50_000), list(buffered(model, 1)), []
    states.append(ds.init())
    run(
        lambda c, x: (c, x),
        (),
        ds,
        state=states[0],
        every=10,
        callback=lambda result: states.append(result.state),
        progress=False,
    )
    for done, state in zip([0, 10, 20, 30], states, strict=True):
        assert int(fold(digest, np.uint32(0), ds, state=state)[0]) == digest_of(expected[done:])


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize("length", [3, 4, 8, 18])
@pytest.mark.parametrize("width", [1, 2**19])
def test_a_fault_keeps_the_work_before_it_wherever_a_block_ends(length, width):
    left = jf.data.range(length).scan(lambda c, x: (c + 1, x), np.zeros(width, np.int32))
    ds = jf.data.zip(left, jf.data.range(length + 2).filter(lambda x: x >= 0))
    with pytest.raises(jf.StreamError, match=f"after {length} elements") as caught:
        run(lambda c, x: (c + 1, x[0]), 0, ds, progress=False)
    result = caught.value.result
    assert result.metrics.tolist() == list(range(length))
    assert (result.carry, result.step) == (length, length)
    assert jax.tree.leaves(result.state.held)[0].max() == length
    with pytest.raises(jf.StreamError):
        ds.next(result.state)
