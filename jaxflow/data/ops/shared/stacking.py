"""Plans many inputs of a `concatenate` or `mix` as one, so that each element reads only its own.

Inputs are *stacked* if they apply the same verbs to arrays on the device. Their sources are joined
into one, and their keys and sizes become tables. Each element then runs a single copy of the verbs,
with the numbers of its own input.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import index_tables
from jaxflow.data.core.arrays import MAX_ROWS, join_rows
from jaxflow.data.core.budget import COPY_BYTES
from jaxflow.data.core.indexed import Operator, Plan, Request, Unary, rows_at
from jaxflow.data.core.metadata import nodes_of
from jaxflow.data.core.placing import no_mesh
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.ops.shared.boundaries import ManySegments, OneSegment
from jaxflow.data.ops.shared.slices import Slice
from jaxflow.data.ops.sources import Arrays


@pytree
class Stack:
    template: Operator
    """The first of the inputs, over the joined sources."""
    tables: list[Any]
    """For each of its varying fields, a row for each input, or None if all have the same."""
    members: tuple[int, ...] = static()
    """Which inputs these are."""

    def locate(self, rows: Any, request: Request) -> Plan:
        """`rows` says which of the members each element is from."""
        shape = rows.shape
        fields = jax.tree.map(
            lambda x: x.reshape(-1), (request.index, request.epoch, request.padding)
        )

        def plan(row: Any, fields: Any) -> Plan:
            own = request.at(fields[0], epoch=fields[1], padding=fields[2])
            return self._member(row).locate(own)

        if request.xp is not np:
            plans = jax.vmap(plan)(rows.reshape(-1), fields)
        else:
            order, counts = np.argsort(rows.ravel(), kind="stable"), np.bincount(rows.ravel())
            groups = enumerate(np.split(order, np.cumsum(counts)[:-1]))
            parts = [plan(row, rows_at(fields, own)) for row, own in groups if len(own)]
            plans = rows_at(jax.tree.map(lambda *x: np.concatenate(x), *parts), np.argsort(order))
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), plans)

    def _member(self, row: Any) -> Operator:
        tables = iter(self.tables)

        def own(value: Any, _: bool) -> Any:
            if (table := next(tables)) is None:
                return value
            if isinstance(row, int):
                entry = np.asarray(table)[row : row + 1]
                return int(index_tables.load(entry)[0]) if isinstance(value, int) else entry[0]
            return (
                index_tables.look_up(table, row)
                if isinstance(value, int)
                else jnp.asarray(table)[row]
            )

        return _with_fields(self.template, own)


def _with_fields(node: Any, change: Callable[[Any, bool], Any]) -> Any:
    """Changes each varying field. The flag marks those of which the most is needed."""
    if isinstance(node, int | jax.Array | np.ndarray):
        return change(node, False)
    if getattr(node, "varying", None) is None:
        return node
    changes = {name: _with_fields(getattr(node, name), change) for name in node.varying}
    changes |= {name: change(getattr(node, name), True) for name in getattr(node, "largest", ())}
    if isinstance(node, Unary):
        changes["meta"] = node.meta._replace(size=change(node.size, False))
        changes["upstream"] = _with_fields(node.upstream, change)
    return dataclasses.replace(node, **changes)


def _over(node: Any, joined: Any, start: int) -> Any:
    """The verbs, reading their source as a stretch of `joined`."""
    if not isinstance(node, Unary):
        return Slice(node.meta, joined, start)
    upstream = _over(node.upstream, joined, start)
    is_boundary = isinstance(node, OneSegment | ManySegments)
    return upstream if is_boundary else dataclasses.replace(node, upstream=upstream)


def _form(operator: Operator) -> Hashable:
    """Equal for inputs that can be stacked, and None for one that cannot."""
    *verbs, source = nodes_of(operator)
    if type(source) is not Arrays or not source.is_readable:
        return None
    if any(x.varying is None and not isinstance(x, OneSegment | ManySegments) for x in verbs):
        return None
    blank = _with_fields(_over(operator, None, 0), lambda value, _: np.shape(value) or None)
    leaves, structure = jax.tree.flatten(blank)
    return structure, *(x if isinstance(x, int) else id(x) for x in leaves)


def stacks_of(inputs: Sequence[Operator]) -> tuple[Stack, ...]:
    alike = collections.defaultdict(list)
    for number, each in enumerate(inputs):
        alike[_form(each)].append(number)
    groups = (members for form, members in alike.items() if form and len(members) > 1)
    stacks = (_stack([inputs[n] for n in members], tuple(members)) for members in groups)
    return tuple(filter(None, stacks))


def _stack(inputs: list[Operator], members: tuple[int, ...]) -> Stack | None:
    """None if the joined sources would be too large."""
    sources = [nodes_of(each)[-1] for each in inputs]
    tokens = [tuple(map(id, jax.tree.leaves(source.tree))) for source in sources]
    distinct = dict(zip(tokens, sources, strict=True))
    *starts, size = itertools.accumulate((x.size for x in distinct.values()), initial=0)
    joined = sources[0]
    if len(distinct) > 1:
        if size > MAX_ROWS or size * joined.meta.spec.nbytes > COPY_BYTES:
            return None
        with jax.core.eval_context(), no_mesh():
            tree = join_rows("joining", [source.tree for source in distinct.values()])[0]
        joined = Arrays(joined.meta._replace(size=size), tree)
    start_of, fields = dict(zip(distinct, starts, strict=True)), [list[Any]() for _ in inputs]
    chains = [_over(x, joined, start_of[token]) for x, token in zip(inputs, tokens, strict=True)]
    for chain, own in zip(chains, fields, strict=True):
        _with_fields(chain, lambda value, _, own=own: own.append(value))  # type: ignore[misc]
    columns, tables = zip(*fields, strict=True), list[Any]()

    def shared(value: Any, is_largest: bool) -> Any:
        column = next(columns)
        tables.append(None if is_largest else _table(column))
        return max(column) if is_largest else value

    return Stack(_with_fields(chains[0], shared), tables, members)


def _table(column: Sequence[Any]) -> Any:
    if isinstance(column[0], int):
        return index_tables.store(np.array(column, np.int64)) if len(set(column)) > 1 else None
    if any(isinstance(each, jax.core.Tracer) for each in column):
        return jnp.stack(column)
    return index_tables.store(np.stack(column).astype(np.int64))
