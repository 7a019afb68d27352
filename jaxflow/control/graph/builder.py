"""`Graph`: builds a dataflow graph node by node."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxflow.control.graph.drawing import Nodes
from jaxflow.control.graph.feeding import Feed, Shape
from jaxflow.control.graph.lowered import Lowered
from jaxflow.control.graph.nodes import Kind, Operation, Value, malformed
from jaxflow.data.core.arguments import flag, whole_number
from jaxflow.data.core.arrays import narrowed
from jaxflow.errors import GraphError


class Graph(Nodes):
    """A dataflow graph with TensorFlow's loop and branch nodes, which lowers to a JAX function.

    A loop variable flows from `enter` through `merge` to a `switch`. Its true side leads through
    the body and `next_iteration` back to the Merge, and its false side to `exit`. A node's `name`
    appears in errors, and in the drawing that a notebook shows.

    >>> g = jf.control.Graph()
    >>> n = g.placeholder("n", jnp.int32)
    >>> i = g.merge(g.enter(g.constant(0), "loop"))
    >>> more = g.loop_cond(g.apply(jnp.less, i, g.enter(n, "loop", is_constant=True)))
    >>> last, live = g.switch(i, more)
    >>> _ = g.next_iteration(g.apply(lambda v: v + 1, live), to=i)
    >>> int(g.lower([n], [g.exit(last)])(5)[0])
    5
    """

    _x64, _max_list_size = False, cast(int | None, None)

    def placeholder(
        self, name: str, dtype: DTypeLike | None = None, shape: Sequence[int | None] | None = None
    ) -> Value:
        """An input of the graph.

        Args:
            name: The input's name.
            dtype: Its dtype. Without one, it takes any pytree.
            shape: Its shape, in which `None` matches any size.

        Raises:
            GraphError: If the name is taken.

        >>> g = jf.control.Graph()
        >>> g.placeholder("x", jnp.float32, (None, 3)).name
        'x:0'
        """
        if not isinstance(name, str):
            raise TypeError(f"placeholder: name is {name!r:.60}. Pass the input's name first.")
        feed = Feed(name, _dtype(dtype), _shape(shape))
        return self._add(Kind.PLACEHOLDER, name, [], function=feed).output()

    def constant(self, value: Any, *, name: str | None = None) -> Value:
        """An array, a number or a pytree of them. A loop can use it once it has entered.

        Args:
            value: What it holds. Its dtype is fixed, so `0` is int32.
            name: The node's name. By default it is numbered.

        Raises:
            ValueError: If an integer does not fit in 32 bits and x64 is off.

        >>> g = jf.control.Graph()
        >>> int(g.lower([], [g.constant(7)])()[0])
        7
        """
        with jax.ensure_compile_time_eval():
            arrays = jax.tree.map(lambda leaf: narrowed("constant: the value", leaf), value)
        return self._add(Kind.APPLY, name, [], function=lambda: [arrays], label="Const").output()

    def apply(self, function: Callable[..., Any], *inputs: Value, name: str | None = None) -> Value:
        """What a pure JAX function returns for the inputs, which may be any pytree.

        Args:
            function: Takes an argument for each input.
            *inputs: Values of this graph.
            name: The node's name. By default it is numbered.

        Raises:
            GraphError: If the name is taken, or a value belongs to another graph.

        >>> g = jf.control.Graph()
        >>> x = g.placeholder("x")
        >>> int(g.lower([x], [g.apply(jnp.add, x, x)])(4)[0])
        8
        """
        if not callable(function):
            raise TypeError(f"apply: function is {function!r:.60}. Pass the function first.")
        label = getattr(function, "__name__", type(function).__name__).strip("<>")
        return self._add(
            Kind.APPLY, name, inputs, function=lambda *values: [function(*values)], label=label
        ).output()

    def enter(
        self, value: Value, frame_name: str, is_constant: bool = False, *, name: str | None = None
    ) -> Value:
        """Brings a value into a loop: to start a variable or, if constant, for every iteration.

        Args:
            value: A value from just outside the loop.
            frame_name: The loop's name.
            is_constant: Whether every iteration sees it, rather than the first alone.
            name: The node's name. By default it is numbered.

        Raises:
            GraphError: If the name is taken, or a value belongs to another graph.

        >>> g = jf.control.Graph()
        >>> g.enter(g.constant(0), "loop").operation.frame_name
        'loop'
        """
        if not isinstance(frame_name, str):
            raise TypeError(f"enter: frame_name is {frame_name!r:.60}. Pass the loop's name.")
        is_constant = flag("enter", "is_constant", is_constant)
        node = self._add(Kind.ENTER, name, [value], frame_name=frame_name, is_constant=is_constant)
        return node.output()

    def merge(self, *inputs: Value, name: str | None = None) -> Value:
        """Whichever input is live. A loop's Merge takes its Enter, and `next_iteration` later.

        Args:
            *inputs: An Enter, or a value from each branch of a condition.
            name: The node's name. By default it is numbered.

        Raises:
            GraphError: If the name is taken, or a value belongs to another graph.

        >>> g = jf.control.Graph()
        >>> x = g.placeholder("x")
        >>> negative, positive = g.switch(x, g.apply(lambda x: x > 0, x))
        >>> size = g.merge(g.apply(jnp.negative, negative), positive)
        >>> int(g.lower([x], [size])(-3)[0])
        3
        """
        if not inputs:
            raise TypeError("merge: got no inputs. Pass an Enter, or one value for each branch.")
        return self._add(Kind.MERGE, name, inputs).output()

    def loop_cond(self, predicate: Value, *, name: str | None = None) -> Value:
        """Marks the boolean scalar that says whether its loop goes on.

        Args:
            predicate: A value computed from the loop's Merges, before each iteration.
            name: The node's name. By default it is numbered.

        Raises:
            GraphError: If the name is taken, or a value belongs to another graph.

        >>> g = jf.control.Graph()
        >>> x = g.merge(g.enter(g.constant(1), "loop"))
        >>> g.loop_cond(g.apply(lambda x: x < 100, x)).operation.type
        'LoopCond'
        """
        return self._add(Kind.LOOP_COND, name, [predicate]).output()

    def switch(
        self, value: Value, predicate: Value, *, name: str | None = None
    ) -> tuple[Value, Value]:
        """`(if_false, if_true)`: the value twice, live only if the predicate is that.

        Args:
            value: What to pass on.
            predicate: A boolean scalar, or a loop's `loop_cond`.
            name: The node's name. By default it is numbered.

        Raises:
            GraphError: If the name is taken, or a value belongs to another graph.

        >>> g = jf.control.Graph()
        >>> [side.name for side in g.switch(g.constant(1), g.constant(True), name="if")]
        ['if:0', 'if:1']
        """
        node = self._add(Kind.SWITCH, name, [value, predicate])
        return node.output(0), node.output(1)

    def next_iteration(self, value: Value, to: Value, *, name: str | None = None) -> Value:
        """Makes `value` what the Merge `to` forwards in the next iteration.

        Args:
            value: The result of the loop's body.
            to: The loop variable's Merge.
            name: The node's name. By default it is numbered.

        Raises:
            GraphError: If `to` is no Merge, or has a back edge already.

        >>> g = jf.control.Graph()
        >>> x = g.merge(g.enter(g.constant(1), "double"))
        >>> last, live = g.switch(x, g.loop_cond(g.apply(lambda x: x < 100, x)))
        >>> _ = g.next_iteration(g.apply(lambda x: 2 * x, live), to=x)
        >>> int(g.lower([], [g.exit(last)])()[0])
        128
        """
        (merge,) = (x.operation for x in self._own("next_iteration", [to]))
        if merge.kind is not Kind.MERGE or merge.back_edges():
            raise malformed(merge, "next_iteration must lead to a Merge that has no back edge yet.")
        merge.inputs.append(self._add(Kind.NEXT_ITERATION, name, [value]).output())
        return merge.inputs[-1]

    def exit(self, value: Value, *, name: str | None = None) -> Value:
        """Takes the false side of a loop's Switch out of the loop.

        Args:
            value: The first of the pair that `switch` returned.
            name: The node's name. By default it is numbered.

        Raises:
            GraphError: If the name is taken, or a value belongs to another graph.

        >>> g = jf.control.Graph()
        >>> x = g.merge(g.enter(g.constant(1), "loop"))
        >>> last, _ = g.switch(x, g.loop_cond(g.apply(lambda x: x < 100, x)))
        >>> g.exit(last, name="result").name
        'result:0'
        """
        return self._add(Kind.EXIT, name, [value]).output()

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Lowered[Any]:
        """A pure function from the placeholders in `inputs` to a tuple of `outputs`.

        Each frame becomes one `while_loop`, and Switches and Merges elsewhere become `lax.cond`.
        Only what the outputs need is lowered.

        Args:
            inputs: The placeholders, in the order of the function's arguments.
            outputs: The values to return.

        Raises:
            GraphError: If the graph is malformed. A fault of shape or dtype is raised when the
                function is first called.

        >>> g = jf.control.Graph()
        >>> x = g.placeholder("x")
        >>> int(g.lower([x], [g.apply(jnp.square, x)])(3)[0])
        9
        """
        placeholders = [value.operation for value in self._own("lower", inputs)]
        for number, node in enumerate(placeholders):
            if node.kind is not Kind.PLACEHOLDER or node in placeholders[:number]:
                raise malformed(node, "the inputs must be placeholders, each listed once.")
        return Lowered(
            self, placeholders, self._own("lower", outputs), self._x64, self._max_list_size
        )

    def _add(
        self, kind: Kind, name: str | None, inputs: Sequence[Value], **fields: Any
    ) -> Operation:
        rank = len(self._nodes)
        if name is None:
            name = f"{fields.get('label', kind.value)}_{rank}"
            while name in self._nodes:
                name += "_"
        elif not isinstance(name, str):
            raise TypeError(f"{kind.value}: name is {name!r:.60}. Pass a string.")
        elif name in self._nodes:
            raise GraphError(f"The graph already has {self._nodes[name]}. Choose another name.")
        node = Operation(name, kind, self._own(kind.value, inputs), rank=rank, **fields)
        self._nodes[name] = node
        return node

    def _own(self, verb: str, values: Sequence[Value]) -> list[Value]:
        if isinstance(values, Value):
            raise TypeError(f"{verb}: got {values} alone. Pass a list of values.")
        for value in values:
            if not isinstance(value, Value):
                raise TypeError(
                    f"{verb}: got {value!r:.60} where a value of the graph belongs. Make one with "
                    "constant, and unpack the pair that switch returns."
                )
            if self._nodes.get(value.operation.name) is not value.operation:
                raise malformed(value.operation, "it belongs to another graph.")
        return list(values)


def graph_of(nodes: Sequence[Operation], x64: bool, max_list_size: int | None) -> Graph:
    """A graph of nodes that are already wired, and have unique names. `x64` runs it in 64 bits."""
    graph = Graph()
    graph._nodes, graph._x64 = {node.name: node for node in nodes}, x64
    graph._max_list_size = max_list_size
    return graph


def _dtype(dtype: DTypeLike | None) -> Any:
    try:
        is_key = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
        return dtype if dtype is None or is_key else jnp.dtype(dtype)
    except TypeError:
        raise TypeError(
            f"placeholder: dtype is {dtype!r:.60}. Pass a dtype, such as jnp.float32."
        ) from None


def _shape(shape: Sequence[int | None] | None) -> Shape | None:
    if shape is None:
        return None
    if not isinstance(shape, Iterable):
        raise TypeError(f"placeholder: shape is {shape!r:.60}. Pass a tuple, such as (None, 3).")
    return tuple(x if x is None else whole_number("placeholder", "a size", x) for x in shape)
