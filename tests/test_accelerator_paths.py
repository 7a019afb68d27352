"""What only runs when the default device is an accelerator. A second CPU device stands in."""

import threading

import jax
import jax.numpy as jnp
import model
import numpy as np
import pytest
from helpers import assert_same, cpus, equations
from pipelines import STREAM_VERBS, series

import jaxflow as jf
from jaxflow._loop.groups import while_in_groups
from jaxflow.control import fold, predict, run
from jaxflow.control.training import metrics
from jaxflow.data import from_arrays, from_npy, from_source
from jaxflow.data.core import budget
from jaxflow.data.host import staging


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    host, device = cpus(2)
    monkeypatch.setattr(budget, "_platform_of", lambda x: "cpu" if x == host else "gpu")
    monkeypatch.setattr(jax.lax, "platform_dependent", _as_on_a_gpu)
    jax.clear_caches()
    with jax.default_device(device):
        yield device
    jax.clear_caches()


def _as_on_a_gpu(*arguments, **branches):
    return branches.get("cuda", branches["default"])(*arguments)


def quietly(step, carry, ds, **options):
    return run(step, carry, ds, progress=False, **options)


@pytest.mark.parametrize("every", [1, 31, 32, 33, 500])
def test_steps_in_groups_are_the_same_steps(every):
    def step(carry, x):
        total, key, seen = carry
        total = total * np.uint32(31) + x.astype(np.uint32)
        return (total, jax.random.fold_in(key, x), seen.at[x].add(1)), total

    expected, key = [0], jax.random.key(0)
    for x in range(3, 130):
        expected.append((expected[-1] * 31 + x) % 2**32)
        key = jax.random.fold_in(key, x)
    start = np.uint32(0), jax.random.key(0), np.zeros(130, np.int32)
    result = quietly(step, start, jf.data.range(130).skip(3), every=every)
    assert result.metrics.tolist() == expected[1:]
    assert result.carry[1] == key
    assert result.carry[2].tolist() == [0] * 3 + [1] * 127


@pytest.mark.parametrize("verb", STREAM_VERBS)
def test_streams_keep_their_order(verb):
    ds, expected = (STREAM_VERBS[verb](data, series(data, [50, 27])) for data in (jf.data, model))
    rows = quietly(lambda c, x: (c, x), (), ds, every=40).metrics
    assert_same(rows, jax.tree.map(lambda *leaves: np.stack(leaves), *expected))


@pytest.mark.parametrize("steps", [0, 1, 31, 32, 33, 300])
def test_a_gradient_counts_no_step_after_the_end(steps):
    def total(scale):
        return fold(lambda c, x: c + scale * x, 0.0, jf.data.range(280).skip(3), steps=steps)[0]

    assert jax.value_and_grad(total)(1.0) == (sum(range(3, 280)[:steps]),) * 2


def test_a_step_with_an_effect_or_a_loop_never_runs_after_the_end():
    def noting(count, x):
        jax.debug.callback(seen.append, x)
        return count + 1

    def halvings(count, x):  # It would never end on the zeros that pad a block.
        return (
            count
            + jax.lax.while_loop(lambda c: c[0] != 1, lambda c: (c[0] // 2, c[1] + 1), (x, 0))[1]
        )

    seen = []
    assert fold(noting, 0, jf.data.range(5))[0] == 5
    assert fold(halvings, 0, jf.data.range(9).skip(4))[0] == 2 + 2 + 2 + 2 + 3
    jax.effects_barrier()
    assert sorted(map(int, seen)) == [0, 1, 2, 3, 4]


def test_a_write_before_the_start_is_clamped_as_on_a_cpu():
    def write(buffer, x):
        return jax.lax.dynamic_update_slice(
            buffer, x[None] + 1, [x - 2], allow_negative_indices=False
        )

    assert fold(write, jnp.zeros(4, int), jf.data.range(3))[0].tolist() == [3, 0, 0, 0]


def lengths_of_scans(function, *arguments):
    found = equations(jax.make_jaxpr(function)(*arguments))
    return [x.params["length"] for x in found if x.primitive.name == "scan"]


@pytest.mark.parametrize(
    ("size", "change", "groups"),
    [
        (8, lambda x: x @ x, [32]),
        (8192, lambda x: x @ x, []),  # A step of milliseconds hides its wait.
        (8, jnp.linalg.cholesky, []),
        (2048, lambda x: x.at[jnp.arange(3)].add(1), []),  # Its old value would take a copy.
    ],
)
def test_only_short_steps_are_grouped(size, change, groups):
    def loop(x, stop):
        return while_in_groups(
            lambda c: c[0] < stop, lambda c: (c[0] + 1, change(c[1])), (0, x), 64
        )

    assert lengths_of_scans(loop, jax.ShapeDtypeStruct((size, size), np.float32), 3) == groups


@pytest.mark.parametrize("verb", ["scan", "unfold", "pack whole"])
def test_no_stream_waits_at_each_row_or_copies_its_block_there(verb):
    ds = STREAM_VERBS[verb](jf.data, from_arrays(np.ones((5000, 1000), np.int32))).batch(64, True)
    jaxpr = jax.make_jaxpr(lambda ds: ds.next(ds.init()))(ds)
    (group,) = [x for x in equations(jaxpr) if x.primitive.name == "scan"]
    selects = [x for x in equations(group.params["jaxpr"]) if x.primitive.name == "select_n"]
    assert group.params["length"] > 16
    assert all(
        x.outvars[0].aval.shape[:1] < (64,) or x.outvars[0].aval.size <= 1000 for x in selects
    )


def test_blocks_are_sized_for_the_device():
    rows = from_arrays(np.ones((9000, 64), np.float32)).shuffle(0).repeat()
    for ds in rows.batch(1024), rows.filter(lambda x: x[0] > 0).batch(1024):
        block = ds._reader.cursor("fold", ds.init(), 9).peek(1).block
        assert len(jax.tree.leaves(block)[0]) >= 256


@pytest.fixture
def uploads(monkeypatch):
    """The bytes of each NumPy array that is put on a device."""
    sizes, device_put = [], jax.device_put

    def counted(tree, *arguments, **options):
        sizes.extend(x.nbytes for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray))
        return device_put(tree, *arguments, **options)

    monkeypatch.setattr(jax, "device_put", counted)
    return sizes


@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.filter(lambda x: x[0] >= 0)])
def test_only_real_rows_go_up(then, uploads):
    rows = np.arange(11 * 2**15, dtype=np.int32).reshape(11, -1)
    ds = then(from_source(list(rows)))
    uploads.clear()
    assert_same(fold(jnp.add, jnp.zeros(2**15, np.int32), ds)[0], rows.sum(0, np.int32))
    assert rows.nbytes <= sum(uploads) < 2 * rows.nbytes


def test_so_do_only_real_plans(uploads):
    ds = jf.data.range(10**6).batch(100)
    assert fold(lambda total, x: total + x.sum(), 0, ds, steps=3)[0] == sum(range(300))
    assert 1200 <= sum(uploads) < 70_000


def test_only_new_metrics_come_down(monkeypatch):
    sizes, to_host = [], metrics.to_host
    monkeypatch.setattr(metrics, "to_host", lambda x: sizes.append(x.nbytes) or to_host(x))
    result = quietly(lambda c, x: (c, jnp.full(2**15, x)), (), jf.data.range(10**6), until_step=40)
    assert result.metrics[:, -1].tolist() == list(range(40))
    assert result.metrics.nbytes <= sum(sizes) < 2 * result.metrics.nbytes
    assert_same(predict(jnp.negative, jf.data.range(999)), -np.arange(999, dtype=np.int32))


@pytest.mark.parametrize("source", [from_arrays, from_npy])
def test_the_host_never_waits_for_the_newest_blocks(source, monkeypatch):
    """So the device always has one queued."""
    launched, waited_for, kind = [], [], type(jnp.zeros(()))
    follow, wait = jf.data.read.cursor.Cursor.follow, kind.block_until_ready

    def noting_launch(cursor, result):
        launched.append(result)
        follow(cursor, result)

    def noting_wait(array):
        waited_for.extend(len(launched) - n for n, x in enumerate(launched) if x is array)
        return wait(array)

    monkeypatch.setattr(jf.data.read.cursor.Cursor, "follow", noting_launch)
    monkeypatch.setattr(kind, "block_until_ready", noting_wait)
    monkeypatch.setattr(jax, "block_until_ready", None)
    ds = source(np.ones((200_000, 4), np.float32)).shuffle(0).batch(50)
    assert fold(lambda total, x: total + x.sum(), 0.0, ds)[0] == 800_000
    assert len(launched) > 4
    assert set(waited_for) == {3}


@pytest.mark.parametrize("is_heavy", [False, True])
def test_a_reader_thread_leaves_the_accelerator_to_training(is_heavy, accelerator, monkeypatch):
    devices, compiled, seen_by_python = set(), staging._compiled, set()

    def noting(*arguments):
        piece = compiled(*arguments)

        def run_piece(*values):
            results = piece(*values)
            if threading.current_thread().name == "jaxflow-reader":
                devices.update(*(x.devices() for x in results))
            return results

        return run_piece

    def note_device(row):
        seen_by_python.add(jax.default_device.value)
        return row

    monkeypatch.setattr(staging, "_compiled", noting)
    jf.data.host.staged._traced.cache_clear()
    weights, key = jnp.ones(3), jax.random.key(0)
    score = (lambda x: x @ weights) if is_heavy else (lambda x: (x * weights).sum())
    rows = np.arange(600, dtype=np.float32).reshape(-1, 3)
    ds = from_npy(rows).host_map(note_device).filter(lambda x: score(x) % 2 == 1)
    ds = ds.map(lambda x: x + 0 * jax.random.uniform(jax.random.fold_in(key, x[0].astype(int))))
    head = quietly(lambda c, x: (c + x, x), jnp.zeros(3), ds, until_step=30)
    assert head.carry.devices() == {accelerator}
    assert devices == {accelerator if is_heavy else cpus(1)[0]}
    assert seen_by_python == {accelerator}
    rest = jax.jit(lambda ds, *start: fold(jnp.add, start[0], ds, state=start[1])[0])
    assert_same(rest(ds, head.carry, head.state), rows[rows.sum(1) % 2 == 1].sum(0))
    jf.data.host.staged._traced.cache_clear()
