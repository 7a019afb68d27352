"""A while loop for a GPU, where the host waits at every turn of a loop of unknown length.

So the turns are taken in groups, by an inner loop of constant length, and the results of those that
come after the end are discarded. The step is compiled once, whichever turn is the last.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jaxflow._jaxprs import ClosedJaxpr, equations_in, unwrapped
from jaxflow._programs import cost

Carry = TypeVar("Carry")

_MAX_TURNS = 32
_GROUP_SECONDS = 1e-3  # A wait is about a hundredth of this, and no more work is ever discarded.
_MAX_COPIED_BYTES = 2**22  # Keeping the old values of a larger array costs more than a wait.
_OF_UNKNOWN_COST = {
    *("while", "pure_callback", "ffi_call", "pallas_call", "custom_partitioning"),
    *("cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"),
}


def while_in_groups(
    goes_on: Callable[[Carry], Any], step: Callable[[Carry], Carry], first: Carry, most: int
) -> Carry:
    """`lax.while_loop`, for a loop that takes `most` turns at the most."""
    closed = jax.make_jaxpr(step)(first)
    turns = _turns_in_a_group(closed, most)
    structure = jax.tree.structure(first)

    def plain_step(carry: Carry) -> Carry:
        return jax.tree.unflatten(structure, _evaluated(closed, closed.outvars, carry))

    def discarding_step(carry: Carry, _: None) -> tuple[Carry, None]:
        return jax.tree.unflatten(structure, _stepped_if(goes_on(carry), closed, carry)), None

    def group(carry: Carry) -> Carry:
        return jax.lax.scan(discarding_step, carry, length=turns)[0]

    return jax.lax.while_loop(goes_on, group if turns > 1 else plain_step, first)


def _turns_in_a_group(closed: ClosedJaxpr, most: int) -> int:
    slice_writes = list(_writes_into_carry(closed).values())
    rest = unwrapped(closed).replace(eqns=[x for x in closed.eqns if x not in slice_writes])
    large = {_type(x) for x in closed.out_avals if cost.bytes_of(x) > _MAX_COPIED_BYTES}
    for equation in equations_in(rest):
        name = equation.primitive.name
        # A turn after the end must do nothing that shows, and must not take long.
        if equation.effects or name in _OF_UNKNOWN_COST:
            return 1
        is_in_place = name.startswith(("scatter", "dynamic_update_slice"))
        if is_in_place and _type(equation.outvars[0].aval) in large:
            return 1
    affordable = int(_GROUP_SECONDS / max(cost.seconds_on(cost.GPU, rest), 1e-9))
    longest = max(min(affordable, _MAX_TURNS, most), 1)
    # Groups of even length, so that a loop of `most` turns discards few.
    return math.ceil(most / math.ceil(most / longest))


def _type(aval: Any) -> tuple[tuple[int, ...], Any]:
    return aval.shape, aval.dtype


def _writes_into_carry(closed: ClosedJaxpr) -> dict[int, JaxprEqn]:
    """The leaves of the carry that the step changes only by writing one slice, such as a row."""
    slice_writes = {
        equation.outvars[0]: equation
        for equation in closed.eqns
        if equation.primitive is jax.lax.dynamic_update_slice_p
    }
    found = {}
    for number, (old, new) in enumerate(zip(_carry_of(closed), closed.outvars, strict=True)):
        write = None if isinstance(new, Literal) else slice_writes.get(new)
        if write is not None and write.invars[0] is old:
            found[number] = write
    return found


def _stepped_if(is_due: jax.Array, closed: ClosedJaxpr, carry: Any) -> list[jax.Array]:
    """Where a slice is written, it chooses between slices, and so never copies a whole buffer."""
    writes = _writes_into_carry(closed)
    wanted = [
        writes[number].invars[1:] if number in writes else [new]
        for number, new in enumerate(closed.outvars)
    ]
    values = iter(_evaluated(closed, [atom for atoms in wanted for atom in atoms], carry))
    results = []
    for number, old in enumerate(jax.tree.leaves(carry)):
        new, *start = (next(values) for _ in wanted[number])
        if number in writes:
            kept = jax.lax.dynamic_slice(old, start, new.shape, allow_negative_indices=False)
            part = jnp.where(is_due, new, kept)
            results.append(
                jax.lax.dynamic_update_slice(old, part, start, allow_negative_indices=False)
            )
        else:
            results.append(old if new is old else jnp.where(is_due, new, old))
    return results


def _carry_of(closed: ClosedJaxpr) -> list[Any]:
    return closed.invars[len(closed.invars) - len(closed.outvars) :]


def _evaluated(closed: ClosedJaxpr, wanted: list[Any], carry: Any) -> list[jax.Array]:
    """The values that those variables of the step take."""
    info = unwrapped(closed).debug_info._replace(result_paths=None)
    jaxpr = unwrapped(closed).replace(outvars=wanted, debug_info=info)
    return jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(carry))
