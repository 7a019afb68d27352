"""Why a stream stopped, as a number that compiled code can carry, and the error for each."""

import collections
import enum
import itertools
from typing import Any

import jax

from jaxflow._tracing import AnyFunction
from jaxflow.data.core import ends, wide
from jaxflow.data.core.outline import ENDLESS_REMEDY
from jaxflow.errors import ReadError, StreamError

SEARCH_ELEMENTS = 2**24
SEARCH_BYTES = 2**30
SEARCH_READS = 2**27


class Fault(enum.IntEnum):
    NONE = 0
    OVERRUN = 1
    NOTHING_FOUND = 2
    UNEQUAL_LENGTHS = 3
    EMPTY_MIX = 4
    UNCOUNTABLE = 5
    UNREADABLE = 6
    """Any number from here on also says which error on the host it was."""


_REASONS = {
    Fault.NOTHING_FOUND: (
        f"a filter, unbatch or pack of endless data found nothing in {SEARCH_ELEMENTS:,} elements "
        f"in a row, or in {SEARCH_BYTES:,} bytes of them. Check the predicate or the masks; a "
        "finite search has no limit, so do it before repeat."
    ),
    Fault.UNEQUAL_LENGTHS: (
        "one input of zip ended before another, so some elements would be lost. Zip first and then "
        "filter, or call take on the longer input."
    ),
    Fault.EMPTY_MIX: "an input of mix turned out to be empty. Check its filter, or leave it out.",
    Fault.UNCOUNTABLE: f"it has gone as far as it can count. {ENDLESS_REMEDY}",
}

# Each has a number of its own, so an old state never raises the error of another stream.
_recent_errors: collections.deque[tuple[int, Exception]] = collections.deque(maxlen=64)
_error_numbers = itertools.count()


def remembered(error: Exception) -> int:
    """A fault that stands for an error from a callback, which compiled code cannot carry."""
    fault = Fault.UNREADABLE + next(_error_numbers) % 2**30
    _recent_errors.append((fault, error))
    return fault


def call_back(function: AnyFunction, shapes: Any, *arguments: Any) -> Any:
    """Runs on the host a function that returns a block, how much of it is good, and a fault."""
    scalar = jax.ShapeDtypeStruct((), "int32")
    results = shapes, scalar, scalar
    return jax.pure_callback(function, results, *arguments, vmap_method="sequential")


def raise_for(verb: str, fault: Any, position: Any) -> None:
    if code := int(jax.device_get(fault)):
        count = wide.int_of(position)
        if code >= Fault.UNREADABLE:
            raise dict(_recent_errors.copy()).get(code) or ReadError(
                f"{verb}: the stream failed to read on the host after {count:,} elements. Read it "
                "again from an earlier state, to see why."
            )
        if code == Fault.OVERRUN:
            raise ends.overran(verb, count, noun="stream")
        raise StreamError(
            f"{verb}: the stream failed after {count:,} elements: {_REASONS[Fault(code)]}"
        )
