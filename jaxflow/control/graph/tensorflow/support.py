"""Says what in a graph cannot be imported, before any of it is decoded or traced."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from jaxflow.control.graph.nodes import Kind, Operation, malformed, needed_by
from jaxflow.control.graph.tensorflow import reading
from jaxflow.control.graph.tensorflow.table import Op
from jaxflow.errors import GraphError

_VARIABLES = {"Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather"}
_CARRIERS = {"Const", "IdentityN"}  # They pass on strings for Asserts, and lists, untouched.
_ARRAY_READS = {f"TensorArray{verb}V3" for verb in ("Read", "Gather", "Concat")}
_ARRAY_WRITES = {f"TensorArray{verb}V3" for verb in ("Write", "Scatter", "Split")}
_MAX_LISTED = 3


def require_small_constants(defined: Mapping[Operation, Any]) -> None:
    total = 0
    for node, definition in defined.items():
        total += sum(reading.tensor_bytes(value.tensor) for value in definition.attr.values())
        if total > reading.MAX_BYTES:
            raise malformed(
                node,
                f"with it the graph's constants take {total:,} bytes, and the limit is "
                f"{reading.MAX_BYTES:,}. Name it as an input, and pass the array.",
            )


def require_writes_to_flow(nodes: Sequence[Operation]) -> None:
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


def require_known_ops(defined: Mapping[Operation, Any], table: Mapping[str, Op]) -> None:
    """Lists every unsupported op, attribute and dtype in one error."""
    problems = collections.defaultdict(list)
    for node, definition in defined.items():
        if node.kind is Kind.APPLY:
            for problem in _problems(definition, table.get(definition.op)):
                problems[problem].append(node.name)
    if problems:
        raise _unsupported(problems)


def _problems(definition: Any, op: Op | None) -> list[str]:
    if op is None:
        return [f"op {definition.op}"]
    problems = []
    for name, value in sorted(definition.attr.items()):
        if name in op.only:
            if (setting := reading.attribute(value)) not in op.only[name]:
                problems.append(f"{definition.op} with {name}={setting!r}")
        elif numbers := reading.type_numbers(value):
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
