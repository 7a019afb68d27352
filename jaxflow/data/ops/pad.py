"""Each document in a row of its own, with a mask."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow._elementwise import constant, select
from jaxflow.data.core.arguments import whole_number
from jaxflow.data.core.documents import checked_too_long
from jaxflow.data.core.indexed import Operator, Plan, Unary
from jaxflow.data.core.masked import Masked, poison_unless
from jaxflow.data.core.metadata import Lineage, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import Pipeline, iota, require_buffer
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.host.documents import Padding, padded_spec
from jaxflow.data.host.nodes import decoder_of
from jaxflow.data.ops import map_elements, ragged
from jaxflow.data.ops.host_map import HostMap, StreamHostMap
from jaxflow.data.ops.shared.documents import located


@pytree
class Pad(Unary):
    """Over the `Extent`s of documents on the device."""

    length: int = static()
    token: Spec = static()
    truncates: bool = static()
    moves_rows = False

    def assemble(self, plan: Plan, axes: int) -> Element:
        documents = ragged.documents(self.upstream, self.upstream.assemble(plan, axes))
        padded = _padded(documents, self.length, self.token)
        # Only traced offsets can have let a longer document through.
        return padded if self.truncates else poison_unless(documents.lengths <= self.length, padded)


def _padded(documents: ragged.Documents, length: int, token: Spec) -> Masked:
    place = jnp.expand_dims(iota(length), range(documents.starts.ndim))
    mask, index = place < documents.lengths[..., None], documents.starts[..., None] + place
    sources = jax.tree.map(lambda x: jnp.broadcast_to(x[..., None], mask.shape), documents.sources)
    tokens = documents.read(index, sources, token)
    return Masked(jax.tree.map(lambda x: select(mask, x, constant(x, 0)), tokens), mask)


@functools.cache  # Under a mesh, the pipeline needs the function alive.
def _resizing(length: int, token: Spec) -> Any:
    def resized(row: Element) -> Masked:
        documents = ragged.unpadded(jax.tree.map(lambda x: x[None], row))
        return jax.tree.map(lambda x: x[0], _padded(documents, length, token))

    return resized


def build(pipeline: Pipeline, length: Any, too_long: Any) -> Built:
    length = whole_number("pad", "length", length, minimum=1)
    too_long = checked_too_long("pad", too_long, ("raise", "truncate"))
    require_buffer("pad", "length", length)
    upstream, token, is_on_host = located("pad", pipeline, length, too_long)
    last = stage("pad", length=length, too_long=too_long)
    if not is_on_host and upstream.meta.spec != ragged.EXTENT:
        if too_long == "raise" and (width := upstream.meta.spec.leaves[0][0][0]) > length:
            raise ValueError(
                f"pad: these rows have room for {width:,} tokens, so some may have more than "
                f'{length:,}. Pad to {width:,} or more, or pass too_long="truncate".'
            )
        return map_elements.build(upstream, _resizing(length, token))[0], last
    meta = derive(
        "pad",
        [upstream],
        spec=padded_spec(token, length),
        computes=False,
        gains=Lineage.ON_HOST if is_on_host else Lineage.NONE,
        loses=Lineage.UNDECODED | Lineage.DOCUMENTS,
    )
    if not is_on_host:
        return Pad(meta, upstream, length, token, too_long == "truncate"), last
    step = Padding(decoder_of(upstream), token, length, too_long)
    if isinstance(upstream, Operator):
        return HostMap(meta, upstream, step, None), last
    return StreamHostMap(meta, upstream.source_info, upstream, step, None), last


declare("pad", Trait.READS_RECORDS)
