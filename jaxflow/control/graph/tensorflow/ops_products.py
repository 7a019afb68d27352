"""Matrix products."""

from typing import Any

import jax.numpy as jnp

from jaxflow.control.graph.tensorflow.table import op


@op("MatMul", idle=["grad_a", "grad_b"])
def _matmul(a: Any, b: Any, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    if (a.ndim, b.ndim) != (2, 2):
        raise ValueError(f"MatMul takes matrices, but got shapes {a.shape} and {b.shape}.")
    return jnp.matmul(a.T if transpose_a else a, b.T if transpose_b else b)


@op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", idle=["grad_x", "grad_y"])
def _batch_matmul(
    x: Any, y: Any, *, adj_x: bool = False, adj_y: bool = False, Tout: Any = None
) -> Any:
    x, y = (jnp.asarray(z, Tout) for z in (x, y))
    return jnp.matmul(x.mT.conj() if adj_x else x, y.mT.conj() if adj_y else y)


@op("Einsum")
def _einsum(*operands: Any, equation: str) -> Any:
    return jnp.einsum(equation, *operands)
