"""Digests of an iterable's items at sampled positions, to tell whether it replays them."""

import collections
import enum
import itertools
from typing import NamedTuple

from jaxflow.data.core import sampling
from jaxflow.data.core.sampling import Digests

VARIES = "varies"
VIEWS_REMEDY = (
    "Take all views in one host_map that returns a tuple. Or make each view with one host_map, zip "
    "them, and call other verbs only after that."
)


def sampled_position(number: int) -> int:
    """The first eight, and then four in each doubling. Handles depend on this."""
    return number if number < 8 else (4 + number % 4) << (number // 4 - 1)


class OtherItems(Exception):
    """A pass that had to repeat an earlier one met another item at that position."""

    def __init__(self, position: int, is_replay: bool) -> None:
        self.position, self.is_replay = position, is_replay


class Role(enum.Enum):
    """What it means if a pass has other items than the one before."""

    NEW_DATA = enum.auto()  # They take the place of the old.
    FIRST = enum.auto()  # Likewise, since the dataset has been started again, but not in a replay.
    LATER = enum.auto()  # The iterable differs from pass to pass.


class Use(enum.Flag):
    """How much of an iterable a pipeline takes. Parts are apart only if all starts are alike."""

    WHOLE = 0
    START = enum.auto()  # by `take`, which is a part once another pipeline reads the rest
    PART = enum.auto()  # by `skip` or `shard` of one pass
    PART_OF_PASSES = enum.auto()  # ... or after `repeat`, whose later passes may differ
    VIEW = enum.auto()  # by an input of a zip that may not share its pass with the others


class Sample(NamedTuple):
    digests: Digests
    contents: str
    """A digest of what those leave out, such as pixels. No handle stores it."""


class Seen(NamedTuple):
    """The first items of an iterable."""

    count: int  # type: ignore[assignment]
    digests: Digests


class Trail:
    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._next_role = Role.NEW_DATA
        self._varies = self._is_divided = False
        self._viewed_epochs = collections.deque[int](maxlen=256)
        """Those of the last passes that views have opened since the dataset was started."""
        self.reach = 0
        """How many items have been seen."""

    def expect_changes(self) -> None:
        self._next_role, self._varies = Role.NEW_DATA, False

    def begin_pass(self) -> None:
        """The dataset is read from its start again."""
        self._viewed_epochs.clear()
        if self._next_role is Role.LATER:
            self._next_role = Role.FIRST

    def role(self) -> Role:
        """That of a pass which opens now."""
        role, self._next_role = self._next_role, Role.LATER
        return role

    def is_part(self, use: Use, role: Role, epoch: int) -> bool:
        """Whether a pass that opens now must have the items of those before it."""
        self._is_divided |= bool(use & (Use.PART | Use.PART_OF_PASSES))
        if Use.VIEW in use:
            if epoch in self._viewed_epochs:
                return True
            self._viewed_epochs.append(epoch)
        if Use.PART in use:
            return True
        return bool(use & ~Use.VIEW) and self._is_divided and role is not Role.LATER

    def note(self, number: int, sample: Sample, role: Role, is_part: bool, is_replay: bool) -> None:
        """An iterable may differ in each pass, so long as each is used whole, from its start."""
        known = self._samples
        earlier = known[number] if number < len(known) else sample
        differs = earlier.digests != sample.digests
        if role is not Role.NEW_DATA and differs and is_replay:
            raise OtherItems(sampled_position(number), is_replay=True)
        if role is not Role.NEW_DATA and is_part and earlier != sample:
            raise OtherItems(sampled_position(number), is_replay=False)
        if differs:
            self._varies = role is Role.LATER
            if not self._varies:
                del known[number:]
                self.reach = sampled_position(number)
        if number == len(known):
            known.append(sample)
        elif number < len(known) and role is not Role.LATER:
            known[number] = sample

    def seen(self, count: int) -> Seen:
        """As many of the first `count` items as it has seen.

        If its passes have differed there is no telling which a position is in, so none matches.
        """
        count = min(count, self.reach)
        if self._varies:
            return Seen(count, Digests(VARIES, VARIES))
        positions = map(sampled_position, itertools.count())
        samples = sum(1 for _ in itertools.takewhile(lambda position: position < count, positions))
        known = [sample.digests for sample in self._samples[:samples]]
        plain = sampling.digest(each.plain.encode() for each in known)
        return Seen(count, Digests(plain, sampling.digest(x.detailed.encode() for x in known)))
