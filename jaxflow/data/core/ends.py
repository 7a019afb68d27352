"""The errors for reading past the end."""

from jaxflow.data.core.metadata import ENDLESS_REMEDY
from jaxflow.errors import OutOfRangeError


def overran(verb: str, size: int, endless: bool = False, noun: str = "dataset") -> OutOfRangeError:
    return OutOfRangeError(
        f"{verb}: compiled code read past the end of this {noun} with this state, and got "
        f"poison (NaN or extreme integers) instead of data. {_extent(size, endless)}"
    )


def past_the_end(verb: str, size: int, endless: bool = False) -> OutOfRangeError:
    return OutOfRangeError(f"{verb}: no element is left. {_extent(size, endless)}")


def _extent(size: int, endless: bool) -> str:
    if endless:
        return f"This endless dataset can count {size:,} elements. {ENDLESS_REMEDY}"
    return f"It has {size:,} elements: stop when done(state), or use repeat()."
