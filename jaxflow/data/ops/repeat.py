"""Several passes, each of which is an epoch of its input."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow._loop import loop
from jaxflow.data.core import hashing, leaks, wide
from jaxflow.data.core.arguments import MAX_COUNT, whole_number
from jaxflow.data.core.faults import Fault
from jaxflow.data.core.indexed import Plan, Reordering, Request
from jaxflow.data.core.metadata import Lineage, Mark, Metadata, derive
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.stream import (
    Pipeline,
    Pulled,
    Stateful,
    Stream,
    bound,
    changed_if,
    count_of,
    derive_stream,
    int32,
    iota,
    is_large,
    scatter,
    tree_select,
    varies,
)
from jaxflow.data.core.wide import u64
from jaxflow.data.handles.rebatching import Edit
from jaxflow.data.handles.recipe import Built, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.host.boundary import drawable
from jaxflow.data.host.drawing import Draw, Drawn, draw_all, passed_over
from jaxflow.data.host.nodes import RecordStream, records_from
from jaxflow.data.host.steps import Records

EMPTY_PASSES = 100
"""How many in a row end an endless repeat, if another pass could give other elements."""


_PASS_READS = 64  # However short, a pass takes as long as reading this many elements.


@pytree
class Repeat(Reordering):
    count: int | None = static()
    varying = ()

    def locate(self, request: Request) -> Plan:
        request = request.unbroken()
        passes, index = wide.divide(request.index, self.upstream.size, below=self.size)
        epoch = pass_number(request.epoch, self.count, passes)
        return self.upstream.locate(request.at(index, epoch=epoch))

    def reached(self, count: int) -> list[int]:
        return [min(count, self.upstream.size)]

    def segments(self) -> Segments:
        return self.upstream.segments().repeat(self.size)


def pass_number(epoch: Any, count: int | None, passes: Any) -> Any:
    """Numbering passes like digits makes repeat(a).repeat(b) the same as repeat(a * b)."""
    return epoch * u64(hashing.GOLDEN if count is None else count) + passes


@pytree
class StreamRepeat(RecordStream, Stateful):
    """The state is the pass, how many passes have ended since an element, and the input's."""

    count: int | None = static()

    def start(self) -> Any:
        return wide.zero(), int32(1), self.upstream.start()

    def reads(self, state: Any) -> jax.Array:
        """Counted by whole passes, since each starts the input's count again."""
        (_, passes), *_ = state  # Its low word is enough.
        return passes * jnp.uint32(min(max(self.source_info.longest, _PASS_READS), 2**31))

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        inputs = max(min(capacity, self.upstream.size), 1)

        def goes_on(done: Pulled) -> jax.Array:
            passes, empty_passes, _ = done.state
            more = wide.until(MAX_COUNT if self.count is None else self.count, passes) > 0
            return (
                (done.count < requested)
                & (done.fault == 0)
                & (empty_passes <= self._patience)
                & more
            )

        def step(done: Pulled) -> Pulled:
            (passes, empty_passes, inner), ask = (
                done.state,
                jnp.minimum(requested - done.count, inputs),
            )
            with wide.arithmetic():
                own = wide.pack(pass_number(wide.unpack(epoch), self.count, wide.unpack(passes)))
            block, count, inner, fault = self.upstream.pull(inner, own, ask, inputs)
            ended = (count < ask) & (fault == 0)
            one = ended.astype(jnp.int32)
            if is_large(inner):
                inner = changed_if(ended, lambda _: self.upstream.start(), inner)
            else:
                inner = tree_select(ended, self.upstream.start(), inner)
            state = wide.plus(passes, one), jnp.where(count > 0, 0, empty_passes) + one, inner
            block = scatter(done.block, done.count + iota(inputs), iota(inputs) < count, block)
            return Pulled(block, done.count + count, state, fault)

        return loop(goes_on, step, Pulled(self.blank(capacity), int32(), state, int32()))

    @property
    def _patience(self) -> int:
        """How many empty passes end it. Finitely many passes that differ are all tried."""
        return 1 if not varies(self) else EMPTY_PASSES if self.count is None else 2**31 - 2

    passes_elements = True
    pulls_input_once = True

    def input_epoch(self, state: Any, epoch: int) -> int:
        with wide.arithmetic():
            return int(pass_number(u64(epoch), self.count, u64(count_of(state[0]))))

    def in_other_layout(self, state: Any, epoch: int) -> tuple[Stream, Any] | None:
        """At the end, the device has gone on to a next pass, and the host is still in the last."""
        if not self.count or Lineage.ON_HOST not in self.meta.lineage:
            return None
        passes, first = count_of(state[0]), self.upstream.start()
        records = drawable(self.upstream)
        last_pass = functools.partial(
            records_from, records, epoch=self.input_epoch([self.count - 1], epoch)
        )
        if passes == self.count:
            _, inner = passed_over(last_pass(first), first, math.inf)
            return self, (wide.words_of(passes - 1), int32(), inner)
        if passes == self.count - 1 and not draw_all(last_pass(state[2]), 1).size:
            return self, (wide.words_of(self.count), int32(1), first)
        return None

    def records(self, state: Any, epoch: int) -> Draw:
        passes, empty_passes, first = count_of(state[0]), int(state[1]), state[2]
        inner: Draw | None = None

        def draw(count: int) -> Drawn:
            nonlocal passes, empty_passes, first, inner
            if passes == self.count or empty_passes > self._patience:
                return Drawn(Records([], []), int, Fault.NONE)
            if inner is None:
                inner = records_from(self.upstream, first, self.input_epoch([passes], epoch))
            drawn, done = inner(count), passes
            empty_passes *= not drawn.size
            if drawn.stop == Fault.NONE:
                passes, empty_passes, first = passes + 1, empty_passes + 1, self.upstream.start()
                drawn, inner = drawn._replace(stop=None), None
            return drawn.within(lambda _, own: (done, 0, own))

        return draw


def _changes(upstream: Metadata, count: int | None) -> dict[str, Any]:
    leaks.require_fixed_members("repeat", upstream)
    if count == 1:
        return {"gains": Lineage.REPEATED}
    absorbed = Lineage.RESHUFFLES if count is None else Lineage.NONE
    return {
        "gains": Lineage.REPEATED,
        "loses": Lineage.OVERLAPS_IN_ONE_PASS | absorbed,
        "marks": [mark and Mark.POSITION_IN_EPOCH for mark in upstream.marks],
    }


def build(upstream: Pipeline, count: Any) -> Built:
    if count is not None:
        count = whole_number("repeat", "count (None for endless)", count)
    last = stage("repeat", count=count)
    if upstream.meta.endless and count != 0:
        return upstream, last
    changes = _changes(upstream.meta, count)
    if not isinstance(upstream, Stream):
        endless = count is None and upstream.size > 0
        size = MAX_COUNT if endless else upstream.size * (count or 0)
        meta = derive("repeat", [upstream], size=size, endless=endless, **changes)
        return Repeat(meta, upstream, count), last
    size = MAX_COUNT if count is None else count and bound(upstream, lambda n: n * count)
    meta, info = derive_stream(
        "repeat", [upstream], size=size, has_boundaries=count != 1, endless=count is None, **changes
    )
    if upstream.size < MAX_COUNT:  # A later search must outlast a pass.
        info = info._replace(longest=max(info.longest, upstream.size))
    return StreamRepeat(meta, info, upstream, count), last


def _rebatched(repeat: Edit, position: int) -> int:
    (source,) = repeat.inputs
    if source.is_endless:
        return source.moved(position)
    if repeat.is_stream:
        raise repeat.refusal()
    passes, position = divmod(position, source.size_before() or 1)
    return passes * source.size + source.moved(position)


def _size_before(repeat: Edit, size: int) -> int:
    return size * (repeat.before["count"] or 1)


declare("repeat", Trait.ANY_BATCH_SIZE, _rebatched, _size_before)
