"""What a stream holds, as the text that a handle stores. docs/formats.md defines it."""

import base64
import binascii
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.errors import HandleError


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _raw(held: Any) -> list[Any]:
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(held)]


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
        leaves.append(jax.random.wrap_key_data(array, dtype=leaf.dtype) if _is_key(leaf) else array)
        start += size
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
