"""Finds where the documents of `pack` or `pad` are, and what their tokens are."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import planning, wide
from jaxflow.data.core.arrays import copy_checked, is_concrete
from jaxflow.data.core.documents import common_token, too_long_for
from jaxflow.data.core.indexed import Operator, Source, is_lookup
from jaxflow.data.core.masked import Masked
from jaxflow.data.core.metadata import Lineage, inputs_of, map_inputs, nodes_of
from jaxflow.data.core.placing import no_mesh, on_one_device
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import Pipeline
from jaxflow.data.host import documents
from jaxflow.data.host.arrow import ArrowRows
from jaxflow.data.host.boundary import as_records, yields_records
from jaxflow.data.host.documents import Spans, token_of
from jaxflow.data.host.iterable import expect_any_size
from jaxflow.data.host.nodes import HasHostForm, step_of
from jaxflow.data.ops import ragged
from jaxflow.data.ops.shared.first_values import first_values
from jaxflow.data.ops.shared.origins import index_arithmetic
from jaxflow.errors import ReadError

_MAX_EMPTY = 10_000


class Located(NamedTuple):
    pipeline: Any
    """Over `Extent`s or padded rows for the device, or over records for the host."""
    token: Spec
    is_on_host: bool


def located(verb: str, pipeline: Pipeline, length: int, too_long: str) -> Located:
    if too_long == "raise" and isinstance(pipeline, Operator):
        _require_fit(verb, pipeline, length)
    meta, document = pipeline.meta, pipeline.meta.spec.tree()
    if (extents := ragged.as_extents(pipeline)) is not None:
        stores = [source.values for source in ragged.stores_of(extents)]
        return Located(extents, _stored_token(verb, stores), False)
    is_undecoded = Lineage.UNDECODED in meta.lineage
    is_padded = isinstance(document, Masked) and np.shape(document.mask) != ()
    if not is_undecoded and (
        is_padded
        or not (Lineage.ONE_BY_ONE in meta.lineage and yields_records(pipeline, of_any_shape=True))
    ):
        return Located(pipeline, _padded_token(verb, meta.spec), False)
    if not all(map(is_concrete, jax.tree.leaves(pipeline))):
        raise TypeError(
            f"{verb}: these documents are read on the host, but their pipeline is traced. Call "
            f"{verb} outside jit and vmap, and pass the dataset in."
        )
    records = as_records(pipeline, of_any_shape=True)
    expect_any_size(records)
    token = _host_token(verb, records)
    return Located(_with_views(records), token, True)


def _stored_token(verb: str, stores: list[Any]) -> Spec:
    """In 32 bits the common type may not hold every value, and compiled code could not say so."""
    token = common_token(verb, list(map(token_of, stores)))
    for store in stores:
        for field, (_, dtype) in zip(jax.tree.leaves(store), token.leaves, strict=True):
            if np.can_cast(field.dtype, dtype):
                continue
            if not is_concrete(field):
                raise TypeError(
                    f"{verb}: traced tokens are {field.dtype}. Convert them to {dtype}."
                )
            _require_held(f"{verb}: a source", field, dtype)
    return token


def _require_held(culprit: str, tokens: jax.Array, dtype: np.dtype[Any]) -> None:
    """The device finds the tokens that may not fit, so only those are fetched."""
    with jax.core.eval_context(), no_mesh():
        suspects = np.asarray(_least_fitting(on_one_device(tokens), dtype))
    copy_checked(culprit, suspects, np.empty(suspects.shape, dtype))


@functools.partial(jax.jit, static_argnums=1)
def _least_fitting(tokens: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """The extremes of all the tokens, and of those that a trip through `dtype` changes."""
    changed = jnp.where(tokens.astype(dtype).astype(tokens.dtype) == tokens, 0, tokens)
    return jnp.stack([each for x in (tokens, changed) for each in (x.min(), x.max())])


def _padded_token(verb: str, spec: Spec) -> Spec:
    document = spec.tree()
    values, mask = document if isinstance(document, Masked) else (document, None)
    shapes = {leaf.shape for leaf in jax.tree.leaves(values)}
    if isinstance(document, Masked):
        shapes = {*(shape[:1] for shape in shapes), getattr(mask, "shape", ())}
    parts = jax.tree.leaves(values, is_leaf=lambda part: isinstance(part, Masked))
    is_nested = any(isinstance(part, Masked) for part in parts)
    if len(shapes) != 1 or len(min(shapes)) != 1 or shapes == {(0,)} or is_nested:
        raise ValueError(
            f"{verb}: the elements are {spec}. Each must be one row of tokens, or a dict of such "
            "rows; where lengths differ, Masked(tokens, mask) with both of one shape."
        )
    return Spec.of(values, skip_axes=1)


def _host_token(verb: str, records: Any) -> Spec:
    """One that holds the tokens of each input, if several take turns."""
    if spans := _spans(records):
        return common_token(verb, [step.token for step in spans])
    tokens, inputs = [_first_token(verb, records)], _taking_turns(records)
    for each in inputs if inputs[1:] else ():
        with contextlib.suppress(ValueError, ReadError):  # It may start with what is never picked.
            tokens.append(_first_token(verb, each))
    return common_token(verb, tokens)


def _taking_turns(node: Any) -> list[Any]:
    if not node.passes_elements or node.zips_inputs:
        return [node]
    return [each for upstream in inputs_of(node) for each in _taking_turns(upstream)]


def _first_token(verb: str, records: Any) -> Spec:
    """That of the first document that has any tokens."""
    first = records.meta.spec.tree()
    first = first.value if isinstance(first, Masked) else first
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(first)}
    if Lineage.UNDECODED not in records.meta.lineage and len(lengths) == 1 and min(lengths) > (0,):
        return token_of(first)
    for number, item in zip(range(_MAX_EMPTY), first_values(verb, records), strict=False):
        try:
            document = documents.arrays_of(item)
        except (ValueError, TypeError) as problem:
            raise ValueError(f"{verb}: document {number:,} cannot be used: {problem}") from None
        if document is not None and len(jax.tree.leaves(document)[0]):
            return token_of(document)
    raise ValueError(
        f"{verb}: the first documents are all empty, so a token has no type. Leave them out."
    )


def _spans(records: Any) -> list[Spans] | None:
    """The sources, if all are flat arrays and their documents are passed on as they are."""
    nodes = nodes_of(records)
    steps = [step_of(node) for node in nodes if not node.passes_elements]
    spans = [step for step in steps if isinstance(step, Spans)]
    return spans if spans == steps and len({node.meta.spec for node in nodes}) == 1 else None


def _with_views(node: Any) -> Any:
    """Lists that go straight into rows are read from Arrow's buffers, and never become Python's."""
    if isinstance(step := step_of(node), ArrowRows) and (views := step.as_views()):
        return dataclasses.replace(node, step=views)
    return map_inputs(_with_views, node) if node.passes_elements else node


def _spans_of(source: Source) -> Spans | None:
    step = step_of(source.on_host() if isinstance(source, HasHostForm) else source)
    return step if isinstance(step, Spans) else None


def _require_fit(verb: str, operator: Operator, length: int) -> None:
    """Where the lengths are known, a document that is too long is refused before any is read."""
    if Lineage.DOCUMENTS not in operator.meta.lineage or not operator.size:
        return
    nodes = nodes_of(operator)
    if not all(map(is_concrete, jax.tree.leaves(operator))) or not all(
        x.passes_elements or isinstance(x, Source) for x in nodes
    ):
        return
    sources = [_spans_of(node) for node in nodes if isinstance(node, Source)]
    spans = [each for each in sources if each is not None]
    if spans != sources or max(each.longest for each in spans) <= length:
        return
    if operator.size > sum(x.size for x in nodes if isinstance(x, Source)):  # It repeats them.
        for upstream in inputs_of(operator):
            _require_fit(verb, upstream, length)
        return
    probe = index_arithmetic(operator)
    for start in range(0, operator.size, documents.CHUNK // 16):
        index = np.arange(start, min(start + documents.CHUNK // 16, operator.size), dtype=np.uint64)
        lookups = filter(is_lookup, jax.tree.leaves(planning.plan_at(probe, index), is_lookup))
        for source, lookup in zip(spans, lookups, strict=True):
            numbers = wide.unpack(lookup.index, np)[lookup.needed].astype(np.int64)
            starts, ends = source.bounds(numbers)
            if len(found := np.flatnonzero(ends - starts > length)):
                problem = too_long_for(verb, (ends - starts)[found[0]], length)
                raise ValueError(f"{verb}: document {numbers[found[0]]:,} {problem}")
