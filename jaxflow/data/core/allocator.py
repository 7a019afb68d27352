"""Keeps the memory of used blocks for the next ones.

glibc gives freed memory back to the kernel unless it has seen a larger allocation freed, and each
new block then faults its pages in again, which takes longer than filling them. Freeing one large
array, as most programs do sooner or later, raises that limit for good. Elsewhere it does nothing.
"""

import functools

import numpy as np

_LARGEST_COUNTED = 2**25 - 2**16  # glibc ignores an allocation of more than 32 MiB.


@functools.cache
def keep_freed_blocks() -> None:
    np.empty(_LARGEST_COUNTED, np.uint8)  # Its pages are never touched, so it costs no memory.
