"""A loop's body as a function of a flat list, and what can be learnt by tracing it."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

Arguments = Sequence[jax.Array]
LeavesByIndex = dict[int, jax.Array]
"""Values for some of the arguments, by index."""


def pick(arguments: Arguments, indices: Iterable[int]) -> LeavesByIndex:
    return {index: arguments[index] for index in indices}


def put(arguments: Arguments, changes: Mapping[int, jax.Array]) -> list[jax.Array]:
    return [changes.get(index, value) for index, value in enumerate(arguments)]


def is_inexact(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


@dataclasses.dataclass(frozen=True)
class Body:
    """One step. The arguments that are not `carried` stay the same throughout the loop."""

    step: Callable[[Arguments], LeavesByIndex]
    carried: tuple[int, ...]

    def partial(
        self, arguments: Arguments, outputs: Iterable[int]
    ) -> Callable[[LeavesByIndex], LeavesByIndex]:
        """Some outputs of the step, as a function of some of its arguments."""
        wanted = set(outputs)
        return lambda some: {
            index: new for index, new in self.step(put(arguments, some)).items() if index in wanted
        }

    def differentiated(self, wrt: Collection[int]) -> "Body":
        """The step as a gradient runs it: a `custom_vjp` by its rule, which has a forward mode."""

        def step(arguments: Arguments) -> LeavesByIndex:
            return jax.linearize(self.partial(arguments, self.carried), pick(arguments, wrt))[0]

        return Body(step, self.carried)

    def perturbed(self, arguments: Arguments, start: Iterable[int]) -> set[int]:
        """The arguments that ever get a tangent, if those in `start` have one.

        Leaving the rest out saves their memory, and the NaN of a zero tangent times infinity.
        """
        inexact = [index for index in self.carried if is_inexact(arguments[index])]

        def trace(found: set[int], arguments: Arguments) -> None:
            probe = jax.custom_jvp(lambda values: values)

            def note(
                primals: tuple[LeavesByIndex], tangents: tuple[LeavesByIndex]
            ) -> tuple[LeavesByIndex, LeavesByIndex]:
                found.update(i for i, x in tangents[0].items() if not isinstance(x, SymbolicZero))
                return primals[0], tangents[0]

            probe.defjvp(note, symbolic_zeros=True)
            some, step = pick(arguments, found), self.partial(arguments, inexact)
            jax.jvp(lambda some: probe(step(some)), (some,), (some,))

        return _grow(trace, arguments, start, inexact)

    def batched(self, arguments: Arguments, start: Iterable[int], vmap: Any) -> set[int]:
        """The arguments that ever differ between lanes; those in `start` have a lane axis."""
        given = set(start)

        def trace(found: set[int], arguments: Arguments) -> None:
            probe = jax.custom_batching.custom_vmap(lambda values: values)

            @probe.def_vmap
            def note(
                _: int, batched: list[dict[int, bool]], values: LeavesByIndex
            ) -> tuple[LeavesByIndex, Any]:
                found.update(index for index, differs in batched[0].items() if differs)
                return values, batched[0]

            lanes = vmap.spread(arguments, found - given)
            vmap(lambda arguments: probe(self.step(arguments)), (vmap.axes(lanes, found),))(lanes)

        return _grow(trace, arguments, given, self.carried)


def _grow(
    trace: Callable[[set[int], Arguments], None],
    arguments: Arguments,
    start: Iterable[int],
    candidates: Sequence[int],
) -> set[int]:
    """Traces until `trace` adds nothing to the set."""
    found, before = set(start), -1
    while len(found) > before and not found.issuperset(candidates):
        before = len(found)
        jax.make_jaxpr(lambda arguments: trace(found, arguments))(list(arguments))
    return found
