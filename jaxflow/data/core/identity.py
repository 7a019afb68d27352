"""Tells whether two arguments were one object, without keeping it alive."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxflow._programs.fingerprint import Pinned
from jaxflow.data.core.pytree import Ignored

_SAMPLE = 64


class Identity(Ignored):
    """Its `value` is equal to another's if they were made of the same objects, or it is shared."""

    def __init__(self, *objects: Any) -> None:
        super().__init__(tuple(map(_token, objects)) or object())

    def __reduce__(self) -> Any:
        return Identity, ()


def _token(value: Any) -> Hashable:
    if not type(value).__weakrefoffset__:
        return object()
    # Python hands out one weak reference for as long as it is held, even once its object is gone.
    reference = Pinned(weakref.ref(value))
    if type(value) is not np.ndarray:
        return reference
    # A buffer that has been filled again is other data.
    return reference, value.flat[:: value.size // _SAMPLE + 1].tobytes()
