"""Indexed sources on the device: arrays, and a counter."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import without_key_type
from jaxflow._tracing import is_tracing
from jaxflow.data.core import sampling
from jaxflow.data.core.arrays import is_concrete, join_rows
from jaxflow.data.core.catalog import Catalog
from jaxflow.data.core.identity import Identity
from jaxflow.data.core.indexed import Operator, Padding, Plan, Request, Source, Unary, only_reorders
from jaxflow.data.core.metadata import Lineage, Metadata
from jaxflow.data.core.placing import no_mesh, on_one_device, to_host
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.spec import Array, Element, Spec
from jaxflow.data.core.wide import u64
from jaxflow.data.ops.shared.boundaries import with_segments


@pytree
class Rows:
    """A source's plan: single rows, or slices of `run` neighbours, from each `start`."""

    start: jax.Array
    run: int | None = static()
    padding: Padding | None = None


@pytree
class Arrays(Source):
    tree: Element

    def locate(self, request: Request) -> Plan:
        if request.padding is not None and request.stride == 1:  # This keeps the plan small.
            start = request.xp.minimum(request.index, u64(self.size - 1))
            return Rows(start.astype(np.int32), request.run, request.padding)
        request = request.within(self.size)
        return Rows(request.index.astype(np.int32), request.run)

    def assemble(self, plan: Plan, axes: int) -> Element:
        self.meta.spec.require_representable()
        expected = Spec.of(self.meta.spec.tree(self.size))
        if Spec.of(self.tree) != expected:
            raise ValueError(
                f"This dataset was built from {expected} but now holds {Spec.of(self.tree)}. "
                "Use a dataset that vmap returned only under vmap, and change dtypes with map."
            )
        return jax.tree.map(lambda array: _read(array, plan), self.tree)

    def fingerprint(self, reread: bool = False) -> str | None:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str | None:
        leaves, rows = jax.tree.leaves(self.tree), np.array(sampling.sampled_rows(self.meta), int)
        if not all(is_concrete(x) and x.shape[:1] == (self.size,) for x in leaves):
            return None
        with jax.core.eval_context(), no_mesh():
            return sampling.digest_of_columns(_on_host(x, rows) for x in leaves)


def _on_host(array: Any, rows: Array) -> Array:
    """Copies those rows alone. On a CPU that needs nothing compiled."""
    array = on_one_device(without_key_type(array))
    devices = array.devices() if isinstance(array, jax.Array) else ()
    is_in_memory = len(devices) < 2 and all(device.platform == "cpu" for device in devices)
    return np.asarray(array)[rows] if is_in_memory else to_host(array[rows])


def _read(array: jax.Array, rows: Rows) -> jax.Array:
    if isinstance(rows.start, np.ndarray) and not is_tracing():  # For a host_map.
        return np.asarray(array)[rows.start]
    if rows.padding is not None:
        places = jax.lax.broadcasted_iota(np.int32, (*rows.start.shape, rows.run), rows.start.ndim)
        left = len(array) - 1 - rows.start[..., None]
        rows = Rows(rows.start[..., None] + jnp.minimum(rows.padding.steps(places), left), None)
    single = rows.run is None
    kept_axes = array.ndim - single
    dimensions = jax.lax.GatherDimensionNumbers(
        offset_dims=tuple(rows.start.ndim + axis for axis in range(kept_axes)),
        collapsed_slice_dims=(0,) if single else (),
        start_index_map=(0,),
    )
    slice_sizes = (rows.run or 1, *array.shape[1:])
    return jax.lax.gather(
        array, rows.start[..., None], dimensions, slice_sizes, mode="promise_in_bounds"
    )


@pytree
class Range(Source):
    def locate(self, request: Request) -> Plan:
        ((_, dtype),) = self.meta.spec.leaves
        return request.each().within(self.size).index.astype(dtype)

    def assemble(self, plan: Plan, axes: int) -> Element:
        self.meta.spec.require_representable()
        return plan


def arrays(
    verb: str,
    trees: Sequence[Element],
    segments: Segments | None = None,
    lineage: Lineage = Lineage.NONE,
) -> tuple[Operator, Catalog]:
    """One series for each tree, unless `segments` divides the rows otherwise."""
    tree, own = join_rows(verb, trees)
    identity = Identity(*jax.tree.leaves(trees)) if len(trees) == 1 else Identity()
    meta = Metadata(sum(own), Spec.of(tree, skip_axes=1), lineage=lineage)
    source = Arrays(meta, tree, identity=identity)
    catalog = Catalog(identity, np.array(own, np.int64))
    return with_segments(verb, source, segments or Segments.of(own)), catalog


def stored_rows(operator: Any) -> Element | None:
    """A NumPy copy of the rows, with nothing compiled, if the pipeline leaves them as they are."""
    while only_reorders(operator) and type(operator).locate is Unary.locate:
        operator = operator.upstream
    return jax.tree.map(np.array, operator.tree) if isinstance(operator, Arrays) else None


def counter(verb: str, size: int, endless: bool = False) -> Operator:
    if size > countable():
        raise ValueError(
            f"{verb}: counting {size:,} elements would wrap int32, which holds 2**31 of them. "
            "Use fewer, or turn on 64 bits with jax.config.update('jax_enable_x64', True)."
        )
    return Range(Metadata(size, Spec.of(jax.ShapeDtypeStruct((), _default_integer())), endless))


def countable() -> int:
    """How many elements the default integer type can number."""
    return int(np.iinfo(_default_integer()).max) + 1


def _default_integer() -> Any:
    return jax.dtypes.canonicalize_dtype(np.int64)
