"""How many elements to handle at once."""

from typing import Any

import jax

_ON_ACCELERATOR, _MOST_ON_ACCELERATOR = 32, 2**26

BLOCK_BYTES = 16 * 2**20
"""For a block that is held outside a compiled loop."""
COPY_BYTES = 2**31
"""For a second copy of sources, in a layout that is quicker to read."""
EARLY_ELEMENTS = 256
"""After Python has read this many, compiling a quicker way to read is likely to pay."""
IN_PLACE_BYTES = 2**20
"""A state larger than this, such as a shuffle buffer, is worth changing in place inside a loop."""
MAX_BLOCK = 32
"""Python iteration unrolls a block, so that no element is copied out of a stack."""


def is_on_accelerator() -> bool:
    """Whether JAX's default device is one. No order depends on the answer, only speed."""
    return _platform_of(jax.default_device.value or jax.default_backend()) != "cpu"


def _platform_of(device: Any) -> str:
    return device if isinstance(device, str) else device.platform


def for_device(budget: int) -> int:
    """A budget that suits a CPU's cache, made as much larger as the default device needs.

    On an accelerator each block costs a few launches and often a wait, whatever its size.
    """
    return min(budget * _ON_ACCELERATOR, _MOST_ON_ACCELERATOR) if is_on_accelerator() else budget


def block_length(budget: int, each: int, at_most: int) -> int:
    return max(min(budget // max(each, 1), at_most), 1)


def power_of_two_within(count: int) -> int:
    return 1 << (count.bit_length() - 1)
