"""What a verb adds to the protocols of `core/`, to take or to give Python objects.

An indexed verb that only reorders one input needs nothing, since its plan is its input's.
"""

import abc
from typing import Any

from jaxflow.data.core.indexed import Operator, Plan
from jaxflow.data.core.metadata import Node, inputs_of, nodes_of
from jaxflow.data.core.stream import Stream
from jaxflow.data.host.drawing import Draw
from jaxflow.data.host.steps import Records, Step


class HasRecords(Node):
    step = None  # type: Any
    """The `Step` that it runs in Python, if it runs one."""

    @property
    def decoder(self) -> Step:
        """The tree of steps that evaluates its records."""
        return self.step or decoder_of(inputs_of(self)[0])


class RecordOperator(HasRecords, Operator):
    @abc.abstractmethod
    def records(self, plan: Plan) -> Records:
        """The elements of a NumPy plan with one leading axis, not yet read or decoded."""


class RecordStream(HasRecords, Stream):
    @abc.abstractmethod
    def records(self, state: Any, epoch: int) -> Draw:
        """What draws its records from `state` on."""


class HasHostForm(Node, abc.ABC):
    """It keeps its elements in arrays, and so takes another form where objects are wanted."""

    @abc.abstractmethod
    def on_host(self) -> Node: ...


def records_at(operator: Operator, plan: Plan) -> Records:
    while not isinstance(operator, RecordOperator):
        assert operator.passes_elements, "`as_records` marks whatever computes on the device"
        (operator,) = inputs_of(operator)
    return operator.records(plan)


def records_from(stream: Stream, state: Any, epoch: int) -> Draw:
    assert isinstance(stream, RecordStream), "`as_records` marks whatever computes on the device"
    return stream.records(state, epoch)


def decoder_of(node: Node) -> Step:
    while not isinstance(node, HasRecords):
        node = inputs_of(node)[0]
    return node.decoder


def step_of(node: Node) -> Step | None:
    return node.step if isinstance(node, HasRecords) else None


def steps_of(node: Node) -> list[Step]:
    """Its own, and then those before it."""
    return [step for step in map(step_of, nodes_of(node)) if step is not None]


def repeats_a_step(node: Node) -> bool:
    steps = steps_of(node)
    return len(set(steps)) < len(steps)
