"""The structure, shapes and dtypes of an element."""

import enum
import math
import numbers
from typing import Any, NamedTuple, Self

import jax
import numpy as np

Element = Any
"""Any pytree of arrays."""
Array = np.ndarray[Any, Any]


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

    def labels(self) -> list[str]:
        """`path:dtype[shape]` for each array. Stored in handles, so it holds no repr."""
        return [
            f"{path_name(path)}:{leaf.dtype}[{','.join(map(str, leaf.shape))}]".removeprefix(":")
            for path, leaf in jax.tree.leaves_with_path(self.tree())
        ]

    def __str__(self) -> str:
        labels = [_Label(f"{dtype}{list(shape)}") for shape, dtype in self.leaves]
        return repr(jax.tree.unflatten(self.structure, labels))


def path_name(path: Any) -> str:
    """A leaf's place in a pytree, such as `layers.0.weight`, the same in every process."""
    return ".".join(map(_key_name, path))


def _key_name(entry: Any) -> str:
    key = getattr(entry, "key", getattr(entry, "name", getattr(entry, "idx", None)))
    if isinstance(key, enum.Enum):
        return key.name
    return str(key) if isinstance(key, str | numbers.Integral) else "?"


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


def fits(actual: tuple[int, ...], shape: tuple[int | None, ...] | None) -> bool:
    """Whether an array's shape is one that `shape` allows. `None` allows any shape, or any size."""
    if shape is None:
        return True
    sizes = zip(shape, actual, strict=False)
    return len(actual) == len(shape) and all(size in (None, own) for size, own in sizes)


def spec_mismatch(verb: str, element_spec: Element, actual: Spec) -> str | None:
    """TensorFlow's check of output types and shapes: nesting aside, and `None` for any size."""
    wanted = jax.tree.leaves(element_spec)
    if not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in wanted):
        raise TypeError(
            f"{verb}: element_spec is {element_spec!r}. Pass jax.ShapeDtypeStructs, such as a "
            "dataset's element_spec."
        )
    if len(wanted) == len(actual.leaves) and all(
        leaf.dtype == dtype and fits(shape, tuple(leaf.shape))
        for leaf, (shape, dtype) in zip(wanted, actual.leaves, strict=True)
    ):
        return None
    return (
        f"{verb}: element_spec is {Spec.of(element_spec)} but the dataset yields {actual}. "
        "Correct the spec, or batch and map the dataset to fit it."
    )
