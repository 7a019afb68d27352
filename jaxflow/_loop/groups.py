"""A while loop for a GPU, where the host waits at every turn of a loop of unknown length.

So the turns are taken in groups, by an inner loop of constant length, and the results of those that
come after the end are discarded. The step is compiled once, whichever turn is the last.
"""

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
    results = {(x.shape, x.dtype) for x in closed.out_avals if cost.bytes_of(x) > _MAX_COPIED_BYTES}
    writes = _writes_into_carry(closed).values()
    for equation in equations_in(closed):
        name = equation.primitive.name
        # A turn after the end must do nothing that shows, and must end.
        if equation.effects or name in ("while", "pure_callback", "custom_call", "ffi_call"):
            return 1
        is_in_place = name.startswith(("scatter", "dynamic_update_slice"))
        if is_in_place and not any(equation is write for write in writes):
            updated: Any = equation.outvars[0].aval
            if (updated.shape, updated.dtype) in results:
                return 1
    others = unwrapped(closed).replace(eqns=[x for x in closed.eqns if x not in writes])
    affordable = int(_GROUP_SECONDS / max(cost.seconds_on(cost.GPU, others), 1e-9))
    longest = max(min(affordable, _MAX_TURNS, most), 1)
    groups = -(-most // longest)
    return -(-most // groups)  # Even groups, so that a loop of `most` turns discards few.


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
            part = jnp.where(is_due, new, jax.lax.dynamic_slice(old, start, new.shape))
            results.append(jax.lax.dynamic_update_slice(old, part, start))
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
