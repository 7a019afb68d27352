"""A model's results for every element of a dataset."""

import contextlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxflow._interrupts import interrupts_kept
from jaxflow._tracing import AnyFunction, is_tracing
from jaxflow.control._stepping import TracedStep
from jaxflow.control.training.metrics import MetricsLog
from jaxflow.control.training.step import traced_step
from jaxflow.data._dataset import Dataset, assembled, reader_of
from jaxflow.data.core.arguments import MAX_COUNT, function, whole_number
from jaxflow.data.core.masked import Masked
from jaxflow.data.core.metadata import require_decoded
from jaxflow.data.core.placing import home_of
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.read.base import Reader


def predict(f: Callable[[Element], Any], ds: Dataset, batch_size: int = 256) -> Any:
    """The results of `f` for every element, in order, as NumPy arrays with one row for each.

    Batches are split over several devices if `ds` is distributed, if a mesh is set, or if `f` uses
    arrays that are on a mesh.

    Args:
        f: A pure JAX function of a batch. It returns arrays with a row for each element of it.
        ds: Finite data, not batched.
        batch_size: How many elements `f` gets at once. The last batch is filled up with copies of a
            real element, whose results are dropped, so `f` is compiled only once.

    Raises:
        ValueError: If the dataset is endless, or a result of `f` lacks a row for each element.
        TypeError: If it is called inside a trace.

    >>> jf.control.predict(lambda batch: batch * 2, jf.data.range(5), batch_size=2).tolist()
    [0, 2, 4, 6, 8]
    """
    if is_tracing():
        raise TypeError("predict gives NumPy arrays. Inside jit, vmap or grad, use fold or map.")
    f, whole = function("predict", "f", f), reader_of("predict", ds)
    meta = whole.pipeline.meta
    require_decoded("predict", meta)
    if meta.endless:
        raise ValueError("predict: the dataset is endless. Limit it with take(n) or repeat(n).")
    size = min(whole_number("predict", "batch_size", batch_size, minimum=1), max(meta.size, 1))
    reader, step, results = _prepared(f, ds, size, ds._sharding)
    if ds._sharding is None and (sharding := _spare_axes(step.closure)) is not None:
        # On Explicit axes, a model that was not written for a split batch does not trace with one.
        with contextlib.suppress(Exception):
            reader, step, results = _prepared(f, ds, size, sharding)
    log = MetricsLog("predict", results, reader.length or 0)
    cursor = reader.cursor("predict", None, reader.length)
    stepper = step.over(cursor, home_of((reader, step.closure)), donates=False)
    with interrupts_kept(), contextlib.closing(cursor):
        while cursor.has_more():
            row, stepped = cursor.position, stepper.advance([], MAX_COUNT)
            log.write(row, stepped.count, stepped.metrics)
        log.collect()
    results, counts = log.first(cursor.position, writeable=True)
    return jax.tree.map(
        lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])[: counts.sum()], results
    )


_latest_batches = weakref.WeakKeyDictionary[Reader, tuple[Hashable, Reader]]()


def _batches(ds: Dataset, size: int, sharding: Any) -> Reader:
    """Remembered for each dataset, since building it takes longer than a short pass."""
    whole, options = reader_of("predict", ds), (size, sharding, jax.sharding.get_abstract_mesh())
    known_options, reader = _latest_batches.get(whole, (None, whole))
    if known_options != options:
        # As a plain list, the arrays get one mask for the padding, apart from any of their own.
        batches = assembled(ds._pipeline, ds._recipe).map(jax.tree.leaves).batch(size, False)
        reader = reader_of("predict", batches if sharding is None else batches.distribute(sharding))
        _latest_batches[whole] = options, reader
    return reader


@jax.jit  # So that it is traced once, and not at each call.
def _filled_and_counted(batch: Masked) -> tuple[list[jax.Array], jax.Array]:
    return batch.filled(), batch.mask.sum()


def _prepared(
    f: AnyFunction, ds: Dataset, size: int, sharding: Any
) -> tuple[Reader, TracedStep, Spec]:
    structure = ds._pipeline.meta.spec.structure
    if sharding is not None:
        size += -size % sharding.mesh.size
    reader = _batches(ds, size, sharding)

    def step(carry: Any, batch: Masked) -> Any:
        arrays, count = _filled_and_counted(batch)
        results = f(jax.tree.unflatten(structure, arrays))
        for path, leaf in jax.tree.leaves_with_path(results):
            if np.shape(leaf)[:1] != (size,):
                raise ValueError(
                    f"predict: for a batch of {size:,}, f returned{jax.tree_util.keystr(path)} "
                    f"with shape {np.shape(leaf)}. Return one row for each element, and take any "
                    "mean afterwards. For a function of one element, pass jax.vmap(f)."
                )
        return carry, (results, count)

    traced, results, _ = traced_step("predict", f, step, (), reader)
    return reader, traced, results


def _spare_axes(arrays: Any) -> jax.NamedSharding | None:
    """Splits a batch over those axes of the model's mesh that its weights are not split over."""
    placed = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arrays))
    shardings = [each for each in placed if isinstance(each, jax.NamedSharding)]
    mesh = shardings[0].mesh if shardings else jax.sharding.get_mesh()
    used = jax.tree.leaves([tuple(each.spec) for each in shardings])
    spare = tuple(name for name in mesh.axis_names if name not in used)
    return jax.NamedSharding(mesh, jax.P(spare)) if spare and mesh.size > 1 else None
