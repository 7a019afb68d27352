"""What the first item of host data says about the rest, and blocks to put them in."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxflow.data.core.arrays import aligned_empty
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.metadata import UNDECODED, Lineage
from jaxflow.data.core.spec import Array, Spec
from jaxflow.data.host.conversion import spec_of


def blank(spec: Spec, *leading: int, filled: int = 0) -> list[Array]:
    """Zeros, but for the first `filled` rows, which are about to be written."""
    make = (
        np.empty if 2 * filled > max(leading[:1], default=0) else np.zeros
    )  # Pages that are never touched are free.
    columns = [aligned_empty((*leading, *shape), dtype, make) for shape, dtype in spec.leaves]
    for column in columns if make is np.empty else ():
        column[filled:] = 0
    return columns


def described(first: Any, lineage: Lineage = Lineage.NONE) -> tuple[Spec, Lineage]:
    """The spec and lineage of host data whose first item is this."""
    spec, lineage = (
        spec_of(first),
        lineage & ~(Lineage.UNDECODED | Lineage.DOCUMENTS) | Lineage.ON_HOST | Lineage.ONE_BY_ONE,
    )
    return (UNDECODED, lineage | Lineage.UNDECODED) if spec is None else (spec, lineage)


def require_an_element(verb: str, size: int) -> None:
    if not size:
        raise ValueError(f"{verb}: there is no first element to take shapes from. Pass some data.")


def rough_bytes(value: Any) -> int:
    """What a value that is about to become arrays holds. It is quick, and counts nothing else."""
    if type(value) is np.ndarray:
        return value.nbytes
    if type(value) is list:
        return len(value) * rough_bytes(value[0]) if value else 0
    if isinstance(value, Mapping | tuple):
        return sum(map(rough_bytes, value.values() if isinstance(value, Mapping) else value))
    return getattr(value, "nbytes", 8) if hasattr(type(value), "__array__") else 8


def in_parts(values: Iterable[Any]) -> Iterator[list[Any]]:
    """Lazy values, in lists that each end once they hold a block's worth."""
    part, nbytes = list[Any](), 0
    for value in values:
        part.append(value)
        if (nbytes := nbytes + rough_bytes(value)) >= BLOCK_BYTES:
            yield part
            part, nbytes = [], 0
    if part:
        yield part
