"""A path, a list of paths or a glob, as local files."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def files(verb: str, paths: Any) -> list[Path]:
    """A list keeps its order. A glob's matches are sorted so that part-2 precedes part-10."""
    listed = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not listed or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise TypeError(f"{verb}: got {paths!r:.80}. Pass a path, a list of paths or a glob.")
    found = []
    for path in (Path(path).expanduser() for path in listed):
        names = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
        if not (matches := [Path(x) for x in sorted(names, key=_natural) if os.path.isfile(x)]):
            raise FileNotFoundError(
                f"{verb}: no local file is at {str(path)!r}. For those in a folder, use a glob "
                "such as 'folder/*'."
            )
        found += matches
    return found


def _natural(name: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]
