"""TensorFlow's MultiDeviceIterator as pure state."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxflow._tracing import AnyFunction, is_tracing
from jaxflow.data import _handles
from jaxflow.data._arguments import MAX_COUNT, whole_number
from jaxflow.data._constructors import listed
from jaxflow.data._dataset import Dataset, operator_of
from jaxflow.data._placing import part_on, replicate
from jaxflow.data._reading import Pipeline, held_bytes
from jaxflow.data._recipe import Recipe, stage
from jaxflow.data._spec import Element, Spec, spec_mismatch
from jaxflow.data.indexed import reading, shards, wide
from jaxflow.data.indexed.iterator import refuse_in_trace
from jaxflow.data.indexed.reading import State
from jaxflow.data.indexed.shards import Positions, ShardState
from jaxflow.data.streams import reading as streams
from jaxflow.data.streams import stored
from jaxflow.data.streams.base import Stream
from jaxflow.data.streams.devices import shard_step
from jaxflow.errors import HandleError, OutOfRangeError, StaleIncarnationError

_AXIS = "shards"


@jax.tree_util.register_pytree_node_class
class MultiDeviceIterator:
    """Deals a dataset out to k devices: element i belongs to shard i mod k.

    The sources are copied once to each local device, which then computes its own indices and
    reads its own elements. It is a pytree: pass it into pmap or shard_map as a replicated argument.

    >>> it = jf.data.MultiDeviceIterator(jf.data.range(3), jax.devices()[:2])
    >>> [(value.tolist(), mask.tolist()) for value, mask in it]
    [([0, 1], [True, True]), ([2, 0], [True, False])]
    """

    def __init__(self, ds: Dataset, devices: Iterable[Any] | None = None) -> None:
        verb = "MultiDeviceIterator"
        operator_of(verb, ds)
        self.devices = tuple(jax.devices() if devices is None else listed(verb, "devices", devices))
        """The device of each shard, over all processes."""
        if not all(isinstance(device, jax.Device) for device in self.devices):
            raise TypeError(f"{verb}: devices is {devices!r:.100}. Pass some of jax.devices().")
        if len(set(self.devices)) < len(self.devices) or not _local_shards(self.devices):
            raise ValueError(
                f"{verb}: devices is {list(self.devices)}. Name each device once, and at least "
                "one of this process."
            )
        self._operator: Pipeline = replicate(ds._operator, _sharding(self.devices))
        recipe = (*ds._recipe, stage("shards", count=len(self.devices)))
        self._recipe: Recipe = replicate(recipe, _sharding(self.devices))

    def __repr__(self) -> str:
        return f"<MultiDeviceIterator: {len(self.devices)} shards of {self._operator.outline.spec}>"

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._operator, self._recipe), self.devices

    @classmethod
    def tree_unflatten(cls, devices: Any, children: Any) -> "MultiDeviceIterator":
        iterator = object.__new__(cls)
        iterator.devices, (iterator._operator, iterator._recipe) = devices, children
        return iterator

    def init(self) -> ShardState:
        """The state before the first element, with incarnation id 1."""
        return self._first(1)

    def reinit(self, state: ShardState) -> ShardState:
        """The start again, with an incarnation id one higher than `state`'s."""
        self._require_state("reinit", state)
        return self._first(state.incarnation_id + 1)

    def next(self, state: ShardState) -> tuple[Element, ShardState]:
        """An element for every local shard, by one pmap call, and the state after them.

        The result is `Masked`, with a leading axis of local devices; a shard that has ended gets
        zeros and a false mask. Inside your own pmap or shard_map, it takes that device's slice of
        the state and gives its slice of the result. Once `done`, it behaves like `Dataset.next`.
        """
        count, outline = len(self.devices), self._operator.outline
        if is_tracing():
            self._require_state("next", state)
            self._require_streams("next", state)
            return _step_in_trace(self._operator, state, count)
        if isinstance(self._operator, Stream):
            element, after = self._round("next", state)
            if shards.known(after).overrun:
                raise streams.past_the_end("next", wide.int_of(after.streams.position[0]))
            return element, after
        before = self._positions("next", state)
        if (max(before.indices) if outline.endless else before.lowest) >= outline.size:
            raise reading.past_the_end("next", outline)
        with _no_mesh():
            element, after = self._fetch(state)
        return element, shards.remember(after, before.advanced(outline.size, count))

    def done(self, state: ShardState) -> jax.Array:
        """A boolean scalar: whether every shard has ended. All devices and processes agree."""
        outline = self._operator.outline
        if is_tracing():
            self._require_state("done", state)
            if isinstance(self._operator, Stream):
                return shards.has_overrun(self.next(state)[1].words).all()
            return shards.finished(outline, state.words).all()
        if isinstance(self._operator, Stream):
            return jax.device_put(np.bool_(shards.known(self._round("done", state)[1]).overrun))
        lowest = self._positions("done", state).lowest
        return jax.device_put(np.bool_(lowest >= outline.size and not outline.endless))

    def __iter__(self) -> Iterator[Element]:
        state, outline = self.init(), self._operator.outline
        while outline.endless or shards.known(state).lowest < outline.size:
            refuse_in_trace()
            if isinstance(self._operator, Stream):
                element, state = self._round("iterate", state)
                if shards.known(state).overrun:
                    return
            else:
                element, state = self.next(state)
            yield element

    def get_next_from_shard(
        self,
        state: ShardState,
        shard_num: int,
        incarnation_id: int,
        *,
        element_spec: Element = None,
    ) -> tuple[Element, ShardState]:
        """One shard's next element, on its device. Shards may run any distance out of step.

        Raises `OutOfRangeError` at that shard's end, and `StaleIncarnationError` unless
        `incarnation_id` is the state's. `element_spec` is checked as by `resume`.

        >>> it = jf.data.MultiDeviceIterator(jf.data.range(9), jax.devices()[:2])
        >>> first, state = it.get_next_from_shard(it.init(), 1, incarnation_id=1)
        >>> int(first), int(it.get_next_from_shard(state, 1, state.incarnation_id)[0])
        (1, 3)
        """
        verb, count, size = "get_next_from_shard", len(self.devices), self._operator.size
        if is_tracing():
            raise TypeError(f"{verb} is called from Python. In pmap or shard_map, use next.")
        before, local = self._positions(verb, state), _local_shards(self.devices)
        given = whole_number(verb, "incarnation_id", incarnation_id, minimum=-MAX_COUNT)
        if given != before.incarnation:
            raise StaleIncarnationError(
                f"{verb}: incarnation_id is {given} but the state's is {before.incarnation}. "
                "After reinit, pass the new state.incarnation_id."
            )
        shard = whole_number(verb, "shard_num", shard_num, minimum=-MAX_COUNT)
        if shard not in local:
            raise ValueError(
                f"{verb}: shard_num is {shard}, and there are {count} shards. "
                f"Pass one that this process holds: {list(local)}."
            )
        spec = self._operator.outline.spec
        if element_spec is not None and (problem := spec_mismatch(verb, element_spec, spec)):
            raise ValueError(problem)
        index, device = before.indices[local.index(shard)], self.devices[shard]
        operator, held = jax.tree.map(lambda leaf: part_on(device, leaf), self._operator), None
        if isinstance(operator, Stream):
            with _no_mesh():
                element, held, size = _pull_round(operator, state.streams, self.devices, shard)
        if index >= size:
            raise OutOfRangeError(
                f"{verb}: shard {shard} has given all of its {len(range(shard, size, count)):,} "
                "elements. Other shards may have more; reinit starts again."
            )
        if not isinstance(operator, Stream):
            start = State(*jax.device_put((wide.words_of(index), np.False_), device))
            with _no_mesh():
                element, _ = reading.fetch(operator, start)
        indices = tuple(each + count if each == index else each for each in before.indices)
        # With shards in other processes, only `next` may move the end that all must agree on.
        lowest = min(indices) if len(local) == count else before.lowest
        return element, self._place(Positions(indices, lowest, before.incarnation), held)

    def to_string_handle(self, state: ShardState) -> str:
        """The positions of this process's shards, and the incarnation id, as a string."""
        positions, local = self._positions("to_string_handle", state), _local_shards(self.devices)
        rounds = [index // len(self.devices) for index in positions.indices]
        record = {"incarnation": positions.incarnation, "shards": local, "rounds": rounds}
        position = min(positions.lowest, self._operator.size)
        if state.streams is not None:
            record["held"] = stored.encode(state.streams)
        outline, held = self._operator.outline, held_bytes(self._operator) * len(local)
        return _handles.encode(self._recipe, outline, position, record, held=held)

    def from_string_handle(self, handle: str) -> ShardState:
        """The state in a handle, which must be of this pipeline, shard count and process."""
        outline, count = self._operator.outline, len(self.devices)
        local = _local_shards(self.devices)
        size = held_bytes(self._operator) * len(local)
        contents = _handles.decode_for(handle, self._recipe, outline, size)
        record, held = contents.record, None
        if record.get("shards") != list(local):
            raise HandleError(
                f"The handle holds shards {record.get('shards')!s:.200} but this process has "
                f"{list(local)}. Save a handle in each process, or use distribute, whose handles "
                "fit any number of devices."
            )
        rounds, incarnation = record.get("rounds"), record.get("incarnation")
        numbers: list[Any] = [incarnation, *rounds] if isinstance(rounds, list) else []
        limits = [2**32 - 1, *[outline.size // count + 1] * len(local)]
        if len(numbers) != len(limits) or not all(
            type(n) is int and 0 <= n <= limit for n, limit in zip(numbers, limits, strict=True)
        ):
            raise HandleError(f"The handle's shard positions are impossible: {record!s:.200}.")
        indices = tuple(n * count + shard for n, shard in zip(numbers[1:], local, strict=True))
        if isinstance(self._operator, Stream):
            like = streams.state_spec(self._operator).tree(len(local))
            held = stored.decode(record.get("held"), like)
        return self._place(Positions(indices, contents.position, numbers[0]), held)

    @functools.cached_property
    def _fetch(self) -> AnyFunction:
        # Flattened once: pmap would otherwise walk the operators in Python on every call.
        leaves, structure = jax.tree.flatten(self._operator)
        return functools.partial(_pmapped_step(self.devices, structure), *leaves)

    def _first(self, incarnation: int) -> ShardState:
        local, held = _local_shards(self.devices), None
        if isinstance(self._operator, Stream):
            with _no_mesh():
                start = streams.start(self._operator)
                held = jax.tree.map(lambda x: jax.lax.broadcast(x, (len(local),)), start)
        return self._place(Positions(local, 0, incarnation), held)

    def _place(self, positions: Positions, held: Any) -> ShardState:
        with jax.core.eval_context():
            words = jax.device_put(positions.words(), _sharding(self.devices))
        held = None if held is None else jax.device_put(held, _sharding(self.devices))
        return shards.remember(ShardState(words, held), positions)

    def _round(self, verb: str, state: ShardState) -> tuple[Element, ShardState]:
        """A stream's next elements. Only fetching them shows whether there are any."""
        self._positions(verb, state)
        with _no_mesh():
            element, after = self._fetch(state)
        _raise_for_faults(verb, after)
        return element, after

    def _require_state(self, verb: str, state: Any) -> None:
        if not isinstance(state, ShardState):
            raise TypeError(
                f"{verb}: state has type {type(state).__name__}. Pass one from this "
                "MultiDeviceIterator's init, next or from_string_handle."
            )

    def _require_streams(self, verb: str, state: ShardState) -> None:
        own = streams.state_spec(self._operator) if isinstance(self._operator, Stream) else None
        given = None if state.streams is None else Spec.of(state.streams, state.words.ndim - 1)
        if given != own:
            raise ValueError(
                f"{verb}: the state is of another dataset. Use a state with the "
                "MultiDeviceIterator that it came from."
            )

    def _positions(self, verb: str, state: ShardState) -> Positions:
        self._require_state(verb, state)
        local, count = _local_shards(self.devices), len(self.devices)
        if isinstance(state.words, jax.Array) and state.words.is_deleted():
            raise ValueError(f"{verb}: the state was donated. Use the one that that call returned.")
        fits = state.words.shape == (len(local), 6)
        positions = shards.known(state) if fits else None
        if positions is None or tuple(index % count for index in positions.indices) != local:
            raise ValueError(
                f"{verb}: a state of shape {state.words.shape} is not for shards {list(local)} of "
                f"{count}. Use a state with the MultiDeviceIterator that it came from."
            )
        self._require_streams(verb, state)
        _raise_for_faults(verb, state)
        if positions.overrun:
            raise reading.overran(verb, self._operator.outline)
        return positions


@functools.cache
def _local_shards(devices: tuple[Any, ...]) -> tuple[int, ...]:
    process = jax.process_index()
    return tuple(n for n, device in enumerate(devices) if device.process_index == process)


@functools.cache
def _sharding(devices: tuple[Any, ...]) -> NamedSharding:
    local = np.array([devices[shard] for shard in _local_shards(devices)])
    return NamedSharding(Mesh(local, (_AXIS,)), jax.P(_AXIS))


@functools.lru_cache(maxsize=256)
def _pmapped_step(devices: tuple[Any, ...], structure: Any) -> AnyFunction:
    def fetch(*arguments: Any) -> tuple[Element, ShardState]:
        *leaves, state = arguments
        return _step(jax.tree.unflatten(structure, leaves), state, len(devices))

    # Over local devices only: there is no collective, so other processes need not take part.
    local = [devices[shard] for shard in _local_shards(devices)]
    return jax.pmap(fetch, _AXIS, in_axes=(*[None] * structure.num_leaves, 0), devices=local)


def _step(operator: Pipeline, state: ShardState, count: int) -> tuple[Element, ShardState]:
    if isinstance(operator, Stream):
        element, words, held = shard_step(operator, state.words, state.streams, count)
        return element, ShardState(words, held)
    element, words = shards.step(operator, state.words, count)
    return element, ShardState(words)


@functools.partial(jax.jit, static_argnums=2)
def _step_in_trace(operator: Pipeline, state: ShardState, count: int) -> tuple[Element, ShardState]:
    step: AnyFunction = functools.partial(_step, operator, count=count)
    for _ in range(state.words.ndim - 1):  # shard_map keeps an axis of length 1; pmap removes it
        step = jax.vmap(step)
    return step(state)


def _pull_round(
    stream: Stream, held: Any, devices: tuple[Any, ...], shard: int
) -> tuple[Element, Any, int]:
    """One shard's element, the states with its own a round further on, and how far that reached."""
    held, device = jax.device_put(held, _sharding(devices)), devices[shard]
    own = jax.tree.map(lambda leaf: part_on(device, leaf)[0], held)
    block, _, own = streams.pull(stream, own, np.int32(len(devices)), len(devices))
    streams.raise_for("get_next_from_shard", own.fault, own.position)

    def replaced(whole: jax.Array, new: jax.Array) -> jax.Array:
        parts = [new[None] if x.device == device else x.data for x in whole.addressable_shards]
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, parts)

    element = jax.tree.map(lambda leaf: leaf[shard], block)
    return element, jax.tree.map(replaced, held, own), wide.int_of(own.position)


def _raise_for_faults(verb: str, state: ShardState) -> None:
    if state.streams is not None:
        for fault, position in zip(*jax.device_get(state.streams[:2])[::-1], strict=True):
            streams.raise_for(verb, fault, position)


def _no_mesh() -> contextlib.AbstractContextManager[Any]:
    """Sets aside any mesh that the user has set: shards have devices of their own."""
    return (
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    )
