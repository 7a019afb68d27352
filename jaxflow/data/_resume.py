"""The feedable iterator: a handle chooses the dataset."""

from collections.abc import Iterable
from typing import Any

import jax

from jaxflow.data import _handles
from jaxflow.data._constructors import listed
from jaxflow.data._dataset import Dataset, operator_of
from jaxflow.data._spec import Element, Spec
from jaxflow.data.indexed.iterator import Iterator
from jaxflow.data.indexed.reading import state_at
from jaxflow.errors import HandleError


def resume(handle: str, datasets: Iterable[Dataset], element_spec: Element = None) -> Iterator:
    """Iterates whichever of the datasets the handle belongs to, from the handle's position.

    The iterator's `.dataset` is the one chosen. `element_spec` is checked as TensorFlow does it:
    as many arrays, with equal dtypes and compatible shapes (`None` matches any size), however
    they are nested.

    >>> train, val = jf.data.range(6).split([4, 2])
    >>> handle = val.to_string_handle(val.init())
    >>> [int(x) for x in jf.data.resume(handle, [train, val])]
    [4, 5]
    """
    candidates = listed("resume", "datasets", datasets)
    outlines = [operator_of("resume", dataset).outline for dataset in candidates]
    contents = _handles.decode(handle)
    problems = [
        _handles.mismatch(contents, dataset._recipe, outline)
        for dataset, outline in zip(candidates, outlines, strict=True)
    ]
    fitting = [number for number, problem in enumerate(problems) if problem is None]
    if not fitting:
        reasons = "".join(f"\n  dataset {n}: {problem}" for n, problem in enumerate(problems))
        raise HandleError(f"resume: the handle fits none of the datasets.{reasons}")
    if len(fitting) > 1:
        raise HandleError(
            f"resume: the handle fits datasets {fitting}, whose pipelines are alike; a handle "
            'cannot see data values. Tell them apart with named, as in ds.named("val"), and make '
            "the handle from the named dataset."
        )
    if element_spec is not None:
        _require_compatible(element_spec, outlines[fitting[0]].spec)
    return candidates[fitting[0]].iterate(state_at(contents.position))


def _require_compatible(element_spec: Element, actual: Spec) -> None:
    wanted = jax.tree.leaves(element_spec)
    if not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in wanted):
        raise TypeError(
            f"resume: element_spec is {element_spec!r}. Pass jax.ShapeDtypeStructs, such as a "
            "dataset's element_spec."
        )
    if len(wanted) != len(actual.leaves) or not all(
        leaf.dtype == dtype and _compatible(leaf.shape, shape)
        for leaf, (shape, dtype) in zip(wanted, actual.leaves, strict=True)
    ):
        raise HandleError(
            f"resume: element_spec is {Spec.of(element_spec)} but the handle's dataset yields "
            f"{actual}. Give the datasets one element spec, for instance by batching them alike."
        )


def _compatible(wanted: tuple[Any, ...], shape: tuple[int, ...]) -> bool:
    return len(wanted) == len(shape) and all(
        size in (None, own) for size, own in zip(wanted, shape, strict=True)
    )
