"""Tuples of elements at the same position."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxflow.data.core import leaks, segments
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.faults import Fault
from jaxflow.data.core.indexed import Operator, Plan, Request
from jaxflow.data.core.metadata import ENDLESS_REMEDY, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import Pipeline, Pulled, Stream, derive_stream
from jaxflow.data.handles.rebatching import Edit
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import declare
from jaxflow.data.host.boundary import PlacesItself
from jaxflow.data.host.combining import Zipping, zipped
from jaxflow.data.host.drawing import Draw, Drawn, draw_all
from jaxflow.data.host.holding import holding
from jaxflow.data.host.nodes import RecordOperator, decoder_of, records_at
from jaxflow.data.host.ports import Ports
from jaxflow.data.host.steps import Records, Step
from jaxflow.data.host.views import draws_in_step
from jaxflow.data.ops.shared.joined_views import placed_with_views
from jaxflow.data.ops.shared.joining import Joined, of_one_kind
from jaxflow.data.ops.shared.unshared_views import checked_on_device


@pytree
class Zip(RecordOperator):
    inputs: tuple[Operator, ...]

    def locate(self, request: Request) -> Plan:
        return [operator.locate(request) for operator in self.inputs]

    def assemble(self, plan: Plan, axes: int) -> Element:
        return tuple(x.assemble(part, axes) for x, part in zip(self.inputs, plan, strict=True))

    def reached(self, count: int) -> list[int]:
        return [count] * len(self.inputs)

    def segments(self) -> Segments:
        return segments.overlay([operator.segments() for operator in self.inputs], self.size)

    passes_elements = zips_inputs = True

    def records(self, plan: Plan) -> Records:
        return zipped([records_at(x, part) for x, part in zip(self.inputs, plan, strict=True)])

    @property
    def decoder(self) -> Step:
        return Zipping(list(map(decoder_of, self.inputs)))


@pytree
class StreamZip(PlacesItself, Joined):
    holds_records: bool = static(default=False)
    """Whether one view may run far ahead of another, over records that differ at each read."""
    zips_inputs = True

    def placed(self, ports: Ports) -> Stream:
        stream = placed_with_views(self, ports, _indexed_zip)
        return holding(stream, ports) if self.holds_records else stream

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        parts = [
            x.pull(own, epoch, requested, capacity)
            for x, own in zip(self.inputs, state, strict=True)
        ]
        count = functools.reduce(jnp.minimum, (part.count for part in parts))
        # Endless inputs follow the finite ones, and what they meet after that does not matter.
        finite = [p for p, x in zip(parts, self.inputs, strict=True) if not x.meta.endless]
        level = jnp.stack([(p.count == count) & (p.fault == 0) for p in finite or parts])
        ends = level.all() if finite else level.any()  # An endless input may prove to be empty.
        faults = jnp.stack([jnp.where(part.count == count, part.fault, 0) for part in parts]).max()
        fault = jnp.where(ends, 0, jnp.where(faults > 0, faults, Fault.UNEQUAL_LENGTHS.value))
        return Pulled(tuple(p.block for p in parts), count, [p.state for p in parts], fault)

    def records(self, state: Any, epoch: int) -> Draw:
        draws = draws_in_step(self.inputs, state, epoch)
        finite = [n for n, each in enumerate(self.inputs) if not each.meta.endless]
        lead, stops = min(finite, default=0), dict[int, Any]()

        def own(number: int, count: int, max_bytes: float = math.inf) -> Drawn:
            part = draw_all(draws[number], 0 if number in stops else count, max_bytes)
            if part.stop is not None:
                stops[number] = part.stop
            return part

        def draw(count: int) -> Drawn:
            first = own(lead, count, BLOCK_BYTES)
            parts = [first if n == lead else own(n, first.size) for n in range(len(draws))]
            records, states = zipped([x.records for x in parts]), [x.state_after for x in parts]
            stop = None
            if short := [
                n for n, x in enumerate(parts) if x.size == len(records.payloads) < first.size
            ]:
                stop = stops[short[0]] or (Fault.UNEQUAL_LENGTHS if finite else Fault.NONE)
            elif lead in stops:  # The other finite inputs must end here too.
                longer = [n for n in finite if own(n, 1).size]
                failed = next(filter(None, (stops.get(n) for n in finite or [lead])), Fault.NONE)
                stop = failed or (Fault.UNEQUAL_LENGTHS if longer else Fault.NONE)
            nbytes = sum(x.nbytes for x in parts)
            return Drawn(records, lambda count: [each(count) for each in states], stop, nbytes)

        return draw

    @property
    def decoder(self) -> Step:
        return Zipping(list(map(decoder_of, self.inputs)))


def build(pipelines: Sequence[Pipeline]) -> Built:
    return checked_on_device(side_by_side("zip", pipelines)), stage("zip", inputs=len(pipelines))


def side_by_side(verb: str, pipelines: Sequence[Pipeline]) -> Pipeline:
    inputs = tuple(of_one_kind(pipelines))
    metas, size = [each.meta for each in inputs], min(each.size for each in inputs)
    lengths = [meta.size for meta in metas if not meta.endless]
    changes: dict[str, Any] = {
        "size": size,
        "endless": not lengths,
        "spec": Spec.of(tuple(meta.spec.tree() for meta in metas)),
        "marks": leaks.zipped_marks(metas),
        "computes": False,
    }
    if isinstance(inputs[0], Stream):
        return StreamZip(*derive_stream(verb, inputs, **changes), inputs)
    if len(set(lengths)) > 1:
        raise ValueError(
            f"zip: the lengths {lengths} differ, so some elements would be lost. "
            f"Call take({min(lengths)}) on the longer inputs, or repeat() on the shorter."
        )
    if lengths and size < lengths[0]:
        raise ValueError(
            f"zip: an endless input can count only {size:,} of the {lengths[0]:,} elements "
            f"needed. {ENDLESS_REMEDY}"
        )
    return Zip(derive(verb, inputs, **changes), inputs)


def _indexed_zip(inputs: Sequence[Operator]) -> Operator:
    return cast(Operator, side_by_side("zip", inputs))


def _rebatched(change: Edit, position: int) -> int:
    positions = {each.moved(position) for each in change.inputs}
    if len(positions) > 1:
        raise change.refusal()
    return positions.pop()


declare("zip", rebatched=_rebatched)
