"""How long a jaxpr takes, to within a few times. It chooses between ways that give one result."""

import math
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxflow._jaxprs import equations_in


class Speed(NamedTuple):
    """Of a kind of device, in each second."""

    operations: float
    nbytes: float
    multiplications: float


CPU = Speed(operations=5e7, nbytes=2e10, multiplications=3e10)
GPU = Speed(operations=2e6, nbytes=3e12, multiplications=1e14)
"""An H100's stated figures, with several operations fused into each launch."""


def seconds_on(speed: Speed, jaxpr: Any) -> float:
    """It counts every branch, and one turn of a loop whose length is unknown."""
    total = 0.0
    for equation in jaxpr.eqns:
        if inner := list(jaxprs_in_params(equation.params)):
            turns = equation.params["length"] if equation.primitive.name == "scan" else 1
            total += turns * sum(seconds_on(speed, each) for each in inner)
        else:
            total += 1 / speed.operations
            total += sum(bytes_of(result.aval) for result in equation.outvars) / speed.nbytes
            total += _multiplications(equation) / speed.multiplications
    return total


def passes_over_data(jaxpr: Any, constants: int) -> float:
    """Its work, as a multiple of that of copying its results and all arguments but `constants`."""
    arguments = [*jaxpr.in_avals[constants:], *jaxpr.out_avals]
    copying = max(sum(map(bytes_of, arguments)), 8) / CPU.nbytes
    return seconds_on(CPU._replace(operations=math.inf), jaxpr) / copying


def has_matrix_products(jaxpr: Any) -> bool:
    """Convolutions count too."""
    return any(map(_multiplications, equations_in(jaxpr)))


def bytes_of(aval: Any) -> int:
    return math.prod(aval.shape) * int(aval.dtype.itemsize) if hasattr(aval, "dtype") else 0


def _multiplications(equation: JaxprEqn) -> int:
    operands: Any = equation.invars
    results: Any = equation.outvars
    if equation.primitive.name == "dot_general":
        (summed_axes, _), _ = equation.params["dimension_numbers"]
        terms = math.prod(operands[0].aval.shape[axis] for axis in summed_axes)
    elif equation.primitive.name in ("conv_general_dilated", "conv_in_loop"):
        _, *summed_axes = equation.params["dimension_numbers"].rhs_spec
        terms = math.prod(operands[1].aval.shape[axis] for axis in summed_axes)
    else:
        return 0
    return terms * math.prod(results[0].aval.shape)
