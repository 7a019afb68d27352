"""Datasets whose rows stay on the host until they are needed."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxflow.data._dataset import Dataset, assembled
from jaxflow.data.core.arguments import whole_number
from jaxflow.data.core.arrays import is_numeric
from jaxflow.data.core.identity import Identity
from jaxflow.data.core.metadata import Lineage, Metadata
from jaxflow.data.core.spec import Spec, require_same
from jaxflow.data.handles.recipe import source_stage, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.host import arrow, conversion, elements, iterable, objects
from jaxflow.data.host.files import MAX_FILES, File, Files
from jaxflow.data.host.loading import HostSource
from jaxflow.data.host.paths import files
from jaxflow.data.host.steps import Records, Step
from jaxflow.errors import ReadError


def from_npy(paths: Any) -> Dataset:
    """The rows of `.npy` files, memory-mapped and joined as one series.

    The elements and handles are those of `from_arrays` on the same rows.

    Args:
        paths: A path, a list or a glob. For raw files, such as tokens, pass an `np.memmap` or a
            list of them.

    Raises:
        FileNotFoundError: If a path matches no local file.
        ValueError: If a file is cut short or holds no numbers, or the files' rows differ in type.

    >>> import tempfile
    >>> with tempfile.NamedTemporaryFile() as file:
    ...     np.arange(6, dtype=np.uint16).tofile(file)
    ...     tokens = np.memmap(file.name, np.uint16, mode="r")
    ...     jf.data.from_npy(tokens).sliding_window(3)[2].tolist()
    [2, 3, 4]
    """
    listed = paths if isinstance(paths, list | tuple) and paths else [paths]
    each = ([x] if isinstance(x, np.ndarray) else files("from_npy", x) for x in listed)
    if len(found := [source for sources in each for source in sources]) > MAX_FILES:
        raise ValueError(
            f"from_npy: got {len(found):,} files, and the limit is {MAX_FILES:,}. Join them into "
            "fewer, or make each an element with from_source(paths).host_map(np.load)."
        )
    opened = list(map(File.of, found))
    for file in opened:
        if not file.rows.ndim or not is_numeric(file.rows.dtype):
            raise ValueError(
                f"from_npy: {file.name} holds {file.rows.dtype}{list(file.rows.shape)}. Save "
                "numbers or booleans, with rows along axis 0."
            )
    specs = [
        _row_spec(file.rows.shape[1:], conversion.device_dtype(file.rows.dtype)) for file in opened
    ]
    require_same("from_npy", "file", specs)
    size = sum(len(file.rows) for file in opened)
    meta = Metadata(size, specs[0], lineage=Lineage.ON_HOST)
    return _source("from_npy", meta, Files(opened))


@functools.lru_cache(8)  # Thousands of files have the same.
def _row_spec(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Spec:
    return Spec.of(jax.ShapeDtypeStruct(shape, dtype))


def from_source(source: Any, *, threads: int = 1) -> Dataset:
    """Anything with `__len__` and `__getitem__`, such as a Hugging Face or PyTorch dataset.

    Its first element is read now, for the shapes. If elements are not numbers of one shape, call
    `host_map` before any verb that computes on them.

    Args:
        source: What to read.
        threads: How many may read it at once. Use more for a source that waits on storage, if it
            is safe to share.

    Raises:
        TypeError: If it is not indexed by row number.
        ValueError: If it is empty.
        ReadError: If its first element cannot be read.

    >>> ds = jf.data.from_source(["a", "bb", "ccc"]).skip(1).host_map(len)
    >>> [int(x) for x in ds]
    [2, 3]
    """
    threads = whole_number("from_source", "threads", threads, minimum=1)
    if isinstance(source, np.ndarray) and is_numeric(source.dtype):
        return from_npy(source)
    has_length = hasattr(source, "__len__") or hasattr(source, "chunks")  # Zarr has only a shape.
    has_access = has_length and hasattr(source, "__getitem__")
    if (
        not has_access
        or isinstance(source, str | bytes | Mapping | Dataset)
        or hasattr(source, "iloc")
    ):
        raise TypeError(
            f"from_source: got {type(source).__name__}. Pass something indexed by row number; for "
            "a dict of splits, one split. See also from_iterable, from_table and from_npy."
        )
    size = len(source) if hasattr(source, "__len__") else source.shape[0]
    elements.require_an_element("from_source", size)
    step = arrow.step_for(source, threads) or objects.step_for(source, threads)
    if type(first := step.evaluate(Records([0], [0]))[0]) is ReadError:
        raise first
    spec, lineage = elements.described(first)
    return _source("from_source", Metadata(size, spec, lineage=lineage), step, source)


def from_iterable(make_iterator: Callable[[], Iterable[Any]] | Iterable[Any]) -> Dataset:
    """A stream of what a generator function, a tf.data pipeline or another iterable yields.

    It resumes by starting again and passing over what was consumed, so each start must yield the
    same elements.

    Args:
        make_iterator: A function that returns a new iterator, or an iterable that starts anew each
            time.

    Raises:
        TypeError: If it is an iterator, which cannot be started again.
        ValueError: If it yields nothing.

    >>> ds = jf.data.from_iterable(lambda: (n * n for n in range(5)))
    >>> [batch.tolist() for batch in ds.batch(2, drop_remainder=True)]
    [[0, 1], [4, 9]]
    """
    make: Any = getattr(make_iterator, "as_numpy_iterator", make_iterator)
    if isinstance(make, Iterator):
        raise TypeError(
            f"from_iterable: got {type(make).__name__}, which cannot be started again. Pass a "
            "function that returns a new iterator: the generator function, without calling it."
        )
    if not callable(make):
        # These are iterable too, but over characters or names rather than rows.
        mistaken = isinstance(make, str | bytes | Mapping) or hasattr(make, "columns")
        if mistaken or not isinstance(make, Iterable):
            raise TypeError(
                f"from_iterable: got {type(make).__name__}. Pass a generator function, or an "
                "iterable of rows; for a dict of splits, one split. See also from_table."
            )
        make = functools.partial(iter, make)
    stream = iterable.from_iterable(make)
    return assembled(stream, (stage("iterable", called="from_iterable", spec=stream.meta.spec),))


def _source(verb: str, meta: Metadata, step: Step, *given: Any) -> Dataset:
    source = HostSource(meta, step, identity=Identity(*given))
    is_sampled = Lineage.ONE_BY_ONE in meta.lineage
    return assembled(source, (source_stage(verb, source, has_any_shape=is_sampled),))


declare("iterable", Trait.SOURCE)
