"""A Python function, applied to each element on the host."""

import dataclasses
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.data.core import hashing, wide
from jaxflow.data.core.arguments import Key, function, key_words, whole_number
from jaxflow.data.core.indexed import Lookup, Operator, Plan, Request, Unary, rows_at
from jaxflow.data.core.metadata import (
    UNDECODED,
    Lineage,
    derive,
    inputs_of,
    nodes_of,
    require_decoded,
)
from jaxflow.data.core.placing import shares_in
from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import Chained, Pipeline, Pulled, Stream, count_of, int32
from jaxflow.data.handles.rebatching import one_for_one
from jaxflow.data.handles.recipe import Built, Recipe, keyed_stage, stage
from jaxflow.data.handles.verbs import Trait, declare
from jaxflow.data.host import elements, loading
from jaxflow.data.host.boundary import HostStream, PlacesItself, as_records, placed, yields_records
from jaxflow.data.host.collating import Collator, Job
from jaxflow.data.host.drawing import Draw, Drawn, counting_from
from jaxflow.data.host.executors import keep_workers_to_cpu
from jaxflow.data.host.fetching import numbers
from jaxflow.data.host.functions import HostFunction, MaskingFunction, with_seeds
from jaxflow.data.host.iterable import FromIterable
from jaxflow.data.host.loader import Loader
from jaxflow.data.host.loading import HostOperator
from jaxflow.data.host.nodes import decoder_of, records_at, records_from, step_of
from jaxflow.data.host.ports import SCALAR, HostPart, Port, Ports
from jaxflow.data.host.steps import Records, Step
from jaxflow.data.ops.shared.first_values import first_values
from jaxflow.data.ops.shared.unshared_views import checked_on_host
from jaxflow.errors import ReadError


@pytree
class HostMap(HostOperator, Unary):
    step: Step = static()
    key: jax.Array | None
    moves_rows = False

    def locate(self, request: Request) -> Plan:
        each, seeds = request.each(), None
        if self.key is not None:
            secret = hashing.secret(self.key, hashing.Purpose.HOST_MAP, each.epoch)
            seeds = hashing.element_key(secret, hashing.unsharded(each.index, self.meta.shard))
        return Lookup.of(each, (self.upstream.locate(each), seeds))

    def records(self, plan: Plan) -> Records:
        inner, words = plan.inner
        payloads, positions = records_at(self.upstream, inner)
        return Records(with_seeds(payloads, None if words is None else numbers(words)), positions)


@pytree
class StreamHostMap(HostStream, PlacesItself, Chained):
    """The state is the position, and then the input's. An iterable's own position serves too."""

    step: Step = static()
    key: jax.Array | None
    has_own_position: bool = static(default=True)
    follows_device: bool = static(default=False)
    """Whether only host_maps stand between it and a stream on the device."""
    has_row_counters = moves_rows = False

    @property
    def returns_to_device(self) -> bool:
        return self.follows_device

    def start(self) -> Any:
        inner = self.upstream.start()
        return (wide.zero(), inner) if self.has_own_position else inner

    def input_states(self, state: Any) -> Sequence[Any]:
        return [state[1] if self.has_own_position else state]

    def records(self, state: Any, epoch: int) -> Draw:
        position = count_of(state[0] if self.has_own_position else state)
        inner = records_from(self.upstream, self.input_states(state)[0], epoch)

        def draw(count: int) -> Drawn:
            nonlocal position
            start, drawn = position, inner(count)
            position += drawn.size
            payloads, positions = drawn.records
            if min(positions[:1], default=0) < 0:  # They have no source but the device.
                positions = range(start, position)
            if self.key is not None:
                place = wide.words_of(epoch), wide.words_of(start), drawn.size
                words = hashing.draws(
                    self.key, hashing.Purpose.HOST_MAP, *place, self.meta.shard, np
                )
                payloads = with_seeds(payloads, numbers(words))
            drawn = drawn._replace(records=Records(payloads, positions))
            if self.has_own_position:
                return drawn.within(lambda count, own: (start + count, own))
            return drawn

        return draw

    def placed(self, ports: Ports) -> Stream:
        """The device pulls a block, the host maps it, and the device goes on with the result."""
        chain = [self]
        while isinstance(upstream := chain[-1].upstream, StreamHostMap):
            chain.append(upstream)
        on_host: Stream = _GivenBlock(upstream.meta, upstream.source_info)
        for each in reversed(chain):
            on_host = dataclasses.replace(each, upstream=on_host)
        on_device, port = placed(inputs_of(upstream)[0], ports), ports.to(on_host, _BlockMapper)
        return _ThroughHost(self.meta, self.source_info, on_device, port, len(chain))


@pytree
class _ThroughHost(Chained):
    """The device's side of some host_maps in a row. It has their states."""

    port: Port
    maps: int = static()

    def start(self) -> Any:
        return _with_positions(wide.zero(), self.maps, self.upstream.start())

    def input_states(self, state: Any) -> Sequence[Any]:
        for _ in range(self.maps):
            _, state = state
        return [state]

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        require_decoded("reading", self.meta)
        position, (inner,) = state[0], self.input_states(state)
        inputs, count, inner, fault = self.upstream.pull(inner, epoch, requested, capacity)
        shapes = self.meta.spec.tree(capacity), SCALAR, SCALAR
        block, count, failed = self.port.call(shapes, position, epoch, inputs, count)
        state = _with_positions(wide.plus(position, count), self.maps, inner)
        return Pulled(block, count, state, jnp.where(failed > 0, failed, fault))


def _with_positions(position: Any, maps: int, state: Any) -> Any:
    for _ in range(maps):
        state = position, state
    return state


@pytree
class _GivenBlock(HostStream):
    """The input of those host_maps, on the host. Its state is a block's elements."""

    decoder = loading.FROM_DEVICE

    def start(self) -> Any:
        return []

    def records(self, state: Any, epoch: int) -> Draw:
        return lambda count: Drawn(Records(state, [-1] * len(state)), counting_from(0))


class _BlockMapper(HostPart):
    def __init__(self, maps: Stream) -> None:
        self._maps, self._collator = maps, Collator([maps])

    def answer(self, loader: Loader, *arguments: Any) -> Any:
        position, epoch, inputs, count = arguments
        began, epoch, spec = time.perf_counter(), wide.int_of(epoch), self._maps.meta.spec
        values = loading.unstacked(rows_at(inputs, slice(int(count))))
        state = _with_positions(position, len(self._collator.steps), values)
        records = records_from(self._maps, state, epoch)(len(values)).records
        columns = elements.blank(spec, len(jax.tree.leaves(inputs)[0]))
        identities = [epoch << 64 | position for position in records.positions]
        count, error = self._collator.collate([Job(records, columns, identities)], loader)
        fault = loader.cache.fault_for(error) if error else 0
        self.seconds += time.perf_counter() - began
        return jax.tree.unflatten(spec.structure, columns), int32(count), int32(fault)


def _first_value(node: Any) -> Any:
    """Under on_error="mask", the first that is not masked, if there is one."""
    tried = 0
    for value in first_values("host_map", node):
        if not isinstance(node.step, MaskingFunction) or node.step.last_was_real:
            return value
        tried += 1
    elements.require_an_element("host_map", tried)
    raise ReadError("host_map: every element fails, as the log shows. Check the function and data.")


def _require_rows_at_hand(upstream: Pipeline) -> None:
    """All processes must fetch split rows together, but each would ask for its own, on a thread."""
    if not all(each.layout.is_fully_addressable for each in shares_in(upstream)):
        raise ValueError(
            "host_map: a source is split over the devices of several processes, so this one cannot "
            "hand its rows to Python. Use map, or give host_map data that each process has whole, "
            "from from_npy, from_source or from_arrays without sharding."
        )


def build(
    upstream: Pipeline,
    recipe: Recipe,
    f: Any,
    key: Key | None,
    on_error: Any,
    threads: Any,
    executor: Any,
) -> Built:
    verb, f = "host_map", function("host_map", "f", f)
    threads = None if threads is None else whole_number(verb, "threads", threads, minimum=1)
    if on_error not in ("raise", "mask"):
        raise ValueError(f"host_map: on_error is {on_error!r:.60}. Pass 'raise' or 'mask'.")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"host_map: executor is {executor!r:.60}. Pass a concurrent.futures.Executor, such as "
            "ProcessPoolExecutor()."
        )
    words = None if key is None else key_words(verb, key)
    last = stage(verb, f) if key is None else keyed_stage(recipe, verb, f, key, words)
    elements.require_an_element(verb, upstream.size)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((upstream, words))):
        raise TypeError(
            "host_map: it runs f now, for the shapes, but its key or its input is traced. Call it "
            "outside jit and vmap, and pass the dataset in."
        )
    _require_rows_at_hand(upstream)
    follows_device = isinstance(upstream, Stream) and not yields_records(upstream)
    source: Any
    if isinstance(upstream, StreamHostMap) and upstream.follows_device:
        source, follows_device = upstream, True
    else:
        source = checked_on_host(verb, as_records(upstream))
    decoder = decoder_of(source)
    step = HostFunction(*(arguments := (f, decoder, key is not None, threads, executor)))
    if on_error == "mask":
        sources = [step_of(node) for node in nodes_of(upstream) if not inputs_of(node)]
        size = sum(node.size for node in nodes_of(upstream) if not inputs_of(node))
        step = MaskingFunction(min(size, upstream.size), list(filter(None, sources)), *arguments)

    def mapped(spec: Spec, lineage: Lineage) -> Pipeline:
        lineage |= Lineage.NONE if key is None else Lineage.VARIES
        meta = derive(verb, [upstream], spec=spec, computes=False)._replace(lineage=lineage)
        if isinstance(upstream, Operator):
            return HostMap(meta, source, step, words)
        is_straight_after_iterable = isinstance(upstream, FromIterable) or (
            isinstance(upstream, StreamHostMap) and not upstream.has_own_position
        )
        fields = meta, upstream.source_info, source, step, words
        return StreamHostMap(*fields, not is_straight_after_iterable, follows_device)

    keep_workers_to_cpu(executor)
    first = _first_value(mapped(UNDECODED, upstream.meta.lineage))
    if isinstance(step, MaskingFunction):
        first = step.shaped_like(first)
    return mapped(*elements.described(first, upstream.meta.lineage)), last


declare("host_map", Trait.MAP | Trait.READS_RECORDS | Trait.ANY_BATCH_SIZE, one_for_one)
