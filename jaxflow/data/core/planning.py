"""Plans many consecutive elements at once, and says how many fit in a block."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow._jaxprs import equations_in
from jaxflow._programs.cost import bytes_of
from jaxflow.data.core import wide
from jaxflow.data.core.budget import BLOCK_BYTES, block_length
from jaxflow.data.core.indexed import Operator, Plan, Request
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.wide import u64

_WORDS = jax.ShapeDtypeStruct((2,), jnp.uint32)


def plan_from(
    operator: Operator,
    position: jax.Array,
    count: int | None = None,
    epoch: jax.Array | None = None,
    xp: Any = jnp,
) -> Plan:
    """The plan of the element at `position`, or of `count` from there along a new first axis.

    Past the end the last element stands in, so every plan is safe to assemble.
    """
    with wide.arithmetic():
        index = wide.unpack(position, xp)
        if count is not None:
            index = index + xp.arange(count, dtype=u64)
        return plan_at(operator, index, epoch)


def plan_at(operator: Operator, index: Any, epoch: Any = None) -> Plan:
    """Likewise for uint64 indices, in JAX or NumPy."""
    xp = wide.namespace(index)
    with wide.arithmetic():
        index = xp.minimum(index, u64(operator.size - 1))
        epochs = xp.zeros_like(index)
        return operator.locate(
            Request(index, epochs if epoch is None else epochs + wide.unpack(epoch, xp))
        )


def plan_type(operator: Operator) -> Plan:
    # Given `plan_from` itself, JAX would keep every pipeline that it has seen.
    return jax.eval_shape(lambda *arguments: plan_from(*arguments), operator, _WORDS)


def plan_bytes(operator: Operator) -> int:
    return Spec.of(plan_type(operator)).nbytes


class Cost(NamedTuple):
    """What fetching one element takes."""

    operations: int
    nbytes: int  # the element itself, its plan, or the largest array on the way to it


def cost(operator: Operator) -> Cost:
    plan = plan_type(operator)
    equations = list(
        equations_in(jax.make_jaxpr(lambda x, plan: x.assemble(plan, 0))(operator, plan))
    )
    sizes = [bytes_of(result.aval) for equation in equations for result in equation.outvars]
    return Cost(len(equations), max(operator.meta.spec.nbytes, Spec.of(plan).nbytes, *sizes))


def capacity(operator: Operator, at_most: int) -> int:
    """How many elements fit one block."""
    return block_length(BLOCK_BYTES, cost(operator).nbytes, min(operator.size, at_most))
