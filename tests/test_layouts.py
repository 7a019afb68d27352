"""Layouts that make reading quicker change no element."""

import itertools
import pickle
import re

import jax
import jax.numpy as jnp
import model
import numpy as np
import pytest
from contract import check_distributed
from helpers import assert_same, compilations, equations

import jaxflow as jf
from jaxflow.data import from_arrays

SIZES = [7, 1, 300, 12, 65, 2, 9, 30, 4, 11]
FACTORS = [np.arange(2, dtype=np.int32) + n for n in range(3)]


def noisy(x, key):
    return x + jax.random.bits(key, (), jnp.uint16).astype(np.int32)


CHAINS = {
    "plain": lambda ds, n: ds,
    "mapped": lambda ds, n: ds.map(abs),
    "shuffled": lambda ds, n: ds.shuffle(n),
    "sliced": lambda ds, n: ds.repeat(3).skip(n % 3).shard(1, 0),
    "augmented": lambda ds, n: ds.random_map(noisy, n).shuffle(0).epoch(n),
    "windows": lambda ds, n: ds.sliding_window(3, 2, drop_remainder=False).shuffle(n),
    "batches": lambda ds, n: ds.shuffle(n).batch(4, False),
    "sampled": lambda ds, n: ds.sample(n).take(5 + n),
    "other functions": lambda ds, n: ds.map(lambda x, k=FACTORS[n % 3]: x * k),
    "of several forms": lambda ds, n: [ds, ds.shuffle(n), ds.select([0, 0]), ds.take(1)][n % 4],
}


def inputs(data, chain, sizes=SIZES):
    rows = [np.arange(size, dtype=np.int32) + 1000 * n for n, size in enumerate(sizes)]
    return [CHAINS[chain](data.from_arrays(x), n) for n, x in enumerate(rows)]


@pytest.mark.parametrize("chain", CHAINS)
def test_a_concatenation_of_many(chain):
    ds, expected = (
        data.concatenate([*(own := inputs(data, chain)), *own[:1] * (chain != "plain")])
        for data in (jf.data, model)
    )
    assert_same(ds.shuffle(0).batch(len(ds))[0], next(iter(expected.shuffle(0).batch(len(ds)))))
    assert_same(jax.jit(lambda ds: ds.batch(len(ds))[0])(ds), next(iter(expected.batch(len(ds)))))


@pytest.mark.parametrize("chain", ["plain", "shuffled", "batches"])
def test_a_mix_of_many(chain):
    def mixed(to_input):
        return jf.data.mix([to_input(x.repeat()) for x in inputs(jf.data, chain)], SIZES).batch(
            2000
        )

    one_by_one = mixed(lambda ds: ds.filter(lambda _: True))
    assert_same(jax.jit(lambda ds: ds[0])(mixed(lambda ds: ds)), next(iter(one_by_one)))


def test_windows_over_a_concatenation():
    ds, expected = (data.concatenate(inputs(data, "plain")[3:]) for data in (jf.data, model))
    for verb in lambda x: x.sliding_window(3, 5), lambda x: x.forecast_windows(4, 1, 9, 1):
        check_distributed(verb(ds), verb(expected))


def test_a_mix_of_many_is_compiled_as_one_input():
    def operations(count):
        ds = jf.data.mix(
            [x.repeat() for x in inputs(jf.data, "shuffled", range(200, 200 + count))], [1] * count
        )
        traced = jax.make_jaxpr(lambda ds, state: ds.next(state))(ds.batch(4), ds.init())
        return [x.primitive.name for x in equations(traced)]

    assert operations(100).count("scan") == 1
    assert len(operations(100)) < 3 * len(operations(4))


def test_sources_too_large_to_copy_are_read_where_they_are(monkeypatch):
    monkeypatch.setattr("jaxflow.data.ops.shared.stacking.COPY_BYTES", 100)
    ds = jf.data.concatenate(inputs(jf.data, "plain"))
    assert sum(x.size for x in jax.tree.leaves(ds)) < 1.5 * sum(SIZES)
    assert ds.to_arrays().tolist() == list(model.concatenate(inputs(model, "plain")))


@pytest.mark.parametrize("verb", [lambda x: x, lambda x: x.sliding_window(3).shuffle(0)])
def test_many_columns_are_read_as_one_matrix(verb):
    random = np.random.default_rng(0)
    matrix, names = random.random((50, 30), np.float32), [f"c{n}" for n in random.permutation(30)]
    table = from_arrays(dict(zip(names, matrix.T, strict=True)) | {"id": np.arange(50)})
    ds = verb(table).map(
        lambda row: (jnp.stack([row[x] for x in names[:25]], -1), row["id"], row[names[29]])
    )
    plain = verb(from_arrays((matrix[:, :25], np.arange(50), matrix[:, 29])))
    assert_same(ds.to_arrays(), plain.to_arrays())
    assert any(
        np.array_equal(x[:, :25], matrix[:, :25]) for x in jax.tree.leaves(ds) if x.ndim == 2
    )
    narrow = verb(table).map(lambda row: row["id"])
    ds.from_string_handle(narrow.to_string_handle(narrow.init()), changed="map")
    assert len(pickle.loads(pickle.dumps(table))) == 50


@pytest.mark.accelerator
def test_small_images():
    images = np.random.default_rng(0).random((20, 5, 7), np.float32)
    assert_same(from_arrays(images).batch(4)[2], images[8:12])
    slope = jax.grad(lambda x: jax.vmap(lambda n: from_arrays(x)[n])(jnp.arange(3)).sum())(images)
    assert slope.sum((1, 2)).tolist() == [35] * 3 + [0] * 17


def test_the_first_batches_compile_one_small_program():
    ds = from_arrays(np.arange(977)).sliding_window(13).shuffle(0).repeat().batch(7)
    with compilations() as seen:
        early = list(itertools.islice(ds, 10))
    assert len(seen) == 1
    assert_same(early, list(ds.take(10).to_arrays()))


@pytest.mark.parametrize("streams", [False, True])
def test_eager_reading_in_any_order_gives_buffers_of_its_own(streams):
    ds = jf.data.range(2000).batch(2)
    ds = ds.filter(lambda x: True) if streams else ds
    states, consume = [ds.init()], jax.jit(lambda x: x + 0, donate_argnums=0)
    while not ds.done(states[-1]):
        for _ in range(1 + (len(states) % 50 == 0)):
            element, state = ds.next(states[-1])
            assert consume(element)[0] == 2 * len(states) - 2
        states.append(state)
    assert [int(ds.next(states[n])[0][0]) for n in (700, 3, 4, 5, 999)] == [1400, 6, 8, 10, 1998]
    assert [int(x[0]) for x in ds] == list(range(0, 2000, 2))


def test_a_large_buffer_is_iterated_in_long_blocks():
    ds, expected = (
        x.range(700).repeat().take(1500).filter(lambda x: x > 2).shuffle(0, 600)
        for x in (jf.data, model)
    )
    it = iter(ds)
    first = list(itertools.islice(it, 1100))
    assert_same([*first, *ds.iterate(it.state)], list(expected))
    assert len(list(it)) == 1491 - 1100


@pytest.mark.parametrize("platform", ["cuda", "cpu"])
def test_whole_blocks_are_loops_of_constant_length_on_a_gpu(platform):
    ds = from_arrays(np.ones((1000, 3), np.float32)).shuffle(0).repeat().batch(4)

    @jax.jit
    def train(ds, steps):
        return jf.control.fold(lambda total, x: total + jnp.sin(x).sum(), 0.0, ds, steps=steps)

    text = jax.export.export(train, platforms=[platform])(ds, 5).mlir_module()
    names = re.findall(r"(%\w+) = stablehlo.constant dense<32> : tensor<i32>", text)
    limits = re.findall(r"cond \{[^}]*?compare +LT, %iterArg\w*, (%\w+),", text)
    constant = [limit for limit in limits if limit in names]
    assert len(constant) == (platform == "cuda")
