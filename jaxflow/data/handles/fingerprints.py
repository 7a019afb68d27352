"""How a source says what a handle stores of its rows, and whether it still has those rows."""

import abc
from typing import Any, NamedTuple

from jaxflow.data.core.indexed import Source
from jaxflow.data.core.metadata import Node
from jaxflow.data.core.sampling import Digests

_REREADS = 4


class Fingerprint(NamedTuple):
    """A source's entries in the fields `data` and `details` of a handle."""

    entry: Any = None
    detail: str | None = None

    @classmethod
    def of(cls, digests: Digests, entry: Any) -> "Fingerprint":
        return cls(entry, None if digests.detailed == digests.plain else digests.detailed)


def matches(now: Digests, plain: str, detail: str | None) -> bool:
    return now.plain == plain and detail in (None, now.detailed)


class HoldsRows(Node, abc.ABC):
    """A source that has an entry in a handle."""

    @abc.abstractmethod
    def stored_fingerprint(self, count: int | None) -> Fingerprint:
        """For a state that rests on `count` of its elements, or for None at the very start."""

    @abc.abstractmethod
    def difference(self, stored: Fingerprint) -> str | None:
        """If its rows are not those that a handle has seen, the rest of a sentence about it."""

    @abc.abstractmethod
    def accept_changes(self) -> None:
        """Its rows may have changed on purpose, and later handles must see them as they are."""


class SampledSource(HoldsRows, Source):
    """An indexed one, whose fingerprint is a digest of some of its rows."""

    def digests(self, reread: bool = False) -> Digests | None:
        """None if its rows cannot be read now."""
        digest = self.fingerprint()
        return Digests(digest, digest) if digest else None

    def stored_fingerprint(self, count: int | None) -> Fingerprint:
        digests = self.digests()
        return Fingerprint() if digests is None else Fingerprint.of(digests, digests.plain)

    def difference(self, stored: Fingerprint) -> str | None:
        now = self.digests(reread=True)
        if now is None or matches(now, *stored):
            return None
        # A source that augments at random gives other values at each read, and cannot be checked.
        again = (self.digests(reread=True) for _ in range(_REREADS))
        if now.plain != stored.entry:  # Its details may be random while the rest is not.
            is_steady = all(each is not None and each.plain == now.plain for each in again)
        else:
            is_steady = all(each == now for each in again)
        return "has the same shape as before, but other values." if is_steady else None

    def accept_changes(self) -> None:
        self.digests(reread=True)
