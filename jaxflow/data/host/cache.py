"""What reading a pipeline leaves behind, for the next reading to go on with."""

import collections
import contextlib
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxflow.data.core.faults import Fault
from jaxflow.errors import ReadError

if TYPE_CHECKING:
    from jaxflow.data.host.feeds import Feeds
    from jaxflow.data.host.sharing import Sharing

KEPT_BYTES = 64 * 2**20
MAX_HELD_BYTES = 4 * 2**30
_OVERHEAD_BYTES = 256  # What Python adds to each entry.
_MAX_ERRORS, _MAX_IDLE_STAGES = 64, 4


class _Entry(NamedTuple):
    value: Any
    nbytes: int
    is_chunk: bool


class Cache:
    """Holds recently decoded records, the passes over streams that are open, and errors.

    The same records may be asked for again: by overlapping windows, by a verb that steps back, for
    a state within a block, and by each device that runs a stream. Those of indexed data are kept
    one by one, and those of a stream in the chunks in which they were read. The oldest of either
    kind make room, so that all together hold at most `KEPT_BYTES`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries = collections.OrderedDict[Hashable, _Entry]()
        self._nbytes = self._holders = 0
        self._failed: list[Hashable] = []
        self._errors: dict[int, ReadError] = {}
        self.latest: dict[Hashable, dict[Hashable, Any]] = {}
        """For each stage, the values of its last block, which are kept whatever their size."""
        self._feeds = weakref.WeakValueDictionary[Hashable, "Feeds"]()
        self._recent_feeds: dict[Hashable, collections.deque[Feeds]] = {}
        self.sharing: dict[Hashable, Sharing] = {}
        self.first_state: Any = None
        """The state from which Python last began a pass."""

    def __reduce__(self) -> Any:
        return Cache, ()

    def recall(self, keys: Iterable[Hashable]) -> dict[Hashable, Any]:
        """Those of the values that it has."""
        with self._lock:
            return {key: self._entries[key].value for key in keys if key in self._entries}

    def keep(self, values: Mapping[Hashable, Any], nbytes: int, is_chunk: bool = False) -> None:
        """Keeps values of `nbytes` each."""
        nbytes += _OVERHEAD_BYTES
        with self._lock:
            for key, value in values.items():
                self._remove(key)
                self._entries[key] = _Entry(value, nbytes, is_chunk)
                if type(value) is ReadError:
                    self._failed.append(key)
            self._nbytes += len(values) * nbytes
            self._make_room()

    def _make_room(self) -> None:
        if self._holders and self._nbytes > MAX_HELD_BYTES:
            self._holders = 0
            self._make_room()
            raise ReadError(
                f"zip: one input has read over {MAX_HELD_BYTES >> 30} GiB of records that the "
                "others still need, and those would differ if they were read again. Call filter, "
                "skip and shuffle after the zip."
            )
        while not self._holders and self._nbytes > KEPT_BYTES:
            self._nbytes -= self._entries.popitem(last=False)[1].nbytes

    @property
    def is_held(self) -> bool:
        return self._holders > 0

    def hold(self) -> None:
        """It drops nothing until `let_go` is called."""
        with self._lock:
            self._holders += 1

    def let_go(self) -> None:
        with self._lock:
            self._holders = max(self._holders - 1, 0)
            self._make_room()

    @contextlib.contextmanager
    def letting_go_on_error(self) -> Iterator[None]:
        """A pull that is broken off never gets as far as its `let_go`."""
        holders = self._holders
        try:
            yield
        except BaseException:
            self._holders = min(holders, self._holders)
            raise

    def take(self, key: Hashable) -> Any:
        """Removes a value and gives it, or gives None."""
        with self._lock:
            return self._remove(key)

    def _remove(self, key: Hashable) -> Any:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._nbytes -= entry.nbytes
        return entry.value

    def drop_failures(self) -> None:
        """What has failed will be tried again."""
        with self._lock:
            if self._failed:
                self.latest = {}
            while self._failed:
                self._remove(self._failed.pop())
        for feeds in self._all_feeds():
            feeds.drop_failures()

    def begin_pass(self) -> None:
        """Records will be read anew. Passes that are under way go on, and keep their chunks."""
        with self._lock:
            for key in [key for key, entry in self._entries.items() if not entry.is_chunk]:
                self._remove(key)
            self.latest = {}
        for feeds in self._all_feeds():
            feeds.begin_pass()

    def feeds_of(
        self, stage: Hashable, last_step: Hashable, make: Callable[[], "Feeds"]
    ) -> "Feeds":
        """They last while a reader holds them, or while they are among a step's most recent."""
        with self._lock:
            if (feeds := self._feeds.get(stage)) is None:
                feeds = self._feeds[stage] = make()
                recent = collections.deque["Feeds"](maxlen=_MAX_IDLE_STAGES)
                self._recent_feeds.setdefault(last_step, recent).append(feeds)
            return feeds

    def _all_feeds(self) -> list["Feeds"]:
        with self._lock:
            return list(self._feeds.values())

    def fault_for(self, error: ReadError) -> int:
        """A number that compiled code can carry, and that every device gets for this error."""
        fault = Fault.UNREADABLE + zlib.crc32(str(error).encode(errors="replace")) % 2**30
        self._errors = dict([*self._errors.items(), (fault, error)][-_MAX_ERRORS:])
        return fault

    def error_for(self, fault: int) -> ReadError | None:
        return self._errors.get(fault)
