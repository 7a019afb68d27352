"""One JAX primitive for everything that replays a loop a known number of times.

JAX cannot transpose a loop of unknown length, and `custom_vjp` has no forward mode. So the
primitive's parameter is an `Operation`, which brings its own rules.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxflow._loop.body import Arguments, LeavesByIndex, pick, put
from jaxflow._loop.convolutions import call_for_loops
from jaxflow._tracing import keeping_64_bits

T = TypeVar("T")

COUNT = -1
"""Stands for the count of steps among the indices of arguments."""


@dataclasses.dataclass(frozen=True)
class Vmap:
    """A `jax.vmap` in progress. Batched arguments have their lanes along axis 0."""

    size: int
    name: Any
    spmd_name: Any
    mesh_axis: Any

    def __call__(self, function: Callable[..., Any], in_axes: Any, out_axes: Any = 0) -> Any:
        return jax.vmap(function, in_axes, out_axes, self.name, self.size, self.spmd_name)

    def axes(self, arguments: Arguments, batched: Collection[int]) -> list[int | None]:
        return [0 if index in batched else None for index in range(len(arguments))]

    def without_own(self, effects: frozenset[Any]) -> frozenset[Any]:
        return frozenset(effect for effect in effects if effect.name != self.name)

    def spread(self, arguments: Arguments, indices: Iterable[int]) -> list[jax.Array]:
        """The arguments, with a lane axis added to those at `indices`."""
        return put(
            arguments,
            {i: batching.broadcast(arguments[i], self.size, 0, self.mesh_axis) for i in indices},
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Operation(abc.ABC):
    """A function of a count of steps and a flat list of arguments."""

    outputs: tuple[int, ...]
    """Each result is a new value, of the same type, for the argument at that index."""
    effects: frozenset[Any]
    """The mapped axes that the body names, as JAX records them."""

    def __repr__(self) -> str:
        return type(self).__name__

    def __call__(self, count: jax.Array, arguments: Arguments) -> LeavesByIndex:
        results = _replay_p.bind(count, *arguments, operation=self)
        return dict(zip(self.outputs, results, strict=True))

    @abc.abstractmethod
    def run(
        self, count: jax.Array, longest: jax.Array | None, arguments: Arguments
    ) -> LeavesByIndex:
        """Computes the results. `longest` is the greatest count, if lanes have different ones."""

    @abc.abstractmethod
    def push(
        self, count: jax.Array, arguments: Arguments, tangents: LeavesByIndex
    ) -> LeavesByIndex:
        """The tangents of the results, given some arguments'. Zeros may be left out."""

    @abc.abstractmethod
    def batch(
        self, vmap: Vmap, count: jax.Array, arguments: Arguments, batched: set[int]
    ) -> LeavesByIndex:
        """The results for every lane. `batched` holds the indices that have a lane axis."""

    def differentiated(self, wrt: set[int]) -> "Operation":
        """What computes the results beside their tangents."""
        return self


class Reversible(Operation):
    """An operation that has a pullback, from which its other rules follow."""

    @abc.abstractmethod
    def pull(
        self, count: jax.Array, arguments: Arguments, wrt: set[int], seeds: LeavesByIndex
    ) -> LeavesByIndex:
        """The cotangents of the arguments in `wrt`, given some results'. Zeros may be left out."""

    def batch(
        self, vmap: Vmap, count: jax.Array, arguments: Arguments, batched: set[int]
    ) -> LeavesByIndex:
        arguments = vmap.spread(arguments, set(self.outputs) - batched)
        lanes = frozenset((*batched, *self.outputs))
        mapped = _Mapped(self.outputs, vmap.without_own(self.effects), self, vmap, lanes)
        return mapped(count, arguments)

    def push(
        self, count: jax.Array, arguments: Arguments, tangents: LeavesByIndex
    ) -> LeavesByIndex:
        blank = {i: jnp.zeros_like(arguments[i]) for i in self.outputs if i not in tangents}
        tangents = {**tangents, **blank}
        places = {index: len(arguments) + number for number, index in enumerate(tangents)}
        outputs = tuple(places[index] for index in self.outputs)
        operation = _Tangent(outputs, self.effects, self, places)
        results = operation(count, [*arguments, *tangents.values()])
        return {index: results[places[index]] for index in self.outputs}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Tangent(Reversible):
    """The tangents of `inner`. Takes its arguments, and then the tangents of some."""

    inner: Reversible
    places: dict[int, int]
    """Where the tangent of each argument is."""

    def _split(self, arguments: Arguments) -> tuple[Arguments, LeavesByIndex]:
        primals = arguments[: -len(self.places)]
        return primals, {index: arguments[place] for index, place in self.places.items()}

    def _jvp(
        self, function: Callable[[Arguments], LeavesByIndex], arguments: Arguments
    ) -> LeavesByIndex:
        primals, tangents = self._split(arguments)
        _, results = jax.jvp(
            lambda some: function(put(primals, some)), (pick(primals, tangents),), (tangents,)
        )
        return {self.places[index]: result for index, result in results.items()}

    def run(
        self, count: jax.Array, longest: jax.Array | None, arguments: Arguments
    ) -> LeavesByIndex:
        return self._jvp(functools.partial(self.inner.run, count, longest), arguments)

    def pull(
        self, count: jax.Array, arguments: Arguments, wrt: set[int], seeds: LeavesByIndex
    ) -> LeavesByIndex:
        primals, tangents = self._split(arguments)
        seeds = {index: seeds[place] for index, place in self.places.items() if place in seeds}
        moving = pick(primals, (index for index in wrt if index < len(primals)))
        if not moving:
            linear = {index for index, place in self.places.items() if place in wrt}
            pulled = self.inner.pull(count, primals, linear, seeds)
            return {self.places[index]: value for index, value in pulled.items()}
        # The pairing of seeds with our results equals that of the pulled seeds with the tangents.
        pulled, pull_again = jax.vjp(
            lambda some: self.inner.pull(count, put(primals, some), set(tangents), seeds), moving
        )
        (second_order,) = pull_again({index: tangents[index] for index in pulled})
        first_order = {self.places[i]: x for i, x in pulled.items() if self.places[i] in wrt}
        return {**second_order, **first_order}

    def batch(
        self, vmap: Vmap, count: jax.Array, arguments: Arguments, batched: set[int]
    ) -> LeavesByIndex:
        own = {index for index in batched if index < len(arguments) - len(self.places)}
        if batched and not own:  # Only the tangents differ, as in jacfwd.
            return super().batch(vmap, count, arguments, batched)
        own |= {index for index, place in self.places.items() if place in batched}
        alike = own | {place for index, place in self.places.items() if index in own}
        arguments = vmap.spread(arguments, alike - batched)
        return self._jvp(lambda primals: self.inner.batch(vmap, count, primals, own), arguments)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Mapped(Reversible):
    """`inner` in every lane of a `vmap`."""

    inner: Reversible
    vmap: Vmap
    batched: frozenset[int]

    def _over_lanes(self, function: Callable[..., LeavesByIndex], *arguments: Any) -> LeavesByIndex:
        count_axis = 0 if COUNT in self.batched else None
        axes = count_axis, self.vmap.axes(arguments[1], self.batched), *[0] * len(arguments[2:])
        return self.vmap(function, axes)(*arguments)

    def run(
        self, count: jax.Array, longest: jax.Array | None, arguments: Arguments
    ) -> LeavesByIndex:
        if longest is None and count.ndim:
            longest = count.max(initial=0)
        return self._over_lanes(
            lambda count, arguments: self.inner.run(count, longest, arguments),
            count,
            list(arguments),
        )

    def pull(
        self, count: jax.Array, arguments: Arguments, wrt: set[int], seeds: LeavesByIndex
    ) -> LeavesByIndex:
        pulled = self._over_lanes(
            lambda count, arguments, seeds: self.inner.pull(count, arguments, wrt, seeds),
            count,
            list(arguments),
            seeds,
        )
        return {i: x if i in self.batched else x.sum(0, x.dtype) for i, x in pulled.items()}


def _keeping_64_bits(rule: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(rule)
    def guarded(*arguments: Any, operation: Operation) -> T:
        with keeping_64_bits(jax.tree.leaves(arguments, is_leaf=ad.is_undefined_primal)):
            return rule(*arguments, operation=operation)

    return guarded


@_keeping_64_bits
def _evaluate(count: jax.Array, *arguments: jax.Array, operation: Operation) -> list[jax.Array]:
    results = call_for_loops(operation.run, count, None, arguments)
    return [results[index] for index in operation.outputs]


def _types(count: Any, *arguments: Any, operation: Operation) -> Any:
    return [arguments[index] for index in operation.outputs], operation.effects


@_keeping_64_bits
def _jvp(primals: Arguments, tangents: Sequence[Any], *, operation: Operation) -> Any:
    count, *arguments = primals
    given = {
        index: tangent
        for index, tangent in enumerate(tangents[1:])
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    results = operation.differentiated(set(given))(count, arguments)
    pushed = operation.push(count, arguments, given)
    zeros = {index: ad.Zero(jax.typeof(x).to_tangent_aval()) for index, x in results.items()}
    return list(results.values()), list((zeros | pushed).values())


@_keeping_64_bits
def _transpose(cotangents: Any, count: jax.Array, *operands: Any, operation: Operation) -> Any:
    if not isinstance(operation, Reversible):
        raise TypeError(
            "while_loop: a loop cannot be transposed, as jax.linear_transpose or a loop over "
            "tangents in a custom_jvp rule asks. Use jax.vjp, or a custom_vjp."
        )
    # The pullback of a linear function is the same at every point, so zeros will do.
    wrt = {index for index, x in enumerate(operands) if ad.is_undefined_primal(x)}
    arguments = put(operands, {index: ad.zeros_like_aval(operands[index].aval) for index in wrt})
    seeds = {
        index: cotangent
        for index, cotangent in zip(operation.outputs, cotangents, strict=True)
        if not isinstance(cotangent, ad.Zero)
    }
    pulled = operation.pull(count, arguments, wrt, seeds) if seeds else {}
    return [None, *(pulled.get(index) for index in range(len(operands)))]


@_keeping_64_bits
def _batch(axis: Any, operands: Arguments, dims: Sequence[Any], *, operation: Operation) -> Any:
    batched = {index for index, dim in enumerate(dims, COUNT) if dim is not None}
    count, *arguments = (
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)
    )
    if batched or any(effect.name == axis.name for effect in operation.effects):
        vmap = Vmap(axis.size, axis.name, axis.spmd_name, axis.explicit_mesh_axis)
        results = operation.batch(vmap, count, arguments, batched)
    else:
        results = operation(count, arguments)
    has_lanes = [results[i].ndim > arguments[i].ndim - (i in batched) for i in operation.outputs]
    return [results[i] for i in operation.outputs], [0 if x else None for x in has_lanes]


_replay_p = Primitive("replay_loop")
_replay_p.multiple_results = True
_replay_p.def_impl(jax.jit(_evaluate, static_argnames="operation"))
_replay_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(_replay_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_replay_p] = _jvp
ad.primitive_transposes[_replay_p] = _transpose
batching.fancy_primitive_batchers[_replay_p] = _batch
