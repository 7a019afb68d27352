"""Deals any pipeline out to shards. A *round* is one element for each."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxflow._elementwise import row
from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import AnyFunction
from jaxflow.data.core import ends, wide
from jaxflow.data.core.masked import pad, poison_unless
from jaxflow.data.core.placing import no_mesh, part_on, replicate, shares_in, specs_of
from jaxflow.data.core.pytree import Ignored, pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.wide import u64
from jaxflow.data.devices.state import (
    INDEX,
    LOWEST,
    WORDS,
    Positions,
    ShardState,
    advance,
    has_overrun,
)
from jaxflow.data.read.base import Reader, Ready
from jaxflow.errors import OutOfRangeError

Devices = tuple[Any, ...]


_AXIS = "shards"


@pytree
class Sharder:
    reader: Reader
    """Of a pipeline that is `placed` on the devices."""
    devices: Devices = static()

    @property
    def is_private(self) -> bool:
        return self.reader.is_private

    @property
    def _is_endless(self) -> bool:
        """Whether it stops only where it can count no further."""
        return self.reader.length is not None and self.reader.pipeline.meta.endless

    def step(self, state: ShardState, loaded: Any = None) -> tuple[Element, ShardState]:
        """One shard's next element: padding if it alone has ended, and poison if all have."""
        reader, shards = self.reader, len(self.devices)
        block, reached, held = loaded or reader.locate_shard(
            state.streams, state.words[INDEX], shards
        )
        with wide.arithmetic():
            real, live, words = advance(state.words, wide.unpack(reached), shards, self._is_endless)
        return poison_unless(live, pad(reader.element(block, 0), real)), ShardState(words, held)

    def step_in_trace(self, state: ShardState) -> tuple[Element, ShardState]:
        return _step_in_trace(self, state)

    def finished(self, state: ShardState) -> jax.Array:
        """In compiled code, whether each of the given shards knows that all have ended."""
        if (length := self.reader.length) is None:
            return has_overrun(self.step_in_trace(state)[1].words)
        with wide.arithmetic():
            ended = wide.unpack(state.words[..., LOWEST]) >= u64(length)
        return has_overrun(state.words) | (ended & (not self._is_endless))

    def round(self, verb: str, state: ShardState) -> tuple[Element, ShardState] | None:
        """From Python, the next round, or None after the last."""
        before, reader, shards = self.positions(verb, state), self.reader, len(self.devices)
        if (length := reader.length) is not None:
            if self._is_endless and max(before.indices) >= length:
                raise ends.past_the_end(verb, length, endless=True)
            if before.lowest >= length:
                return None
        self._begin(state, before.indices)
        is_shared = len({x.process_index for x in self.devices}) == jax.process_count() > 1
        with no_mesh():
            loaded = reader.load_shards(state.streams, before.indices, shards, is_shared)
            element, after = self._fetch((state, loaded))
        if length is not None:
            return element, after.known_at(before.advanced(length, shards))
        reader.raise_faults(verb, after.streams)
        return None if after.positions.overrun else (element, after)

    def _begin(self, state: ShardState, indices: Sequence[int]) -> None:
        if max(indices) < len(self.devices):
            self.reader.begin(state.words)

    def rounds(self, state: ShardState) -> Iterator[Ready]:
        while (dealt := self.round("iterate", state)) is not None:
            yield [dealt[0]], (state, dealt[1]).__getitem__
            state = dealt[1]

    def has_ended(self, state: ShardState) -> bool:
        if (length := self.reader.length) is None:
            return self.round("done", state) is None
        return self.positions("done", state).lowest >= length and not self._is_endless

    def reach(self, state: ShardState) -> int:
        """The length of the data, as far as this state knows it."""
        if (length := self.reader.length) is not None:
            return length
        return max(map(wide.int_of, np.asarray(state.streams.position)))

    def element_at(self, state: ShardState, index: int) -> tuple[Element, Any]:
        """The next element of the shard that `index` belongs to, and the state's new `streams`."""
        shards = len(self.devices)
        device = self.devices[index % shards]
        on_device = functools.partial(jax.tree.map, functools.partial(part_on, device))

        def replaced(whole: jax.Array, new: jax.Array) -> jax.Array:
            parts = [new[None] if x.device == device else x.data for x in whole.addressable_shards]
            return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, parts)

        self._begin(state, state.positions.indices)
        if shares_in(self.reader):
            return self._split_element_at(index, device), None
        with no_mesh():
            held = jax.device_put(state.streams, by_shard(self.devices))
            loaded = self.reader.load_shards(own := on_device(held), [index], shards, False)
            arguments = jax.device_put((own, wide.words_of(index)[None], loaded), device)
            element, reached, own = _shard_element(on_device(self._compiled), *arguments)
            self.reader.raise_faults("get_next_from_shard", own)
            self._require_left(index, wide.int_of(reached))
            return element, jax.tree.map(replaced, held, own)

    def _split_element_at(self, index: int, device: Any) -> Element:
        """Every device that holds rows must take part."""
        if self.reader.length is None or len(self.local) < len(self.devices):
            raise ValueError(
                "get_next_from_shard: over a source that is split, the shards of a stream or of "
                "several processes must read together. Use next."
            )
        self._require_left(index, self.reader.length)
        with no_mesh():
            element = self.reader.element_at(index)  # type: ignore[attr-defined]
        return jax.tree.map(
            functools.partial(part_on, device), replicate(element, by_shard(self.devices))
        )

    def _require_left(self, index: int, size: int) -> None:
        if index >= size:
            shards = len(self.devices)
            raise OutOfRangeError(
                f"get_next_from_shard: shard {index % shards} has given all of its "
                f"{len(range(index % shards, size, shards)):,} elements. Other shards may have "
                "more; reinit starts again."
            )

    def first_streams(self) -> Any:
        with no_mesh():
            start = self.reader.start()
            if self.reader.held_spec() is None:
                return None
            return jax.tree.map(lambda x: jax.lax.broadcast(x, (len(self.local),)), start)

    @functools.cached_property
    def local(self) -> tuple[int, ...]:
        return local_shards(self.devices)

    @functools.cached_property
    def _compiled(self) -> "Sharder":
        return Sharder(placed(self.reader.compiled, self.devices), self.devices)

    @functools.cached_property
    def _fetch(self) -> AnyFunction:
        if shares_in(self.reader):
            return functools.partial(_step_together, self._compiled)
        # Flattened once: pmap would otherwise walk the operators in Python on every call.
        leaves, structure = jax.tree.flatten(self._compiled)
        return functools.partial(
            _pmapped_step(self.devices, structure), (Ignored(structure), leaves)
        )

    def state_at(self, positions: Positions, streams: Any) -> ShardState:
        with jax.core.eval_context():
            words = jax.device_put(positions.words(), by_shard(self.devices))
        streams = None if streams is None else jax.device_put(streams, by_shard(self.devices))
        return ShardState(words, streams).known_at(positions)

    def require_state(self, verb: str, state: ShardState) -> None:
        require_type(verb, state)
        given = None if state.streams is None else Spec.of(state.streams, state.words.ndim - 1)
        if given != self.reader.held_spec():
            raise ValueError(
                f"{verb}: the state is of another dataset. Use a state with the "
                "MultiDeviceIterator that it came from."
            )

    def positions(self, verb: str, state: ShardState) -> Positions:
        """Of a concrete state, which must be of these shards and must not have failed."""
        self.require_state(verb, state)
        local, count = self.local, len(self.devices)
        if isinstance(state.words, jax.Array) and state.words.is_deleted():
            raise ValueError(f"{verb}: the state was donated. Use the one that that call returned.")
        positions = state.positions if state.words.shape == (len(local), WORDS) else None
        if positions is None or tuple(index % count for index in positions.indices) != local:
            raise ValueError(
                f"{verb}: a state of shape {state.words.shape} is not for shards {list(local)} of "
                f"{count}. Use a state with the MultiDeviceIterator that it came from."
            )
        if positions.overrun:
            self.reader.raise_faults(verb, state.streams)
            raise ends.overran(verb, self.reach(state), self._is_endless)
        return positions


@bounded_jit()
def _shard_element(sharder: Sharder, held: Any, index: jax.Array, loaded: Any) -> Any:
    reader, (held, index, loaded) = sharder.reader, row((held, index, loaded), 0)
    block, reached, held = loaded or reader.locate_shard(held, index, len(sharder.devices))
    return reader.element(block, 0), reached, held


@bounded_jit()
def _step_in_trace(sharder: Sharder, state: ShardState) -> tuple[Element, ShardState]:
    step: AnyFunction = sharder.step
    for _ in range(state.words.ndim - 1):  # shard_map keeps an axis of length 1; pmap does not
        step = jax.vmap(step)
    return step(state)


def require_type(verb: str, state: Any) -> None:
    if not isinstance(state, ShardState):
        raise TypeError(
            f"{verb}: state has type {type(state).__name__}. Pass one from this "
            "MultiDeviceIterator's init, next or from_string_handle."
        )


def local_shards(devices: Devices) -> tuple[int, ...]:
    process = jax.process_index()
    return tuple(n for n, device in enumerate(devices) if device.process_index == process)


@functools.cache
def by_shard(devices: Devices) -> NamedSharding:
    """Splits axis 0 over this process's devices."""
    local = np.array([devices[shard] for shard in local_shards(devices)])
    return NamedSharding(Mesh(local, (_AXIS,)), jax.P(_AXIS))


def placed(tree: Any, devices: Devices) -> Any:
    """On this process's devices or, where a source is split, on those of all processes."""
    return replicate(tree, _by_any_shard(devices) if shares_in(tree) else by_shard(devices))


@functools.cache
def _by_any_shard(devices: Devices) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (_AXIS,)), jax.P(_AXIS))


def _step_together(sharder: Sharder, own: Any) -> tuple[Element, ShardState]:
    """What pmap does, but with split sources left where they are. All processes take part."""
    local, whole = by_shard(sharder.devices), _by_any_shard(sharder.devices)
    if local == whole:
        return _mapped_step(sharder, own)

    def relabelled(layout: NamedSharding, array: jax.Array) -> jax.Array:
        parts = [shard.data for shard in array.addressable_shards]
        shape = layout.mesh.size, *array.shape[1:]
        return jax.make_array_from_single_device_arrays(shape, layout, parts)

    own = jax.tree.map(functools.partial(relabelled, whole), jax.device_put(own, local))
    return jax.tree.map(functools.partial(relabelled, local), _mapped_step(sharder, own))


@bounded_jit()
def _mapped_step(sharder: Sharder, own: Any) -> tuple[Element, ShardState]:
    return jax.shard_map(
        lambda sharder, own: jax.tree.map(lambda x: x[None], sharder.step(*row(own, 0))),
        mesh=_by_any_shard(sharder.devices).mesh,
        in_specs=(specs_of(sharder), jax.P(_AXIS)),
        out_specs=jax.P(_AXIS),
        check_vma=False,
    )(sharder, own)


@functools.lru_cache(maxsize=32)
def _pmapped_step(devices: Devices, structure: Any) -> AnyFunction:
    # It takes the caller's own structure, since the functions in an equal one may be gone.
    def fetch(shared: tuple[Ignored, list[Any]], own: Any) -> tuple[Element, ShardState]:
        return jax.tree.unflatten(shared[0].value, shared[1]).step(*own)

    # Over local devices only: there is no collective, so other processes need not take part.
    local = [devices[shard] for shard in local_shards(devices)]
    return jax.pmap(fetch, _AXIS, in_axes=(None, 0), devices=local)
