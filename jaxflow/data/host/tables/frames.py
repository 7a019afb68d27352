"""What a pandas frame needs before DuckDB can read it faithfully."""

import numbers
from typing import Any

_SAMPLE_ROWS = 2000


def with_index(frame: Any, time: str | None) -> Any:
    """A named index is a column like any other, and `time="index"` names one that is not."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    has_column = any(str(name).strip().casefold() == "index" for name in frame.columns)
    if time == "index" and list(frame.index.names) == [None] and not has_column:
        frame = frame.rename_axis(time)
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named) if named else frame


def require_unmixed(frame: Any, set_aside: list[str | None]) -> None:
    """DuckDB takes a column of numbers for text, and so leaves it out, if one entry is a string."""
    spared = {str(name).strip().casefold() for name in set_aside if name is not None}
    for name, column in frame.items():
        if column.dtype != object or str(name).strip().casefold() in spared:
            continue
        present = column.reset_index(drop=True).dropna()
        if not present.head(_SAMPLE_ROWS).map(_is_number).mean() > 0.5:
            continue
        for row, value in present.items():
            if isinstance(value, str):
                raise ValueError(
                    f"column {name!r}, data row {row + 1:,}, is {value!r:.100}, among numbers. "
                    "Convert the column with pandas.to_numeric, or leave it out of columns=."
                )


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number)
