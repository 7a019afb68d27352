"""A dataset that is zipped with itself is read once, so that its views of a record agree."""

import collections
import io
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow.control import fold
from jaxflow.data import MultiDeviceIterator, from_iterable, from_source

SIZE = 48


class Augmenting:
    """Each read gives the row's number in the thousands, and a new serial number below them."""

    def __init__(self):
        self.reads, self.serials = collections.Counter(), itertools.count()

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.reads[range(SIZE)[int(index)]] += 1
        value = np.int32([1000 * int(index) + next(self.serials) % 1000])
        return {"image": value, "boxes": value.copy()}


class Batched(Augmenting):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def keeps_all(element):
    return jax.tree.leaves(element)[0].min() >= 0


SOURCES = {
    "source": lambda rows: from_source(rows).shuffle(0),
    "concatenated": lambda rows: jf.data.concatenate(from_source(rows).split([20, 28])),
    "iterable": lambda rows: from_iterable(lambda: iter(rows)),
    "buffer": lambda rows: from_iterable(lambda: iter(rows)).shuffle(0, 5),
    "function": lambda rows: jf.data.range(SIZE).host_map(rows.__getitem__),
    "function of an iterable": lambda rows: from_iterable(range(SIZE)).host_map(rows.__getitem__),
    "function of a filter": lambda rows: (
        jf.data.range(SIZE).filter(keeps_all).host_map(rows.__getitem__)
    ),
}


ITERABLES = "iterable", "buffer", "function of an iterable"


def taking(field):
    def take(row):
        value = row[field].copy()
        row["image"][:] = row["boxes"][:] = -1  # The other view must not see this.
        return value

    return take


image, boxes = taking("image"), taking("boxes")


def both(ds, then=lambda view: view):
    return jf.data.zip(then(ds.host_map(image)), then(ds.host_map(boxes)))


def values(pair):
    return pair[0].value, pair[1]


PAIRS = {
    "two host_maps": both,
    "a map beside a host_map": lambda ds: jf.data.zip(
        ds.map(lambda row: row["image"]), ds.host_map(boxes)
    ),
    "a map after one": lambda ds: jf.data.zip(
        ds.host_map(image).random_map(lambda x, key: x, 0), ds.host_map(boxes)
    ),
    "a map before one": lambda ds: jf.data.zip(
        ds.map(lambda row: row).host_map(image), ds.host_map(boxes)
    ),
    "a host_map after both": lambda ds: both(ds).host_map(lambda pair: pair),
    "a host_map of the zip": lambda ds: jf.data.zip(ds, ds).host_map(
        lambda pair: (image(pair[0]), boxes(pair[1]))
    ),
    "a host_map of a map and the rows": lambda ds: jf.data.zip(
        ds.map(lambda row: row), ds
    ).host_map(lambda pair: (image(pair[0]), boxes(pair[1]))),
    "one padded": lambda ds: jf.data.zip(ds.host_map(image).pad(1), ds.host_map(boxes)).map(values),
    "each batched": lambda ds: both(ds, lambda view: view.batch(4, True)),
    "each repeated": lambda ds: both(ds, lambda view: view.repeat(2)).take(SIZE),
    "each filtered": lambda ds: both(ds, lambda view: view.filter(keeps_all)),
    "a scan after one": lambda ds: jf.data.zip(
        ds.host_map(image).scan(lambda carry, x: (carry, x), 0), ds.host_map(boxes)
    ),
    "a host_map of nested zips": lambda ds: jf.data.zip(ds.host_map(image), both(ds)).host_map(
        lambda pair: (pair[0], pair[1][1])
    ),
    "nested": lambda ds: jf.data.zip(ds.host_map(image).enumerate(), both(ds)).map(
        lambda pair: (pair[0][1], pair[1][1])
    ),
}


def by_next(ds):
    state, elements = ds.init(), []
    while not ds.done(state):
        element, state = ds.next(state)
        elements.append(element)
    return np.moveaxis(np.array(elements), 1, 0)


def folded(ds):
    def record(carry, pair):
        count, found = carry
        rows = jnp.stack([x.ravel() for x in pair])
        return count + rows.shape[1], jax.lax.dynamic_update_slice(found, rows, (0, count))

    return fold(record, (0, jnp.zeros((2, SIZE), jnp.int32)), ds)[0][1]


def by_shards(ds):
    rounds = [[np.asarray(x) for x in each.value] for each in MultiDeviceIterator(ds)]
    return np.concatenate(rounds, 1).reshape(2, -1)[:, :SIZE]


READINGS = {
    "to_arrays": lambda ds: ds.to_arrays(),
    "loop": lambda ds: np.moveaxis(np.array(list(ds)), 1, 0),
    "next": by_next,
    "jit": jax.jit(folded),
}


def check(ds, rows, read):
    rows.reads.clear()
    first, second = np.asarray(read(ds)).reshape(2, SIZE).tolist()
    assert first == second
    assert sorted(value // 1000 for value in first) == list(range(SIZE))


READ_TWICE = [
    *((source, "a host_map of a map and the rows") for source in SOURCES if "filter" not in source),
    ("buffer", "a map beside a host_map"),
    ("buffer", "a map before one"),
    *((source, "a scan after one") for source in SOURCES),
    *((source, "a host_map of nested zips") for source in SOURCES if source in ITERABLES),
    ("concatenated", "a map beside a host_map"),
    ("concatenated", "a map before one"),
]


@pytest.mark.parametrize(("source", "pair"), READ_TWICE)
def test_views_that_take_two_reads_are_refused_if_those_differ(source, pair):
    with pytest.raises((ValueError, jf.ReadError), match=r"would disagree\. Take all views in one"):
        PAIRS[pair](SOURCES[source](Augmenting())).to_arrays()
    rows = Augmenting()
    rows.serials = itertools.repeat(7)
    check(PAIRS[pair](SOURCES[source](rows)), rows, READINGS["loop"])


@pytest.mark.parametrize(
    ("source", "pair"), [x for x in itertools.product(SOURCES, PAIRS) if x not in READ_TWICE]
)
def test_two_views_of_a_record_agree(source, pair):
    rows = Augmenting()
    ds = PAIRS[pair](SOURCES[source](rows))
    for read in READINGS.values():
        check(ds, rows, read)
        # Reading ahead may begin the second pass.
        assert max(rows.reads.values()) == 1 or pair == "each repeated"


@pytest.mark.parametrize("source", ["source", "iterable"])
def test_views_agree_on_several_devices(source):
    rows = Augmenting()
    ds = both(SOURCES[source](rows))
    check(ds, rows, by_shards)
    for read in READINGS["loop"], READINGS["jit"]:
        check(ds.batch(8, True).distribute(), rows, read)


def test_views_of_a_source_that_reads_batches_agree():
    rows = Batched()
    check(both(from_source(rows).shuffle(0)), rows, READINGS["loop"])
    assert rows.reads == dict.fromkeys(range(SIZE), 1)


def test_indexed_views_agree_beside_a_stream():
    rows = Augmenting()
    ds, stream = from_source(rows), from_iterable(range(SIZE))
    three = jf.data.zip(ds.host_map(image).map(abs), stream, ds.host_map(boxes))
    for read in READINGS.values():
        check(three.map(lambda each: each[::2]), rows, read)


@pytest.mark.parametrize(
    "apart",
    [
        lambda view, n: view.skip(n).take(40),
        lambda view, n: view.shuffle(n, 4),
        lambda view, n: view.shuffle(n, 4).host_map(abs),
        lambda view, n: view.filter(lambda x: x % 2 == n),
    ],
    ids=["skip", "buffer", "buffer of records", "filter"],
)
def test_views_at_other_positions_give_what_each_gives_alone_and_resume(apart):
    def views():
        ds = from_iterable(range(SIZE))
        return apart(ds.host_map(int), 0), apart(ds.host_map(lambda n, _: n + 100, key=0), 1)

    expected = list(zip(*(view.to_arrays().tolist() for view in views()), strict=True))
    ds, again = jf.data.zip(*views()), jf.data.zip(*views())
    iterator = iter(ds)
    head = list(itertools.islice(iterator, 7))
    rest = again.iterate(again.from_string_handle(ds.to_string_handle(iterator.state)))
    assert [(int(a), int(b)) for a, b in [*head, *rest]] == expected


@pytest.mark.parametrize("source", ["source", "iterable"])
@pytest.mark.parametrize("kind", ["BytesIO", "file"])
def test_each_view_may_read_an_open_file(source, kind, tmp_path):
    opened = []

    class Files(Augmenting):
        def __getitem__(self, index):
            (path := tmp_path / str(range(SIZE)[index])).write_bytes(bytes(index + 1))
            opened.append(io.BytesIO(bytes(index + 1)) if kind == "BytesIO" else path.open("rb"))
            return opened[-1]

    ds = (
        from_source(Files()) if source == "source" else from_iterable(lambda: iter(Files()))
    ).take(9)
    sizes = jf.data.zip(*(ds.host_map(lambda file: len(file.read())) for _ in range(2))).to_arrays()
    for file in opened:
        file.close()
    assert np.array(sizes).tolist() == [list(range(1, 10))] * 2


@pytest.mark.parametrize("source", ["source", "iterable"])
def test_views_hold_few_large_records_at_once(source):
    alive, most = weakref.WeakSet(), [0]

    class Record:
        nbytes = 2**23

        def __init__(self):
            alive.add(self)
            most[0] = max(most[0], len(alive))

    class Records:
        def __len__(self):
            return 2048

        def __getitem__(self, index):
            return range(2048)[index], Record()

    ds = SOURCES[source](Records())
    first, second = (ds.host_map(lambda record: record[0]) for _ in range(2))
    pairs = jf.data.zip(first.map(abs).batch(512, True), second.batch(512, True)).to_arrays()
    assert np.sum(pairs) == 2 * sum(range(2048))
    assert most[0] <= 100


def test_views_that_run_further_apart_than_the_cache_holds_never_disagree():
    def scenes(flips):
        return from_iterable(lambda: (np.full(2**17, flip, np.int32) for flip in flips()))

    def shuffled_views(ds):
        views = ds.host_map(abs).shuffle(0, 160), ds.host_map(np.max).shuffle(0, 160)
        return [(int(a[0]), int(b)) for a, b in jf.data.zip(*views)]

    assert sorted(shuffled_views(scenes(lambda: range(200)))) == [(n, n) for n in range(200)]
    with pytest.raises(jf.ReadError, match="would disagree"):
        shuffled_views(scenes(lambda: np.random.default_rng().permutation(200)))


def test_a_view_that_changes_its_record_leaves_the_shapes_of_the_other_alone():
    def narrowed(row):
        row["boxes"] = row["boxes"].astype(np.float16)
        return row.pop("image")

    ds = SOURCES["iterable"](Augmenting())
    pairs = jf.data.zip(ds.host_map(narrowed), ds.host_map(boxes)).host_map(lambda pair: pair)
    assert pairs.element_spec[1].dtype == np.int32


def test_a_view_does_not_decode_what_only_the_other_needs():
    ds = from_iterable(range(40))
    firsts, seconds = ds.host_map(int), ds.host_map(lambda n: n + 0 // (n - 3))
    pairs = jf.data.zip(firsts.batch(4, True).take(3), seconds.batch(1, True).take(3)).to_arrays()
    assert [x.ravel().tolist() for x in pairs] == [list(range(12)), [0, 1, 2]]


def test_inputs_in_other_orders_may_each_augment_a_record():
    ds = from_source(Augmenting())
    for other in ds.shuffle(1), ds.skip(1).repeat():
        rows = jf.data.zip(ds.shuffle(0).host_map(image), other.host_map(boxes)).to_arrays()[0]
        assert sorted(rows.ravel() // 1000) == list(range(SIZE))


class Large(Augmenting):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return np.full(2**17, 1000 * int(index) + next(self.serials) % 1000, np.int32)


def rare_rows(ds):
    rare = ds.filter(lambda x: x[0] >= 190_000)
    return jf.data.zip(rare.map(jnp.min), rare.map(jnp.max))


LARGE = {
    "source": lambda: from_source(Large()),
    "iterable": lambda: from_iterable(range(200)).host_map(Large().__getitem__),
    "filter": lambda: jf.data.range(200).filter(keeps_all).host_map(Large().__getitem__),
}


@pytest.mark.parametrize("source", LARGE)
def test_views_agree_after_a_filter_that_passes_over_more_than_the_cache_holds(source):
    ds = rare_rows(LARGE[source]())
    pairs = np.array(list(ds))
    assert pairs[:, 0].tolist() == pairs[:, 1].tolist()
    assert (pairs[:, 0] // 1000).tolist() == list(range(190, 200))
    assert jax.jit(lambda ds: fold(lambda n, x: n + (x[0] == x[1]), 0, ds)[0])(ds) == 10


def test_a_zip_holds_only_so_much_for_its_views(monkeypatch):
    monkeypatch.setattr("jaxflow.data.host.cache.MAX_HELD_BYTES", 2**26)
    with pytest.raises(jf.ReadError, match="Call filter, skip and shuffle after the zip"):
        list(rare_rows(LARGE["source"]()))


def test_a_handle_of_views_that_are_now_refused_opens_after_the_upgrade_step():
    """jaxflow 0.2 wrote it after 7 steps of `zip(ds.map(abs), ds.host_map(abs))`."""
    handle = (
        "jaxflow2.WzcsWyJzb3VyY2UiLDIwLCJmbG9hdDMyW10iLDEsbnVsbF0sWyJzb3VyY2UiLDIwLCJmbG9hdDMyW10"
        "iLDEsbnVsbF0sWyJjb25jYXRlbmF0ZSIsMl0sWyJtYXAiXSxbInNvdXJjZSIsMjAsImZsb2F0MzJbXSIsMSxudWx"
        "sXSxbInNvdXJjZSIsMjAsImZsb2F0MzJbXSIsMSxudWxsXSxbImNvbmNhdGVuYXRlIiwyXSxbImhvc3RfbWFwIl0"
        "sWyJ6aXAiLDJdLFsiZWxlbWVudCIsIjA6ZmxvYXQzMltdIDE6ZmxvYXQzMltdIl0seyJkYXRhIjpbImE1ZjU4Nzk"
        "xYmU0MTUxNDIiLCIyYzM5M2VlNjhiN2I3M2QzIiwiYTVmNTg3OTFiZTQxNTE0MiIsIjJjMzkzZWU2OGI3YjczZDM"
        "iXX1d.5637de7adcbb7da7"
    )

    class Jittering:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return index + np.random.default_rng().random()

    ds = jf.data.concatenate([from_source(Jittering()), from_source(Jittering())])
    pairs = jf.data.zip(ds.host_map(abs), ds.host_map(abs))
    first, second = pairs.next(pairs.from_string_handle(handle, "map"))[0]
    assert 7 <= first == second <= 8
