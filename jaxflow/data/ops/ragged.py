"""Documents on the device: as flat arrays with offsets, or as rows with padding."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._elementwise import row
from jaxflow.data.core.arrays import is_concrete
from jaxflow.data.core.documents import MAX_LENGTH
from jaxflow.data.core.indexed import Operator, Plan, Request
from jaxflow.data.core.masked import Masked
from jaxflow.data.core.metadata import Lineage, Node, map_inputs, nodes_of, require_decoded
from jaxflow.data.core.placing import is_in_host_memory
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import gather, iota, scatter, tree_select
from jaxflow.data.handles.fingerprints import SampledSource
from jaxflow.data.host.documents import DeviceSpans, Spans
from jaxflow.data.host.loading import HostSource
from jaxflow.data.host.nodes import HasHostForm
from jaxflow.data.host.ports import SCALAR
from jaxflow.data.ops.shared import bits

_MAX_SOURCES = 4  # Each token is looked up in all of them, so more are quicker on the host.


class Extent(NamedTuple):
    """Where a document's tokens are."""

    start: Any
    length: Any
    source: Any


@pytree
class Ragged(HasHostForm, SampledSource):
    """Users cannot read it. For `pack` and `pad`, its elements are `Extent`s."""

    values: Element
    offsets: jax.Array
    number: int = static(default=0)

    def locate(self, request: Request) -> Plan:
        return request.each().within(self.size).index.astype(np.int32)

    def assemble(self, plan: Plan, axes: int) -> Element:
        require_decoded("reading", self.meta)
        start, end = (gather(jnp.asarray(self.offsets), index) for index in (plan, plan + 1))
        return Extent(start, end - start, jnp.full_like(start, self.number))

    def on_host(self) -> HostSource:
        return self._on_host

    @functools.cached_property
    def _on_host(self) -> HostSource:
        meta = self.meta._replace(lineage=self.meta.lineage | Lineage.ON_HOST)
        spans = Spans if all(map(is_in_host_memory, jax.tree.leaves(self.values))) else DeviceSpans
        return HostSource(meta, spans(self.values, self.offsets), identity=self.identity)

    def fingerprint(self) -> str | None:
        is_readable = all(map(is_concrete, jax.tree.leaves(self)))
        return self._on_host.fingerprint() if is_readable else None


def _store(source: Ragged) -> tuple[int, ...]:
    """Equal for sources that share their very arrays."""
    return tuple(map(id, jax.tree.leaves(source.values)))


def as_extents(pipeline: Node) -> Operator | None:
    """The pipeline over `Extent`s, if it only picks among documents that are on the device."""
    nodes = nodes_of(pipeline)
    sources = {_store(node): None for node in nodes if isinstance(node, Ragged)}
    picks = all(
        isinstance(x, Ragged) or (isinstance(x, Operator) and x.passes_elements) for x in nodes
    )
    if not (picks and sources and len({node.meta.spec for node in nodes}) == 1):
        return None
    is_traced = not all(map(is_concrete, jax.tree.leaves(pipeline)))
    if len(sources) > _MAX_SOURCES and not is_traced:
        return None

    def changed(node: Any) -> Any:
        lineage = node.meta.lineage & ~(Lineage.UNDECODED | Lineage.DOCUMENTS)
        meta = node.meta._replace(spec=EXTENT, lineage=lineage)
        own = {"number": list(sources).index(_store(node))} if type(node) is Ragged else {}
        return dataclasses.replace(map_inputs(changed, node), meta=meta, **own)

    return changed(pipeline)


EXTENT = Spec.of(Extent(SCALAR, SCALAR, SCALAR))


def stores_of(pipeline: Node) -> list[Ragged]:
    """The sources of a pipeline over `Extent`s, in the order of their numbers."""
    return list({x.number: x for x in nodes_of(pipeline) if isinstance(x, Ragged)}.values())


class Documents(NamedTuple):
    """A block of them."""

    starts: jax.Array
    lengths: jax.Array
    sources: jax.Array | None
    """The number of each one's store, if there are several."""
    stores: Sequence[Element]
    mask: jax.Array | None = None
    """If they came as padded rows, which entries of those were tokens."""

    @property
    def width(self) -> int:
        return MAX_LENGTH if self.mask is None else self.mask.shape[1]

    def read(self, index: jax.Array, sources: jax.Array | None, token: Spec) -> Element:
        def own(store: Element) -> Element:
            return jax.tree.map(
                lambda x, like: x.astype(like.dtype), gather(store, index), token.tree()
            )

        tokens = own(self.stores[0])
        for number, store in enumerate(self.stores[1:], 1):
            tokens = tree_select(jnp.equal(sources, number), own(store), tokens)  # type: ignore[arg-type]
        return tokens

    def tokens_before(self, entry: jax.Array) -> jax.Array:
        """In the first document."""
        if self.mask is None:
            return entry
        return (self.mask[0] & (iota(self.width) < entry)).sum(dtype=jnp.int32)

    def entry_after(self, document: jax.Array, tokens: jax.Array) -> jax.Array:
        """The place that follows that many of a document's tokens."""
        if self.mask is None:
            return tokens
        before = bits.Counts.of(row(self.mask, document)).before_each()[: self.width]
        return (before < tokens).sum(dtype=jnp.int32)


def documents(pipeline: Node, block: Element) -> Documents:
    """Those in a block of the pipeline's elements."""
    if isinstance(block, Extent):
        stores = [jax.tree.map(jnp.asarray, source.values) for source in stores_of(pipeline)]
        return Documents(block.start, block.length, block.source if stores[1:] else None, stores)
    return unpadded(block)


def unpadded(block: Element) -> Documents:
    values, mask = block if isinstance(block, Masked) else (block, None)
    count, width = jax.tree.leaves(values)[0].shape[:2]
    tokens = jax.tree.map(lambda x: x.reshape(count * width, *x.shape[2:]), values)
    starts = iota(count) * width
    if mask is None:
        return Documents(
            starts,
            jnp.full(count, width, jnp.int32),
            None,
            [tokens],
            jnp.ones((count, width), bool),
        )
    mask = mask.astype(bool)  # Tokenizers give masks of integers.
    lengths = mask.sum(1, dtype=jnp.int32)

    def closed_up(tokens: Element) -> Element:
        before = bits.Counts.of(mask.ravel()).before_each()[: count * width].reshape(mask.shape)
        return scatter(
            tokens, (before - before[:, :1] + starts[:, None]).ravel(), mask.ravel(), tokens
        )

    has_gaps = (mask[:, 1:] & ~mask[:, :-1]).any()
    return Documents(
        starts, lengths, None, [jax.lax.cond(has_gaps, closed_up, lambda x: x, tokens)], mask
    )


def documents_for(pipeline: Node, tokens: int) -> int:
    """How many documents will usually hold that many tokens."""
    if pipeline.meta.spec != EXTENT:
        return -(-2 * tokens // pipeline.meta.spec.leaves[0][0][0]) + 8
    means = (len(jax.tree.leaves(x.values)[0]) // max(x.size, 1) for x in stores_of(pipeline))
    return 3 * tokens // (2 * min(max(min(means, default=1), 1), 96)) + 32
