"""Elements as global arrays, of which each device computes and reads only its own rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxflow._tracing import is_tracing
from jaxflow.data.core import wide
from jaxflow.data.core.indexed import Operator, Plan, Request, Unary
from jaxflow.data.core.metadata import Node, map_inputs
from jaxflow.data.core.placing import mesh_axes, part_count, shares_in, specs_of
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Array, Element
from jaxflow.data.core.stream import Chained, Pipeline, Pulled, Stream
from jaxflow.data.core.wide import u64
from jaxflow.data.ops.batch import Batch
from jaxflow.data.ops.pack import own_rows

Axes = tuple[Any, ...]
"""The mesh axes that share out axis 0."""


@pytree
class LocalBatch(Batch):
    """The rows of each batch that belong to this device."""

    part: Any
    """This device's number, or a NumPy array of numbers along the request's last axis."""
    parts: int = static()

    def members(self, request: Request) -> Request:
        whole, rows = super().members(request), self.batch_size // self.parts
        part = request.xp.broadcast_to(self.part, whole.index.shape).astype(u64)
        return whole.at(whole.index + part * u64(rows), run=rows)


@pytree
class LocalSlice(Unary):
    """Computes the whole element and keeps this device's rows, for what must see them all."""

    part: Any
    parts: int = static()
    moves_rows = False

    def assemble(self, plan: Plan, axes: int) -> Element:
        def own(array: jax.Array) -> jax.Array:
            if array.ndim == axes:
                return array
            rows = array.shape[axes] // self.parts
            return jax.lax.dynamic_slice_in_dim(array, self.part * rows, rows, axes)

        return jax.tree.map(own, self.upstream.assemble(plan, axes))


def _local_part(operator: Operator, part: Any, parts: int) -> Operator:
    """The pipeline for one device's rows: split at the last batch, if only selection follows it."""
    if isinstance(operator, Batch):
        fields = operator.meta, operator.upstream, operator.batch_size, operator.padded
        return LocalBatch(*fields, part, parts)
    if operator.passes_elements:
        return map_inputs(lambda upstream: _local_part(upstream, part, parts), operator)
    return LocalSlice(operator.meta, operator, part, parts)


@pytree
class Distribute(Unary):
    """Always the last operator, over one whose leaves are on the mesh.

    Both phases run under `shard_map`, since automatic partitioning may insert collectives.
    A plan has an axis of devices after its leading axes.
    """

    layout: NamedSharding = static()

    @property
    def sharding(self) -> NamedSharding:
        return self.layout

    def reached(self, count: int) -> list[int]:
        return [count]

    def locate(self, request: Request) -> Plan:
        rank = request.index.ndim
        if request.xp is np:  # The host plans for this process's devices alone.
            own = np.array(self._local_parts)
            index = np.repeat(request.index[..., None], len(own), -1)
            local = _local_part(self.upstream, own, self._parts)
            return local.locate(Request(index, np.zeros_like(index)))

        def on_device(upstream: Operator, words: jax.Array) -> Plan:
            index = wide.unpack(words)
            plan = self._local(upstream).locate(Request(index, jnp.zeros_like(index)))
            return jax.tree.map(lambda x: jnp.expand_dims(x, rank), plan)

        spec = self._plan_sharding(rank).spec
        return self._mapped(on_device, jax.P(), spec)(self.upstream, wide.pack(request.index))

    def assemble(self, plan: Plan, axes: int) -> Element:
        assert axes == 0, "readers assemble one element at a time"

        def on_device(upstream: Operator, plan: Plan) -> Element:
            return self._local(upstream).assemble(jax.tree.map(lambda x: x[0], plan), 0)

        if self._parts == 1:
            # In JAX 0.11, taking a row drops an axis of one device from the plan's type, which
            # shard_map then refuses.
            plan = jax.tree.map(lambda x: laid_out(x, self._plan_sharding(0)), plan)
        rows = jax.P(self._axes or None)
        specs = jax.tree.map(lambda x: rows if x.shape else jax.P(), self.meta.spec.tree())
        return jax.tree.map(
            self._laid_out, self._mapped(on_device, rows, specs)(self.upstream, plan)
        )

    @property
    def _axes(self) -> Axes:
        return mesh_axes(self.layout, 0)

    def placed(self, plans: Plan) -> Plan:
        """A block of plans that the host has made, with each part on its devices."""
        sharding, own = self._plan_sharding(1), self._local_parts

        def place(array: Array) -> jax.Array:
            def on_device(index: Any) -> Array:
                return array[:, own.index(index[1].start or 0), None]

            shape = len(array), self._parts, *array.shape[2:]
            return jax.make_array_from_callback(shape, sharding, on_device)

        return jax.tree.map(place, plans)

    def _plan_sharding(self, rank: int) -> NamedSharding:
        return NamedSharding(self.layout.mesh, jax.P(*[None] * rank, self._axes or None))

    @property
    def _parts(self) -> int:
        return part_count(self.layout, 0)

    @functools.cached_property
    def _local_parts(self) -> list[int]:
        indices = self._plan_sharding(0).addressable_devices_indices_map((self._parts,))
        return sorted({index[0].start or 0 for index in indices.values() if index})

    def _local(self, upstream: Operator) -> Operator:
        part = jax.lax.axis_index(self._axes) if self._axes else 0
        return _local_part(upstream, part, self._parts)

    def _mapped(self, function: Any, in_spec: jax.P, out_specs: Any) -> Any:
        # Unchecked, so that users' functions keep the trace made when the pipeline was built.
        options = {"in_specs": (specs_of(self.upstream), in_spec), "out_specs": out_specs}
        return jax.shard_map(function, mesh=self.layout.mesh, check_vma=False, **options)

    def _laid_out(self, array: jax.Array) -> jax.Array:
        """Splits any later axes, which only discards entries that a device already has."""
        if not any(self.layout.spec[1 : array.ndim]):
            return array
        return laid_out(array, self.layout)


def laid_out(array: jax.Array, layout: NamedSharding) -> jax.Array:
    mesh: Any = layout.mesh
    entries = [mesh_axes(layout, axis) for axis in range(array.ndim)]
    constrain: Any = jax.lax.with_sharding_constraint
    for names, apply in [(mesh.explicit_axes, jax.reshard), (mesh.auto_axes, constrain)]:
        if names:
            spec = (tuple(x for x in entry if x in names) or None for entry in entries)
            array = apply(array, NamedSharding(mesh, jax.P(*spec)))
    return array


@pytree
class StreamDistribute(Chained):
    """Each device runs the whole stream, and keeps its own part of each element."""

    layout: NamedSharding = static()

    @property
    def sharding(self) -> NamedSharding:
        return self.layout

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        return jax.shard_map(
            lambda upstream, *arguments: upstream.pull(*arguments, capacity),
            mesh=self.layout.mesh,
            in_specs=(specs_of(self.upstream), jax.P(), jax.P(), jax.P()),
            out_specs=jax.P(),
            check_vma=False,
        )(self.upstream, state, epoch, requested)

    def with_own_rows_only(self) -> Stream | None:
        """Its input, with the rows of other processes left unread, if that can be done."""
        return own_rows.only(self.upstream, self.layout)

    def delivered(self, element: Element) -> Element:
        return jax.tree.map(lambda array: laid_out(array, self.layout), element)


def distributed(pipeline: Pipeline, sharding: NamedSharding | None) -> Pipeline:
    if sharding is None:
        return pipeline
    if isinstance(pipeline, Stream):
        return StreamDistribute(pipeline.meta, pipeline.source_info, pipeline, sharding)
    return Distribute(pipeline.meta, pipeline, sharding)


def checked_sharding(sharding: Any, pipeline: Pipeline) -> NamedSharding:
    if sharding is None and (shares := shares_in(pipeline)):
        return shares[0].layout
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
    leaves = jax.tree.leaves_with_path(operator.meta.spec.tree())
    if not any(leaf.shape for _, leaf in leaves):
        raise ValueError(
            f"distribute: the elements are {operator.meta.spec}, with no axis to split. "
            "Call batch first, and distribute last."
        )
    for path, leaf in leaves:
        for axis, size in enumerate(leaf.shape):
            parts = part_count(sharding, axis)
            if size % parts:
                nearest = [n for n in (size // parts * parts, -(-size // parts) * parts) if n]
                raise ValueError(
                    f"distribute: axis {axis} of element{jax.tree_util.keystr(path)} has size "
                    f"{size}, which {parts} devices do not divide. Use a "
                    f"{'size' if axis else 'batch size'} of {' or '.join(map(str, nearest))}."
                )
