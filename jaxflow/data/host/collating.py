"""Reads and decodes records, and stacks their values into arrays."""

import contextlib
import itertools
import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxflow.data.core.faults import Fault
from jaxflow.data.core.metadata import Node, nodes_of
from jaxflow.data.core.records import Given, Record, Step, by_step, evaluate, origins
from jaxflow.data.core.spec import Array
from jaxflow.data.host import elements
from jaxflow.data.host.sharing import Sharing
from jaxflow.data.host.workers import Pool, reading
from jaxflow.errors import ReadError

KEPT_BYTES = 64 * 2**20
"""Of recent elements, for readers that step back and for devices that ask for the same."""
OVERHEAD_BYTES = 256
"""What Python adds to each element that is kept."""
# How much of the start is searched for ids and timestamps that float32 would merge.
# Searching each block instead would make a refusal depend on the order of reading.
HEAD_BYTES, _HEAD_ITEMS = 2**22, 256
_MAX_ERRORS = 64


class Cache:
    """What reading leaves behind, for the stages that end in one step. It dies with the step."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.values: dict[int, Any] = {}
        """Recent ones, failures included, by their records' identities."""
        self.errors: dict[int, ReadError] = {}
        """By the fault that stands for each."""
        self.feeds: dict[Hashable, Any] = {}
        self.sharing: dict[tuple[Step, ...], Sharing] = {}
        self.head: list[Any] | None = []
        """The first values that could hide ids, until enough have been checked."""
        self.starts = self.retries = 0

    def __reduce__(self) -> Any:
        return Cache, ()

    def fault_for(self, error: ReadError) -> int:
        """A number that compiled code can carry, and that every device gets for this error."""
        fault = Fault.UNREADABLE + zlib.crc32(str(error).encode(errors="replace")) % 2**30
        self.errors = dict([*self.errors.items(), (fault, error)][-_MAX_ERRORS:])
        return fault

    def forget(self, everything: bool) -> None:
        """What failed is tried again, and after `everything` a new pass reads anew."""
        self.starts, self.retries = self.starts + everything, self.retries + 1
        kept = [] if everything else self.values.copy().items()
        self.values = {key: value for key, value in kept if type(value) is not ReadError}


def steps_of(node: Node) -> list[Step]:
    """Its own, and then those before it."""
    return [each.step for each in nodes_of(node) if each.step is not None]


def cache_of(step: Step) -> Cache:
    return vars(step).get("cache") or vars(step).setdefault("cache", Cache())


class Collated(NamedTuple):
    count: int  # type: ignore[assignment]
    error: ReadError | None
    """Of the record after those."""


class _Known(Given):
    """For records of another step, whose values have been found already."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.name)
        self.label = step.label  # type: ignore[method-assign]


class Collator:
    """For the records of one stage. `head(n)` gives its first, if that costs no pass."""

    def __init__(self, node: Node, head: Callable[[int], list[Record]] | None = None) -> None:
        self.spec, self.steps = node.meta.spec, tuple(steps_of(node))
        self.cache = cache_of(self.steps[0])
        self._head, self._size = head, node.size

    def collate(
        self,
        records: list[Record],
        columns: list[Array],
        pool: Pool,
        *,
        remember: bool = False,
        abandon: bool = True,
    ) -> Collated:
        """Fills `columns` up to the first record that fails.

        Args:
            records: What to read.
            columns: An array for each leaf, with a row for each record.
            pool: The threads to use.
            remember: Whether these records are likely to be asked for again.
            abandon: Whether to stop if the pool is closed.
        """
        errors: dict[int, ReadError] = {}

        def work(start: int, stop: int) -> int:
            outer, reading.pool = reading.pool, pool if abandon else reading.pool
            try:
                values = evaluate(own := records[start:stop])
            finally:
                reading.pool = outer
            if remember:
                kept.update(zip((x.identity for x in own), values, strict=True))
            count, error = self._write(values, own, [x[start:stop] for x in columns])
            if error is not None:
                errors[start + count] = kept[own[count].identity] = error
            return start + count

        if (sharing := self.cache.sharing.get(self.steps)) is None:
            sharing = self.cache.sharing[self.steps] = Sharing(self.steps)
        with pool.outside_jax(), self.cache.lock if remember else contextlib.nullcontext():
            kept = self._recalled(records) if remember else {}
            _read_batches(records, self.steps, pool)
            count = sharing.run(work, len(records), pool) if records else 0
        return Collated(count, errors.get(count))

    def _recalled(self, records: list[Record]) -> dict[int, Any]:
        """Gives the records any values that are kept, and forgets the oldest."""
        kept, known = self.cache.values, _Known(self.steps[0])
        for record in records:
            if record.identity in kept:
                record.step, record.argument = known, kept.pop(record.identity)
                kept[record.identity] = record.argument
        limit = max(KEPT_BYTES // (self.spec.nbytes + OVERHEAD_BYTES), len(records))
        for identity in list(itertools.islice(kept, max(len(kept) - limit, 0))):
            del kept[identity]
        return kept

    def _write(self, values: list[Any], records: list[Record], columns: list[Array]) -> Collated:
        if elements.stacked_at_once(values, self.spec, columns):
            return Collated(len(values), None)
        for row, (value, record) in enumerate(zip(values, records, strict=True)):
            error = elements.write(value, record, self.spec, columns, row)
            if error or (error := self._merged_ids(value)):
                return Collated(row, error)
        return Collated(len(values), None)

    def _merged_ids(self, value: Any) -> ReadError | None:
        head = self.cache.head
        if head is None or not any(dtype == np.float32 for _, dtype in self.spec.leaves):
            return None
        if not elements.has_large_doubles(value):
            return None
        enough = min(_HEAD_ITEMS, max(HEAD_BYTES // max(self.spec.nbytes, 1), 2))
        if self._head is not None:
            head, size = evaluate(self._head(min(enough, self._size))), self._size
        else:  # A stream's are checked as they come, each time that their number has doubled.
            head.append(value)
            if (size := len(head)).bit_count() > 1 and size < enough:
                return None
        if error := elements.merged_ids(self.steps[0].name, head, self.spec, size):
            self.cache.head = []
        elif self._head is not None or size >= enough:
            self.cache.head = None
        return error


def _read_batches(records: list[Record], steps: Sequence[Step], pool: Pool) -> None:
    """Gives their values to the records of sources that read many at once."""
    if len(records) < 2 or all(type(step).read_batch is Step.read_batch for step in steps):
        return
    for step, own in by_step(x for record in records for x in origins(record)).items():
        length, known = -(-len(own) // (step.threads or 1)), _Known(step)
        parts = [own[start : start + length] for start in range(0, len(own), length)]

        def read(part: list[Record], step: Step = step, known: Step = known) -> None:
            with pool.outside_jax():
                values = step.read_batch([record.argument for record in part])
            for record, value in zip(part, values or (), strict=False):
                record.step, record.argument = known, value

        others = [pool.submit(read, part) for part in parts[1:]]
        read(parts[0])
        for future in filter(None, others):
            future.result()
