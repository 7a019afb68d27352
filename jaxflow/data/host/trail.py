"""Digests of an iterable's items at sampled positions, to tell whether it replays them."""

import enum
import itertools
from typing import Any

from jaxflow.data.core import sampling


def sampled_position(number: int) -> int:
    """The first eight, and then four in each doubling. Handles depend on this."""
    return number if number < 8 else (4 + number % 4) << (number // 4 - 1)


class OtherItems(Exception):
    """A replay met another item at the position that this holds."""


class Role(enum.Enum):
    """What it means if a pass has other items than the one before."""

    NEW_DATA = enum.auto()  # They take the place of the old.
    FIRST = enum.auto()  # Likewise, since the dataset has been started again, but not in a replay.
    LATER = enum.auto()  # The iterable differs from pass to pass.


class Trail:
    def __init__(self) -> None:
        self._digests: list[str] = []
        self._reading: int | None = None
        self._varies = False
        self.reach = 0
        """How many items have been seen."""

    def expect_changes(self) -> None:
        self._reading, self._varies = None, False

    def role(self, reading: int) -> Role:
        """That of a pass which opens now. `reading` counts the starts of the dataset."""
        before, self._reading = self._reading, reading
        return Role.NEW_DATA if before is None else Role.LATER if before == reading else Role.FIRST

    def note(self, number: int, item: Any, role: Role, is_replay: bool) -> None:
        """An iterable may differ in each pass, so long as none is entered half way."""
        digest, known = sampling.digest_of_items([item]), self._digests
        if number < len(known) and known[number] != digest:
            if is_replay and role is not Role.NEW_DATA:
                raise OtherItems(sampled_position(number))
            self._varies = role is Role.LATER
            if not self._varies:
                del known[number:]
                self.reach = sampled_position(number)
        if number == len(known):
            known.append(digest)

    def fingerprint(self, count: int) -> list[Any]:
        """How many of the first `count` items it has seen, and their digest.

        If its passes have differed there is no telling which a position is in, so none matches.
        """
        count = min(count, self.reach)
        sampled = itertools.takewhile(count.__gt__, map(sampled_position, itertools.count()))
        pairs = zip(sampled, self._digests, strict=False)
        return [count, "varies" if self._varies else sampling.digest(x.encode() for _, x in pairs)]
