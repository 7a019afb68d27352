"""The steps of verbs with several inputs, which stand side by side or take turns."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxflow.data.core.spec import Array
from jaxflow.data.host.steps import Collated, Evaluation, Records, Step, Values, shared_among
from jaxflow.errors import ReadError


class _Combining(Step):
    def __init__(self, inputs: Sequence[Step]) -> None:
        super().__init__("the inputs")
        self.inputs, self.lends_values = inputs, any(step.lends_values for step in inputs)


class Zipping(_Combining):
    """A payload is a tuple, with one for each input."""

    def requests(self, records: Records) -> list[tuple[Step, Records]]:
        return list(zip(self.inputs, unzipped(records, len(self.inputs)), strict=True))

    def values(self, records: Records, inputs: Sequence[Values]) -> Iterator[Any]:
        for row in zip(*inputs, strict=True):
            for value in row:
                if type(value) is ReadError:
                    yield value
                    break
            else:
                yield row

    def shared_steps(self) -> frozenset[Step]:
        return shared_among(self.inputs)


def zipped(columns: Sequence[Records]) -> Records:
    """The last input gives the positions, since the first of `enumerate` only counts."""
    payloads = list(zip(*(column.payloads for column in columns), strict=False))
    return Records(payloads, columns[-1].positions[: len(payloads)])


def unzipped(records: Records, width: int) -> list[Records]:
    rows, positions = records
    return [Records([row[number] for row in rows], positions) for number in range(width)]


class Choosing(_Combining):
    """A payload is the number of an input, and one of that input's."""

    def requests(self, records: Records) -> list[tuple[Step, Records]]:
        """They come in the order in which the inputs first occur."""
        payloads = collections.defaultdict[int, list[Any]](list)
        positions = collections.defaultdict[int, list[int]](list)
        for (number, payload), position in zip(*records, strict=True):
            payloads[number].append(payload)
            positions[number].append(position)
        return [(self.inputs[n], Records(payloads[n], positions[n])) for n in payloads]

    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        numbers = [number for number, _ in records.payloads]
        by_number = dict(zip(dict.fromkeys(numbers), map(iter, inputs), strict=True))
        return (next(by_number[number]) for number in numbers)

    def last_step(self, payload: Any) -> Step:
        return self.inputs[payload[0]].last_step(payload[1])

    @property
    def filling(self) -> Step | None:
        steps = [each.filling for each in self.inputs]
        return steps[0] if all(steps) else None

    def fill(
        self, records: Records, columns: list[Array], evaluation: Evaluation
    ) -> Collated | None:
        if (step := self.filling) is None:
            return None
        payloads = list(map(chosen, records.payloads))
        return step.fill(Records(payloads, records.positions), columns, evaluation)


def chosen(payload: Any) -> Any:
    """The payload of a step that is `filling`, from within those of any `Choosing`."""
    return chosen(payload[1]) if type(payload) is tuple else payload


def in_turns(numbers: list[int], inputs: Mapping[int, Records]) -> Records:
    """For each number in turn, the next record of that input."""
    payloads = {number: iter(own.payloads) for number, own in inputs.items()}
    positions = {number: iter(own.positions) for number, own in inputs.items()}
    return Records([(n, next(payloads[n])) for n in numbers], [next(positions[n]) for n in numbers])
