"""The loader: what it holds, when it reads anew, and which errors it passes on."""

import collections
import concurrent.futures
import gc
import itertools
import sqlite3
import threading
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow.control import fold
from jaxflow.data import MultiDeviceIterator, from_iterable, from_source


class Census:
    """Makes records that claim 8 MiB from some row on, and notes how many of those live at once."""

    def __init__(self, first_large):
        self.most, self._first_large, self._alive = 0, first_large, weakref.WeakSet()

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        record = Scan(range(len(self))[int(index)], 2**23 if index >= self._first_large else 8)
        if index >= self._first_large:
            self._alive.add(record.voxels)
            self.most = max(self.most, len(self._alive))
        return record


class Voxels:
    """Copies are the object itself, so that they are counted too."""

    def __init__(self, nbytes):
        self.nbytes = nbytes

    def __copy__(self):
        return self


class Scan:
    def __init__(self, number, nbytes):
        self.number, self.voxels = number, Voxels(nbytes)


class BatchedCensus(Census):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def number_of(scan):
    return scan.number


@pytest.mark.parametrize("read", [lambda ds: ds.to_arrays(), lambda ds: list(ds.batch(1000))])
@pytest.mark.parametrize(
    ("kind", "first_large"),
    [
        *itertools.product(["source", "function", "executor"], [1, 1500]),
        ("batches", 1),
    ],
)
def test_few_large_records_are_held_at_once(kind, first_large, read):
    census = (BatchedCensus if kind == "batches" else Census)(first_large)
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        scans = from_source(census)
        if kind == "function":
            scans = jf.data.range(len(census)).host_map(census.__getitem__, threads=2)
        ds = scans.host_map(number_of, threads=2, executor=executor if kind == "executor" else None)
        assert np.ravel(read(ds)).tolist() == list(range(3000))
    assert census.most <= 20


def peak_megabytes(read):
    """Of NumPy's arrays, with no help from the garbage collector."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        read()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("before", [lambda ds: ds, lambda ds: ds.repeat().shuffle(0, 2).take(400)])
def test_large_arrays_from_the_device_reach_a_host_map_a_block_at_a_time(before):
    ds = before(jf.data.range(400).map(lambda n: jnp.full(2**19, n)).host_map(len))
    ds = ds.host_map(abs)
    assert peak_megabytes(ds.to_arrays) < 100


@pytest.mark.parametrize("source", [from_source, from_iterable])
def test_blocks_are_freed_as_a_loop_goes_on(source):
    ds = source(range(800)).host_map(lambda n: np.full(2**18, n, np.int32)).batch(4, True)
    assert peak_megabytes(lambda: collections.deque(ds, 0)) < 200


def test_the_inputs_of_a_mix_share_one_budget():
    def part():
        return from_iterable(itertools.count).host_map(lambda n: np.full(2**16, n, np.int32))

    ds = jf.data.mix([part().filter(jnp.any).repeat() for _ in range(6)], [1] * 6).take(1800)
    assert peak_megabytes(lambda: collections.deque(ds, 0)) < 350


def test_init_disturbs_no_reading():
    starts, calls = [], []
    ds = from_iterable(lambda: starts.append(0) or range(99))
    ds = ds.host_map(lambda n: calls.append(n) or n).batch(3, True)
    calls.clear()
    state = ds.init()
    while not ds.done(state):
        ds.init()
        _, state = ds.next(state)
    assert (len(starts), calls) == (1, list(range(99)))


def first_of_one_shard(ds):
    shards = MultiDeviceIterator(ds)
    return shards.get_next_from_shard(shards.init(), 0, incarnation_id=1)[0]


FIRST_ELEMENT = {
    "next": lambda ds: ds.next(ds.init())[0],
    "loop": lambda ds: next(iter(ds)),
    "to_arrays": lambda ds: ds.to_arrays()[0],
    "fold": lambda ds: fold(jnp.add, 0, ds, steps=1)[0],
    "jit": jax.jit(lambda ds: ds.next(ds.init())[0]),
    "shards": lambda ds: np.asarray(next(iter(MultiDeviceIterator(ds))).value)[0],
    "one shard": first_of_one_shard,
}


@pytest.mark.parametrize("way", FIRST_ELEMENT)
@pytest.mark.parametrize("source", [from_source, from_iterable])
def test_reading_from_a_new_start_reads_anew(source, way):
    offset = [0]
    ds = source(range(40)).host_map(lambda n: n + offset[0]).sliding_window(2).map(jnp.min)
    for offset[0] in 5, 6:
        assert FIRST_ELEMENT[way](ds) == offset[0]


def test_many_parts_of_one_iterable_each_start_it_once():
    starts = []
    numbers = from_iterable(lambda: starts.append(0) or range(4000))
    parts = [numbers.shard(8, n).filter(jnp.isreal) for n in range(8)]
    assert [int(sum(x)) for x in jf.data.zip(*parts)] == list(range(28, 32_000, 64))
    assert len(starts) == 8


def test_a_bad_row_before_a_map_masks_no_other():
    class Source(list):
        def __getitem__(self, index):
            return index + 0 // (index % 7 - 3)

    ds = from_source(Source(range(40))).map(abs).host_map(int, on_error="mask")
    assert ds.to_arrays().mask.tolist() == [n % 7 != 3 for n in range(40)]


@pytest.mark.parametrize("words", ["bad thread id", "bad block"])
@pytest.mark.parametrize("place", [1, 400])
def test_an_error_in_an_iterable_is_raised_whatever_it_says(place, words):
    starts = itertools.count()

    def posts():
        is_first = next(starts) == 0
        for number in range(600):
            if number == place and is_first:
                raise ValueError(words)
            yield number

    with pytest.raises(jf.ReadError, match=f"Element {place} .*{words}"):
        list(from_iterable(posts))


def test_a_generator_that_refuses_another_thread_is_started_again_there():
    def generate():
        owner = threading.current_thread()
        for number in range(500):
            if threading.current_thread() is not owner:
                raise RuntimeError("not yours")
            yield number

    assert list(map(int, from_iterable(generate))) == list(range(500))


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # The first cannot be closed from there.
def test_sqlite_may_refuse_another_thread_only_after_the_rows_that_it_has_fetched():
    def generate():
        numbers = "WITH RECURSIVE t(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM t LIMIT 900)"
        cursor = sqlite3.connect(":memory:").execute(f"{numbers} SELECT n FROM t")
        while rows := cursor.fetchmany(100):
            yield from (number for (number,) in rows)

    assert list(map(int, from_iterable(generate))) == list(range(900))
    gc.collect()


@pytest.mark.parametrize("source", [from_source, from_iterable])
def test_large_elements_stay_as_they_were_while_later_ones_are_read(source):
    buffer = np.zeros(2**16 + 1, np.int32)

    def filled(number):
        buffer[:] = number
        return {"x": buffer, "number": number}

    for threads in 1, None:
        # With several threads, the function must not fill one buffer again.
        decode = filled if threads else lambda n: {"x": np.full(len(buffer), n), "number": n}
        iterator = iter(ds := source(range(99)).host_map(decode, threads=threads).batch(3, True))
        batches = list(itertools.islice(iterator, 20))
        batches += ds.iterate(iterator.state)
        assert np.ravel([x["number"] for x in batches]).tolist() == list(range(99))
        assert all((x["x"] == x["number"][:, None]).all() for x in batches)
        assert jax.jit(lambda x: x + 1, donate_argnums=0)(batches[1]["x"]).min() == 4
        assert batches[2]["x"].min() == 6


@pytest.mark.parametrize("window", [1, 7])
def test_rows_of_many_files_of_any_length(window, tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 1, 3, 40, 900], 120)
    rows = rng.integers(0, 99, (lengths.sum(), 2))
    for number, part in enumerate(np.split(rows, lengths.cumsum()[:-1])):
        np.save(tmp_path / f"{number}.npy", np.asfortranarray(part) if number % 3 else part)
    on_disk, in_memory = jf.data.from_npy(tmp_path / "*.npy"), jf.data.from_arrays(rows)
    found, expected = (
        ds.sliding_window(window).shuffle(0).batch(500, True) for ds in (on_disk, in_memory)
    )
    np.testing.assert_array_equal(list(found), expected.to_arrays())


@pytest.mark.parametrize("source", [from_source, lambda rows: from_iterable(lambda: iter(rows))])
@pytest.mark.parametrize("verb", ["pad", "pack"])
@pytest.mark.parametrize("short", [0, 300])
def test_long_documents_after_short_ones_are_not_all_held(short, verb, source):
    class Recordings:
        def __len__(self):
            return 600

        def __getitem__(self, index):
            return np.full(4 if range(600)[index] < short else 2**20, index + 1, np.int32)

    ds, rows = getattr(source(Recordings()), verb)(4, too_long="truncate"), []
    assert peak_megabytes(lambda: rows.append(ds.to_arrays())) < 90
    tokens = rows[0].value if verb == "pad" else rows[0]["tokens"]
    assert tokens.tolist() == [[n] * 4 for n in range(1, 601)]


@pytest.mark.parametrize("whole_documents", [False, True])
def test_pack_resumes_among_documents_that_it_decodes_in_several_blocks(whole_documents):
    def build():
        documents = jf.data.range(40).host_map(lambda n: np.full(2**20 if n > 9 else 3, n))
        return documents.pack(5, whole_documents=whole_documents, too_long="truncate")

    lengths = [3] * 10 + [5] * 30
    iterator = iter(ds := build())
    rows = list(itertools.islice(iterator, 21))
    rows += jf.data.resume(ds.to_string_handle(iterator.state), [build()])
    tokens = np.concatenate([row["tokens"][row["segment_ids"] > 0] for row in rows])
    assert sorted(tokens) == np.repeat(range(40), lengths).tolist()


class Plain:
    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize("kind", ["object", "image"])
def test_parts_of_an_iterable_of_objects_that_shuffles_itself_are_refused(kind):
    make, number = Plain, number_of
    if kind == "image":
        image = pytest.importorskip("PIL.Image")
        make, number = (lambda n: image.new("L", (2, 2), n)), (lambda x: x.getpixel((0, 0)))

    def parts(order):
        ds = from_iterable(lambda: map(make, order()))
        return [x.host_map(number).to_arrays().tolist() for x in (ds.take(150), ds.skip(150))]

    assert parts(lambda: range(200)) == [list(range(150)), list(range(150, 200))]
    rng = np.random.default_rng(0)
    with pytest.raises(jf.ReadError, match="would share rows"):
        parts(lambda: rng.permutation(200).tolist())


def test_two_readings_of_an_iterable_that_shuffles_itself_each_keep_to_one_pass():
    rng = np.random.default_rng(0)
    ds = from_iterable(lambda: iter(rng.permutation(3000)))
    iterator = iter(ds)
    seen = list(itertools.islice(iterator, 300))
    assert len(list(itertools.islice(ds, 400))) == 400
    assert sorted(map(int, [*seen, *iterator])) == list(range(3000))

    seen, state = [], ds.init()
    for step in range(60):
        if step == 10:
            ds.next(ds.init())
        element, state = ds.next(state)
        seen.append(int(element))
    assert len(set(seen)) == 60


class Pair(tuple):
    pass


class Closable:
    def __init__(self, x):
        self.x = x

    def close(self):
        self.x = None


HOLDERS = {
    "tuple subclass": (lambda x: Pair([x]), lambda record: record[0]),
    "values": (lambda x: {"x": x}.values(), lambda record: next(iter(record))),
    "closable": (Closable, lambda record: record.x),
    "defaultdict": (lambda x: collections.defaultdict(list, {0: x, "a": 1}), lambda y: y[0]),
}


@pytest.mark.filterwarnings("ignore:Python iterable type")  # JAX says so of `dict.values()`.
@pytest.mark.parametrize("kind", [*HOLDERS, "sparse"])
def test_a_record_of_an_unusual_kind_may_be_filled_again(kind):
    buffer = np.ones(1)
    if kind == "sparse":
        matrix = pytest.importorskip("scipy.sparse").csr_matrix(buffer[None])
        record, buffer, field = (matrix, "label"), matrix.data, lambda pair: pair[0].data
    else:
        record, field = HOLDERS[kind][0](buffer), HOLDERS[kind][1]

    def generate():
        for buffer[0] in range(1, 61):
            yield record

    assert from_iterable(generate).host_map(field).to_arrays()[:, 0].tolist() == list(range(1, 61))


class Indexable:
    def __init__(self, x):
        self.x = x

    def __getitem__(self, index):
        return self.x[index]


@pytest.mark.parametrize(
    "read",
    [
        lambda items: from_iterable(lambda: ({"x": Indexable(x)} for x in items())).host_map(len),
        lambda items: from_iterable(lambda: ({x} for x in items())).host_map(len),
        lambda items: (
            from_iterable(items).host_map(lambda x: np.frombuffer(x, np.uint8, 8)).pack(64)
        ),
    ],
    ids=["shared part", "set", "view of bytes"],
)
def test_bytes_that_hide_in_a_record_count(read):
    assert peak_megabytes(read(lambda: (bytes(2**21) for _ in range(300))).to_arrays) < 90
