"""Plans reads of indexed data in NumPy, and reads the rows of lookups."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxflow.data.core import planning, wide
from jaxflow.data.core.arrays import is_concrete
from jaxflow.data.core.budget import block_length
from jaxflow.data.core.hashing import GOLDEN
from jaxflow.data.core.indexed import Lookup, Operator, Plan, rows_at
from jaxflow.data.core.spec import Array, Element, Spec
from jaxflow.data.core.wide import u64
from jaxflow.data.host import elements
from jaxflow.data.host.collating import Collator, Job
from jaxflow.data.host.loader import Loader
from jaxflow.data.host.nodes import RecordOperator
from jaxflow.data.host.steps import Collated, Records
from jaxflow.errors import ReadError

_PLAN_BYTES, _PLAN_ROWS = 2**18, 2**14  # With more, NumPy outgrows the cache.


def planned(operator: Operator, start: int, count: int, epoch: int = 0) -> Plan:
    return planning.plan_from(operator, wide.words_of(start), count, wide.words_of(epoch), np)


class Planner:
    """Plans further ahead the longer it is asked in order, since each call has a fixed cost."""

    def __init__(self, operator: Operator, epoch: int = 0) -> None:
        self._operator, self._epoch = operator, epoch
        self._latest: tuple[range, Plan] = range(0), None

    @functools.cached_property
    def plan_bytes(self) -> int:
        return Spec.of(planned(self._operator, 0, 1)).nbytes

    def plans(self, start: int, count: int) -> Plan:
        positions, plans = self._latest
        if start not in positions or start + count > positions.stop:
            length = count
            if positions.start < start <= positions.stop:
                length = max(min(4 * len(positions), _most_ahead(plans)), count)
            plans = planned(self._operator, start, length, self._epoch)
            self._latest = (positions := range(start, start + length)), plans
        return rows_at(plans, slice(start - positions.start, start - positions.start + count))


def _most_ahead(plans: Plan) -> int:
    first = [leaf[0] for leaf in jax.tree.leaves(plans)]
    by_rows = block_length(_PLAN_ROWS, min(leaf.size for leaf in first), _PLAN_ROWS)
    return block_length(_PLAN_BYTES, sum(leaf.nbytes for leaf in first), by_rows)


class Fetch(NamedTuple):
    """A lookup, with the operator that planned it."""

    owner: RecordOperator
    lookup: Lookup


class Fetched(NamedTuple):
    rows: list[Element]
    """For each fetch."""
    count: int  # type: ignore[assignment]
    """How many entries of the first axis are good."""
    error: ReadError | None


class Fetcher:
    """If it `remembers`, it looks for records in the loader's cache, and leaves them there."""

    def __init__(self, remembers: bool) -> None:
        self._remembers = remembers
        self._collators: dict[tuple[RecordOperator, ...], Collator] = {}

    def rows(self, views: Sequence[Fetch], loader: Loader, zeros: bool) -> Fetched:
        """The rows of one fetch, or of several that need the same places, over any leading axes.

        What is not needed is not read, and is zero. Without `zeros`, what follows the last row that
        is needed may hold anything.
        """
        needed, run = views[0].lookup.needed, views[0].lookup.run
        size, places, rows_each = needed.size, np.flatnonzero(needed), run or 1
        count, error = len(places), None
        specs = [view.owner.meta.spec for view in views]
        # Where the rows that are needed come first, as they usually do, they are read in place.
        is_prefix = not count or places[-1] == count - 1
        filled = 0
        if is_prefix:
            filled = count if zeros else size
        blocks = [elements.blank(spec, size, rows_each, filled=filled) for spec in specs]
        if count:
            if is_prefix:
                parts = [[column[:count] for column in block] for block in blocks]
            else:
                parts = [elements.blank(spec, count, rows_each) for spec in specs]
            chosen = slice(count) if is_prefix else places
            flat = [Fetch(owner, _flattened(lookup, chosen)) for owner, lookup in views]
            rows_read, error = self._read(flat, parts, loader)
            count = rows_read // rows_each
            for whole, part in zip(*map(jax.tree.leaves, (blocks, parts)), strict=True):
                part[count:] = 0
                if not is_prefix:
                    whole[places] = part
        leading = needed.shape if run is None else (*needed.shape, run)
        rows = [
            spec.structure.unflatten(
                [column.reshape(leading + column.shape[2:]) for column in block]
            )
            for spec, block in zip(specs, blocks, strict=True)
        ]
        reached = int(places[count]) if error else size
        return Fetched(rows, reached // math.prod(needed.shape[1:]), error)

    def _read(self, views: Sequence[Fetch], blocks: list[list[Array]], loader: Loader) -> Collated:
        """Fills each view's columns, which have a run of rows for each entry of its flat lookup."""
        (owner, lookup), (count, run) = views[0], blocks[0][0].shape[:2]
        if owner.step.reads_arrays:
            try:
                with loader.pool.outside_jax():
                    starts = wide.unpack(lookup.index, np).view(np.int64)
                    if owner.step.read_into(starts, run, blocks[0]):
                        return Collated(count * run, None)
            except ReadError as refusal:
                return Collated(0, refusal)
        if lookup.run is not None:
            views = [Fetch(owner, _flattened(without_runs(lookup), slice(None)))]
        rows = [[x.reshape(count * run, *x.shape[2:]) for x in block] for block in blocks]
        return self._collate(views, rows, loader)

    def _collate(
        self, views: Sequence[Fetch], blocks: list[list[Array]], loader: Loader
    ) -> Collated:
        """Reads a record once, however often it occurs."""
        owners = [view.owner for view in views]
        collator, remember = self._collator(tuple(owners)), self._remembers

        def collated(lookups: list[Lookup], blocks: list[list[Array]]) -> Collated:
            jobs = [
                Job(owner.records(lookup), block, numbers(lookup.identity) if remember else None)
                for owner, lookup, block in zip(owners, lookups, blocks, strict=True)
            ]
            return collator.collate(jobs, loader)

        lookups = [view.lookup for view in views]
        identities = wide.unpack(lookups[0].identity, np)
        for lookup in lookups[1:]:
            identities = identities * u64(GOLDEN) + wide.unpack(lookup.identity, np)
        ascending = np.sort(identities)
        if (ascending[1:] != ascending[:-1]).all():
            return collated(lookups, blocks)
        _, firsts, inverse = np.unique(identities, return_index=True, return_inverse=True)
        in_order = np.sort(firsts)
        distinct = [elements.blank(owner.meta.spec, len(firsts)) for owner in owners]
        count, error = collated(rows_at(lookups, in_order), distinct)
        sources = in_order.searchsorted(firsts)[inverse]
        for whole, part in zip(*map(jax.tree.leaves, (blocks, distinct)), strict=True):
            part.take(sources, 0, whole, mode="clip")
        return Collated(int(in_order[count]) if error else len(identities), error)

    def _collator(self, owners: tuple[RecordOperator, ...]) -> Collator:
        if owners not in self._collators:
            # A callback's operator has no arrays to plan with.
            can_plan = all(map(is_concrete, jax.tree.leaves(owners)))
            self._collators[owners] = Collator(owners, _first_records if can_plan else None)
        return self._collators[owners]


def _flattened(lookup: Lookup, chosen: slice | Array) -> Lookup:
    size, axes = lookup.needed.size, lookup.needed.ndim
    leaves, structure = jax.tree.flatten(lookup)
    return jax.tree.unflatten(structure, [x.reshape(size, *x.shape[axes:])[chosen] for x in leaves])


def without_runs(lookup: Lookup) -> Lookup:
    """With an entry for every row of a run, along a new last axis."""
    if lookup.run is None:
        return lookup
    steps = np.arange(lookup.run, dtype=u64)
    index = wide.pack(wide.unpack(lookup.index, np)[..., None] + steps)
    identity = wide.pack(wide.unpack(lookup.identity, np)[..., None] + steps)
    return Lookup(index, identity, np.repeat(lookup.needed[..., None], lookup.run, -1), None, None)


def _first_records(owner: RecordOperator, count: int) -> Records:
    return owner.records(planned(owner, 0, count))


def numbers(words: Array) -> list[int]:
    return wide.unpack(words, np).tolist()
