"""What dealing has in common, whether the data is indexed or a stream."""

import abc
import contextlib
import functools
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxflow._programs.compiling import bounded_jit
from jaxflow._tracing import AnyFunction
from jaxflow.data.core import ends
from jaxflow.data.core.outline import Node
from jaxflow.data.core.pytree import Ignored, pytree, static
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.shards.state import WORDS, Positions, ShardState, known, remember
from jaxflow.errors import OutOfRangeError

P = TypeVar("P", bound=Node)
Devices = tuple[Any, ...]

_AXIS = "shards"


@pytree
class Dealer(abc.ABC, Generic[P]):
    """A pipeline that is on every local device. A *round* is one element for each shard."""

    pipeline: P
    devices: Devices = static()

    @abc.abstractmethod
    def step(self, state: ShardState) -> tuple[Element, ShardState]:
        """One shard's next element: padding if it alone has ended, and poison if all have."""

    @abc.abstractmethod
    def finished(self, state: ShardState) -> jax.Array:
        """In compiled code, whether each of the given shards knows that all have ended."""

    @abc.abstractmethod
    def round(self, verb: str, state: ShardState) -> tuple[Element, ShardState] | None:
        """From Python, the next round, or None after the last."""

    @abc.abstractmethod
    def past_the_end(self, state: ShardState) -> OutOfRangeError: ...

    @abc.abstractmethod
    def element_at(self, state: ShardState, index: int) -> tuple[Element, Any]:
        """The next element of the shard that `index` belongs to, and the state's new `streams`."""

    def has_ended(self, state: ShardState) -> bool:
        return self.round("done", state) is None

    def first_streams(self) -> Any:
        return None

    def stream_spec(self) -> Spec | None:
        """What each shard holds besides its words."""
        return None

    @functools.cached_property
    def local(self) -> tuple[int, ...]:
        return local_shards(self.devices)

    @functools.cached_property
    def _fetch(self) -> AnyFunction:
        # Flattened once: pmap would otherwise walk the operators in Python on every call.
        leaves, structure = jax.tree.flatten(self)
        return functools.partial(
            _pmapped_step(self.devices, structure), Ignored(structure), *leaves
        )

    def fetch(self, state: ShardState) -> tuple[Element, ShardState]:
        with no_mesh():
            return self._fetch(state)

    def step_in_trace(self, state: ShardState) -> tuple[Element, ShardState]:
        return _step_in_trace(self, state)

    def state_at(self, positions: Positions, streams: Any) -> ShardState:
        with jax.core.eval_context():
            words = jax.device_put(positions.words(), by_shard(self.devices))
        streams = None if streams is None else jax.device_put(streams, by_shard(self.devices))
        return remember(ShardState(words, streams), positions)

    def require_state(self, verb: str, state: ShardState) -> None:
        require_type(verb, state)
        given = None if state.streams is None else Spec.of(state.streams, state.words.ndim - 1)
        if given != self.stream_spec():
            raise ValueError(
                f"{verb}: the state is of another dataset. Use a state with the "
                "MultiDeviceIterator that it came from."
            )

    def positions(self, verb: str, state: ShardState) -> Positions:
        """Of a concrete state, which must be this dealer's and must not have failed."""
        self.require_state(verb, state)
        local, count = self.local, len(self.devices)
        if isinstance(state.words, jax.Array) and state.words.is_deleted():
            raise ValueError(f"{verb}: the state was donated. Use the one that that call returned.")
        positions = known(state) if state.words.shape == (len(local), WORDS) else None
        if positions is None or tuple(index % count for index in positions.indices) != local:
            raise ValueError(
                f"{verb}: a state of shape {state.words.shape} is not for shards {list(local)} of "
                f"{count}. Use a state with the MultiDeviceIterator that it came from."
            )
        if positions.overrun:
            raise self.overran(verb, state)
        return positions

    def overran(self, verb: str, state: ShardState) -> Exception:
        return ends.overran(verb, self.pipeline.outline.size, self.pipeline.outline.endless)

    def require_within(self, index: int, size: int) -> None:
        if index >= size:
            count = len(self.devices)
            raise OutOfRangeError(
                f"get_next_from_shard: shard {index % count} has given all of its "
                f"{len(range(index % count, size, count)):,} elements. Other shards may have more; "
                "reinit starts again."
            )


@bounded_jit()
def _step_in_trace(dealer: Dealer[Any], state: ShardState) -> tuple[Element, ShardState]:
    step: AnyFunction = dealer.step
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


@functools.lru_cache(maxsize=32)
def _pmapped_step(devices: Devices, structure: Any) -> AnyFunction:
    # It takes the caller's own structure, since the functions in an equal one may be gone.
    def fetch(own: Ignored, *arguments: Any) -> tuple[Element, ShardState]:
        *leaves, state = arguments
        return jax.tree.unflatten(own.value, leaves).step(state)

    # Over local devices only: there is no collective, so other processes need not take part.
    local = [devices[shard] for shard in local_shards(devices)]
    return jax.pmap(fetch, _AXIS, in_axes=(None, *[None] * structure.num_leaves, 0), devices=local)


def no_mesh() -> contextlib.AbstractContextManager[Any]:
    """Sets aside any mesh that the user has set: shards have devices of their own."""
    is_set = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()
