"""Plans reads of indexed data in NumPy, and reads the rows of one lookup."""

import math
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import planning, wide
from jaxflow.data.core.arrays import is_concrete
from jaxflow.data.core.budget import block_length
from jaxflow.data.core.indexed import Lookup, Operator, Plan, rows_at
from jaxflow.data.core.spec import Array
from jaxflow.data.core.wide import u64
from jaxflow.data.host import elements
from jaxflow.data.host.collating import Collated, Collator
from jaxflow.data.host.workers import Pool
from jaxflow.errors import ReadError

_PLAN_BYTES = 2**18


def planned(operator: Operator, start: int, count: int, epoch: int = 0) -> Plan:
    return planning.plan_from(operator, wide.words_of(start), count, wide.words_of(epoch), np)


class Planner:
    """Plans further ahead the longer it is asked in order, since each call has a fixed cost."""

    def __init__(self, operator: Operator, epoch: int = 0) -> None:
        self._operator, self._epoch = operator, epoch
        self._latest: tuple[range, Plan] = range(0), None

    def plans(self, start: int, count: int) -> Plan:
        positions, plans = self._latest
        if start not in positions or start + count > positions.stop:
            length = count
            if positions.start < start <= positions.stop:
                each = sum(x.nbytes for x in jax.tree.leaves(plans)) // len(positions)
                length = max(block_length(_PLAN_BYTES, each, 4 * len(positions)), count)
            plans = planned(self._operator, start, length, self._epoch)
            self._latest = (positions := range(start, start + length)), plans
        return rows_at(plans, slice(start - positions.start, start - positions.start + count))


def fetch_rows(
    owner: Any, lookup: Lookup, pool: Pool, remember: bool, zeros: bool = True
) -> tuple[Any, int, Any]:
    """The rows, over any leading axes. What is not needed is not read, and is zero.

    Without `zeros`, what follows the last row that is needed may hold anything.
    """
    spec, shape, run = owner.meta.spec, lookup.needed.shape, lookup.run or 1
    size, places, error = lookup.needed.size, np.flatnonzero(lookup.needed), None
    good = len(places)
    is_prefix = not good or places[-1] == good - 1
    columns = elements.blank(spec, size, run, filled=(good if zeros else size) * is_prefix)
    if good:
        some = [x[:good] for x in columns] if is_prefix else elements.blank(spec, good, run)
        chosen = slice(good) if is_prefix else places
        flat = jax.tree.map(lambda x: x.reshape(size, *x.shape[len(shape) :])[chosen], lookup)
        count, error = _read(owner, flat, some, pool, remember)
        good = count // run
        for whole, part in zip(columns, some, strict=True):
            part[good:] = 0
            if not is_prefix:
                whole[places] = part
    leading = (*shape, *[run] * (lookup.run is not None))
    rows = jax.tree.unflatten(spec.structure, [x.reshape(leading + x.shape[2:]) for x in columns])
    return rows, (int(places[good]) if error else size) // math.prod(shape[1:]), error


def _read(owner: Any, lookup: Lookup, columns: list[Array], pool: Pool, remember: bool) -> Collated:
    """Fills `columns`, which have a run of rows for each entry of a flat lookup."""
    count, run = columns[0].shape[:2]
    try:
        with pool.outside_jax():
            if owner.step.read_into(wide.unpack(lookup.index, np).view(np.int64), run, columns):
                return Collated(count * run, None)
    except ReadError as refusal:
        return Collated(0, refusal)
    rows = [x.reshape(count * run, *x.shape[2:]) for x in columns]
    return _collate(owner, _each(lookup), rows, pool, remember)


def _each(lookup: Lookup) -> Lookup:
    """With an entry for every row of a run."""
    if lookup.run is None:
        return lookup
    index, identity = (
        wide.pack(np.add.outer(wide.unpack(x, np), np.arange(lookup.run, dtype=u64)).ravel())
        for x in (lookup.index, lookup.identity)
    )
    return Lookup(index, identity, None, None, None)


def _collate(owner: Any, lookup: Lookup, rows: list[Array], pool: Pool, remember: bool) -> Collated:
    """Reads a record once, however often it occurs."""
    # A callback's operator has no arrays to plan with.
    can_plan = all(map(is_concrete, jax.tree.leaves(owner)))
    head = (lambda count: owner.records(planned(owner, 0, count))) if can_plan else None
    collator, identities = Collator(owner, head), wide.unpack(lookup.identity, np)
    ascending = np.sort(identities)
    if (ascending[1:] != ascending[:-1]).all():
        return collator.collate(
            owner.records(lookup), rows, pool, identities.tolist() if remember else None
        )
    _, firsts, inverse = np.unique(identities, return_index=True, return_inverse=True)
    in_order, distinct = np.sort(firsts), elements.blank(owner.meta.spec, len(firsts))
    records, own = owner.records(rows_at(lookup, in_order)), identities[in_order].tolist()
    count, error = collator.collate(records, distinct, pool, own if remember else None)
    for whole, part in zip(rows, distinct, strict=True):
        part.take(in_order.searchsorted(firsts)[inverse], 0, whole, mode="clip")
    return Collated(int(in_order[count]) if error else len(identities), error)
