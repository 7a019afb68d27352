"""Nodes, the values that they make, and orders over them."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxflow.errors import GraphError

T = TypeVar("T", bound=Hashable)

Index = int | tuple[str, int]
"""An output's number or, within an imported function, its name and a number under that name."""

MAX_NESTING = 24
"""Loops and conditions within one another. JAX traces and lowers each by recursion."""


class Kind(enum.Enum):
    PLACEHOLDER = "Placeholder"
    APPLY = "Apply"
    CHECK = "Check"  # Its function first takes whether this lane really reached the node.
    IDENTITY = "Identity"
    ENTER = "Enter"
    MERGE = "Merge"
    LOOP_COND = "LoopCond"
    SWITCH = "Switch"
    NEXT_ITERATION = "NextIteration"
    EXIT = "Exit"


@dataclasses.dataclass(eq=False, repr=False)
class Operation:
    """A node of a `Graph`, which its methods make. Each `Value` has one as its `operation`.

    >>> jf.control.Graph().constant(1, name="one").operation
    Const 'one'
    """

    name: str
    """Unique within the graph."""
    kind: Kind
    inputs: list["Value"] = dataclasses.field(default_factory=list)
    """The values that it reads, a Merge's back edge included."""
    after: list["Operation"] = dataclasses.field(default_factory=list)
    """Control inputs: nodes that run first. This one shares their branch, unless it is a Merge."""
    function: Callable[..., Any] | None = None
    """Returns something that each output's `index` selects from. A placeholder's checks a feed."""
    label: str = ""
    frame_name: str = ""
    """The loop that an Enter leads into."""
    is_constant: bool = False
    rank: int = 0
    """Nodes written earlier are lowered earlier, where there is a choice."""
    grows_list: bool = False
    """Whether it may make a list longer."""

    @property
    def type(self) -> str:
        """Such as `Merge`, `MatMul`, or the name of an applied function."""
        return self.label or self.kind.value

    def output(self, index: Index = 0) -> "Value":
        """Output 1 of a Merge is the number of the input that it forwarded."""
        return Value(self, index)

    def sources(self) -> list["Operation"]:
        """The nodes behind its inputs and control inputs."""
        return [value.operation for value in self.inputs] + self.after

    def back_edges(self) -> list["Operation"]:
        """The NextIteration nodes that feed it, if it is a loop's Merge."""
        if self.kind is not Kind.MERGE:
            return []
        return [x.operation for x in self.inputs if x.operation.kind is Kind.NEXT_ITERATION]

    def __repr__(self) -> str:
        return f"{self.type} {self.name!r}"


@dataclasses.dataclass(frozen=True, repr=False)
class Value:
    """One output of a node. When the graph runs it holds an array, or any pytree of them.

    >>> jf.control.Graph().constant(1, name="one")
    <Value 'one:0' from Const>
    """

    operation: Operation
    """The node that makes it."""
    index: Index = 0
    """Which of that node's outputs it is."""

    @property
    def name(self) -> str:
        """As TensorFlow writes it: `node:0`."""
        parts = self.index if isinstance(self.index, tuple) else (self.index,)
        return ":".join([self.operation.name, *map(str, parts)])

    def __repr__(self) -> str:
        return f"<Value {self.name!r} from {self.operation.type}>"


class Noted(NamedTuple):
    """A traced integer array, and what is known of it at trace time. Control flow drops that."""

    array: Any
    note: Any


class NotStatic(GraphError):
    """A size or an axis depends on a traced value."""


def is_static(value: Any) -> bool:
    """Values known at trace time, such as shapes, travel as NumPy arrays."""
    return isinstance(value, np.ndarray | np.generic)


def plain(value: Any) -> Any:
    return value.array if isinstance(value, Noted) else value


def malformed(node: object, rule: str) -> GraphError:
    return GraphError(f"{node}: {rule}")


def in_order(
    goals: Iterable[T], sources: Callable[[T], Iterable[T]], on_cycle: Callable[[list[T]], Any]
) -> list[T]:
    """The goals and all that they come from, sources first. Raises what `on_cycle` returns."""
    finished: dict[T, None] = {}
    path: dict[T, Any] = {}
    for goal in goals:
        if goal not in finished:
            path[goal] = iter(sources(goal))
        while path:
            remaining = next(reversed(path.values()))
            source = next((x for x in remaining if x not in finished), None)
            if source is None:
                finished[path.popitem()[0]] = None
            elif source in path:
                raise on_cycle(list(path)[list(path).index(source) :])
            else:
                path[source] = iter(sources(source))
    return list(finished)


def needed_by(goals: Iterable[Operation]) -> list[Operation]:
    """The nodes that the goals depend on, each after its sources but for back edges."""
    roots = list(goals)

    def forward_sources(node: Operation) -> list[Operation]:
        back_edges = node.back_edges()
        roots.extend(back_edges)
        return [source for source in node.sources() if source not in back_edges]

    def on_cycle(cycle: list[Operation]) -> GraphError:
        names = " <- ".join(node.name for node in [*cycle[:8], cycle[0]])
        return malformed(
            cycle[0], f"it is in a cycle ({names}) with no NextIteration that feeds a Merge."
        )

    return in_order(roots, forward_sources, on_cycle)
