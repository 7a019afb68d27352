"""`import_graph_def`: gives each node that the outputs need its function, or says why it cannot."""

import difflib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxflow._tracing import WIDE_DTYPES
from jaxflow.control.graph.builder import graph_of
from jaxflow.control.graph.feeding import Feed
from jaxflow.control.graph.lowered import Lowered
from jaxflow.control.graph.nodes import Kind, Operation, Value, malformed, needed_by
from jaxflow.control.graph.tensorflow import asserts as checks
from jaxflow.control.graph.tensorflow import (
    ops_cells,  # noqa: F401 (each fills the table)
    ops_elementwise,  # noqa: F401
    ops_images,  # noqa: F401
    ops_indexing,  # noqa: F401
    ops_lists,
    ops_products,  # noqa: F401
    ops_reductions,  # noqa: F401
    ops_shapes,  # noqa: F401
    reading,
    support,
)
from jaxflow.control.graph.tensorflow.table import OPS, Op, Outputs
from jaxflow.control.graph.tensorflow.wiring import STRUCTURAL, Wiring, parse
from jaxflow.data.core.arguments import whole_number
from jaxflow.errors import GraphError


def import_graph_def(
    path_or_bytes: reading.Source,
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
    asserts: Literal["raise", "ignore"] = "raise",
    max_list_size: int | None = None,
) -> Lowered[jax.Array]:
    """A frozen TensorFlow graph, binary or text, as a pure JAX function that returns a tuple.

    Only what the outputs need is imported. The function's `.graph` is the `Graph`. Reading needs
    the `graphdef` extra, and not TensorFlow.

    Args:
        path_or_bytes: A file, its contents, or TensorFlow's own GraphDef.
        inputs: The tensors to feed, named as `"x"` or `"x:0"`.
        outputs: The tensors to return. One whose length depends on the data has its exact shape
            in a direct call, and is `Masked` under a transformation.
        custom_ops: For an op's name, a function of its inputs, with a keyword parameter for each
            attribute.
        asserts: "raise" raises from a callback when an Assert fails. "ignore" leaves them out,
            which `jax.export` needs.
        max_list_size: The capacity of a list that grows, where the graph does not bound it.

    Raises:
        GraphError: If the file is no GraphDef, or the outputs need something that is unsupported.
            It lists all such things.

    >>> text = b'''
    ... node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_INT32 } } }
    ... node { name: "y" op: "Square" input: "x" }'''
    >>> int(jf.control.import_graph_def(text, ["x"], ["y"])(3)[0])
    9
    """
    if asserts not in ("raise", "ignore"):
        raise ValueError(f"import_graph_def: asserts is {asserts!r}. Pass 'raise' or 'ignore'.")
    if max_list_size is not None:
        max_list_size = whole_number("import_graph_def", "max_list_size", max_list_size, minimum=1)
    table = {**OPS, **{name: _custom(name, f) for name, f in (custom_ops or {}).items()}}
    wiring = Wiring(reading.read_graph_def(path_or_bytes))
    placeholders = [_feed(wiring, name) for name in _names(wiring, "inputs", inputs)]
    values = wiring.fetch(_names(wiring, "outputs", outputs))
    nodes = needed_by(value.operation for value in [*placeholders, *values])
    defined = {node: wiring.definitions[node] for node in nodes if node in wiring.definitions}
    support.require_small_constants(defined)
    support.require_writes_to_flow(nodes)
    support.require_known_ops(defined, table)
    for node, grows in zip(defined, ops_lists.growing(list(defined.values())), strict=True):
        node.grows_list = grows
    for node, definition in defined.items():
        if node.kind is Kind.CHECK:
            node.function = _check(node, definition, asserts == "raise")
        elif node.kind is Kind.APPLY:
            node.function = _bound(node, definition, table[definition.op], max_list_size)
    x64 = any(_has_64_bits(x, table.get(x.op)) for x in defined.values())
    return graph_of(nodes, x64, max_list_size).lower(placeholders, values)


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


def _feed(wiring: Wiring, reference: str) -> Value:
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
    node = wiring.maker.add(name, Kind.PLACEHOLDER, function=Feed(name, dtype, shape))
    wiring.top.given[name, number], wiring.definitions[node] = node.output(), definition
    return node.output()


def _custom(name: str, function: Any) -> Op:
    if not callable(function):
        raise TypeError(f"import_graph_def: custom_ops[{name!r}] is {function!r:.60}, no function.")
    if name.removeprefix("Stateless") in STRUCTURAL:
        raise ValueError(
            f"import_graph_def: {name!r} is part of a graph's control flow, and cannot be "
            "replaced. Take it out of custom_ops."
        )
    return Op(function, custom=True)


def _has_64_bits(definition: Any, op: Op | None) -> bool:
    """Whether a node names a 64-bit dtype, or leaves out an attribute that defaults to one."""
    named = (reading.dtype_of(n) for x in definition.attr.values() for n in reading.type_numbers(x))
    parameters = op.parameters if op else {}
    defaults = (x.default for name, x in parameters.items() if name not in definition.attr)
    return any(isinstance(x, np.dtype) and x in WIDE_DTYPES for x in (*named, *defaults))


def _bound(
    node: Operation, definition: Any, op: Op, max_list_size: int | None
) -> Callable[..., Any]:
    try:
        attributes = {
            name: reading.attribute(value)
            for name, value in definition.attr.items()
            if op.takes(name) and not name.startswith("_")
        }
    except GraphError as error:
        raise malformed(node, str(error)) from None
    if "max_list_size" in op.parameters and not op.custom:
        attributes["max_list_size"] = max_list_size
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
