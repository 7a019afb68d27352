"""A path, a list of paths or a glob, as local files."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def files(verb: str, paths: Any, folders: bool = False) -> list[Path]:
    """A list keeps its order. A glob's matches are sorted so that part-2 precedes part-10.

    With `folders`, a folder stands for all the files in it, at any depth.
    """
    listed = _listed(paths)
    if not listed or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise TypeError(f"{verb}: got {paths!r:.80}. Pass a path, a list of paths or a glob.")
    for text in map(os.fspath, listed):
        _require_local(verb, text)
    found = []
    for path in (Path(path).expanduser() for path in listed):
        names = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
        if folders and not any(map(os.path.isfile, names)):
            names = [name for folder in names for name in _inside(Path(folder))]
        if not (matches := [Path(x) for x in sorted(names, key=_natural) if os.path.isfile(x)]):
            hint = "" if folders else " For those in a folder, use a glob such as 'folder/*'."
            raise FileNotFoundError(f"{verb}: no local file is at {str(path)!r}.{hint}")
        found += matches
    return found


def _require_local(verb: str, path: str) -> None:
    # pathlib leaves a URL with one slash.
    if re.match(r"[A-Za-z][A-Za-z0-9+]+:(//|/(?!/)|:)", path) and not os.path.exists(path):
        raise FileNotFoundError(
            f"{verb}: {path!r} is a URL, and no local file. Open it with Hugging Face datasets or "
            "fsspec, and pass the result to from_source, from_iterable or from_table. The manual "
            'has recipes, under "Other formats and remote storage".'
        )


def common_folder(paths: Any) -> Path:
    """The deepest folder that holds whatever these paths or globs could match."""
    folders = []
    for path in (Path(path).expanduser().absolute() for path in _listed(paths)):
        folders.append(next(folder for folder in (path, *path.parents) if folder.is_dir()))
    return Path(os.path.commonpath(folders))


def _listed(paths: Any) -> list[Any]:
    return list(paths) if isinstance(paths, list | tuple) else [paths]


def _inside(folder: Path) -> list[str]:
    """Writers keep their own records under names such as _SUCCESS and .part-0.crc."""
    return [
        str(folder / name)
        for name in glob.glob("**", root_dir=folder, recursive=True)
        if not any(part.startswith("_") and "=" not in part for part in Path(name).parts)
    ]


def _natural(name: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]
