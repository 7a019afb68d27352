"""Turns NodeDefs into a graph's nodes, on demand and without recursion.

Functions are written out in place: While as the nodes of a version 1 loop, If and Case as Switches
and Merges. So is _SwitchN, which freezing makes of a Case. Other ops get no function here, so that
only those that are needed must be supported.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxflow.control.graph.nodes import Kind, Operation, Value, plain
from jaxflow.control.graph.tensorflow.table import Outputs
from jaxflow.errors import GraphError

MAX_NODES = 250_000
MAX_CALL_DEPTH = 100

CHECKS = {"Assert", "CheckNumerics"}
_KINDS = {
    **{kind.value: kind for kind in Kind if kind not in (Kind.APPLY, Kind.CHECK)},
    "PlaceholderV2": Kind.PLACEHOLDER,
    "Snapshot": Kind.IDENTITY,
}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_STATEFUL = {"Assert", "While", "If", "Case", "StatefulPartitionedCall"}
STRUCTURAL = {*_KINDS, *CHECKS, *_CALLS, *_STATEFUL, "_SwitchN"}
_ARITIES = {Kind.SWITCH: 2, Kind.PLACEHOLDER: 0}
_SECOND_OUTPUTS = {"output_true", "value_index"}
_REFERENCE = re.compile(r"([^:]+)(?::([A-Za-z_]\w*))?(?::(\d{1,9}))?")


@dataclasses.dataclass
class _Call:
    """A node that has been written out."""

    outputs: list[Value]
    done: Operation


@dataclasses.dataclass
class Namespace:
    """The graph itself, or one use of a function."""

    definitions: Mapping[str, tuple[int, Any]]
    prefix: str = ""
    given: dict[tuple[str, int], Value] = dataclasses.field(default_factory=dict)
    """Arguments, or the graph's fed tensors."""
    pivot: Operation | None = None
    """Nodes with no inputs run after this one, which puts them in its frame and branch."""
    depth: int = 0
    made: dict[str, Operation | _Call] = dataclasses.field(default_factory=dict)


def by_name(nodes: Sequence[Any]) -> dict[str, tuple[int, Any]]:
    definitions: dict[str, tuple[int, Any]] = {}
    for number, node in enumerate(nodes):
        if definitions.setdefault(node.name, (number, node))[0] != number:
            raise GraphError(f"The graph has two nodes named {node.name!r}: the file is damaged.")
    return definitions


def parse(reference: str) -> tuple[str, str | None, int]:
    """A node's name, an output's name if this is within a function, and the output's number."""
    if not (match := _REFERENCE.fullmatch(reference)):
        raise GraphError(f"{reference!r} names no tensor. Write it as 'node' or 'node:0'.")
    return match[1], match[2], int(match[3] or 0)


class Wiring:
    def __init__(self, graph_def: Any) -> None:
        self.top = Namespace(by_name(graph_def.node))
        self.producer: int = graph_def.versions.producer
        self.definitions: dict[Operation, Any] = {}
        """The NodeDef of each node that stands for one."""
        self._functions = {f.signature.name: f for f in graph_def.library.function}
        self._bodies: dict[str, Mapping[str, tuple[int, Any]]] = {}
        self._names: set[str] = set()
        self._tests: dict[tuple[Value, int], Value] = {}
        self._unwired: list[Callable[[], None]] = []

    def fetch(self, references: Sequence[str]) -> list[Value]:
        values = [self._value(self.top, reference) for reference in references]
        while self._unwired:
            self._unwired.pop()()
        return values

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
        if name in self._names:
            name = f"{name}_{len(self._names)}"
        self._names.add(name)
        return Operation(name, kind, list(inputs), list(after), **fields)

    def _value(self, space: Namespace, reference: str) -> Value:
        name, output, number = parse(reference)
        if output is None and (name, number) in space.given:
            return space.given[name, number]
        node = self._node(space, name)
        if isinstance(node, Operation) and node.kind in (Kind.APPLY, Kind.CHECK):
            return node.output(number if output is None else (output, number))
        if isinstance(node, _Call):
            outputs = node.outputs
        else:
            number += output in _SECOND_OUTPUTS
            outputs = [node.output(0), node.output(1)][
                : 1 + (node.kind in (Kind.SWITCH, Kind.MERGE))
            ]
        if number >= len(outputs):
            raise GraphError(f"{reference!r} is read, but that node has {len(outputs)} outputs.")
        return outputs[number]

    def _control(self, space: Namespace, name: str) -> Operation:
        if (name, 0) in space.given:
            return space.given[name, 0].operation
        node = self._node(space, name)
        return node.done if isinstance(node, _Call) else node

    def _sources(self, space: Namespace, definition: Any) -> tuple[list[Value], list[Operation]]:
        inputs = [self._value(space, x) for x in definition.input if not x.startswith("^")]
        after = [self._control(space, x[1:]) for x in definition.input if x.startswith("^")]
        return inputs, after + ([space.pivot] if space.pivot and not inputs else [])

    def _node(self, space: Namespace, name: str) -> Operation | _Call:
        if name in space.made:
            return space.made[name]
        if name not in space.definitions:
            raise GraphError(
                f"The graph reads {space.prefix + name!r} but has no such node. The file may be "
                "cut short."
            )
        rank, definition = space.definitions[name]
        if functions := self._callees(definition):
            space.made[name] = self._call(space, definition, functions)
            return space.made[name]
        if definition.op == "_SwitchN":
            space.made[name] = self._switch_n(space, definition)
            return space.made[name]
        kind = Kind.CHECK if definition.op in CHECKS else _KINDS.get(definition.op, Kind.APPLY)
        node = self.add(space.prefix + name, kind, label=definition.op, rank=rank)
        space.made[name], self.definitions[node] = node, definition
        if kind is Kind.ENTER:
            frame_name = definition.attr["frame_name"].s.decode(errors="replace")
            node.frame_name = frame_name and space.prefix + frame_name
            node.is_constant = definition.attr["is_constant"].b

        def wire() -> None:
            node.inputs, node.after = self._sources(space, definition)
            count = _ARITIES.get(kind, max(len(node.inputs), 1) if kind is Kind.MERGE else 1)
            if definition.op in _KINDS and len(node.inputs) != count:
                raise GraphError(f"{node}: it has {len(node.inputs)} inputs, but takes {count}.")

        self._unwired.append(wire)
        return node

    def _switch_n(self, space: Namespace, definition: Any) -> _Call:
        name, count = space.prefix + definition.name, definition.attr["num_outs"].i
        done = self.add(name, Kind.IDENTITY, label=definition.op)
        outputs = [self.add(f"{name}/output", Kind.IDENTITY) for _ in range(count)]

        def wire() -> None:
            inputs, done.after = self._sources(space, definition)
            if len(inputs) != 2 or not outputs:
                raise GraphError(f"{done}: it takes 2 inputs, and needs a positive num_outs.")
            done.inputs = inputs[:1]
            sides = self._sides(name, done.output(), inputs[1], 0, count)
            for node, side in zip(outputs, sides, strict=True):
                node.inputs = [side]

        self._unwired.append(wire)
        return _Call([node.output() for node in outputs], done)

    def _sides(self, name: str, value: Value, index: Value, low: int, high: int) -> list[Value]:
        """The value, live for each index in turn. Bisecting keeps many from nesting deeply."""
        if high - low == 1:
            return [value]
        middle = (low + high) // 2
        if (index, middle) not in self._tests:  # Switches pair up by sharing a predicate.
            # An index out of range takes the last branch.
            below = lambda n: Outputs((plain(n) >= 0) & (plain(n) < middle))  # noqa: E731
            test = self.add(f"{name}/Less", Kind.APPLY, [index], function=below)
            self._tests[index, middle] = test.output()
        switch = self.add(f"{name}/Switch", Kind.SWITCH, [value, self._tests[index, middle]])
        earlier = self._sides(name, switch.output(1), index, low, middle)
        return earlier + self._sides(name, switch.output(0), index, middle, high)

    # Functions

    def _callees(self, definition: Any) -> list[Any]:
        """The functions that a node runs: for If and Case, in the order of its choices."""
        attributes, op = definition.attr, definition.op.removeprefix("Stateless")
        if op == "While":
            names = [attributes["body"].func.name, attributes["cond"].func.name]
        elif op == "If":
            names = [attributes["then_branch"].func.name, attributes["else_branch"].func.name]
        elif op == "Case":
            names = [branch.name for branch in attributes["branches"].list.func] or [""]
        elif op in _CALLS:
            names = [attributes["f"].func.name]
        else:
            names = [definition.op] if definition.op in self._functions else []
        if missing := [name for name in names if name not in self._functions]:
            raise GraphError(
                f"{definition.op} {definition.name!r} calls {missing[0]!r}, which is not in the "
                "graph's library. The file may be cut short."
            )
        return [self._functions[name] for name in names]

    def _call(self, space: Namespace, definition: Any, functions: list[Any]) -> _Call:
        name, op = space.prefix + definition.name, definition.op.removeprefix("Stateless")
        if space.depth >= MAX_CALL_DEPTH:
            raise GraphError(
                f"{definition.op} {definition.name!r} lies within {MAX_CALL_DEPTH} calls, which is "
                "the limit. Recursive functions cannot be imported."
            )
        # The first result of each expansion holds nothing, and comes after all of its Asserts.
        done = self.add(name, Kind.IDENTITY, label=definition.op)
        outputs = [
            self.add(f"{name}/output", Kind.IDENTITY, after=[done])
            for _ in functions[0].signature.output_arg
        ]

        def wire() -> None:
            inputs, after = self._sources(space, definition)
            start = self._token(f"{name}/start", after, inputs)
            expand = {"While": self._while, "If": self._choice, "Case": self._choice}.get(op)
            inline = functools.partial(self._inline, name, space.depth + 1)
            results = (
                expand(name, op, start, inputs, functions, inline)
                if expand
                else inline(functions[0], start, inputs)
            )
            for node, result in zip([done, *outputs], results, strict=True):
                node.inputs = [result]

        self._unwired.append(wire)
        return _Call([node.output() for node in outputs], done)

    def _token(self, name: str, after: list[Operation], inputs: Sequence[Value] = ()) -> Value:
        function = lambda *_: [np.True_]  # noqa: E731
        return self.add(name, Kind.APPLY, inputs, after, function=function, label="NoOp").output()

    def _inline(
        self, caller: str, depth: int, function: Any, start: Value, arguments: Sequence[Value]
    ) -> list[Value]:
        signature = function.signature
        if len(arguments) != len(signature.input_arg):
            raise GraphError(
                f"{caller!r} passes {len(arguments)} arguments to {signature.name!r}, which takes "
                f"{len(signature.input_arg)}."
            )
        if signature.name not in self._bodies:
            self._bodies[signature.name] = by_name(function.node_def)
        body, pivot = self._bodies[signature.name], start.operation
        space = Namespace(body, f"{caller[-200:]}/", pivot=pivot, depth=depth)
        for parameter, value in zip(signature.input_arg, arguments, strict=True):
            copy = self.add(space.prefix + parameter.name, Kind.IDENTITY, [value], [pivot])
            space.given[parameter.name, 0] = copy.output()
        effects = [*function.control_ret.values(), *self._asserting(signature.name)]
        done = self._token(f"{caller}/end", [pivot, *(self._control(space, x) for x in effects)])
        return [done, *(self._value(space, function.ret[x.name]) for x in signature.output_arg)]

    def _asserting(self, function_name: str) -> list[str]:
        """A function's Asserts and calls, which run even if no result depends on them."""
        nodes = (node for _, node in self._bodies[function_name].values())
        return [x.name for x in nodes if x.op in _STATEFUL or x.op in self._functions]

    def _while(
        self,
        name: str,
        _: str,
        start: Value,
        inputs: list[Value],
        functions: list[Any],
        inline: Any,
    ) -> list[Value]:
        def each(kind: Kind, values: Sequence[Value], *more: Value, **fields: Any) -> list[Value]:
            label = f"{name}/{kind.value}"
            return [self.add(label, kind, [x, *more], **fields).output() for x in values]

        body, cond = functions
        entries = each(
            Kind.ENTER, [start, *inputs], frame_name=start.operation.name.replace("/start", "")
        )
        merges = each(Kind.MERGE, entries)
        tested, *answers = inline(cond, merges[0], merges[1:])
        truth = self._truth(f"{name}/truth", answers, tested.operation)
        lasts = each(Kind.SWITCH, merges, *each(Kind.LOOP_COND, [truth]))
        first, *rest = each(Kind.IDENTITY, [x.operation.output(1) for x in lasts])
        results = inline(body, first, rest)
        if len(results) != len(merges):
            raise GraphError(f"While {name!r}: its body returns another number of values.")
        for merge, update in zip(merges, each(Kind.NEXT_ITERATION, results), strict=True):
            merge.operation.inputs.append(update)
        return each(Kind.EXIT, lasts)

    def _truth(self, name: str, values: list[Value], *after: Operation) -> Value:
        def truth(value: Any) -> list[Any]:
            value = plain(value)
            return [np.bool_(value.size) if value.ndim else value != 0]

        return self.add(name, Kind.APPLY, values, after, function=truth, label="ToBool").output()

    def _choice(
        self,
        name: str,
        op: str,
        start: Value,
        inputs: list[Value],
        functions: list[Any],
        inline: Any,
    ) -> list[Value]:
        if not inputs:
            raise GraphError(f"{op} {name!r}: it has no inputs, and needs one to choose by.")
        if op == "If":
            truth = self._truth(f"{name}/truth", inputs[:1])
            switch = self.add(f"{name}/Switch", Kind.SWITCH, [start, truth])
            sides = [switch.output(1), switch.output(0)]
        else:
            sides = self._sides(name, start, inputs[0], 0, len(functions))
        results = [
            inline(function, self.add(f"{name}/branch", Kind.IDENTITY, [side]).output(), inputs[1:])
            for function, side in zip(functions, sides, strict=True)
        ]
        if len(set(map(len, results))) > 1:
            raise GraphError(f"{op} {name!r}: its branches return different numbers of values.")
        alternatives = zip(*results, strict=True)
        return [self.add(f"{name}/Merge", Kind.MERGE, values).output() for values in alternatives]
