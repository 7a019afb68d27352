"""Puts sources and states on many devices, with no communication between processes."""

import contextlib
import math
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from jaxflow._elementwise import is_key
from jaxflow.data.core.pytree import pytree, static


@pytree
class Shares:
    """Arrays whose rows are split evenly over devices, and are never replicated."""

    tree: Any
    layout: NamedSharding = static()
    rows: int = static()
    """On each device."""

    @property
    def axes(self) -> tuple[Any, ...]:
        return mesh_axes(self.layout, 0)

    def on(self, mesh: Any) -> "Shares":
        """Split over all the axes of another mesh of the same devices."""
        if mesh == self.layout.mesh:
            return self
        layout, total = (
            NamedSharding(mesh, jax.P(mesh.axis_names)),
            len(jax.tree.leaves(self.tree)[0]),
        )
        if layout.device_set != self.layout.device_set or total % mesh.size:
            raise ValueError(
                f"A source's {total:,} rows are split over {self.layout.mesh.devices.tolist()}, "
                f"and cannot be read on {mesh.devices.tolist()}. Use the same mesh for both."
            )
        return Shares(jax.device_put(self.tree, layout), layout, total // mesh.size)


def _is_shares(part: Any) -> bool:
    return isinstance(part, Shares)


def shares_in(tree: Any) -> list[Shares]:
    return list(filter(_is_shares, jax.tree.leaves(tree, is_leaf=_is_shares)))


def specs_of(tree: Any) -> Any:
    """How `shard_map` takes a pipeline."""
    return jax.tree.map(
        lambda part: jax.P(part.axes) if _is_shares(part) else jax.P(), tree, is_leaf=_is_shares
    )


def mesh_axes(sharding: NamedSharding, axis: int) -> tuple[Any, ...]:
    """Those that split that axis of an array."""
    entry = sharding.spec[axis] if axis < len(sharding.spec) else None
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def part_count(sharding: NamedSharding, axis: int) -> int:
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes(sharding, axis))


def replicated(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(sharding.mesh, jax.P(), memory_kind=sharding.memory_kind)


def replicate(tree: Any, sharding: NamedSharding | None) -> Any:
    """A whole copy of each array but `Shares` on every device. Every process brings its own."""
    if sharding is None:
        return jax.device_put(tree)
    target = replicated(sharding)

    def place(leaf: Any) -> Any:
        if isinstance(leaf, Shares):
            return leaf.on(sharding.mesh)
        if isinstance(leaf, jax.core.Tracer) or getattr(leaf, "sharding", None) == target:
            return leaf
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            if not leaf.is_fully_replicated:
                raise ValueError(
                    f"A source of shape {leaf.shape} is split over processes, but every device "
                    "needs all of its rows. Split it along its first axis alone, or load it whole "
                    "in each process."
                )
            leaf = leaf.addressable_data(0)
        if target.is_fully_addressable:
            return jax.device_put(leaf, target)
        if jax.typeof(leaf).weak_type:  # Assembling it from copies would lose that.
            return jax.jit(lambda x: x, out_shardings=target)(leaf)
        # device_put would first gather every process's copy, to compare them.
        copies = [jax.device_put(leaf, device) for device in target.mesh.local_devices]
        return jax.make_array_from_single_device_arrays(leaf.shape, target, copies)

    # A source that several inputs share, such as the parts of a split, is copied once.
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_shares)
    distinct = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array | Shares)}
    with jax.core.eval_context():  # Concrete arrays stay concrete, even inside a trace.
        placed = {token: place(leaf) for token, leaf in distinct.items()}
        leaves = [placed[id(leaf)] if id(leaf) in placed else place(leaf) for leaf in leaves]
    return jax.tree.unflatten(structure, leaves)


def placed_for(pipeline: Any, state: Any) -> Any:
    """A state from other devices, or from storage, moved to where the pipeline runs."""
    return state if pipeline.devices is None else replicate(state, pipeline.devices)


Home = Any
"""A device or a `NamedSharding` over a mesh. None stands for JAX's default device."""


def home_of(tree: Any) -> Home:
    """Where a program over these arrays runs: on a mesh that is set, or with any that is committed.

    Its results are committed there. Were they fed back in place of arrays that were not, the
    program would compile again.
    """
    if not (mesh := jax.sharding.get_mesh()).empty:
        return NamedSharding(mesh, jax.P())
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and leaf.committed:
            if isinstance(leaf.sharding, NamedSharding):
                return NamedSharding(leaf.sharding.mesh, jax.P())
            return next(iter(leaf.devices())) if len(leaf.devices()) == 1 else None
    return None


def placed_at(tree: Any, home: Home) -> Any:
    """With each array moved there, unless it is committed to a place already."""

    def is_loose(leaf: Any) -> bool:
        if isinstance(leaf, jax.Array):
            return home is not None and not leaf.committed
        return isinstance(leaf, np.ndarray | np.generic | bool | int | float | complex)

    leaves, structure = jax.tree.flatten(tree)
    if not (loose := list(filter(is_loose, leaves))):
        return tree
    put: Any = replicate if isinstance(home, NamedSharding) else jax.device_put
    moved = iter(put(loose, home))
    return jax.tree.unflatten(structure, [next(moved) if is_loose(x) else x for x in leaves])


def copied(tree: Any) -> Any:
    """In buffers of their own, which may be donated."""
    places = jax.tree.map(lambda array: array.sharding if array.committed else None, tree)
    return jax.device_put(tree, places, may_alias=False)


def part_on(device: Any, array: jax.Array) -> jax.Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)


def on_one_device(tree: Any) -> Any:
    """Of each replicated array, this process's first copy. `Shares` need all of theirs."""

    def first(leaf: Any) -> Any:
        is_spread = isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)
        return leaf.addressable_data(0) if is_spread and leaf.is_fully_replicated else leaf

    return tree if shares_in(tree) else jax.tree.map(first, tree)


def is_in_host_memory(array: Any) -> bool:
    """Whether NumPy can view it where it lies. Of any other array, fetch only what is needed."""
    if not isinstance(array, jax.Array):
        return True
    return array.is_fully_replicated and all(each.platform == "cpu" for each in array.devices())


def to_host(array: jax.Array) -> np.ndarray[Any, Any]:
    """The whole array. If it is split over processes, all of them must call this."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(jax.device_get(array))
    return multihost_utils.process_allgather(array, tiled=True)


def in_numpy(tree: Any) -> Any:
    """But for keys, which NumPy cannot hold."""
    return jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), tree)


def dealt_out(block: Any, sharding: NamedSharding | None) -> Any:
    """A block that one device holds, with each element split as `sharding` says."""
    if sharding is None:
        return block

    def place(array: Any) -> jax.Array:
        target = sharding.update(spec=jax.P(None, *sharding.spec[: array.ndim - 1]))
        if target.is_fully_addressable:
            return jax.device_put(array, target)
        return jax.make_array_from_callback(array.shape, target, np.asarray(array).__getitem__)

    return jax.tree.map(place, block)


def no_mesh() -> contextlib.AbstractContextManager[Any]:
    """Sets aside any mesh that the user has set: shards have devices of their own."""
    is_set = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()
