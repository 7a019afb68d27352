"""`import_graph_def`: gives each node that the outputs need its function, or says why it cannot."""

import collections
import difflib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxflow._tracing import WIDE_DTYPES
from jaxflow.control.graph.builder import graph_of
from jaxflow.control.graph.lowered import Lowered, feeder
from jaxflow.control.graph.nodes import Kind, Operation, malformed, needed_by
from jaxflow.control.graph.tensorflow import asserts as checks
from jaxflow.control.graph.tensorflow import (
    ops_indexing,  # noqa: F401 (each fills the table)
    ops_lists,  # noqa: F401
    ops_maths,  # noqa: F401
    ops_shapes,  # noqa: F401
    reading,
)
from jaxflow.control.graph.tensorflow.table import OPS, Op, Outputs
from jaxflow.control.graph.tensorflow.wiring import STRUCTURAL, Wiring, parse
from jaxflow.errors import GraphError

_VARIABLES = {"Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather"}
_CARRIERS = {"Const", "IdentityN"}  # They pass on strings for Asserts, and lists, untouched.
_ARRAY_READS = {f"TensorArray{verb}V3" for verb in ("Read", "Gather", "Concat")}
_ARRAY_WRITES = {f"TensorArray{verb}V3" for verb in ("Write", "Scatter", "Split")}
_MAX_LISTED = 3


def import_graph_def(
    path_or_bytes: str | os.PathLike[str] | bytes,
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
    asserts: Literal["raise", "ignore"] = "raise",
) -> Lowered:
    """A frozen TensorFlow graph, binary or text, as a pure JAX function that returns a tuple.

    `inputs` and `outputs` name tensors, as `"x"` or `"x:0"`. `custom_ops` maps an op's name to a
    function of its inputs, with a keyword parameter for each attribute. A failed Assert raises
    from a callback; `asserts="ignore"` leaves them out, which `jax.export` needs.

    >>> text = b'''
    ... node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_INT32 } } }
    ... node { name: "y" op: "Square" input: "x" }'''
    >>> int(jf.control.import_graph_def(text, ["x"], ["y"])(3)[0])
    9
    """
    if asserts not in ("raise", "ignore"):
        raise ValueError(f"import_graph_def: asserts is {asserts!r}. Pass 'raise' or 'ignore'.")
    table = {**OPS, **{name: _custom(name, f) for name, f in (custom_ops or {}).items()}}
    wiring = Wiring(reading.read_graph_def(path_or_bytes))
    placeholders = [_feed(wiring, name) for name in _names(wiring, "inputs", inputs)]
    values = wiring.fetch(_names(wiring, "outputs", outputs))
    nodes = needed_by([*placeholders, *(value.operation for value in values)])
    defined = {node: wiring.definitions[node] for node in nodes if node in wiring.definitions}
    _require_small_constants(defined)
    _require_writes_to_flow(nodes)
    problems = collections.defaultdict(list)
    x64 = False
    for node, definition in defined.items():
        x64 |= not WIDE_DTYPES.isdisjoint(_dtypes(definition, table.get(definition.op)))
        if node.kind is Kind.CHECK:
            node.function = _check(node, definition, asserts == "raise")
        elif node.kind is Kind.APPLY:
            for problem in _problems(definition, table.get(definition.op)):
                problems[problem].append(node.name)
            if not problems:
                node.function = _bound(node, definition, table[definition.op])
    if problems:
        raise _unsupported(problems)
    return Lowered(graph_of(nodes), placeholders, values, x64)


def _names(wiring: Wiring, role: str, references: Sequence[str]) -> list[str]:
    if isinstance(references, str) or not all(isinstance(x, str) for x in references):
        raise TypeError(
            f"import_graph_def: {role} is {references!r:.80}. Pass a list of names, as in ['x:0']."
        )
    definitions = wiring.top.definitions
    for name in (parse(reference)[0] for reference in references):
        if name not in definitions:
            likely = difflib.get_close_matches(name, list(definitions)[-5000:])
            fed = [x for x, (_, node) in definitions.items() if node.op == "Placeholder"]
            raise GraphError(
                f"import_graph_def: {role} names {name!r}, but the graph has no such node, or is "
                f"cut short. Similar names are {likely}; its placeholders are {fed[:20]}, and its "
                f"last nodes {list(definitions)[-3:]}."
            )
    return list(references)


def _feed(wiring: Wiring, reference: str) -> Operation:
    """Any tensor can be fed, which cuts the graph there."""
    name, _, number = parse(reference)
    if (name, number) in wiring.top.given:
        raise GraphError(f"import_graph_def: inputs names {reference!r} twice.")
    definition = wiring.top.definitions[name][1]
    attributes, dtype, shape = definition.attr, None, None
    if "dtype" in attributes or definition.op == "Identity":
        dtype = reading.dtype_of(attributes["dtype" if "dtype" in attributes else "T"].type)
    if definition.op.startswith("Placeholder"):
        if number or dtype is None or dtype == reading.STRING:
            raise GraphError(
                f"import_graph_def: input {reference!r} is no numeric tensor. Name a later tensor "
                "as the input, and compute it yourself."
            )
        # Before version 22, an empty shape also stood for an unknown one.
        shape = reading.shape_of(attributes["shape"].shape) if "shape" in attributes else None
        shape = None if shape == () and wiring.producer < 22 else shape
    node = wiring.add(name, Kind.PLACEHOLDER, function=feeder(name, dtype, shape))
    wiring.top.given[name, number], wiring.definitions[node] = node.output(), definition
    return node


def _custom(name: str, function: Any) -> Op:
    if not callable(function):
        raise TypeError(f"import_graph_def: custom_ops[{name!r}] is {function!r:.60}, no function.")
    if name.removeprefix("Stateless") in STRUCTURAL:
        raise ValueError(
            f"import_graph_def: {name!r} is part of a graph's control flow, and cannot be "
            "replaced. Take it out of custom_ops."
        )
    return Op(function, custom=True)


def _require_small_constants(defined: Mapping[Operation, Any]) -> None:
    total = 0
    for node, definition in defined.items():
        total += sum(reading.tensor_bytes(value.tensor) for value in definition.attr.values())
        if total > reading.MAX_BYTES:
            raise malformed(
                node,
                f"with it the graph's constants take {total:,} bytes, and the limit is "
                f"{reading.MAX_BYTES:,}. Name it as an input, and pass the array.",
            )


def _require_writes_to_flow(nodes: Sequence[Operation]) -> None:
    """TensorFlow also shows a read the writes that only a control input puts before it."""
    pending = [node for node in nodes if node.label in _ARRAY_READS]
    earlier, flowing = needed_by(pending), set[Operation]()
    while pending:
        sources = {value.operation for value in pending.pop().inputs} - flowing
        flowing |= sources
        pending += sources
    for node in earlier:
        if node.label in _ARRAY_WRITES and node not in flowing:
            raise malformed(
                node,
                "it comes before a read, but its flow reaches none, so the write would be lost. "
                "Go on with the TensorArray that it returns, as in `array = array.write(...)`.",
            )


def _type_numbers(value: Any) -> list[int]:
    return [value.type] if value.WhichOneof("value") == "type" else list(value.list.type)


def _dtypes(definition: Any, op: Op | None) -> set[Any]:
    numbers = (x for value in definition.attr.values() for x in _type_numbers(value))
    left_out = (
        x for name, x in (op.parameters if op else {}).items() if name not in definition.attr
    )
    defaults = {x.default for x in left_out if isinstance(x.default, np.dtype)}
    return {reading.dtype_of(number) for number in numbers} - {None} | defaults


def _problems(definition: Any, op: Op | None) -> list[str]:
    if op is None:
        return [f"op {definition.op}"]
    problems = []
    for name, value in sorted(definition.attr.items()):
        if name in op.only:
            if (setting := reading.attribute(value)) not in op.only[name]:
                problems.append(f"{definition.op} with {name}={setting!r}")
        elif numbers := _type_numbers(value):
            dtypes = map(reading.dtype_of, numbers)
            numeric = all(dtype is not None and dtype != reading.STRING for dtype in dtypes)
            if not (numeric or op.custom or definition.op in _CARRIERS):
                problems.append(f"{definition.op} with {name} of {' '.join(str(value).split())}")
        # N counts the inputs, and a name with an underscore is a note for TensorFlow's runtime.
        elif not (op.takes(name) or name in op.idle or name == "N" or name.startswith("_")):
            problems.append(f"{definition.op} with attribute {name}")
    required = (x for x in op.parameters.values() if x.kind is x.KEYWORD_ONLY)
    missing = (x.name for x in required if x.default is x.empty and x.name not in definition.attr)
    return problems + [f"{definition.op} without attribute {name}" for name in missing]


def _bound(node: Operation, definition: Any, op: Op) -> Callable[..., Any]:
    try:
        attributes = {
            name: reading.attribute(value)
            for name, value in definition.attr.items()
            if op.takes(name) and not name.startswith("_")
        }
    except GraphError as error:
        raise malformed(node, str(error)) from None
    return functools.partial(op, attributes)


def _check(node: Operation, definition: Any, enforce: bool) -> Callable[..., Any]:
    attributes = definition.attr
    if not enforce:
        return lambda _, value, *data: Outputs(value)
    if definition.op == "CheckNumerics":
        message = reading.attribute(attributes["message"])
        return functools.partial(checks.check_numerics, node.name, message)
    summarize = attributes["summarize"].i if "summarize" in attributes else 3
    return functools.partial(checks.check, node.name, summarize)


def _unsupported(problems: Mapping[str, list[str]]) -> GraphError:
    lines = "".join(
        f"\n  {problem}: in {', '.join(map(repr, names[:_MAX_LISTED]))}"
        + f" and {len(names) - _MAX_LISTED} more" * (len(names) > _MAX_LISTED)
        for problem, names in sorted(problems.items())
    )
    frozen = all(problem.removeprefix("op ") not in _VARIABLES for problem in problems)
    return GraphError(
        f"The outputs need what jaxflow does not support:{lines}\nSupply an op with "
        "custom_ops={name: function}, or name a later tensor as an input."
        + " The graph has variables: freeze it with TensorFlow first."
        * (not frozen)
    )
