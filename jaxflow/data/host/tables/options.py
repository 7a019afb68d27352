"""The options of `from_csv`, `from_parquet` and `from_table`, once they are checked."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none"]


@dataclasses.dataclass(frozen=True)
class Options:
    columns: Sequence[str] | None = None
    time: str | None = None
    group: Sequence[str] | None = None
    """None if the user has not said whether the table is one series."""
    max_gap: Any = None
    categorical: Mapping[str, Sequence[Any] | None] = dataclasses.field(default_factory=dict)
    """The vocabulary of each, if the user gave one."""
    date_format: str | None = None
    freq: Any = None
    calendar: Sequence[str] = ()
    missing: Sequence[str] = ()
    decimal: str = "."
    thousands: str = ""
    skip_rows: Sequence[int] | None = None
    skip_empty: bool = False
    """Whether rows of empty cells are blank lines, even where they could be missing values."""
    header: int | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"

    @property
    def labels(self) -> list[str]:
        """The columns whose values are names rather than amounts."""
        return list(dict.fromkeys([*self.categorical, *(self.group or ())]))

    @property
    def set_aside(self) -> list[str]:
        """The columns that are numbers in an element only if `columns` names them."""
        return self.labels if self.time is None else [self.time, *self.labels]

    @property
    def missing_marks(self) -> list[str]:
        """How a CSV file may spell a missing number, in lower case."""
        return [*_MISSING, *(text.strip().lower() for text in self.missing)]
