"""The feedable iterator: a handle chooses the dataset."""

from collections.abc import Iterable

from jaxflow.data._constructors import listed
from jaxflow.data._dataset import Dataset, reader_of
from jaxflow.data.core.spec import Element, spec_mismatch
from jaxflow.data.handles import encoding
from jaxflow.data.read import storing
from jaxflow.data.read.iterator import Iterator
from jaxflow.errors import HandleError


def resume(handle: str, datasets: Iterable[Dataset], element_spec: Element = None) -> Iterator:
    """Iterates whichever of the datasets the handle belongs to, from the handle's position.

    The iterator's `.dataset` is the one chosen.

    Args:
        handle: What `to_string_handle` returned.
        datasets: The datasets to choose from.
        element_spec: If given, it is checked as TensorFlow does it: as many arrays, with equal
            dtypes and compatible shapes (`None` matches any size), however they are nested.

    Raises:
        HandleError: If the handle fits none of them or several, or `element_spec` does not fit.

    >>> train, val = jf.data.range(6).split([4, 2])
    >>> handle = val.to_string_handle(val.init())
    >>> [int(x) for x in jf.data.resume(handle, [train, val])]
    [4, 5]
    """
    candidates = listed("resume", "datasets", datasets)
    readers = [reader_of("resume", dataset) for dataset in candidates]
    metas = [reader.pipeline.meta for reader in readers]
    contents = encoding.decode(handle, max(reader.stored_bytes() for reader in readers))
    problems = [
        encoding.mismatch(contents, dataset._recipe, meta) or storing.other_data(reader, contents)
        for dataset, reader, meta in zip(candidates, readers, metas, strict=True)
    ]
    fitting = [number for number, problem in enumerate(problems) if problem is None]
    if not fitting:
        reasons = "".join(f"\n  dataset {n}: {problem}" for n, problem in enumerate(problems))
        raise HandleError(f"resume: the handle fits none of the datasets.{reasons}")
    if len(fitting) > 1:
        raise HandleError(
            f"resume: the handle fits datasets {fitting}, which it cannot tell apart. Name "
            'them, as in ds.named("val"), and make the handle from the named dataset.'
        )
    chosen, spec = candidates[fitting[0]], metas[fitting[0]].spec
    if element_spec is not None and (problem := spec_mismatch("resume", element_spec, spec)):
        raise HandleError(problem)
    return chosen.iterate(storing.restored(readers[fitting[0]], contents))
