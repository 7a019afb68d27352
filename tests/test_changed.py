"""`changed=`: a position taken over into a pipeline that differs on purpose."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf

ROWS = jf.data.from_arrays(np.arange(1, 27)).shuffle(0)
STREAM = ROWS.filter(lambda x: x % 5 > 0)


def rows_of(iterator, count):
    """Rows are positive, and padding is 0."""
    first = (jax.tree.leaves(batch)[0] for batch in itertools.islice(iterator, count))
    return [int(row) for batch in first for row in np.ravel(batch) if row]


def handle_after(ds, steps):
    iterator = iter(ds)
    return rows_of(iterator, steps), ds.to_string_handle(iterator.state)


BATCHED = {
    "endless": lambda size: ROWS.repeat().batch(size).map(abs).named("a"),
    "padded": lambda size: ROWS.batch(size, False),
    "epochs": lambda size: ROWS.batch(size, False).repeat(3),
    "counted": lambda size: ROWS.repeat().batch(size).skip(12 // size).take(48 // size),
    "nested": lambda size: ROWS.repeat().batch(size).batch(2),
    "zipped": lambda size: jf.data.zip(*(ROWS.repeat().batch(size) for _ in range(2))),
    "host": lambda size: ROWS.host_map(int).repeat().batch(size),
    "stream": lambda size: STREAM.batch(size, False).repeat(3).random_map(lambda x, _: x, 0),
    "stream, counted": lambda size: STREAM.repeat().batch(size).take(48 // size),
}


@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize(("old", "new"), [(4, 6), (6, 4)])
def test_the_very_next_row_follows_or_sizes_that_fit_are_named(name, old, new):
    before, now, continued = BATCHED[name](old), BATCHED[name](new), 0
    whole, iterator, used = rows_of(iter(before), 40), iter(before), []
    for _ in range(10):
        handle = before.to_string_handle(iterator.state)
        try:
            rest = rows_of(now.iterate(now.from_string_handle(handle, ["batch"])), 8)
        except jf.HandleError as error:
            sizes = re.search(r"Sizes that fit include \[(.*)\]", str(error))[1].split(", ")
            if name in ("endless", "padded", "epochs"):
                for size in sizes:
                    BATCHED[name](int(size)).from_string_handle(handle, "batch")
        else:
            assert used + rest == whole[: len(used + rest)]
            assert len(rest) >= min(len(whole) - len(used), 8)
            continued += 1
        used += rows_of(iterator, 1)
    assert continued >= (10 if name == "stream" else 3)


def test_a_dropped_remainder_is_dropped_only_as_the_new_size_says():
    old, new = ROWS.batch(8, True).repeat(), ROWS.batch(2).repeat()
    used, handle = handle_after(old, 4)
    rest = rows_of(new.iterate(new.from_string_handle(handle, "batch")), 9)
    assert used[24:] + rest == ROWS.epoch(1).to_arrays().tolist()


@pytest.mark.parametrize(
    "verb", [lambda ds: ds.shuffle(1), lambda ds: ds.shard(2, 0), lambda ds: ds.filter(jnp.any)]
)
def test_a_verb_that_picks_whole_batches_is_refused(verb):
    old, new = (verb(jf.data.range(64).batch(size)) for size in (2, 4))
    with pytest.raises(jf.HandleError, match="works on whole batches"):
        new.from_string_handle(handle_after(old, 2)[1], "batch")


def noisy(ds):
    return ds.random_map(lambda x, key: x + jax.random.uniform(key), 3)


MAPS = [lambda ds: ds, lambda ds: ds.map(jnp.negative), noisy, lambda ds: ds.host_map(float)]
MAPPED = {
    "indexed": lambda mapped: mapped(ROWS).repeat().batch(2),
    "stream": lambda mapped: mapped(STREAM).repeat().batch(2),
    "before a buffer": lambda mapped: mapped(STREAM).shuffle(1, 5).repeat(),
    "after a buffer": lambda mapped: mapped(STREAM.shuffle(1, 5)).repeat(),
}


@pytest.mark.parametrize("name", MAPPED)
def test_other_maps_go_on_as_if_they_had_always_been_there(name):
    pipelines = list(map(MAPPED[name], MAPS))
    for old, new in itertools.pairwise([*pipelines, pipelines[0]]):
        handle = handle_after(old, 7)[1]
        with pytest.raises(jf.HandleError, match=r"changed=\['map'\]"):
            new.from_string_handle(handle)
        rest = itertools.islice(new.iterate(new.from_string_handle(handle, "map")), 20)
        np.testing.assert_array_equal(list(rest), list(itertools.islice(new, 7, 27)))


def test_all_three_at_once():
    old = ROWS.repeat().batch(6)
    new = jf.data.from_arrays(np.arange(1, 27) * 2.0).shuffle(0).map(jnp.negative).repeat().batch(4)
    handle = handle_after(old, 2)[1]
    state = new.from_string_handle(handle, ("batch", "map", "data"))
    assert new.next(state)[0].tolist() == (-2 * old[2][:4]).tolist()
    for two in itertools.combinations(("batch", "map", "data"), 2):
        with pytest.raises(jf.HandleError):
            new.from_string_handle(handle, two)


@pytest.mark.parametrize(
    "other", [ROWS.take(20), jf.data.from_arrays(np.arange(1, 27)).shuffle(1), ROWS.repeat(2)]
)
def test_nothing_excuses_another_order(other):
    with pytest.raises(jf.HandleError, match="another pipeline"):
        other.batch(2).from_string_handle(
            handle_after(ROWS.batch(2), 1)[1], ("batch", "map", "data")
        )


def test_a_map_that_changes_what_a_filter_keeps_is_caught_where_the_stream_is_replayed():
    old, new = (ROWS.map(f).filter(lambda x: x > 9).shuffle(0, 3) for f in (abs, jnp.square))
    with pytest.raises(jf.HandleError, match="a map has altered the order"):
        new.from_string_handle(handle_after(old, 7)[1], "map")


def test_a_stream_that_must_be_read_again_never_goes_on_from_another_row():
    def pipeline(size, f=abs):
        return (
            jf.data.from_arrays(np.arange(1, 49).reshape(4, 12)).map(f).unbatch().batch(size, True)
        )

    handle, new = handle_after(pipeline(3), 1)[1], pipeline(4, jnp.negative)
    with pytest.raises(jf.HandleError, match=r"Sizes that fit include \[1, 3\]"):
        new.from_string_handle(handle, ("batch", "map"))
    state = new.from_string_handle(handle_after(pipeline(3), 4)[1], ("batch", "map"))
    assert new.next(state)[0].tolist() == [-13, -14, -15, -16]
    within_a_batch = pipeline(4).to_string_handle(pipeline(4).from_string_handle(handle, "batch"))
    with pytest.raises(jf.HandleError, match="once changed within a batch"):
        new.from_string_handle(within_a_batch, "map")
