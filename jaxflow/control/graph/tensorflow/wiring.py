"""Turns NodeDefs into a graph's nodes, on demand and without recursion.

Functions are written out in place, and so is _SwitchN, which freezing makes of a Case. Other ops
get no function here, so that only those that are needed must be supported.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxflow.control.graph.nodes import Kind, Operation, Value
from jaxflow.control.graph.tensorflow.control_flow import NodeMaker
from jaxflow.errors import GraphError

MAX_CALL_DEPTH = 100

_CHECKS = {"Assert", "CheckNumerics"}
_KINDS = {
    **{kind.value: kind for kind in Kind if kind not in (Kind.APPLY, Kind.CHECK)},
    "PlaceholderV2": Kind.PLACEHOLDER,
    "Snapshot": Kind.IDENTITY,
}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_STATEFUL = {"Assert", "While", "If", "Case", "StatefulPartitionedCall"}
STRUCTURAL = {*_KINDS, *_CHECKS, *_CALLS, *_STATEFUL, "_SwitchN"}
_ARITIES = {Kind.SWITCH: 2, Kind.PLACEHOLDER: 0}
_SECOND_OUTPUTS = {"output_true", "value_index"}
_REFERENCE = re.compile(r"([^:]+)(?::([A-Za-z_]\w*))?(?::(\d{1,9}))?")


@dataclasses.dataclass
class _Call:
    """A node that has been written out."""

    outputs: list[Value]
    done: Operation
    """What a control input on it waits for."""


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


def _by_name(nodes: Sequence[Any]) -> dict[str, tuple[int, Any]]:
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
        self.top = Namespace(_by_name(graph_def.node))
        self.maker = NodeMaker()
        self.producer: int = graph_def.versions.producer
        self.definitions: dict[Operation, Any] = {}
        """The NodeDef of each node that stands for one."""
        self._functions = {f.signature.name: f for f in graph_def.library.function}
        self._bodies: dict[str, Mapping[str, tuple[int, Any]]] = {}
        self._unwired: list[Callable[[], None]] = []

    def fetch(self, references: Sequence[str]) -> list[Value]:
        values = [self._value(self.top, reference) for reference in references]
        while self._unwired:
            self._unwired.pop()()
        return values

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
            count = 2 if node.kind in (Kind.SWITCH, Kind.MERGE) else 1
            outputs = [node.output(index) for index in range(count)]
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
        kind = Kind.CHECK if definition.op in _CHECKS else _KINDS.get(definition.op, Kind.APPLY)
        node = self.maker.add(space.prefix + name, kind, label=definition.op, rank=rank)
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
        done = self.maker.add(name, Kind.IDENTITY, label=definition.op)
        outputs = [self.maker.add(f"{name}/output", Kind.IDENTITY) for _ in range(count)]

        def wire() -> None:
            inputs, done.after = self._sources(space, definition)
            if len(inputs) != 2 or not outputs:
                raise GraphError(f"{done}: it takes 2 inputs, and needs a positive num_outs.")
            done.inputs = inputs[:1]
            sides = self.maker.sides(name, done.output(), inputs[1], range(count))
            for node, side in zip(outputs, sides, strict=True):
                node.inputs = [side]

        self._unwired.append(wire)
        return _Call([node.output() for node in outputs], done)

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
        done = self.maker.add(name, Kind.IDENTITY, label=definition.op)
        outputs = [
            self.maker.add(f"{name}/output", Kind.IDENTITY, after=[done])
            for _ in functions[0].signature.output_arg
        ]

        def wire() -> None:
            inputs, after = self._sources(space, definition)
            values = [self.maker.token(f"{name}/start", after, inputs), *inputs]
            blocks = [functools.partial(self._inline, name, space.depth + 1, f) for f in functions]
            if op == "While":
                results = self.maker.loop(done.name, values, cond=blocks[1], body=blocks[0])
            elif op in ("If", "Case"):
                results = self.maker.choice(op, name, values, blocks)
            else:
                results = blocks[0](values)
            for node, result in zip([done, *outputs], results, strict=True):
                node.inputs = [result]

        self._unwired.append(wire)
        return _Call([node.output() for node in outputs], done)

    def _inline(
        self, caller: str, depth: int, function: Any, values: Sequence[Value]
    ) -> list[Value]:
        """Given all but `values`, this is a `Block`."""
        (start, *arguments), signature = values, function.signature
        if len(arguments) != len(signature.input_arg):
            raise GraphError(
                f"{caller!r} passes {len(arguments)} arguments to {signature.name!r}, which takes "
                f"{len(signature.input_arg)}."
            )
        if signature.name not in self._bodies:
            self._bodies[signature.name] = _by_name(function.node_def)
        body, pivot = self._bodies[signature.name], start.operation
        space = Namespace(body, f"{caller[-200:]}/", pivot=pivot, depth=depth)
        for parameter, value in zip(signature.input_arg, arguments, strict=True):
            copy = self.maker.add(space.prefix + parameter.name, Kind.IDENTITY, [value], [pivot])
            space.given[parameter.name, 0] = copy.output()
        effects = [*function.control_ret.values(), *self._asserting(signature.name)]
        after = [pivot, *(self._control(space, name) for name in effects)]
        done = self.maker.token(f"{caller}/end", after)
        return [done, *(self._value(space, function.ret[x.name]) for x in signature.output_arg)]

    def _asserting(self, function_name: str) -> list[str]:
        """A function's Asserts and calls, which run even if no result depends on them."""
        nodes = (node for _, node in self._bodies[function_name].values())
        return [x.name for x in nodes if x.op in _STATEFUL or x.op in self._functions]
