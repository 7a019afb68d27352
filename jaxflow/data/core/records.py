"""Elements that are still Python objects, or are not even read yet.

A record names the step that will give its value, so verbs can reorder, hold and drop records at no
cost. A step that fails gives a `ReadError` as the value, which keeps every failure in its place.
"""

import abc
import collections
from collections.abc import Iterable, Sequence
from typing import Any, Self

from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.spec import Array
from jaxflow.errors import ReadError


class Record:
    __slots__ = ("argument", "identity", "position", "seed", "step")

    def __init__(
        self, step: "Step", argument: Any, position: int, identity: int = 0, seed: Any = None
    ) -> None:
        self.step, self.argument, self.seed = step, argument, seed
        self.position = position
        """Its number in its source, for messages."""
        self.identity = identity
        """Differs from that of every other record of its step, in any epoch."""


class Step(abc.ABC):
    """A source or a function. It is compared by identity, as a static part of a dataset."""

    def __init__(self, name: str, threads: int | None = 1) -> None:
        self.name = name
        self.threads = threads
        """How many may run it at once. None leaves that to what is measured."""

    length = MAX_COUNT
    """How many records it has at most, as far as that is known yet."""
    sees_batches = False
    """Whether users' code learns how many records are read together."""
    is_remote = False
    """Whether each call is costly in itself, whatever it carries."""

    @abc.abstractmethod
    def apply(self, records: list[Record]) -> list[Any]:
        """The value of each."""

    def read_into(self, starts: Array, run: int, columns: list[Array]) -> bool:
        """Fills `columns` with `run` rows from each start, if that needs no Python object."""
        return False

    def read_batch(self, indices: list[int]) -> list[Any] | None:
        """The values of many records, where one call is quicker than many."""
        return None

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
    """Its records carry their values."""

    def apply(self, records: list[Record]) -> list[Any]:
        return [record.argument for record in records]


class _Zip(Step):
    def apply(self, records: list[Record]) -> list[Any]:
        columns = map(evaluate, zip(*(record.argument for record in records), strict=True))
        return [
            next((value for value in row if type(value) is ReadError), row)
            for row in zip(*columns, strict=True)
        ]


_ZIP = _Zip("zip")


def zipped(records: tuple[Record, ...]) -> Record:
    return Record(_ZIP, records, records[-1].position)


def evaluate(records: Sequence[Record]) -> list[Any]:
    steps = [record.step for record in records]
    if steps and steps.count(steps[0]) == len(steps):
        return steps[0].apply(list(records))
    values = {step: iter(step.apply(own)) for step, own in by_step(records).items()}
    return [next(values[step]) for step in steps]


def by_step(records: Iterable[Record]) -> dict[Step, list[Record]]:
    groups = collections.defaultdict(list)
    for record in records:
        groups[record.step].append(record)
    return groups


def origins(record: Record) -> Iterable[Record]:
    """The records of sources that it is computed from."""
    while type(record.argument) is Record:
        record = record.argument
    if record.step is _ZIP:
        return [origin for part in record.argument for origin in origins(part)]
    return (record,)


def unreadable(message: str, index: int) -> ReadError:
    error = ReadError(message)
    error.index = int(index)
    return error
