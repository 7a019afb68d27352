"""TensorFlow's MultiDeviceIterator as pure state."""

from collections.abc import Iterable
from typing import Any

import jax

from jaxflow._tracing import is_tracing
from jaxflow.data import _display
from jaxflow.data._constructors import listed
from jaxflow.data._dataset import Dataset, reader_of
from jaxflow.data.core import ends
from jaxflow.data.core.arguments import MAX_COUNT, whole_number
from jaxflow.data.core.placing import replicate
from jaxflow.data.core.spec import Element, spec_mismatch
from jaxflow.data.devices.sharder import Sharder, by_shard, local_shards, placed, require_type
from jaxflow.data.devices.state import Positions, ShardState
from jaxflow.data.handles import encoding
from jaxflow.data.handles.changes import Changed, checked_changes
from jaxflow.data.handles.recipe import Recipe, stage
from jaxflow.data.read import storing
from jaxflow.data.read.base import answer
from jaxflow.data.read.iterator import Iterator, refuse_in_trace
from jaxflow.data.read.kinds import reader_for
from jaxflow.errors import HandleError, StaleIncarnationError


@jax.tree_util.register_pytree_node_class
class MultiDeviceIterator:
    """Deals a dataset out to k devices: element i belongs to shard i mod k.

    The sources are copied once to each local device, which then computes its own indices and
    reads its own elements. It is a pytree: pass it into pmap or shard_map as a replicated argument.

    Args:
        ds: The dataset. After `batch`, an element is one device's batch.
        devices: The device of each shard, over all processes. By default, all of them.

    Raises:
        ValueError: If a device is named twice, or none belongs to this process.

    >>> it = jf.data.MultiDeviceIterator(jf.data.range(3), jax.devices()[:2])
    >>> [(value.tolist(), mask.tolist()) for value, mask in it]
    [([0, 1], [True, True]), ([2, 0], [True, False])]
    """

    def __init__(self, ds: Dataset, devices: Iterable[Any] | None = None) -> None:
        verb = "MultiDeviceIterator"
        reader_of(verb, ds)
        chosen = tuple(jax.devices() if devices is None else listed(verb, "devices", devices))
        if not all(isinstance(device, jax.Device) for device in chosen):
            raise TypeError(f"{verb}: devices is {devices!r:.100}. Pass some of jax.devices().")
        if len(set(chosen)) < len(chosen) or not local_shards(chosen):
            raise ValueError(
                f"{verb}: devices is {list(chosen)}. Name each device once, and at least "
                "one of this process."
            )
        self._sharder = Sharder(reader_for(placed(ds._pipeline, chosen)), chosen)
        recipe = (*ds._recipe, stage("shards", count=len(chosen)))
        self._recipe: Recipe = replicate(recipe, by_shard(chosen))

    @property
    def devices(self) -> tuple[Any, ...]:
        """The device of each shard, over all processes."""
        return self._sharder.devices

    def __repr__(self) -> str:
        return _display.text(self._caption(), self._recipe[:-1])

    def _repr_html_(self) -> str:
        return _display.html(self._caption(), self._recipe[:-1])

    def _caption(self) -> str:
        whole = _display.summary(self._sharder.reader.pipeline)
        return f"MultiDeviceIterator: {len(self.devices)} shards of {whole}"

    def tree_flatten(self) -> tuple[Any, None]:
        return (self._sharder, self._recipe), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "MultiDeviceIterator":
        iterator = object.__new__(cls)
        iterator._sharder, iterator._recipe = children
        return iterator

    def init(self) -> ShardState:
        """The state before the first element, with incarnation id 1.

        >>> it = jf.data.MultiDeviceIterator(jf.data.range(4), jax.devices()[:2])
        >>> it.init().incarnation_id
        1
        """
        return self._first(1)

    def reinit(self, state: ShardState) -> ShardState:
        """The start again, with an incarnation id one higher than `state`'s.

        Args:
            state: The state to replace.

        Raises:
            TypeError: If `state` is not a state of this iterator.

        >>> it = jf.data.MultiDeviceIterator(jf.data.range(4), jax.devices()[:2])
        >>> it.reinit(it.init()).incarnation_id
        2
        """
        require_type("reinit", state)
        return self._first(state.incarnation_id + 1)

    def next(self, state: ShardState) -> tuple[Element, ShardState]:
        """An element for every local shard, by one pmap call, and the state after them.

        The result is `Masked`, with a leading axis of local devices; a shard that has ended gets
        zeros and a false mask. Inside your own pmap or shard_map, it takes that device's slice of
        the state and gives its slice of the result. Once `done`, it behaves like `Dataset.next`.

        Args:
            state: The position of every local shard.

        Raises:
            OutOfRangeError: If an eager call comes after every shard has ended.
            TypeError: If `state` is not a state of this iterator.

        >>> it = jf.data.MultiDeviceIterator(jf.data.range(4), jax.devices()[:2])
        >>> batch, state = it.next(it.init())
        >>> batch.value.tolist(), it.next(state)[0].value.tolist()
        ([0, 1], [2, 3])
        """
        if is_tracing():
            self._sharder.require_state("next", state)
            return self._sharder.step_in_trace(state)
        if (dealt := self._sharder.round("next", state)) is None:
            raise ends.past_the_end("next", self._sharder.reach(state))
        return dealt

    def done(self, state: ShardState) -> jax.Array:
        """A boolean scalar: whether every shard has ended. All devices and processes agree.

        Args:
            state: The position of every local shard.

        Raises:
            TypeError: If `state` is not a state of this iterator.

        >>> it = jf.data.MultiDeviceIterator(jf.data.range(4), jax.devices()[:2])
        >>> bool(it.done(it.init()))
        False
        """
        if is_tracing():
            self._sharder.require_state("done", state)
            return self._sharder.finished(state).all()
        return answer(self._sharder.has_ended(state))

    def iterate(self, state: ShardState | None = None) -> Iterator:
        """A Python iterator over the results of `next`; its `.state` is the position consumed.

        Args:
            state: Where to start. By default, at the first element.

        Raises:
            TypeError: If `state` is not a state of this iterator.

        >>> it = jf.data.MultiDeviceIterator(jf.data.range(4), jax.devices()[:2])
        >>> [batch.value.tolist() for batch in it.iterate(it.next(it.init())[1])]
        [[2, 3]]
        """
        refuse_in_trace()
        sharder, state = self._sharder, self.init() if state is None else state
        position = sharder.positions("iterate", state).lowest // len(self.devices)
        return Iterator(self, sharder.rounds, state, position)

    def __iter__(self) -> Iterator:
        return self.iterate()

    def get_next_from_shard(
        self,
        state: ShardState,
        shard_num: int,
        incarnation_id: int,
        *,
        element_spec: Element = None,
    ) -> tuple[Element, ShardState]:
        """One shard's next element, on its device. Shards may run any distance out of step.

        Args:
            state: The position of every local shard.
            shard_num: The shard to read, which must be one of this process.
            incarnation_id: The state's `incarnation_id`.
            element_spec: If given, it is checked as by `resume`.

        Raises:
            OutOfRangeError: At that shard's end.
            StaleIncarnationError: If `incarnation_id` is not the state's.
            ValueError: If there is no such shard here, or `element_spec` does not fit.

        >>> it = jf.data.MultiDeviceIterator(jf.data.range(9), jax.devices()[:2])
        >>> first, state = it.get_next_from_shard(it.init(), 1, incarnation_id=1)
        >>> int(first), int(it.get_next_from_shard(state, 1, state.incarnation_id)[0])
        (1, 3)
        """
        verb, sharder, count = "get_next_from_shard", self._sharder, len(self.devices)
        if is_tracing():
            raise TypeError(f"{verb} is called from Python. In pmap or shard_map, use next.")
        before, local = sharder.positions(verb, state), sharder.local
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
        spec = sharder.reader.pipeline.meta.spec
        if element_spec is not None and (problem := spec_mismatch(verb, element_spec, spec)):
            raise ValueError(problem)
        index = before.indices[local.index(shard)]
        element, streams = sharder.element_at(state, index)
        indices = tuple(each + count if each == index else each for each in before.indices)
        # With shards in other processes, only `next` may move the end that all must agree on.
        lowest = min(indices) if len(local) == count else before.lowest
        return element, sharder.state_at(Positions(indices, lowest, before.incarnation), streams)

    def to_string_handle(self, state: ShardState) -> str:
        """The positions of this process's shards, and the incarnation id, as a string.

        Args:
            state: The position of every local shard.

        Raises:
            TypeError: If `state` is not a state of this iterator.

        >>> it = jf.data.MultiDeviceIterator(jf.data.range(4), jax.devices()[:2])
        >>> it.to_string_handle(it.init()).isascii()
        True
        """
        reader, local = self._sharder.reader, self._sharder.local
        positions = self._sharder.positions("to_string_handle", state)
        rounds = [index // len(self.devices) for index in positions.indices]
        record = {"incarnation": positions.incarnation, "shards": local, "rounds": rounds}
        record |= storing.record_of(reader, state.streams, max(rounds) * len(self.devices))
        meta, held = reader.pipeline.meta, reader.stored_bytes() * len(local)
        return encoding.encode(self._recipe, meta, min(positions.lowest, meta.size), record, held)

    def from_string_handle(self, handle: str, changed: Changed = ()) -> ShardState:
        """The state in a handle, which must be of this pipeline, shard count and process.

        Args:
            handle: What `to_string_handle` returned.
            changed: As for a dataset, but the shards must be able to stay where they are. So it
                allows no other batch size, nor another map whose results a stream holds.

        Raises:
            HandleError: If it is damaged, or anything else differs.

        >>> it = jf.data.MultiDeviceIterator(jf.data.range(4), jax.devices()[:2])
        >>> handle = it.to_string_handle(it.next(it.init())[1])
        >>> it.next(it.from_string_handle(handle))[0].value.tolist()
        [2, 3]
        """
        reader, local, count = self._sharder.reader, self._sharder.local, len(self.devices)
        pipeline, held = reader.pipeline, reader.stored_bytes() * len(local)
        changes = checked_changes("from_string_handle", changed)
        stored = encoding.decode(handle, held)
        contents, must_replay = storing.checked(reader, self._recipe, stored, changes)
        if must_replay:
            raise HandleError(
                "The shards hold elements that the old maps made, and cannot make them anew. Keep "
                "those maps, or use distribute, whose handles can."
            )
        record = contents.record
        if record.get("shards") != list(local):
            raise HandleError(
                f"The handle holds shards {record.get('shards')!s:.200} but this process has "
                f"{list(local)}. Save a handle in each process, or use distribute, whose handles "
                "fit any number of devices."
            )
        rounds, incarnation = record.get("rounds"), record.get("incarnation")
        numbers: list[Any] = [incarnation, *rounds] if isinstance(rounds, list) else []
        limits = [2**32 - 1, *[pipeline.size // count + 1] * len(local)]
        if len(numbers) != len(limits) or not all(
            type(n) is int and 0 <= n <= limit for n, limit in zip(numbers, limits, strict=True)
        ):
            raise HandleError(f"The handle's shard positions are impossible: {record!s:.200}.")
        indices = tuple(n * count + shard for n, shard in zip(numbers[1:], local, strict=True))
        streams = reader.restore_shards(contents, [n * count for n in numbers[1:]])
        storing.require_schedules(reader, contents, max(numbers[1:]) * count, streams)
        return self._sharder.state_at(Positions(indices, contents.position, numbers[0]), streams)

    def _first(self, incarnation: int) -> ShardState:
        sharder = self._sharder
        return sharder.state_at(Positions(sharder.local, 0, incarnation), sharder.first_streams())
