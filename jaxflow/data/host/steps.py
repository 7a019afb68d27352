"""Elements that are still Python objects, or are not even read yet.

A record is a *payload*, such as a row number, from which a tree of steps will make its value. So
verbs can reorder, hold and drop records at no cost. A step that fails gives a `ReadError` as the
value, which keeps every failure in its place.

Values are made lazily, one after another. However large the records are, a thread then holds only
the one that it is working on.
"""

import abc
import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.faults import unreadable
from jaxflow.data.core.sampling import Digests
from jaxflow.data.core.spec import Array
from jaxflow.data.host import copying
from jaxflow.data.host.cache import Cache
from jaxflow.data.host.conversion import IdSearch
from jaxflow.errors import ReadError

Values = Iterable[Any]
Batches = Mapping["Step", dict[int, list[Any]]]
"""For sources that have read many records in one call, the values of each row number."""


class Records(NamedTuple):
    payloads: list[Any]
    positions: Sequence[int]
    """The number of each in its source, for messages."""

    def at(self, places: slice | Sequence[int]) -> "Records":
        if isinstance(places, slice):
            return Records(self.payloads[places], self.positions[places])
        return Records([self.payloads[n] for n in places], [self.positions[n] for n in places])

    def are(self, others: "Records") -> bool:
        """Whether a step would make the same values of both."""
        return _is_same(tuple(self.payloads), tuple(others.payloads))


def _is_same(first: Any, second: Any) -> bool:
    """Payloads are numbers, arrays from the device or users' objects, alone or in tuples."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is int:
        return bool(first == second)
    if type(first) is tuple:
        return len(first) == len(second) and all(map(_is_same, first, second))
    if type(first) is np.ndarray or isinstance(first, np.generic):
        is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_alike and first.tobytes() == second.tobytes()
    if jax.tree_util.all_leaves([first]):
        return False
    is_alike = len({jax.tree.structure(first), jax.tree.structure(second)}) == 1
    return is_alike and all(map(_is_same, jax.tree.leaves(first), jax.tree.leaves(second)))


class Collated(NamedTuple):
    count: int  # type: ignore[assignment]
    """How many records have been written into arrays."""
    error: ReadError | None
    """That of the record after those."""


class Step(abc.ABC):
    """A source or a function. It is compared by identity, as a static part of a dataset."""

    def __init__(self, name: str, threads: int | None = 1) -> None:
        self.name = name
        self.threads = threads
        """How many may run it at once. None leaves that to what is measured."""

    inputs: Sequence["Step"] = ()
    lends_values = False
    """Whether a function must be given copies of them."""
    length = MAX_COUNT
    """How many records it has at most, as far as that is known yet."""
    reads_batches = False
    """Whether it has a `read_batch`."""
    sees_batches = False
    """Whether users' code learns how many records are read together."""
    is_free = False
    """Whether its values exist already, if only as views of a file that is not read yet."""
    is_remote = False
    """Whether each call is costly in itself, whatever it carries."""
    reads_arrays = False
    """Whether its records are rows of stored arrays, which it can `read_into` others."""
    mapped_parts = 0
    """If those are in memory or mapped into it, so that no user's code runs, how many there are."""
    can_be_shared = True
    """False if its values can be neither copied nor read again for a second view."""
    is_sampled = False
    digests: Digests | None = None
    """Those of a source's sampled rows, once it `is_sampled`, if they could be read."""

    def requests(self, records: Records) -> list[tuple["Step", Records]]:
        """What it needs of its inputs for these records."""
        return []

    @abc.abstractmethod
    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        """The value of each record, given those of its `requests`."""

    def fleeting_values(self, records: Records, inputs: Sequence[Values]) -> Values:
        """Likewise, for a caller that is done with each value before it asks for the next."""
        return self.values(records, inputs)

    def evaluate(self, records: Records) -> list[Any]:
        return list(Evaluation(self.shared_steps()).values(self, records))

    def value_again(self, record: Records) -> Any:
        """For a second view of one record, whose value cannot be copied."""
        return self.evaluate(record)[0]

    def shared_steps(self) -> frozenset["Step"]:
        """Those before it that a `zip` reads for several views of one record."""
        return frozenset().union(*(step.shared_steps() for step in self.inputs))

    def last_step(self, payload: Any) -> "Step":
        """The source or function to blame for a value that does not fit."""
        return self

    # Short cuts, which a step may offer.

    def read_into(self, starts: Array, run: int, columns: list[Array]) -> bool:
        """Fills `columns` with `run` rows from each start, if that needs no Python object."""
        return False

    def fill(
        self, records: Records, columns: list[Array], evaluation: "Evaluation"
    ) -> Collated | None:
        """Collates them itself, if it can."""
        return None

    @property
    def filling(self) -> "Step | None":
        """A step that can `fill` from these payloads and from those of any other such step."""
        return None

    def read_batch(self, indices: list[int]) -> list[Any] | None:
        """The values of many records, where one call is quicker than many. None if that fails."""
        return None

    def batch_length(self) -> int:
        """How many records `read_batch` may be asked for, so that their values fit in a block."""
        return MAX_COUNT

    # What a loader tells it, and keeps with it.

    def begin_pass(self) -> None:
        """A dataset that it is part of is about to be read from its start."""
        return None

    def prepare_for_callbacks(self) -> None:
        """From now on it may run while the device waits for it, so it must not use the device."""
        return None

    @functools.cached_property
    def cache(self) -> Cache:
        """For the pipelines that have it as their last step. So it dies with their datasets."""
        return Cache()

    @functools.cached_property
    def id_search(self) -> IdSearch:
        return IdSearch()

    def label(self, position: int) -> str:
        return f"Element {position:,} of {self.name}"

    def failure(self, position: int, cause: BaseException, summary: str = "") -> ReadError:
        summary = summary or f"{type(cause).__name__}: {cause}"
        error = unreadable(f"{self.label(position)}: {summary:.500}", position)
        error.__cause__ = cause
        return error

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Given(Step):
    """Its payloads are its values."""

    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        return records.payloads


class Evaluation:
    """Makes the values of some records, on one thread.

    Where it is asked twice for the same records of a `shared` step, it runs the step once. So two
    views of a record that augments itself agree.
    """

    def __init__(
        self, shared: frozenset[Step] = frozenset(), batches: Batches | None = None
    ) -> None:
        self._shared, self._batches = shared, batches or {}
        self._made: list[tuple[Step, Records, list[Any]]] = []

    def values(self, step: Step, records: Records) -> Values:
        if step not in self._shared:
            return self._fresh_values(step, records)
        for earlier_step, earlier_records, values in self._made:
            if earlier_step is step and earlier_records.are(records):
                return _copies(step, records, values)
        values = list(self._fresh_values(step, records))
        self._made.append((step, records, values))
        return _copies(step, records, values)

    def fleeting_values(self, step: Step, records: Records) -> Values:
        if step in self._shared or step in self._batches:
            return self.values(step, records)
        return step.fleeting_values(records, self._inputs(step, records))

    def _inputs(self, step: Step, records: Records) -> list[Values]:
        return [self.values(*request) for request in step.requests(records)]

    def _fresh_values(self, step: Step, records: Records) -> Values:
        if step in self._batches:
            return _from_batches(step, records, self._batches[step])
        return step.values(records, self._inputs(step, records))


def _copies(step: Step, records: Records, values: list[Any]) -> Iterator[Any]:
    """Each view may change its value, or use it up."""
    for place, value in enumerate(values):
        try:
            copy = copying.expendable_copy(value)
        except Exception:
            copy = step.value_again(records.at([place]))
        yield copy


def _from_batches(step: Step, records: Records, found: dict[int, list[Any]]) -> Iterator[Any]:
    for index in records.payloads:
        try:
            value = found[index].pop()
        except LookupError:  # The batch has failed, and reading each record will show where.
            value = step.evaluate(Records([index], [index]))[0]
        yield value


def shared_among(views: Sequence[Step]) -> frozenset[Step]:
    """The steps that more than one of these reads, other than lists and the like."""
    uses = collections.Counter(step for view in views for step in set(_tree_of(view)))
    shared = frozenset(step for step, count in uses.items() if count > 1 and not step.is_free)
    return shared.union(*(view.shared_steps() for view in views))


def _tree_of(step: Step) -> list[Step]:
    return [step, *(each for upstream in step.inputs for each in _tree_of(upstream))]


def source_requests(step: Step, records: Records) -> Iterator[tuple[Step, Records]]:
    """What each source is asked for, to make the values of these records."""
    if not step.inputs:
        yield step, records
    for request in step.requests(records):
        yield from source_requests(*request)
