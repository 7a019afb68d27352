"""A user's function, traced once when it joins a pipeline.

Tracing it again at each use would read its variables as they are by then, so a lambda made in a
loop would change meaning. Instead the trace is kept, and the arrays it closes over become leaves.
"""

import contextlib
import dataclasses
import dis
import inspect
import weakref
from collections.abc import Hashable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxflow._tracing import (
    AnyFunction,
    once_per_function,
    varying_axes,
    with_constants_as_arguments,
)
from jaxflow.data.core.arrays import narrowed
from jaxflow.data.core.outline import Node
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """One trace. JAX's caches keep it for long, so the function and constants stay outside."""

    jaxpr: Any
    result: Spec
    mesh: Any
    closes_over_mesh: bool
    function: "weakref.ref[AnyFunction]"

    def __deepcopy__(self, memo: Any) -> "Program":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A dataset with a map cannot be pickled: traced again elsewhere, the function might "
            "compute something else. Build the pipeline in each process, and store a handle."
        )


@pytree
class Function:
    program: Program = static()
    constants: list[jax.Array]

    def over(self, axes: int, *arguments: Element) -> Element:
        """Applies the function to each element along `axes` leading axes."""
        function: AnyFunction = self._apply
        for _ in range(axes):
            function = jax.vmap(function)
        return function(*arguments)

    def _apply(self, *arguments: Element) -> Element:
        program, leaves = self.program, jax.tree.leaves(arguments)
        program.result.require_representable()
        # A trace made while a mesh was set is valid only under that mesh.
        moved = not program.mesh.empty and program.mesh != jax.sharding.get_abstract_mesh()
        if moved or any(map(_typed_by_mesh, [*leaves, *self.constants])):
            return _trace_again(program, arguments)
        results = jaxpr_as_fun(program.jaxpr)(*self.constants, *leaves)
        return jax.tree.unflatten(program.result.structure, results)


@dataclasses.dataclass(frozen=True, eq=False)
class Pinned:
    """Keeps a callable alive, and compares by its identity whatever its own `==` does."""

    function: AnyFunction

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pinned) and other.function is self.function

    def __hash__(self) -> int:
        return id(self.function)

    def __deepcopy__(self, memo: Any) -> "Pinned":
        return self


@dataclasses.dataclass
class _Traces:
    functions: dict[Hashable, Function] = dataclasses.field(default_factory=dict)
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)


_traces_of = once_per_function(lambda _: _Traces())


def trace(verb: str, function: AnyFunction, arguments: Spec) -> Function:
    """Traces a `referable` function, unless it has been traced for these arguments before."""
    traces = _traces_of(function)
    mesh = jax.sharding.get_abstract_mesh()
    context = arguments, jnp.result_type(int), mesh
    known = traces.functions.get(context)
    # Tracers among the constants belong to a transformation that may have ended.
    if known is None or any(isinstance(x, jax.core.Tracer) for x in known.constants):
        try:
            closed, result = jax.make_jaxpr(lambda *args: _call(function, args), return_shape=True)(
                *arguments.tree()
            )
        except Exception as error:
            error.add_note(
                f"{verb} traced this function with JAX, passing the element as one argument: "
                f"{Spec.of(arguments.tree()[0])}"
            )
            raise
        if not closed.out_avals:
            raise ValueError(
                f"{verb}: the function returned {result!s:.100}. Return at least one array."
            )
        constants = [jnp.asarray(x) for x in closed.consts]
        jaxpr = with_constants_as_arguments(closed)
        on_mesh = any(isinstance(x, jax.Array) and _explicit(x) for x in closed.consts)
        program = Program(jaxpr, Spec.of(result), mesh, on_mesh, weakref.ref(function))
        traces.functions[context] = Function(program, constants)
        traces.variables = _variables(function)
    return traces.functions[context]


def _call(function: AnyFunction, arguments: Element) -> Element:
    def as_array(path: Any, leaf: Any) -> jax.Array:
        return narrowed(f"map: the function's result{jax.tree_util.keystr(path)}", leaf)

    result = function(*arguments)
    if isinstance(getattr(result, "_operator", None), Node):
        raise TypeError(
            "The function returned a Dataset. Return arrays: flat_map yields their rows along "
            "axis 0, less those that a Masked marks as padding."
        )
    return jax.tree.map_with_path(as_array, result)


def _typed_by_mesh(value: jax.Array) -> bool:
    """Under `shard_map` or an Explicit mesh, JAX's types say more than the kept trace knows."""
    is_set = jax.sharding.get_abstract_mesh().explicit_axes
    return bool(varying_axes(value) or is_set) or _explicit(value)


def _explicit(value: jax.Array) -> bool:
    return bool(jax.typeof(value).sharding.mesh.explicit_axes)


def _trace_again(program: Program, arguments: Element) -> Element:
    function = program.function()
    assert function is not None, "the Dataset pins it"
    if jax.sharding.get_abstract_mesh().manual_axes and program.closes_over_mesh:
        raise ValueError(
            "map: the function closes over an array on an Explicit mesh, which JAX cannot use in "
            "code that runs on each device. Close over np.asarray(array), or make the array "
            "before setting the mesh."
        )
    traces, now = _traces_of(function), _variables(function)
    for name, value in traces.variables.items():
        if name in now and now[name] != value:
            raise ValueError(
                "map: under this mesh or shard_map the function must be traced again, but "
                f"its variable `{name}` has been reassigned since the pipeline was built. Bind the "
                f"value, as in `lambda x, {name}={name}: ...`."
            )
    result = _call(function, arguments)
    traces.variables = _variables(function)  # It may assign some of them itself.
    return result


def _variables(function: AnyFunction) -> dict[str, Any]:
    """A token for each global and enclosing variable that a plain function reads."""
    if not inspect.isfunction(function):
        return {}
    names = (x.argval for x in dis.get_instructions(function) if x.opname == "LOAD_GLOBAL")
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return {name: _token(value) for name, value in found.items()}


def _token(value: Any) -> Hashable:
    """Changes when a variable is reassigned, without keeping its value alive."""
    if np.isscalar(value):
        return repr(value)
    if not type(value).__weakrefoffset__:
        return id(value)
    # Holding an object's weak reference stops a later object from passing for it.
    return Pinned(weakref.ref(value))
