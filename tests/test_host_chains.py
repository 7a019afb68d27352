"""Random pipelines over host data, read and resumed in every way, against the plain model."""

import collections
import dataclasses
import functools
import itertools
import operator

import jax
import jax.numpy as jnp
import model
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxflow as jf

SIZE, MOST = 23, 30
"""The rows of a source, and how many elements are compared."""


@dataclasses.dataclass
class Example:
    x: np.ndarray


class Row(dict):
    pass


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


# How each kind of record is made around an array, and how that is found in it.
RECORDS = {
    "array": (lambda x: x, lambda record: record),
    "dict": (lambda x: {"x": x, "name": "a"}, lambda record: record["x"]),
    "dataclass": (Example, lambda record: record.x),
    "dict subclass": (lambda x: Row(x=x), lambda record: record["x"]),
    "UserDict": (lambda x: collections.UserDict(x=x), lambda record: record["x"]),
    "slots in a list": (lambda x: ["a", Slotted(x)], lambda record: record[1].x),
}


class Refilling:
    """It gives one record again and again, with the row's number in it."""

    def __init__(self, make):
        self._buffer = np.zeros(1, np.int32)
        self._record = make(self._buffer)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self._buffer[:] = range(SIZE)[index]
        return self._record


SOURCES = {
    "list": lambda make: jf.data.from_source([make(np.int32([n])) for n in range(SIZE)]),
    "refilled": lambda make: jf.data.from_source(Refilling(make)),
    "iterable": lambda make: jf.data.from_iterable(lambda: iter(Refilling(make))),
}

# These only choose and reorder, so they may come before the records are decoded too.
ORDERS = {
    "shuffle": lambda lib, ds, is_stream: ds.shuffle(1, buffer_size=4 if is_stream else None),
    "skip": lambda lib, ds, _: ds.skip(2),
    "shard": lambda lib, ds, _: ds.shard(2, 1),
    "repeat": lambda lib, ds, _: ds.repeat(2),
    "concatenate": lambda lib, ds, _: lib.concatenate([ds, ds]),
}
MAPS = {"map": 100, "host_map": 1000}
"""What each adds to a number. Rows are below 100, so the filter keeps the same ones after any."""


def keeps(number):
    return number % 100 % 3 != 1


def build(source, record, before, after):
    """The pipeline in jaxflow and in the model. Verbs that would leak are left out."""
    make, field = RECORDS[record]
    ds, expected = SOURCES[source](make), model.range(SIZE)
    expected = expected.stream() if source == "iterable" else expected

    def decode(record):
        field(record)[:] += 1  # It must have been given a record of its own.
        return field(record)[0] - 1

    for verb in *before, "decode", *after:
        if verb == "decode":
            ds = ds.host_map(decode)
        elif verb in MAPS:
            add = functools.partial(operator.add, np.int32(MAPS[verb]))
            ds, expected = getattr(ds, verb)(add), expected.map(add)
        elif verb == "filter":
            ds, expected = ds.filter(keeps), expected.filter(keeps)
        else:
            try:
                longer = ORDERS[verb](model, expected, expected.is_stream)
            except model.Refused:
                continue
            ds, expected = ORDERS[verb](jf.data, ds, expected.is_stream), longer
    return ds, [int(x) for x in itertools.islice(expected, MOST)]


def by_loop(ds, state, count):
    iterator = ds.iterate(state)
    return list(itertools.islice(iterator, count)), iterator.state


def by_next(ds, state, count):
    elements = []
    for _ in range(count):
        element, state = ds.next(state)
        elements.append(element)
    return elements, state


def folded(ds, state, count):
    def record(carry, element):
        return carry[0] + 1, carry[1].at[carry[0]].set(element)

    start = 0, jnp.zeros(MOST, jnp.int32)
    (_, elements), state = jf.control.fold(record, start, ds, state=state, steps=count)
    return elements[:count], state


def by_run(ds, state, count):
    if not count:
        return [], state
    until_step = int(state.position[1]) + count
    options = {"state": state, "until_step": until_step, "progress": False}
    result = jf.control.run(lambda carry, x: (carry, x), (), ds, **options)
    return result.metrics, result.state


WAYS = {
    "loop": by_loop,
    "next": by_next,
    "fold": folded,
    "run": by_run,
    "jit": lambda *arguments: jax.jit(folded, static_argnums=2)(*arguments),
}

orders = st.sampled_from(sorted(ORDERS))
ways = st.sampled_from(sorted(WAYS))
maps = st.lists(st.tuples(st.integers(0, 3), st.sampled_from(sorted(MAPS))), max_size=2)


def with_maps(verbs, places):
    verbs = list(verbs)
    for place, verb in places:
        verbs.insert(place, verb)
    return verbs


@pytest.mark.slow
@settings(max_examples=60)
@given(
    st.sampled_from(sorted(SOURCES)),
    st.sampled_from(sorted(RECORDS)),
    st.lists(orders, max_size=2),
    st.lists(orders | st.just("filter"), max_size=2),
    maps,
    st.none() | maps,
    st.tuples(ways, ways),
    st.integers(0, MOST),
)
# A map that moves past a host_map leaves a state of the same size, with its parts in other places.
@example(
    *("iterable", "dataclass", [], ["skip"]),
    *([(0, "host_map"), (1, "map")], [(0, "map"), (1, "host_map")], ("loop", "loop"), 5),
)
def test_a_job_resumes_at_its_row(source, record, before, after, old_maps, new_maps, ways, cut):
    ds, expected = build(source, record, before, with_maps(after, old_maps))
    cut = min(cut, len(expected))
    elements, state = WAYS[ways[0]](ds, ds.init(), cut)
    assert list(map(int, elements)) == expected[:cut]
    handle, changed = ds.to_string_handle(state), () if new_maps is None else "map"

    after = with_maps(after, old_maps if new_maps is None else new_maps)
    ds, expected = build(source, record, before, after)
    elements, _ = WAYS[ways[1]](ds, ds.from_string_handle(handle, changed), len(expected) - cut)
    assert list(map(int, elements)) == expected[cut:]


@pytest.mark.parametrize("has_map", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize("reads", ["host_map", "pad"])
def test_a_map_may_come_or_go_before_what_reads_records(reads, has_map):
    def pipeline(*has_map):
        parts = [jf.data.from_iterable(np.arange(n, n + 30)[:, None]) for n in (0, 100)]
        parts = [x.map(abs) if mapped else x for x, mapped in zip(parts, has_map, strict=True)]
        return jf.data.concatenate(
            [x.host_map(abs) if reads == "host_map" else x.pad(1) for x in parts]
        )

    before, after = pipeline(False, True), pipeline(*has_map)
    handle = before.to_string_handle(by_loop(before, before.init(), 20)[1])
    rest = [
        int(jax.tree.leaves(x)[0][0])
        for x in after.iterate(after.from_string_handle(handle, "map"))
    ]
    assert rest == [*range(20, 30), *range(100, 130)]


NUMBERS = np.arange(40, dtype=np.int32)
AROUND_A_BUFFER = {
    "host_map after": lambda ds, held: held(ds).host_map(abs),
    "host_map before": lambda ds, held: held(ds.host_map(abs)),
    "map between": lambda ds, held: held(ds).map(abs).host_map(abs),
    "map before": lambda ds, held: held(ds.map(abs)).host_map(abs),
    "text in it": lambda ds, held: held(ds.host_map(str)).host_map(int),
}
BUFFERS = {
    "one": lambda ds: ds.shuffle(0, 6),
    "larger than the data": lambda ds: ds.take(25).shuffle(0, 100),
    "in each pass": lambda ds: ds.skip(22).shuffle(0, 6).repeat(3),
    "after passes": lambda ds: ds.take(16).repeat(2).shuffle(0, 6),
    "two": lambda ds: ds.shuffle(0, 3).shuffle(1, 6),
}


@pytest.mark.parametrize("buffer", BUFFERS)
def test_maps_may_come_go_and_move_around_a_shuffle_buffer(buffer):
    """They decide whether it holds arrays or records, and its state is laid out by that."""
    pipelines = [
        each(jf.data.from_iterable(NUMBERS), BUFFERS[buffer]) for each in AROUND_A_BUFFER.values()
    ]
    expected = [int(x) for x in BUFFERS[buffer](model.from_arrays(NUMBERS).stream())]
    for cut in 0, 1, 20, len(expected) - 2, len(expected):
        for old, new in itertools.pairwise([*pipelines, pipelines[0]]):
            handle = old.to_string_handle(by_loop(old, old.init(), cut)[1])
            rest = new.iterate(new.from_string_handle(handle, "map"))
            assert list(map(int, rest)) == expected[cut:]


def test_a_map_that_changes_what_a_filter_keeps_is_caught_in_another_layout_too():
    def kept(ds, factor):
        return ds.map(lambda x: x * factor).filter(lambda x: x > 9)

    numbers = jf.data.from_iterable(NUMBERS)
    old = kept(numbers.shuffle(0, 6).host_map(abs), 1)
    handle = old.to_string_handle(by_loop(old, old.init(), 5)[1])
    kept(numbers.shuffle(0, 6), 1).from_string_handle(handle, "map")
    with pytest.raises(jf.HandleError, match="a map has altered the order"):
        kept(numbers.shuffle(0, 6), 9).from_string_handle(handle, "map")


@pytest.mark.parametrize("whole_documents", [False, True])
@pytest.mark.parametrize("length", [2, 7])
def test_a_map_may_come_or_go_before_pack(length, whole_documents):
    """It decides whether the host or the device packs."""
    documents = jf.data.from_iterable(np.arange(1, 91).reshape(30, 3))
    both = [
        x.pack(length, whole_documents=whole_documents) for x in (documents, documents.map(abs))
    ]
    expected = both[0].to_arrays()["tokens"].tolist()
    for (old, new), cut in itertools.product([both, both[::-1]], [1, 3, 6, len(expected) - 1]):
        handle = old.to_string_handle(by_loop(old, old.init(), cut)[1])
        rest = new.iterate(new.from_string_handle(handle, "map"))
        assert [row["tokens"].tolist() for row in rest] == expected[cut:]
