"""Keeps Flax NNX variables that a carry holds twice, such as tied weights, as one.

Flattened as a plain pytree, each reference would become a variable of its own and train apart.
"""

import sys
from typing import Any

import jax

from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import path_name


@pytree
class Tied:
    """A carry with its NNX objects split into a graph and a state, which has each variable once."""

    structure: Any = static()
    in_graph: tuple[bool, ...] = static()
    graph: Any = static()
    state: Any
    others: list[Any]


def tie(carry: Any) -> Any:
    """The carry as a pytree that is safe to flatten: itself, unless it shares variables."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return carry
    leaves = jax.tree.leaves(carry, is_leaf=lambda x: isinstance(x, nnx.Variable))
    variables = [id(leaf) for leaf in leaves if isinstance(leaf, nnx.Variable)]
    if len(set(variables)) == len(variables):
        return carry

    def is_nnx(node: Any) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    nodes, structure = jax.tree.flatten(carry, is_leaf=is_nnx)
    graph, state = nnx.split([node for node in nodes if is_nnx(node)])
    others = [node for node in nodes if not is_nnx(node)]
    return Tied(structure, tuple(map(is_nnx, nodes)), graph, state, others)


def untie(carry: Any) -> Any:
    if not isinstance(carry, Tied):
        return carry
    objects = iter(sys.modules["flax.nnx"].merge(carry.graph, carry.state, copy=True))
    others = iter(carry.others)
    nodes = [next(objects if in_graph else others) for in_graph in carry.in_graph]
    return jax.tree.unflatten(carry.structure, nodes)


def own_paths(carry: Any) -> list[tuple[Any, ...]]:
    """Where each leaf is in the carry that `tie` was given. A shared one is at its first place."""
    if not isinstance(carry, Tied):
        return [path for path, _ in jax.tree.leaves_with_path(carry)]
    nodes = jax.tree.leaves_with_path(jax.tree.unflatten(carry.structure, carry.in_graph))
    paths = []
    for in_graph, part in (True, carry.state), (False, carry.others):
        places = [path for path, is_nnx in nodes if is_nnx == in_graph]
        for (first, *rest), _ in jax.tree.leaves_with_path(part):
            paths.append((*places[int(path_name([first]))], *rest))
    return paths
