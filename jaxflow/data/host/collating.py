"""Reads and decodes records on a loader's threads, and stacks their values into arrays."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.data.core.budget import BLOCK_BYTES, block_length
from jaxflow.data.core.faults import unreadable
from jaxflow.data.core.metadata import Node
from jaxflow.data.core.spec import Array
from jaxflow.data.host import conversion, elements
from jaxflow.data.host.cache import Cache
from jaxflow.data.host.loader import Loader
from jaxflow.data.host.nodes import decoder_of, steps_of
from jaxflow.data.host.sharing import Sharing
from jaxflow.data.host.steps import (
    Batches,
    Collated,
    Evaluation,
    Records,
    Step,
    Values,
    shared_among,
    source_requests,
)
from jaxflow.data.host.workers import Pool, reading
from jaxflow.errors import ReadError

# A thread takes a slice of records at a time. It holds the values of a shared step until every
# view has had them, so then its slices are short.
_MAX_SLICE, _MAX_SHARED_SLICE = 256, 32


class Job(NamedTuple):
    """Records to collate."""

    records: Records
    columns: list[Array]
    """An array for each leaf, with a row for each record."""
    identities: Sequence[int] | None = None
    """For records that may be asked for again, a number that tells each apart."""


class Collator:
    """For the records of one node, or of several that are views of the same records.

    `head(node, count)` gives a node's first records, if that costs no pass.
    """

    def __init__(
        self, nodes: Sequence[Node], head: Callable[[Any, int], Records] | None = None
    ) -> None:
        self._writers = [_Writer(node, head) for node in nodes]
        self.steps = tuple(step for writer in self._writers for step in writer.steps)
        self._shared = frozenset[Step]()
        if len(set(self.steps)) < len(self.steps):
            self._shared = shared_among([writer.decoder for writer in self._writers])

    @property
    def is_free(self) -> bool:
        """Whether getting its values neither reads nor computes."""
        return all(step.is_free for step in self.steps)

    def collate(self, jobs: Sequence[Job], loader: Loader, abandon: bool = True) -> Collated:
        """Fills the columns of each node's job, up to the first record that fails.

        With `abandon`, it stops if the loader is closed.
        """
        errors: dict[int, ReadError] = {}
        pool, sharing = loader.pool, self._sharing(loader)
        is_remembered = jobs[0].identities is not None
        memory = _Memory(self._writers, jobs) if is_remembered else None

        def work(evaluation: Evaluation, start: int, stop: int) -> int:
            reached = stop
            fresh = memory.missing(start, stop) if memory else []
            for number, (writer, job) in enumerate(zip(self._writers, jobs, strict=True)):
                records = job.records.at(slice(start, stop))
                columns = [column[start:stop] for column in job.columns]
                if memory:
                    values = evaluation.values(writer.decoder, job.records.at(fresh))
                    memory.add(number, fresh, values)
                    count, error = writer.write(
                        memory.values(number, start, stop), records, columns
                    )
                else:
                    count, error = writer.collate(evaluation, records, columns)
                if error is not None:
                    reached = min(reached, start + count)
                    errors.setdefault(start + count, error)
                    if memory:
                        memory.add(number, [start + count], [error])
            return reached

        def work_until_closed(evaluation: Evaluation, start: int, stop: int) -> int:
            with reading.for_pool(pool):
                return work(evaluation, start, stop)

        # Devices that ask for the same records at once must wait for one result.
        with pool.outside_jax(), sharing.lock if memory else contextlib.nullcontext():
            if memory:
                memory.recall(loader.cache.latest.get(self.steps, {}), loader)
            records = [job.records for job in jobs]
            count = self._run(work_until_closed if abandon else work, records, memory, loader)
            if memory:
                loader.cache.latest[self.steps] = memory.keep(loader)
        return Collated(count, errors.get(count))

    def values(self, records: Records, cache: Cache) -> Iterator[list[Any]]:
        """Those of one node's records, as the objects that they are, about a block at a time."""
        decoder, size = self._writers[0].decoder, len(records.payloads)
        if self.is_free:
            yield decoder.evaluate(records) if size else []
            return
        made: dict[int, Any] = {}  # Threads may have made some that lie beyond a block's end.
        start = nbytes = 0

        def work(evaluation: Evaluation, start: int, stop: int) -> int:
            nonlocal nbytes
            if nbytes >= BLOCK_BYTES:
                return start
            places: Sequence[int] = range(start, stop)
            own = records.at(slice(start, stop))
            if not made.keys().isdisjoint(places):
                places = [place for place in places if place not in made]
                own = records.at(places)
            values = evaluation.values(decoder, own) if places else ()
            for place, value in zip(places, values, strict=True):
                made[place] = value
                nbytes += elements.rough_bytes(value)
                if nbytes >= BLOCK_BYTES:
                    return place + 1
            return stop

        while start < size:
            nbytes = 0
            with Loader(cache) as loader:  # The next block may never be asked for.
                stop = self._run(work, [records], None, loader, start)
            yield list(map(made.pop, range(start, stop)))
            start = stop

    def _run(
        self,
        work: Callable[[Evaluation, int, int], int],
        records: Sequence[Records],
        memory: "_Memory | None",
        loader: Loader,
        start: int = 0,
    ) -> int:
        """Shares the records out in slices, and says how many precede the first that `work` fails.

        Sources that read batches are read first, a round at a time.
        """
        size = len(records[0].payloads)
        longest = _MAX_SHARED_SLICE if self._shared else _MAX_SLICE
        batches: Batches = {}

        def work_on_slice(start: int, stop: int) -> int:
            return work(Evaluation(self._shared, batches), start, stop)

        while start < size:
            stop = min(start + self._round_length(size), size)
            if any(step.reads_batches for step in self.steps):
                places = memory.missing(start, stop) if memory else slice(start, stop)
                batches = self._read_batches([each.at(places) for each in records], loader.pool)
            reached = self._sharing(loader).run(work_on_slice, start, stop, longest, loader.pool)
            if reached < stop:
                return reached
            start = stop
        return size

    def _round_length(self, size: int) -> int:
        """The block has been sized for the elements, but not for what functions make them from."""
        decoders = [writer.decoder for writer in self._writers]
        return min([size, *(step.batch_length() for step in self.steps if step not in decoders)])

    def _read_batches(self, records: Sequence[Records], pool: Pool) -> Batches:
        batches: dict[Step, dict[int, list[Any]]] = {}
        asked: list[tuple[Step, list[int]]] = []
        for writer, own in zip(self._writers, records, strict=True):
            for step, (indices, _) in source_requests(writer.decoder, own):
                is_asked = step in self._shared and (step, indices) in asked
                if step.reads_batches and len(indices) > 1 and not is_asked:
                    asked.append((step, indices))
                    found = batches.setdefault(step, collections.defaultdict(list))
                    for index, value in _read_on_threads(step, indices, pool):
                        found[index].append(value)
        return batches

    def _sharing(self, loader: Loader) -> Sharing:
        known = loader.cache.sharing
        return known.get(self.steps) or known.setdefault(self.steps, Sharing(self.steps))


def _read_on_threads(step: Step, indices: list[int], pool: Pool) -> list[tuple[int, Any]]:
    """Each row number with its value, but for those of batches that fail."""

    def read(part: list[int]) -> list[tuple[int, Any]]:
        with pool.outside_jax():
            values = step.read_batch(part) if len(part) > 1 else None
        return list(zip(part, values or [], strict=False))

    length = -(-len(indices) // (step.threads or 1))
    first, *others = (indices[n : n + length] for n in range(0, len(indices), length))
    futures = [pool.submit(read, part) for part in others]
    found = read(first)
    for future in filter(None, futures):
        found += future.result()
    return found


class _Memory:
    """The values of some jobs' records, as they are found in the cache or made."""

    def __init__(self, writers: Sequence["_Writer"], jobs: Sequence[Job]) -> None:
        self._writers = writers
        self._keys = [
            # The same place holds another record in a copy of the dataset with other arrays.
            [
                (writer.steps[0], identity, _digest(payload))
                for identity, payload in zip(
                    job.identities or (), job.records.payloads, strict=True
                )
            ]
            for writer, job in zip(writers, jobs, strict=True)
        ]
        self._values: dict[Hashable, Any] = {}

    def recall(self, latest: dict[Hashable, Any], loader: Loader) -> None:
        for keys in self._keys:
            self._values |= {key: latest[key] for key in keys if key in latest}
            self._values |= loader.cache.recall(keys)

    def missing(self, start: int, stop: int) -> list[int]:
        """The places that any view lacks. All views are then made anew, so that they agree."""
        known = self._values
        return sorted(
            {n for keys in self._keys for n in range(start, stop) if keys[n] not in known}
        )

    def add(self, job: int, places: Sequence[int], values: Values) -> None:
        keys = self._keys[job]
        self._values.update(zip([keys[place] for place in places], values, strict=True))

    def values(self, job: int, start: int, stop: int) -> list[Any]:
        return [self._values[key] for key in self._keys[job][start:stop]]

    def keep(self, loader: Loader) -> dict[Hashable, Any]:
        known = self._values
        for writer, keys in zip(self._writers, self._keys, strict=True):
            loader.cache.keep({key: known[key] for key in keys if key in known}, writer.spec.nbytes)
        return known


def _digest(payload: Any) -> int:
    """Of row numbers, seeds and arrays from the device."""
    if type(payload) is int:
        return payload
    leaves = jax.tree.leaves(payload)
    return hash(tuple(x.tobytes() if hasattr(x, "tobytes") else str(x) for x in leaves))


class _Writer:
    """Writes the values of one node into arrays."""

    def __init__(self, node: Node, head: Callable[[Any, int], Records] | None) -> None:
        self.spec, self.steps, self.decoder = node.meta.spec, steps_of(node), decoder_of(node)
        self._node, self._head = node, head
        self._is_small = self.spec.nbytes <= conversion.SMALL_BYTES

    def collate(self, evaluation: Evaluation, records: Records, columns: list[Array]) -> Collated:
        if filled := self.decoder.fill(records, columns, evaluation):
            return filled
        if self._is_small:
            return self.write(evaluation.values(self.decoder, records), records, columns)
        return self.write(evaluation.fleeting_values(self.decoder, records), records, columns)

    def write(self, values: Values, records: Records, columns: list[Array]) -> Collated:
        if self._is_small:
            values = list(values)
            if conversion.stacked_at_once(values, self.spec, columns):
                return Collated(len(values), None)
        # An array that is just what a row holds needs no judging.
        is_one_array = jax.tree_util.treedef_is_leaf(self.spec.structure)
        plain = self.spec.leaves[0] if is_one_array else None
        for row, value in enumerate(values):
            if type(value) is np.ndarray and (value.shape, value.dtype) == plain:
                columns[0][row] = value
            elif error := self._write_row(value, records, columns, row):
                return Collated(row, error)
        return Collated(len(records.payloads), None)

    def _write_row(
        self, value: Any, records: Records, columns: list[Array], row: int
    ) -> ReadError | None:
        if type(value) is ReadError:
            return value
        if (problem := conversion.write(value, self.spec, columns, row)) is None:
            return self._merged_ids(value)
        step, position = self.decoder.last_step(records.payloads[row]), records.positions[row]
        return unreadable(f"{step.label(position)} {problem}", position)

    def _merged_ids(self, value: Any) -> ReadError | None:
        search, name, spec = self.steps[0].id_search, self.steps[0].name, self.spec
        if not search.is_open(spec):
            return None
        if not search.is_due(spec, fields := _as_rows([value])):
            return None
        if self._head is None:
            return search.add(name, spec, fields)
        size = self._node.size
        count = block_length(conversion.HEAD_BYTES, spec.nbytes, conversion.HEAD_ITEMS)
        head = self.decoder.evaluate(self._head(self._node, min(max(count, 2), size)))
        head = [item for item in head if conversion.spec_of(item) == spec]
        error = conversion.merged_ids(name, spec, _as_rows(head), size) if head else None
        search.is_done = error is None
        return error


def _as_rows(items: list[Any]) -> list[Array]:
    """For each field, an array with a row for each item."""
    fields = zip(*(jax.tree.leaves(conversion.as_arrays(item)) for item in items), strict=True)
    return [np.asarray(field[0])[None] if len(field) == 1 else np.array(field) for field in fields]
