"""The count, mean, spread and extremes of each series, in one pass."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core.masked import Masked
from jaxflow.data.core.spec import Array, Element
from jaxflow.data.core.stream import Pipeline
from jaxflow.data.handles.recipe import Recipe
from jaxflow.data.ops.shared.series import Runs, SeriesMap
from jaxflow.data.read import collecting


class SeriesStats(NamedTuple):
    """What `Dataset.series_stats` returns.

    Each field is shaped like an element, with NumPy arrays that have a leading axis of series.
    Where the count is 0 the other fields are poison: NaN, or an extreme integer.

    >>> ds = jf.data.from_segments([np.array([1.0, np.nan]), np.array([4.0, 6.0])])
    >>> stats = ds.series_stats()
    >>> stats.count.tolist(), stats.max.tolist()
    ([1, 2], [1.0, 6.0])
    """

    count: Element
    """How many values there are, not counting NaN, padding or look-back rows."""
    mean: Element
    std: Element
    """The standard deviation of those values themselves, as in `np.std`."""
    min: Element
    """In the element's own dtype, like `max`, so that a code or a flag stays one."""
    max: Element


class _Totals:
    """Of one array. Values are summed as differences from one of them, which keeps the digits."""

    def __init__(self, series: int, leaf: jax.ShapeDtypeStruct) -> None:
        if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise TypeError("series_stats: complex numbers have no order. Map them to real ones.")
        shape, self._dtype = (series, *leaf.shape), np.dtype(leaf.dtype)
        self._is_float = bool(jnp.issubdtype(leaf.dtype, jnp.floating))
        self._working = np.promote_types(leaf.dtype, np.float32 if self._is_float else np.uint8)
        self._least, self._most = -np.inf, np.inf
        if not self._is_float:
            self._least, self._most = np.iinfo(self._working).min, np.iinfo(self._working).max
        self._min, self._max = (np.full(shape, x, self._working) for x in (self._most, self._least))
        self._count = np.zeros(shape, np.int64)
        self._origin, self._sum, self._squares = np.zeros((3, *shape))

    def add(self, values: Array, masks: list[Array], runs: Runs) -> None:
        values, series = values.astype(self._working, copy=False), runs.series
        counts = values == values
        for mask in masks:
            counts &= mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
        is_whole = counts.all()

        def into(totals: Array, function: np.ufunc, values: Array, neutral: Any) -> None:
            values = values if is_whole else np.where(counts, values, neutral)
            function.at(totals, series, function.reduceat(values, runs.starts, dtype=totals.dtype))

        into(self._min, np.minimum, values, self._most)
        into(self._max, np.maximum, values, self._least)
        is_first = (self._count[series] == 0) & np.isfinite(lowest := self._min[series])
        self._origin[series] = origins = np.where(is_first, lowest, self._origin[series])
        differences = values - np.repeat(origins, runs.lengths, 0)
        into(self._count, np.add, counts, False)
        into(self._sum, np.add, differences, 0)
        into(self._squares, np.add, np.square(differences, differences), 0)

    def result(self) -> SeriesStats:
        shift = self._sum / self._count
        std = np.sqrt(np.maximum(self._squares / self._count - shift**2, 0))
        real = jax.dtypes.canonicalize_dtype(np.float64)
        poison = np.nan if self._is_float else self._least or self._most
        extremes = (
            np.where(self._count > 0, x, poison).astype(self._dtype) for x in (self._min, self._max)
        )
        moments = (x.astype(real) for x in (self._origin + shift, std))
        return SeriesStats(self._count, *moments, *extremes)


def _unmasked(element: Element, masks: list[Any]) -> Element:
    """The element without its masks, and with each array beside those that cover it."""

    def visit(part: Any) -> Any:
        if isinstance(part, Masked):
            return _unmasked(part.value, [*masks, part.mask])
        return _Covered(part, masks)

    return jax.tree.map(visit, element, is_leaf=lambda part: isinstance(part, Masked))


class _Covered:
    def __init__(self, values: Any, masks: list[Any]) -> None:
        self.values, self.masks = values, masks


def series_stats(
    pipeline: Pipeline, recipe: Recipe, sharding: jax.NamedSharding | None
) -> SeriesStats:
    verb, spec = "series_stats", pipeline.meta.spec
    series = SeriesMap(verb, pipeline, recipe)
    collecting.require_collectable(verb, pipeline.meta, " Call it outside jit.")
    leaves, structure = jax.tree.flatten(_unmasked(spec.tree(), []))
    totals, start = [_Totals(series.count, leaf.values) for leaf in leaves], 0
    with np.errstate(all="ignore"):  # A series may have no values, or infinite ones.
        for count, arrays in collecting.blocks(verb, pipeline, sharding):
            runs, own = series.runs(start, start + count), []
            if runs.look_back.any():
                own = [np.arange(count) >= np.repeat(runs.starts + runs.look_back, runs.lengths)]
            block = _unmasked(jax.tree.unflatten(spec.structure, arrays), own)
            for total, leaf in zip(totals, jax.tree.leaves(block), strict=True):
                total.add(leaf.values, leaf.masks, runs)
            start += count
        results = [total.result() for total in totals]
    return SeriesStats(*(jax.tree.unflatten(structure, [x[n] for x in results]) for n in range(5)))
