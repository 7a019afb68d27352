"""What a stream holds, as the text that a handle stores. docs/formats.md defines it."""

import abc
import base64
import binascii
import math
from typing import Any, ClassVar

import jax
import numpy as np

from jaxflow._elementwise import is_key, without_key_type
from jaxflow.data.core.metadata import Node
from jaxflow.errors import HandleError


class Codec(abc.ABC):
    """Stores some parts of a state in fields of their own, rather than as their arrays."""

    @abc.abstractmethod
    def without(self, held: Any) -> Any:
        """A state, or its types, with None for those parts."""

    @abc.abstractmethod
    def fields(self, held: Any) -> dict[str, Any]: ...

    @abc.abstractmethod
    def put_back(self, pipeline: Node, held: Any, like: Any, fields: dict[str, Any]) -> Any:
        """`held`, which is without those parts, with the ones that `like` has."""


class HasCodec:
    """A stream whose state may have such parts."""

    codec: ClassVar[Codec]


def _raw(held: Any) -> list[Any]:
    return [without_key_type(x) for x in jax.tree.leaves(held)]


def encode(held: Any) -> str:
    data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.device_get(_raw(held)))
    return base64.b64encode(data).decode()


def decode(text: Any, like: Any) -> Any:
    """A tree with the structure and types of `like`, which holds `ShapeDtypeStruct`s."""
    types = jax.eval_shape(_raw, like)
    sizes = [math.prod(x.shape) * x.dtype.itemsize for x in types]
    try:
        data = base64.b64decode(text, validate=True)
    except (TypeError, ValueError, binascii.Error):
        data = b""
    if len(data) != sum(sizes):
        raise HandleError(
            f"The handle holds {len(data):,} bytes of state, but this stream has {sum(sizes):,}. "
            "Build the pipeline as it was when the handle was made, or start from init()."
        )
    leaves, start = [], 0
    for leaf, raw, size in zip(jax.tree.leaves(like), types, sizes, strict=True):
        array: Any = np.frombuffer(data[start : start + size], raw.dtype).reshape(raw.shape)
        leaves.append(jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_key(leaf) else array)
        start += size
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
