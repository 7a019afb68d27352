"""Elements as global arrays, of which each device computes and reads only its own rows."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxflow._tracing import is_tracing
from jaxflow.data.core import wide
from jaxflow.data.core.outline import Node
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element
from jaxflow.data.core.wide import u64
from jaxflow.data.indexed.base import Operator, Plan, Request, Unary, only_reorders
from jaxflow.data.indexed.batch import Batch
from jaxflow.data.indexed.combine import Choice, Zip

Axes = tuple[Any, ...]
"""The mesh axes that share out axis 0."""


@pytree
class OwnRows(Batch):
    """The rows of each batch that belong to this device."""

    axes: Axes = static()

    def members(self, request: Request) -> Request:
        whole, rows = super().members(request), self.batch_size // jax.lax.axis_size(self.axes)
        offset = jax.lax.axis_index(self.axes).astype(jnp.uint64) * u64(rows)
        return whole.at(whole.index + offset, run=rows)


@pytree
class Cut(Unary):
    """Computes the whole element and keeps this device's rows, for what must see them all."""

    axes: Axes = static()

    def assemble(self, plan: Plan, axes: int) -> Element:
        def own(array: jax.Array) -> jax.Array:
            if array.ndim == axes:
                return array
            rows = array.shape[axes] // jax.lax.axis_size(self.axes)
            start = jax.lax.axis_index(self.axes) * rows
            return jax.lax.dynamic_slice_in_dim(array, start, rows, axes)

        return jax.tree.map(own, self.upstream.assemble(plan, axes))


def _own_part(operator: Operator, axes: Axes) -> Operator:
    """The pipeline for one device's rows: split at the last batch, if only selection follows it."""
    if isinstance(operator, Batch):
        fields = operator.outline, operator.upstream, operator.batch_size, operator.padded
        return OwnRows(*fields, axes)
    if isinstance(operator, Zip | Choice):
        inputs = tuple(_own_part(each, axes) for each in operator.inputs)
        return dataclasses.replace(operator, inputs=inputs)
    if only_reorders(operator):
        return dataclasses.replace(operator, upstream=_own_part(operator.upstream, axes))
    return Cut(operator.outline, operator, axes)


@pytree
class Distribute(Unary):
    """Always the last operator, over one whose leaves are replicated on the mesh.

    Both phases run under `shard_map`, since automatic partitioning may insert collectives.
    A plan has an axis of devices after its leading axes.
    """

    layout: NamedSharding = static()

    @property
    def sharding(self) -> NamedSharding:
        return self.layout

    def locate(self, request: Request) -> Plan:
        rank = request.index.ndim

        def on_device(upstream: Operator, words: jax.Array) -> Plan:
            index = wide.unpack(words)
            plan = self._local(upstream).locate(Request(index, jnp.zeros_like(index)))
            return jax.tree.map(lambda x: jnp.expand_dims(x, rank), plan)

        spec = jax.P(*[None] * rank, self._axes or None)
        return self._mapped(on_device, jax.P(), spec)(self.upstream, wide.pack(request.index))

    def assemble(self, plan: Plan, axes: int) -> Element:
        assert axes == 0, "readers assemble one element at a time"

        def on_device(upstream: Operator, plan: Plan) -> Element:
            return self._local(upstream).assemble(jax.tree.map(lambda x: x[0], plan), 0)

        rows = jax.P(self._axes or None)
        specs = jax.tree.map(lambda x: rows if x.shape else jax.P(), self.outline.spec.tree())
        return jax.tree.map(
            self._laid_out, self._mapped(on_device, rows, specs)(self.upstream, plan)
        )

    @property
    def _axes(self) -> Axes:
        return _axes_of(self.layout, 0)

    def _local(self, upstream: Operator) -> Operator:
        return _own_part(upstream, self._axes) if self._axes else upstream

    def _mapped(self, function: Any, in_spec: jax.P, out_specs: Any) -> Any:
        # Unchecked, so that users' functions keep the trace made when the pipeline was built.
        options = {"in_specs": (jax.P(), in_spec), "out_specs": out_specs}
        return jax.shard_map(function, mesh=self.layout.mesh, check_vma=False, **options)

    def _laid_out(self, array: jax.Array) -> jax.Array:
        """Splits any later axes, which only discards entries that a device already has."""
        if not any(self.layout.spec[1 : array.ndim]):
            return array
        return laid_out(array, self.layout)


def laid_out(array: jax.Array, layout: NamedSharding) -> jax.Array:
    mesh: Any = layout.mesh
    entries = [_axes_of(layout, axis) for axis in range(array.ndim)]
    constrain: Any = jax.lax.with_sharding_constraint
    for names, apply in [(mesh.explicit_axes, jax.reshard), (mesh.auto_axes, constrain)]:
        if names:
            spec = (tuple(x for x in entry if x in names) or None for entry in entries)
            array = apply(array, NamedSharding(mesh, jax.P(*spec)))
    return array


def _axes_of(sharding: NamedSharding, axis: int) -> Axes:
    entry = sharding.spec[axis] if axis < len(sharding.spec) else None
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def checked_sharding(sharding: Any) -> NamedSharding:
    if sharding is None:
        # While a mesh is set, JAX refuses to compute on any other.
        if is_tracing() and not jax.sharding.get_abstract_mesh().empty:
            raise ValueError(
                "distribute: inside jit, the devices of the mesh that is set are unknown. "
                "Pass jax.NamedSharding(mesh, jax.P('data'))."
            )
        mesh = None if is_tracing() else jax.sharding.get_mesh()
        if mesh is None or mesh.empty:
            mesh = jax.sharding.Mesh(np.array(jax.devices()), ("batch",))
        return NamedSharding(mesh, jax.P(mesh.axis_names))
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, jax.sharding.Mesh):
        raise TypeError(
            f"distribute: sharding is {sharding!r:.100}. Pass a sharding over devices, such as "
            "jax.NamedSharding(mesh, jax.P('data')), or nothing for all devices."
        )
    return sharding


def require_divisible(operator: Node, sharding: NamedSharding) -> None:
    leaves = jax.tree.leaves_with_path(operator.outline.spec.tree())
    if not any(leaf.shape for _, leaf in leaves):
        raise ValueError(
            f"distribute: the elements are {operator.outline.spec}, with no axis to split. "
            "Call batch first, and distribute last."
        )
    for path, leaf in leaves:
        for axis, size in enumerate(leaf.shape):
            parts = math.prod(sharding.mesh.shape[name] for name in _axes_of(sharding, axis))
            if size % parts:
                nearest = [n for n in (size // parts * parts, -(-size // parts) * parts) if n]
                raise ValueError(
                    f"distribute: axis {axis} of element{jax.tree_util.keystr(path)} has size "
                    f"{size}, which {parts} devices do not divide. Use a "
                    f"{'size' if axis else 'batch size'} of {' or '.join(map(str, nearest))}."
                )
