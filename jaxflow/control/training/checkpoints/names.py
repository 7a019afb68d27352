"""The names under which a carry's arrays are stored, and nested dicts made of such names."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jaxflow.control._ties import own_paths
from jaxflow.control.training.parts import Parts
from jaxflow.data.core.spec import Spec, path_name

Path = list[str]


def labels_of(parts: Parts) -> list[str]:
    return Spec.of(parts.tree()).labels()


def paths_of(parts: Parts) -> list[Path]:
    return distinct([path_name([key]) for key in path] for path in own_paths(parts.tree()))


def on_disk(paths: Iterable[Path]) -> list[Path]:
    """Orbax joins keys with dots, and may make a file's name of the result."""

    def escaped(key: str) -> str:
        return re.sub(r"[^\w-]", lambda x: "".join(f"%{n:02X}" for n in x[0].encode()), key) or "%"

    return [list(map(escaped, path)) or ["carry"] for path in paths]


def distinct(paths: Iterable[Path]) -> list[Path]:
    """Keys that are no strings can read alike. A number then tells their arrays apart."""
    leaves, branches, result = set[tuple[str, ...]](), set[tuple[str, ...]](), []
    for path in paths:
        own: tuple[str, ...] = ()
        for depth, key in enumerate(path, 1):
            names = itertools.chain([key], (f"{key}_{n}" for n in itertools.count(2)))
            is_leaf = depth == len(path)
            options = map(own.__add__, zip(names))
            own = next(x for x in options if x not in leaves and not (is_leaf and x in branches))
            (leaves if is_leaf else branches).add(own)
        result.append(list(own))
    return result


def nested(paths: Sequence[Path], values: Iterable[Any]) -> Any:
    """A value whose path is empty is the whole."""
    root: dict[str, Any] = {}
    for path, value in zip(paths, values, strict=True):
        *above, last = "", *path
        branch = root
        for key in above:
            branch = branch.setdefault(key, {})
        branch[last] = value
    return root.get("", {})
