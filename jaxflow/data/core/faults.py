"""Why a stream stopped, as a number that compiled code can carry, and the error for each."""

import enum

from jaxflow.data.core import ends
from jaxflow.data.core.metadata import ENDLESS_REMEDY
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
    TOO_LONG = 6
    UNREADABLE = 7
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
    Fault.TOO_LONG: (
        "the next document is longer than a row of pack. Make the rows longer, or pass too_long="
        '"split", "truncate" or "drop".'
    ),
    Fault.UNCOUNTABLE: f"it has gone as far as it can count. {ENDLESS_REMEDY}",
}


def error_for(verb: str, fault: int, position: int) -> Exception:
    if fault >= Fault.UNREADABLE:
        return ReadError(
            f"{verb}: the stream failed to read on the host after {position:,} elements. Read it "
            "again from an earlier state, to see why."
        )
    if fault == Fault.OVERRUN:
        return ends.overran(verb, position, noun="stream")
    reason = _REASONS[Fault(fault)]
    return StreamError(f"{verb}: the stream failed after {position:,} elements: {reason}")


def unreadable(message: str, index: int) -> ReadError:
    error = ReadError(message)
    error.index = int(index)
    return error
