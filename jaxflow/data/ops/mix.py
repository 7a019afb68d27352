"""Endless datasets, interleaved in given shares."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import schedules, wide
from jaxflow.data.core.faults import Fault
from jaxflow.data.core.indexed import Plan, Request, lost_by
from jaxflow.data.core.metadata import derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.schedules import Schedule, Scheduled
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.stream import (
    Pipeline,
    Pulled,
    Reached,
    Stream,
    count_of,
    derive_stream,
    furthest,
    gather,
    int32,
    iota,
    tree_select,
)
from jaxflow.data.core.wide import u64
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.host.combining import in_turns
from jaxflow.data.host.drawing import Draw, Drawn, draw_all
from jaxflow.data.ops.shared.joining import Choice, Joined, common_element, of_one_kind, stacked

_MAX_DRAWN = 128  # The sizes of records are known only once they are drawn.


@pytree
class Mix(Scheduled, Choice):
    schedule: Schedule

    def locate(self, request: Request) -> Plan:
        request = request.each()
        chosen, index = self.schedule.turns(request.index)
        return self.planned(chosen, request.at(index))

    def segments(self) -> Segments:
        raise lost_by("mix")

    def reached(self, count: int) -> list[int]:
        return self.schedule.counts(count)


@pytree
class StreamMix(Scheduled, Joined):
    """The state is the position, and then each input's, after the format's unused counts."""

    schedule: Schedule
    spare_counts: tuple[int, ...] = static()

    def start(self) -> Any:
        return self._state(wide.zero(), super().start())

    def _state(self, position: Any, states: Sequence[Any]) -> Any:
        pairs = zip(self.spare_counts, states, strict=True)
        return position, [([wide.zero()] * count, own) for count, own in pairs]

    def input_states(self, state: Any) -> Sequence[Any]:
        return [own for _, own in state[1]]

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        with wide.arithmetic():
            index = wide.unpack(state[0]) + jnp.arange(capacity, dtype=jnp.uint64)
            chosen = self.schedule.turns(index)[0]
        place = iota(capacity)
        count, block, states, fault = requested, None, [], int32()
        for number, (each, own) in enumerate(
            zip(self.inputs, self.input_states(state), strict=True)
        ):
            turns = (chosen == number) & (place < requested)
            rank = jnp.cumsum(turns, dtype=jnp.int32) - 1
            part = each.pull(own, epoch, rank[-1] + 1, capacity)
            runs_out = jnp.where(turns & (rank >= part.count), place, requested).min()
            why = jnp.where(part.fault > 0, part.fault, Fault.EMPTY_MIX.value)
            count, fault = jnp.minimum(count, runs_out), jnp.where(runs_out < count, why, fault)
            rows = gather(part.block, rank)
            block = rows if block is None else tree_select(turns, rows, block)
            states.append(part.state)
        return Pulled(block, count, self._state(wide.plus(state[0], count), states), fault)

    def records(self, state: Any, epoch: int) -> Draw:
        states = list(self.input_states(state))
        draws, position, stops = self.draws(states, epoch), count_of(state[0]), dict[int, Any]()

        def draw(count: int) -> Drawn:
            nonlocal position
            start, before, count = position, states.copy(), min(count, _MAX_DRAWN)
            turns = self.schedule.turns(np.arange(count, dtype=u64) + u64(start))[0]
            parts, stop = {}, None
            for number in np.unique(turns).tolist():
                own = np.flatnonzero(turns == number)
                parts[number] = part = draw_all(draws[number], len(own) * (number not in stops))
                if part.stop is not None:
                    stops[number] = part.stop
                if part.size < len(own):
                    turns, stop = turns[: own[part.size]], stops[number] or Fault.EMPTY_MIX
            inner = {number: part.state_after for number, part in parts.items()}

            def states_after(count: int) -> list[Any]:
                counts = np.bincount(turns[:count], minlength=len(before)).tolist()
                return [inner[n](x) if x else before[n] for n, x in enumerate(counts)]

            position, states[:] = start + len(turns), states_after(len(turns))
            records = in_turns(turns.tolist(), {n: part.records for n, part in parts.items()})
            nbytes = sum(part.nbytes for part in parts.values())
            return Drawn(records, lambda n: self._state(start + n, states_after(n)), stop, nbytes)

        return draw

    def reached(self, state: Any, ahead: int) -> Reached:
        yield self, furthest(state[0]) + ahead
        yield from super().reached(state, ahead)

    def fits_handle(self, version: int, fields: Collection[str]) -> bool:
        """Version 1 left out the inputs that start with no weight."""
        return version > 1 or not self.schedule.has_idle_inputs


def build(pipelines: Sequence[Pipeline], weights: Any) -> Built:
    phases, inputs = schedules.phases_of(weights, len(pipelines)), of_one_kind(pipelines)
    changes = common_element("mix", inputs)
    for number, each in enumerate(inputs):
        if not each.size:
            raise ValueError(
                f"mix: input {number} is empty. Leave it out, or check that its series are long "
                "enough for its windows and batches."
            )
        if not each.meta.endless:
            raise ValueError(
                f"mix: input {number} ends after {each.size:,} elements at most, and "
                "the weights could not hold from there. Call repeat() on every input, and take(n) "
                "on the mix."
            )
    last = stage("mix", inputs=len(inputs), weights=tuple(phases[0].weights))
    if len(inputs) == 1:
        return inputs[0], last
    changes["cycles"] = schedules.cycles(phases, [each.meta.cycles for each in inputs])
    order, spare_counts = schedules.stored_order(phases[0].tree, len(inputs))
    schedule, ordered = Schedule.of(phases, order), tuple(inputs[number] for number in order)
    if isinstance(inputs[0], Stream):
        fields = derive_stream("mix", inputs, has_boundaries=True, **changes)
        return StreamMix(*fields, ordered, schedule, spare_counts), last
    size = schedules.countable(phases, [each.size for each in inputs])
    return Mix(derive("mix", inputs, size=size, **changes), *stacked(ordered), schedule), last
