"""Checks the arguments of `pack`, and chooses where it runs."""

from dataclasses import replace
from typing import Any

import jax

from jaxflow.data.core import leaks
from jaxflow.data.core.arguments import flag, whole_number
from jaxflow.data.core.documents import MAX_LENGTH, checked_too_long
from jaxflow.data.core.indexed import Operator
from jaxflow.data.core.masked import Masked
from jaxflow.data.core.metadata import Lineage, Mark
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import Pipeline, bound, derive_stream, require_buffer
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.host.nodes import steps_of
from jaxflow.data.host.ports import SCALAR
from jaxflow.data.ops import ragged
from jaxflow.data.ops.pack import rule
from jaxflow.data.ops.pack.on_device import DevicePack
from jaxflow.data.ops.pack.on_host import HostPack, Packing
from jaxflow.data.ops.shared.documents import located
from jaxflow.data.ops.shared.in_order import as_stream


def build(pipeline: Pipeline, length: Any, whole_documents: Any, too_long: Any) -> Built:
    length = whole_number("pack", "length", length, minimum=1)
    whole_documents = flag("pack", "whole_documents", whole_documents)
    too_long = checked_too_long("pack", too_long, ("split", "truncate", "drop", "raise"))
    require_buffer("pack", "length", length)
    documents, token, is_on_host = located("pack", pipeline, length, too_long)
    spec, upstream = _row_spec(token, length), as_stream(documents)
    is_ragged = is_on_host or documents.meta.spec == ragged.EXTENT
    is_planned = is_ragged and isinstance(documents, Operator)
    shape = pipeline.meta.spec.leaves[0][0]
    width = MAX_LENGTH if is_ragged else shape[0]
    pieces, marks = -(-width // length), leaks.marks_of(pipeline.meta)
    is_free = is_on_host and all(step.is_free for step in steps_of(upstream))
    meta, info = derive_stream(
        "pack",
        [upstream],
        size=bound(upstream, lambda n: n * pieces if whole_documents else -(-n * width // length)),
        spec=spec,
        computes=False,
        gains=leaks.picking_by(
            "pack", pipeline.meta, marks.mask if isinstance(marks, Masked) else Mark.NONE
        )
        | (Lineage.ON_HOST if is_on_host else Lineage.NONE),
        loses=Lineage.UNDECODED
        | Lineage.DOCUMENTS
        | (Lineage.ONE_BY_ONE if is_free else Lineage.NONE),
        cycles=(),
    )
    info = info._replace(longest=info.longest * (1 if is_ragged else pieces))
    spare = 0 if is_planned else min(*shape[:1], length) if shape else 0
    fields = meta, info, upstream, length, whole_documents, too_long, token, spare, is_planned
    settings = {"length": length, "whole_documents": whole_documents, "input": pipeline.meta.spec}
    last = stage("pack", **settings, **({} if too_long == "split" else {"too_long": too_long}))
    if is_on_host:
        return HostPack(*fields, Packing(token, length, spec)), replace(last, has_any_shape=True)
    return DevicePack(*fields), last


def _row_spec(token: Spec, length: int) -> Spec:
    fields = token.tree(length)
    if not isinstance(fields, dict | jax.ShapeDtypeStruct):
        raise TypeError(
            f"pack: a token is {token}, and its fields have no names. Make each document an array, "
            "or a dict of arrays."
        )
    if isinstance(fields, dict) and (taken := fields.keys() & set(rule.LABELS)):
        raise ValueError(
            f"pack: the documents have a field {min(taken)!r}, and pack adds one of that name. "
            "Rename yours."
        )
    label = jax.ShapeDtypeStruct((length,), SCALAR.dtype)
    return Spec.of(rule.labelled(fields, label, label))


declare("pack", Trait.HOLDS_ELEMENTS | Trait.READS_RECORDS)
