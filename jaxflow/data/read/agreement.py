"""Checks that processes which each run one stream get the same from it."""

import collections
import zlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxflow._elementwise import without_key_type
from jaxflow.data.core import wide
from jaxflow.errors import StreamError


def spans_all_processes(sharding: Any) -> bool:
    if sharding is None or sharding.is_fully_addressable:
        return False
    return len({device.process_index for device in sharding.device_set}) == jax.process_count()


def require_agreement(verb: str, position: int, found: Any) -> None:
    """Every process calls this, with what it found from `position` on."""
    checksum = 0
    for leaf in jax.tree.leaves(found):
        checksum = zlib.crc32(np.asarray(without_key_type(leaf)).tobytes(), checksum)
    words = np.array([*wide.words_of(position), checksum], np.uint32)
    everyone = multihost_utils.process_allgather(words)
    checksums = collections.defaultdict(set)
    for *place, each in everyone.tolist():  # A MultiDeviceIterator's shards may be out of step.
        checksums[tuple(place)].add(each)
    if any(len(distinct) > 1 for distinct in checksums.values()):
        raise StreamError(
            f"{verb}: each process runs this stream and keeps its own part, but after {position:,} "
            "elements they disagree, so rows would be lost and repeated. Give all the same data in "
            "the same order, draw random numbers only from a key, and check each one's log for a "
            "read that failed."
        )
