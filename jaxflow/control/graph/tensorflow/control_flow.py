"""Makes nodes with unique names, and spells out While, If and Case in version 1 nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxflow.control.graph.nodes import Kind, Operation, Value, plain
from jaxflow.control.graph.tensorflow.table import Outputs
from jaxflow.errors import GraphError

MAX_NODES = 250_000

Block = Callable[[Sequence[Value]], list[Value]]
"""Writes out a function. Its first argument and first result are tokens, which hold nothing: the
function runs after the one, and its Asserts before the other."""


class NodeMaker:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._tests: dict[tuple[Value, int], Value] = {}

    def add(
        self,
        name: str,
        kind: Kind,
        inputs: Sequence[Value] = (),
        after: Sequence[Operation] = (),
        **fields: Any,
    ) -> Operation:
        if len(self._names) >= MAX_NODES:
            raise GraphError(
                f"With its functions written out, the graph has more than {MAX_NODES:,} nodes, "
                "which is the limit. Import it in parts, by naming inner tensors."
            )
        while name in self._names:
            name = f"{name}_{len(self._names)}"
        self._names.add(name)
        return Operation(name, kind, list(inputs), list(after), **fields)

    def token(self, name: str, after: Sequence[Operation], inputs: Sequence[Value] = ()) -> Value:
        """A value that holds nothing, and is ready once those nodes and inputs are."""
        return self.add(name, Kind.APPLY, inputs, after, function=_nothing, label="NoOp").output()

    def loop(self, name: str, values: Sequence[Value], cond: Block, body: Block) -> list[Value]:
        """The Exits of a While over a token and its variables. `name` must be unique."""

        def each(kind: Kind, values: Sequence[Value], *more: Value, **fields: Any) -> list[Value]:
            label = f"{name}/{kind.value}"
            return [self.add(label, kind, [x, *more], **fields).output() for x in values]

        merges = each(Kind.MERGE, each(Kind.ENTER, values, frame_name=name))
        tested, *answers = cond(merges)
        truth = self._truth(name, answers, [tested.operation])
        lasts = each(Kind.SWITCH, merges, *each(Kind.LOOP_COND, [truth]))
        results = body(each(Kind.IDENTITY, [x.operation.output(1) for x in lasts]))
        if len(results) != len(merges):
            raise GraphError(f"While {name!r}: its body returns another number of values.")
        for merge, update in zip(merges, each(Kind.NEXT_ITERATION, results), strict=True):
            merge.operation.inputs.append(update)
        return each(Kind.EXIT, lasts)

    def choice(
        self, op: str, name: str, values: Sequence[Value], branches: Sequence[Block]
    ) -> list[Value]:
        """The Merges of an If or a Case, from a token, what it chooses by, and the arguments."""
        if len(values) < 2:
            raise GraphError(f"{op} {name!r}: it has no inputs, and needs one to choose by.")
        start, chooser, *arguments = values
        if op == "If":
            switch = self.add(f"{name}/Switch", Kind.SWITCH, [start, self._truth(name, [chooser])])
            sides = [switch.output(1), switch.output(0)]
        else:
            sides = self.sides(name, start, chooser, range(len(branches)))
        results = [
            branch([self.add(f"{name}/branch", Kind.IDENTITY, [side]).output(), *arguments])
            for branch, side in zip(branches, sides, strict=True)
        ]
        if len(set(map(len, results))) > 1:
            raise GraphError(f"{op} {name!r}: its branches return different numbers of values.")
        alternatives = zip(*results, strict=True)
        return [self.add(f"{name}/Merge", Kind.MERGE, inputs).output() for inputs in alternatives]

    def sides(self, name: str, value: Value, index: Value, cases: range) -> list[Value]:
        """The value, live for each index in turn. Bisecting keeps many from nesting deeply."""
        if len(cases) == 1:
            return [value]
        half = len(cases) // 2
        test = self._below(name, index, cases[half])
        switch = self.add(f"{name}/Switch", Kind.SWITCH, [value, test])
        earlier = self.sides(name, switch.output(1), index, cases[:half])
        return earlier + self.sides(name, switch.output(0), index, cases[half:])

    def _below(self, name: str, index: Value, limit: int) -> Value:
        def below(number: Any) -> Outputs:  # An index out of range takes the last branch.
            return Outputs((plain(number) >= 0) & (plain(number) < limit))

        if (index, limit) not in self._tests:  # Switches pair up by sharing a predicate.
            test = self.add(f"{name}/Less", Kind.APPLY, [index], function=below)
            self._tests[index, limit] = test.output()
        return self._tests[index, limit]

    def _truth(self, name: str, values: list[Value], after: Sequence[Operation] = ()) -> Value:
        node = self.add(f"{name}/truth", Kind.APPLY, values, after, function=_bool, label="ToBool")
        return node.output()


def _nothing(*_: Any) -> Outputs:
    return Outputs(np.True_)


def _bool(value: Any) -> Outputs:
    """TensorFlow's rule: a scalar is true unless zero, and an array unless empty."""
    value = plain(value)
    return Outputs(np.bool_(value.size) if value.ndim else value != 0)
