"""A graph as a function, compiled once for each kind of input."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._html import Rows, as_html, as_text, shortened
from jaxflow._tracing import is_tracing
from jaxflow.control.graph.drawing import Nodes
from jaxflow.control.graph.feeding import Feed
from jaxflow.control.graph.lists import NeedsLength, Prefix, UnknownCapacity
from jaxflow.control.graph.nodes import Kind, NotStatic, Operation, Value, malformed, plain
from jaxflow.control.graph.plan import Plan, Unit
from jaxflow.control.graph.precision import in_64_bits, rounded_to_32_bits
from jaxflow.control.graph.scope import Options, Scope

Output = TypeVar("Output", covariant=True)

_Sizes = tuple[tuple[int, tuple[int, ...]], ...]
"""The place and entries of each argument that is fixed at trace time."""

_MAX_STATIC_SIZE = 16
_MAX_SHOWN = 20


class Lowered(Generic[Output]):
    """A pure function from a graph's inputs to a tuple of its outputs.

    `Graph.lower` and `import_graph_def` make one. It is already jitted, and works under `jit`,
    `vmap` and derivatives in both modes.

    >>> g = jf.control.Graph()
    >>> x = g.placeholder("x")
    >>> square = g.lower([x], [g.apply(jnp.square, x)])
    >>> float(jax.grad(lambda x: square(x)[0])(3.0))
    6.0
    """

    def __init__(
        self,
        graph: Nodes,
        inputs: Sequence[Operation],
        outputs: Sequence[Value],
        x64: bool,
        max_list_size: int | None,
    ) -> None:
        self.graph = graph
        """The `Graph` that this came from."""
        self._feeds = [cast(Feed, node.function) for node in inputs]
        self._outputs, self._x64 = list(outputs), x64
        self._plan = Plan(outputs)
        placeholders = self._plan.frames.root.of_kind(Kind.PLACEHOLDER)
        if unfed := [node for node in placeholders if node not in inputs]:
            names = ", ".join(repr(node.name) for node in unfed)
            raise malformed(unfed[0], f"the outputs need it, but it is no input. Add {names}.")
        run = functools.partial(_run, self._plan, list(inputs), max_list_size)
        self._compiled = jax.jit(run, static_argnums=(0, 1, 4, 5))
        self._needs_sizes = False
        self._stacks: tuple[Value, ...] = ()
        """The stacked lists whose lengths later ops must know, in the order that they need them."""

    def __call__(self, *arguments: Any) -> tuple[Output, ...]:
        """The outputs, given one argument for each input, in order."""
        if len(arguments) != len(self._feeds):
            names = [feed.name for feed in self._feeds]
            raise TypeError(f"This graph takes {names}, but got {len(arguments)} arguments.")
        from_32_bits = self._x64 and is_tracing() and jnp.result_type(int) == np.int32
        with jax.enable_x64(True) if self._x64 else contextlib.nullcontext():
            fed = [feed(x) for feed, x in zip(self._feeds, arguments, strict=True)]
            if is_tracing():
                results = self._results(tuple(self._outputs), (), fed, [], from_32_bits)
                padded: list[Any] = [x.masked() if isinstance(x, Prefix) else x for x in results]
                return tuple(padded)
            return self._directly(fed)

    def _directly(self, fed: list[Any]) -> tuple[Any, ...]:
        """Each list whose length is needed is computed first, and the rest is compiled for that."""
        stacks, arrays = self._stacks, list[Any]()
        while True:
            wanted = stacks[len(arrays) :][:1] or tuple(self._outputs)
            try:
                results = self._results(wanted, stacks[: len(arrays)], fed, arrays, False)
            except NeedsLength as error:
                is_inside = self._plan.frames.of_result(error.value.operation).parent is not None
                if is_inside or self._plan.guard(error.value):
                    raise
                stacks = self._stacks = (
                    *stacks[: len(arrays)],
                    error.value,
                    *stacks[len(arrays) :],
                )
                continue
            results = tuple(x.cut() if isinstance(x, Prefix) else x for x in results)
            if len(arrays) == len(stacks):
                return results
            arrays += results

    def _results(
        self, wanted: Any, stacks: Any, fed: list[Any], arrays: list[Any], from_32_bits: bool
    ) -> tuple[Any, ...]:
        call = functools.partial(self._compiled, wanted, stacks, fed, arrays)
        try:
            return call(_sizes(fed) if self._needs_sizes else (), from_32_bits)
        except (NotStatic, UnknownCapacity):
            # A size may come from a small integer argument. Then each value is compiled for.
            if self._needs_sizes or not (sizes := _sizes(fed)):
                raise
            self._needs_sizes = True
            return call(sizes, from_32_bits)

    def __repr__(self) -> str:
        return as_text(self._caption(), self._rows())

    def _repr_html_(self) -> str:
        return as_html(self._caption(), ("", "name", "value"), self._rows())

    def _caption(self) -> str:
        counts = {"node": len(self._plan.nodes), "loop": len(self._plan.loops)}
        parts = (f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
        return f"Graph function: {', '.join(parts)}"

    def _rows(self) -> Rows:
        inputs = [("input", feed.name, feed.described()) for feed in self._feeds]
        outputs = [("output", x.name, f"from {x.operation.type}") for x in self._outputs]
        shown = []
        for rows in inputs, outputs:
            shown += [[shortened(cell, 80) for cell in row] for row in rows[:_MAX_SHOWN]]
            if rows[_MAX_SHOWN:]:
                shown.append(["", f"... {len(rows) - _MAX_SHOWN:,} more", ""])
        return shown


def _sizes(arguments: Sequence[Any]) -> _Sizes:
    return tuple(
        (number, tuple(value.ravel().tolist()))
        for number, value in enumerate(arguments)
        if isinstance(value, np.ndarray | jax.Array)
        and not isinstance(value, jax.core.Tracer)
        and jnp.issubdtype(value.dtype, jnp.integer)
        and value.size <= _MAX_STATIC_SIZE
    )


def _run(
    plan: Plan,
    inputs: list[Operation],
    max_list_size: int | None,
    outputs: tuple[Value, ...],
    stacks: tuple[Value, ...],
    arguments: list[Any],
    arrays: list[Any],
    sizes: _Sizes,
    from_32_bits: bool,
) -> tuple[Any, ...]:
    """`from_32_bits` says that a 64-bit graph is being transformed with x64 off."""

    def evaluate(arguments: list[Any]) -> tuple[Any, ...]:
        fed: dict[Unit, Any] = {node: [x] for node, x in zip(inputs, arguments, strict=True)}
        for number, entries in sizes:
            like = arguments[number]
            fed[inputs[number]] = [np.array(entries, like.dtype).reshape(like.shape)]
        options = Options(max_list_size, dict(zip(stacks, arrays, strict=True)))
        return tuple(
            map(plain, Scope(plan, collections.ChainMap(fed), options=options).evaluate(outputs))
        )

    if not from_32_bits:
        return evaluate(arguments)
    # The caller's own code could not compute on float64 results.
    return in_64_bits(lambda xs: jax.tree.map(rounded_to_32_bits, evaluate(xs)), arguments)
