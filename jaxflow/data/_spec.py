"""The structure, shapes and dtypes of an element."""

import math
from typing import Any, NamedTuple, Self

import jax

Element = Any
"""Any pytree of arrays."""


class Spec(NamedTuple):
    """A hashable form of a pytree of `jax.ShapeDtypeStruct`s."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]

    @classmethod
    def of(cls, element: Element, skip_axes: int = 0) -> Self:
        leaves, structure = jax.tree.flatten(element)
        return cls(structure, tuple((tuple(x.shape[skip_axes:]), x.dtype) for x in leaves))

    def tree(self, *leading: int) -> Element:
        """`ShapeDtypeStruct`s, with the given axes in front."""
        structs = [jax.ShapeDtypeStruct((*leading, *shape), dtype) for shape, dtype in self.leaves]
        return jax.tree.unflatten(self.structure, structs)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * int(dtype.itemsize) for shape, dtype in self.leaves)

    def require_representable(self) -> None:
        """Raises if JAX would now narrow these arrays, as it does silently."""
        for _, dtype in self.leaves:
            if jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype:
                raise ValueError(
                    f"This dataset has {dtype} values, but x64 is now off and would narrow them. "
                    "Read it with jax_enable_x64 on, as it was when it was built."
                )

    def __str__(self) -> str:
        labels = [_Label(f"{dtype}{list(shape)}") for shape, dtype in self.leaves]
        return repr(jax.tree.unflatten(self.structure, labels))


class _Label(str):
    def __repr__(self) -> str:
        return str(self)


def require_same(verb: str, noun: str, specs: list[Spec]) -> None:
    for number, spec in enumerate(specs):
        if spec != specs[0]:
            raise ValueError(
                f"{verb}: {noun} {number} has elements {spec} but {noun} 0 has {specs[0]}. "
                "Give them one structure, shape and dtype."
            )
