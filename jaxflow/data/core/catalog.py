"""What the host knows of a source's series: their lengths, names and times."""

import dataclasses
import itertools
from collections.abc import Mapping

from jaxflow.data.core.identity import Identity
from jaxflow.data.core.index_tables import Integers
from jaxflow.data.core.spec import Array
from jaxflow.data.core.timeline import Timeline

_serials = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    source: Identity
    lengths: Integers
    """Of each series, which may be 0. Their rows follow one another in the source."""
    names: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    """The group columns, with a row for each series."""
    times: Timeline | None = None
    serial: int = dataclasses.field(default_factory=lambda: next(_serials) % 2**32)

    @property
    def is_plain(self) -> bool:
        """Whether it says nothing that the source's shape does not."""
        return len(self.lengths) == 1 and not self.names and self.times is None
