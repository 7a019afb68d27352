"""A source whose rows are split over device memory.

Each device gathers those of the wanted rows that it holds, with zeros for the rest, and a sum over
the devices puts them together. The sum is of integers, so every bit arrives as it was.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxflow._elementwise import is_key, select, without_key_type
from jaxflow.data.core import sampling
from jaxflow.data.core.arrays import Pieces, copied_rows, is_concrete
from jaxflow.data.core.identity import Identity
from jaxflow.data.core.indexed import Plan, Request
from jaxflow.data.core.metadata import Metadata
from jaxflow.data.core.placing import Shares, mesh_axes, no_mesh, part_count, specs_of
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.spec import Element
from jaxflow.data.ops.sources import Fingerprinted, Rows, digest_words, on_host, read


@pytree
class _Wanted:
    """The `Rows` of every device, along a new last axis."""

    rows: Rows


@pytree
class SplitArrays(Fingerprinted):
    shares: Shares
    reads_in_numpy = False

    @property
    def _sees_one_share(self) -> bool:
        """Whether this runs on each device, as it does under `distribute`."""
        return len(jax.tree.leaves(self.shares.tree)[0]) == self.shares.rows

    def locate(self, request: Request) -> Plan:
        rows = super().locate(request)
        # A loop plans a whole block at once, so that each step needs only one collective.
        return self._wanted(rows) if request.xp is not np and self._sees_one_share else rows

    def _wanted(self, rows: Rows) -> _Wanted:
        axes = self.shares.axes
        return _Wanted(jax.tree.map(lambda x: jax.lax.all_gather(x, axes, axis=x.ndim), rows))

    def assemble(self, plan: Plan, axes: int) -> Element:
        self.meta.spec.require_representable()
        shares = self.shares
        if self._sees_one_share:
            wanted = plan if isinstance(plan, _Wanted) else self._wanted(plan)
            index = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), wanted.rows).each(self.size)
            return _joined(shares, index, jax.lax.psum_scatter)
        if jax.sharding.get_abstract_mesh().manual_axes:  # The user's own pmap has replicated it.
            return jax.tree.map(lambda array: read(array, plan), shares.tree)
        return _rows_at(shares, jnp.asarray(plan.each(self.size)))


@jax.jit
def _rows_at(shares: Shares, index: jax.Array) -> Element:
    """On every device."""
    return jax.shard_map(
        functools.partial(_joined, total=jax.lax.psum),
        mesh=shares.layout.mesh,
        in_specs=(specs_of(shares), jax.P()),
        out_specs=jax.P(),
        check_vma=False,
    )(shares, index)


def _joined(shares: Shares, index: jax.Array, total: Any) -> Element:
    local = index - jax.lax.axis_index(shares.axes).astype(np.int32) * np.int32(shares.rows)
    is_held = (local >= 0) & (local < shares.rows)
    rows = Rows(jnp.where(is_held, local, np.int32(0)), None)

    def joined(array: jax.Array) -> jax.Array:
        own = without_key_type(read(array, rows))
        whole = _exact_sum(
            lambda x: total(x, shares.axes), select(is_held, own, jnp.zeros_like(own))
        )
        return (
            jax.random.wrap_key_data(whole, impl=jax.random.key_impl(array))
            if is_key(array)
            else whole
        )

    return jax.tree.map(joined, shares.tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _exact_sum(total: Any, values: jax.Array) -> jax.Array:
    """All terms but one are zero. A sum of floats would still lose -0.0 and subnormals."""
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        return jax.lax.complex(_exact_sum(total, values.real), _exact_sum(total, values.imag))
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return total(values.astype(np.int8) if values.dtype.itemsize == 1 else values).astype(
            values.dtype
        )
    bits = jax.lax.bitcast_convert_type(values, jnp.dtype(f"uint{jnp.finfo(values.dtype).bits}"))
    return jax.lax.bitcast_convert_type(_exact_sum(total, bits), values.dtype)


@_exact_sum.defjvp
def _(total: Any, primals: Any, tangents: Any) -> Any:
    result = _exact_sum(total, *primals)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, np.zeros(result.shape, jax.dtypes.float0)
    return result, total(*tangents)


def layout_for(verb: str, sharding: Any, trees: Sequence[Element]) -> NamedSharding | None:
    """How to split the rows: as asked, or else as an array of them is split already."""
    arrays = [x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array)]
    is_traced = not all(map(is_concrete, arrays))
    if sharding is None:
        given = () if is_traced else (x.sharding for x in arrays if x.ndim)
        split = (x for x in given if isinstance(x, NamedSharding) and part_count(x, 0) > 1)
        sharding = next(split, None)
        return sharding and sharding.update(spec=jax.P(mesh_axes(sharding, 0)))
    usage = "Pass jax.NamedSharding(mesh, jax.P('data')), which splits the rows over that axis."
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, jax.sharding.Mesh):
        raise TypeError(f"{verb}: sharding is {sharding!r:.100}. {usage}")
    if any(sharding.spec[1:]):
        raise ValueError(
            f"{verb}: sharding is {sharding.spec}, but only rows can be split. {usage}"
        )
    if is_traced:
        raise TypeError(
            f"{verb}: the arrays are traced. Split them outside jit, and pass the dataset in."
        )
    return sharding.update(spec=jax.P(mesh_axes(sharding, 0) or None))


def split_arrays(
    meta: Metadata, columns: list[tuple[str, Pieces]], layout: NamedSharding, identity: Identity
) -> SplitArrays:
    arrays = [array for _, pieces in columns for _, array in pieces]
    # Padding to a multiple of all the devices lets any mesh of them read it.
    stays = any(_is_laid_out(pieces, layout) for _, pieces in columns)
    total = meta.size if stays else meta.size + -meta.size % layout.mesh.size
    rows = np.array(sampling.sampled_rows(meta), np.int32)
    with jax.core.eval_context(), no_mesh():
        leaves = [_split(name, pieces, layout, total) for name, pieces in columns]
        tree = jax.tree.unflatten(meta.spec.structure, leaves)
        shares = Shares(tree, layout, total // part_count(layout, 0))
        if all(isinstance(array, np.ndarray) for array in arrays):  # Then nothing is compiled.
            sampled = [
                np.concatenate([copied_rows(*column, range(n, n + 1)) for n in rows.tolist()])
                for column in columns
            ]
        else:
            sampled = [on_host(x, slice(None)) for x in jax.tree.leaves(_rows_at(shares, rows))]
        digest = digest_words(sampling.digest_of_columns(sampled))
    return SplitArrays(meta, digest, shares, identity=identity)


def _is_laid_out(pieces: Pieces, layout: NamedSharding) -> bool:
    first: Any = pieces[0][1]
    is_named = len(pieces) == 1 and isinstance(getattr(first, "sharding", None), NamedSharding)
    divides = not len(first) % part_count(layout, 0)
    return is_named and divides and first.sharding.device_set == layout.device_set


def _split(name: str, pieces: Pieces, layout: NamedSharding, total: int) -> jax.Array:
    first: Any = pieces[0][1]
    if _is_laid_out(pieces, layout):
        placed = jax.device_put(first, layout)
        return jnp.asarray(placed, placed.dtype) if jax.typeof(placed).weak_type else placed
    if is_key(first):
        words = _split(name, [(x, jax.random.key_data(keys)) for x, keys in pieces], layout, total)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(first))
    # Slicing an array that is split could gather it on every device.
    host_pieces = [(x, np.asarray(array)) for x, array in pieces]
    shape = total, *first.shape[1:]
    indices = layout.addressable_devices_indices_map(shape)
    parts = [
        jax.block_until_ready(
            jax.device_put(copied_rows(name, host_pieces, range(total)[index[0]]), device)
        )
        for device, index in indices.items()
        if index is not None
    ]
    return jax.make_array_from_single_device_arrays(shape, layout, parts)
