"""A graph as a function: feeding it, and compiling it once for each kind of input."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.control.graph.nodes import Kind, NotStatic, Operation, Value, malformed, plain
from jaxflow.control.graph.plan import Plan
from jaxflow.control.graph.scope import Scope

if TYPE_CHECKING:
    from jaxflow.control.graph.builder import Graph

_MAX_STATIC_SIZE = 16


class Lowered:
    """A pure function from a graph's inputs to a tuple of its outputs. It is already jitted."""

    def __init__(
        self,
        graph: "Graph",
        inputs: Sequence[Operation],
        outputs: Sequence[Value],
        x64: bool = False,
    ) -> None:
        self.graph = graph
        """The `Graph` that this came from."""
        self._inputs, self._x64 = list(inputs), x64
        plan = Plan(outputs)
        placeholders = plan.frames.root.of_kind(Kind.PLACEHOLDER)
        if unfed := [node for node in placeholders if node not in self._inputs]:
            names = ", ".join(repr(node.name) for node in unfed)
            raise malformed(unfed[0], f"the outputs need it, but it is no input. Add {names}.")
        run = functools.partial(_run, plan, self._inputs, list(outputs))
        self._compiled = jax.jit(run, static_argnums=0)
        self._needs_static = False

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if len(arguments) != len(self._inputs):
            names = [node.name for node in self._inputs]
            raise TypeError(f"This graph takes {names}, but got {len(arguments)} arguments.")
        with jax.enable_x64(True) if self._x64 else contextlib.nullcontext():
            fed = [node.function(x) for node, x in zip(self._inputs, arguments, strict=True)]  # type: ignore[misc]
            try:
                return self._compiled(_static_among(fed) if self._needs_static else (), fed)
            except NotStatic:
                # A size may come from a small integer argument. Then each value is compiled for.
                if self._needs_static or not (static := _static_among(fed)):
                    raise
                self._needs_static = True
                return self._compiled(static, fed)

    def __repr__(self) -> str:
        return f"<graph function of ({', '.join(node.name for node in self._inputs)})>"


def _static_among(arguments: Sequence[Any]) -> tuple[tuple[int, tuple[int, ...]], ...]:
    return tuple(
        (number, tuple(value.ravel().tolist()))
        for number, value in enumerate(arguments)
        if isinstance(value, np.ndarray | jax.Array)
        and not isinstance(value, jax.core.Tracer)
        and jnp.issubdtype(value.dtype, jnp.integer)
        and value.size <= _MAX_STATIC_SIZE
    )


def _run(
    plan: Plan, inputs: list[Operation], outputs: list[Value], static: Any, arguments: list[Any]
) -> tuple[Any, ...]:
    for number, entries in static:
        arguments[number] = np.reshape(entries, arguments[number].shape).astype(
            arguments[number].dtype
        )
    fed: dict[Any, Any] = {node: [x] for node, x in zip(inputs, arguments, strict=True)}
    return tuple(map(plain, Scope(plan, collections.ChainMap(fed)).evaluate(outputs)))
