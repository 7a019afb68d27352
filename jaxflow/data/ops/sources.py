"""Indexed sources on the device: arrays, and a counter."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import is_key, without_key_type
from jaxflow._tracing import is_tracing
from jaxflow.data.core import sampling, wide
from jaxflow.data.core.arrays import is_concrete
from jaxflow.data.core.indexed import Operator, Padding, Plan, Request, Source
from jaxflow.data.core.metadata import Metadata
from jaxflow.data.core.placing import is_in_host_memory, no_mesh, on_one_device, to_host
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Array, Element, Spec
from jaxflow.data.core.wide import u64
from jaxflow.data.handles.fingerprints import SampledSource

_SLOW_WIDTHS, _MAX_FLATTENED = range(5, 64), 4096


@pytree
class Rows:
    """A source's plan: single rows, or slices of `run` neighbours, from each `start`."""

    start: jax.Array
    run: int | None = static()
    padding: Padding | None = None

    def each(self, size: int) -> jax.Array:
        """The number of every row, in a source of that size."""
        if self.run is None:
            return self.start
        steps = jax.lax.broadcasted_iota(np.int32, (*self.start.shape, self.run), self.start.ndim)
        if self.padding is not None:
            steps = jnp.minimum(self.padding.steps(steps), size - 1 - self.start[..., None])
        return self.start[..., None] + steps


@pytree
class OnDevice(SampledSource):
    """A source whose rows are held in arrays."""

    @property
    def reads_in_numpy(self) -> bool:
        return all(map(is_in_host_memory, jax.tree.leaves(self)))

    def locate(self, request: Request) -> Plan:
        if request.padding is not None and request.stride == 1:  # This keeps the plan small.
            start = request.xp.minimum(request.index, u64(self.size - 1))
            return Rows(start.astype(np.int32), request.run, request.padding)
        request = request.within(self.size)
        return Rows(request.index.astype(np.int32), request.run)


@pytree
class Fingerprinted(OnDevice):
    """One whose arrays are not the rows as they were given."""

    digest: jax.Array
    """The `fingerprint` of those, from `digest_words`."""

    def fingerprint(self) -> str | None:
        number = wide.int_of(self.digest) if is_concrete(self.digest) else 0
        return f"{number:016x}" if number else None


def digest_words(fingerprint: str | None) -> jax.Array:
    return jax.device_put(wide.words_of(int(fingerprint or "0", 16)))


@pytree
class Arrays(OnDevice):
    tree: Element

    def assemble(self, plan: Plan, axes: int) -> Element:
        self.meta.spec.require_representable()
        expected = Spec.of(self.meta.spec.tree(self.size))
        if Spec.of(self.tree) != expected:
            raise ValueError(
                f"This dataset was built from {expected} but now holds {Spec.of(self.tree)}. "
                "Use a dataset that vmap returned only under vmap, and change dtypes with map."
            )
        return jax.tree.map(lambda array: read(array, plan), self.tree)

    def fingerprint(self) -> str | None:
        return self._digest

    @property
    def is_readable(self) -> bool:
        """False if its arrays are traced, or have the lanes of a `vmap`."""
        return all(
            is_concrete(x) and x.shape[:1] == (self.size,) for x in jax.tree.leaves(self.tree)
        )

    @functools.cached_property
    def _digest(self) -> str | None:
        if not self.is_readable:
            return None
        rows = np.array(sampling.sampled_rows(self.meta), int)
        with jax.core.eval_context(), no_mesh():
            return sampling.digest_of_columns(on_host(x, rows) for x in jax.tree.leaves(self.tree))


def on_host(array: Any, rows: Array | slice) -> Array:
    """Copies those rows alone. On a CPU that needs nothing compiled."""
    array = on_one_device(without_key_type(array))
    return np.asarray(array)[rows] if is_in_host_memory(array) else to_host(array[rows])


def read(array: jax.Array, rows: Rows) -> jax.Array:
    if isinstance(rows.start, np.ndarray) and not is_tracing():  # For a host_map.
        return np.asarray(array)[rows.start]
    if rows.padding is not None:
        rows = Rows(rows.each(len(array)), None)
    is_image = array.ndim > 2 and array.shape[-1] in _SLOW_WIDTHS and not is_key(array)
    if is_image and rows.run is None and array.size <= _MAX_FLATTENED * len(array):
        return jax.lax.platform_dependent(array, rows, cpu=_gathered_flat, default=_gathered)
    return _gathered(array, rows)


def _gathered_flat(array: jax.Array, rows: Rows) -> jax.Array:
    """A CPU copies each line of a small image by itself, unless the image is one line."""
    flat = _gathered(array.reshape(len(array), math.prod(array.shape[1:])), rows)
    return jax.lax.optimization_barrier(flat).reshape(*rows.start.shape, *array.shape[1:])


def _gathered(array: jax.Array, rows: Rows) -> jax.Array:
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


def stored_rows(operator: Any) -> Element | None:
    """A NumPy copy of the rows, with nothing compiled, if the pipeline leaves them as they are."""
    while operator.passes_elements and not operator.moves_rows:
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
