"""What a stream holds, as the text that a handle stores. docs/formats.md defines it."""

import base64
import binascii
import math
from typing import Any

import jax
import numpy as np

from jaxflow._elementwise import is_key, without_key_type
from jaxflow.errors import HandleError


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
