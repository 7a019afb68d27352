"""Reads host data from Python: ahead, on threads, and with no callback."""

import abc
import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow._programs.compiling import per_structure
from jaxflow._tracing import AnyFunction, is_tracing
from jaxflow.data.core.arguments import MAX_COUNT
from jaxflow.data.core.budget import is_on_accelerator
from jaxflow.data.core.indexed import rows_at
from jaxflow.data.core.metadata import require_decoded
from jaxflow.data.core.placing import placed_for, replicate
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.core.stream import int32
from jaxflow.data.core.transfers import uploaded
from jaxflow.data.host.cache import Cache
from jaxflow.data.host.loader import Loader, Pace, begin_reading, cache_of
from jaxflow.data.host.nodes import steps_of
from jaxflow.data.host.staged import Usage
from jaxflow.data.read.agreement import require_agreement
from jaxflow.data.read.base import AnyState, Block, Reader, Ready, element_of, elements_of
from jaxflow.data.read.cursor import Cursor, Span
from jaxflow.errors import StreamError

_WORTH_UNROLLING = 128  # A short loop is done before that would have compiled.
_LARGE_BYTES = 2**19  # Copying that much takes as long as one more upload.
_SHARED_BLOCK = 8  # Processes must make the same calls, so there the length cannot follow a clock.


class HostBlock(NamedTuple):
    rows: Block
    """With whatever comes from the host loaded."""
    start: int
    count: int  # type: ignore[assignment]
    state_after: Callable[[int], AnyState]
    is_last: bool
    failure: Callable[[], Exception] | None = None
    """Makes the error that follows its elements."""
    found: Any = None
    """What other processes must have found too."""


class _Elements(NamedTuple):
    elements: list[Element]


class HostReader(Reader):
    """Inside a trace it reads as any other does, and its operators call back to the host."""

    is_private = True

    @property
    @abc.abstractmethod
    def block_capacity(self) -> int: ...

    @abc.abstractmethod
    def load(
        self, state: Any, position: int, count: int, capacity: int, loader: Loader, usage: Usage
    ) -> HostBlock:
        """Up to `count` elements from a state at `position`."""

    def fixed_length(self) -> int | None:
        """The length of every block, where it must not depend on timing."""
        return _SHARED_BLOCK if self.is_shared else None

    @property
    def is_shared(self) -> bool:
        """Whether other processes read it too."""
        return (
            self.pipeline.sharding is not None and not self.pipeline.sharding.is_fully_addressable
        )

    @functools.cached_property
    def cache(self) -> Cache:
        return cache_of(self.pipeline)

    def begin(self, first_state: Any) -> None:
        if first_state is not self.cache.first_state:
            begin_reading(steps_of(self.pipeline), is_at_start=True)
            self.cache.first_state = first_state

    def forget_failures(self) -> None:
        begin_reading(steps_of(self.pipeline), is_at_start=False)

    def next(self, state: AnyState) -> tuple[Element, AnyState]:
        return super().next(self._begun("next", state) if is_tracing() else state)

    def fold(
        self, step: AnyFunction, carry: Any, state: AnyState, steps: Any, bound: int = MAX_COUNT
    ) -> Any:
        return super().fold(step, carry, self._begun("fold", state), steps, bound)

    def _begun(self, verb: str, state: AnyState) -> AnyState:
        """Makes each call of compiled code begin a reading, as a call from Python does."""
        self.require_state(verb, state)
        keeps_nothing = self.length is not None and self.pipeline.sharding is None
        # Where each device or process calls back by itself, none may begin before the others.
        if keeps_nothing or self.is_shared or jax.sharding.get_abstract_mesh().manual_axes:
            return state
        steps = steps_of(self.pipeline)

        def begin(position: Any, failure: Any) -> Any:
            begin_reading(steps, is_at_start=not np.asarray(position).any())
            return position, failure

        # Every read depends on these two fields, and so comes after the call.
        fields = state[:2]
        fields = jax.pure_callback(
            begin, Spec.of(fields).tree(), *fields, vmap_method="broadcast_all"
        )
        return type(state)(*fields, *state[2:])

    def peek(self, verb: str, state: AnyState) -> tuple[Element, AnyState] | None:
        require_decoded("reading", self.pipeline.meta)
        if (position := self.position(verb, state)) == self.length:
            return None
        if not position:
            self.begin(state.position)
        with Loader(self.cache) as loader:
            block = self._received(verb, self.load(state, position, 1, 1, loader, Usage()))
        if block.count:
            return element_of(self.compiled, block.rows, int32()), block.state_after(1)
        if block.failure:
            raise block.failure()
        return None

    def blocks(
        self,
        verb: str,
        state: AnyState,
        end: int | None,
        upload: Callable[[HostBlock], Any] | None = None,
    ) -> Generator[HostBlock, None, None]:
        """Each is read while the one before is used. The threads last as long as this does.

        `upload` puts a block's rows on the device in another form.
        """
        require_decoded("reading", self.pipeline.meta)
        position = self.position(verb, state)
        begin_reading(steps_of(self.pipeline), is_at_start=not position)
        end = min(x for x in (end, self.length, MAX_COUNT) if x is not None)
        capacity = self.block_capacity if position < end else 1
        pace = Pace(capacity, self.fixed_length() if position < end else None)
        capacity = pace.length if pace.is_fixed else capacity

        def read(state: AnyState, position: int) -> Iterator[HostBlock]:
            while position < end:
                usage, count = Usage(), min(pace.length, end - position)
                block = self.load(state, position, count, capacity, loader, usage)
                if self.pipeline.sharding is None:  # Otherwise its rows are on their devices.
                    rows = upload(block) if upload else _whole(block)
                    block = block._replace(rows=rows)
                yield block
                if block.is_last:
                    return
                pace.update(loader, count, usage.seconds, usage.nbytes)
                position += count
                state = None if self.length is not None else block.state_after(count)

        with Loader(self.cache, reads_ahead=True) as loader:
            for block in loader.ahead(read(state, position)):
                yield self._received(verb, block)
                if block.failure:
                    raise block.failure()
                position += block.count
        if position == self.length:
            self.require_end(verb, state)

    def _received(self, verb: str, block: HostBlock) -> HostBlock:
        """On the caller's thread, which alone can meet other processes, and may have set a mesh."""
        if block.found is not None:
            try:
                require_agreement(verb, block.start, block.found)
            except StreamError as disagreement:
                raise (block.failure() if block.failure else disagreement) from None
        if self.pipeline.sharding is None and not (mesh := jax.sharding.get_mesh()).empty:
            return block._replace(rows=replicate(block.rows, jax.NamedSharding(mesh, jax.P())))
        return block

    def cursor(self, verb: str, state: AnyState | None, end: int | None) -> Cursor:
        return _HostCursor(verb, self, self.start() if state is None else state, end)

    @abc.abstractmethod
    def as_elements(self, block: Block) -> Element | None:
        """The block as a stack of elements, if that takes no computing."""

    def _uploaded(self, block: HostBlock) -> Any:
        """Large elements go up one by one. Taking them out of a block there would copy each."""
        if self.pipeline.meta.spec.nbytes >= _LARGE_BYTES:
            stack = self.as_elements(block.rows)
            if stack is not None and all(type(x) is np.ndarray for x in jax.tree.leaves(stack)):
                return _Elements(jax.device_put([rows_at(stack, n) for n in range(block.count)]))
        return _whole(block)

    def ready(self, state: AnyState) -> Generator[Ready, None, None]:
        with contextlib.closing(self.blocks("iterate", state, None, self._uploaded)) as blocks:
            unrolled, given = 1, 0
            for block in blocks:
                if isinstance(block.rows, _Elements):
                    yield block.rows.elements, block.state_after
                    continue
                start, given = 0, given + block.count
                if unrolled == 1 and given > _WORTH_UNROLLING:
                    unrolled = min(
                        _unrolled_capacity(self.compiled), len(jax.tree.leaves(block.rows)[0])
                    )
                while start < block.count:
                    if block.count - start >= unrolled > 1:
                        elements = elements_of(self.compiled, block.rows, int32(start), unrolled)
                    else:
                        elements = [element_of(self.compiled, block.rows, int32(start))]
                    yield elements, functools.partial(_state_within, block, start)
                    start += len(elements)


def _whole(block: HostBlock) -> Block:
    return uploaded(block.rows, block.count) if is_on_accelerator() else jax.device_put(block.rows)


def _state_within(block: HostBlock, start: int, count: int) -> AnyState:
    return block.state_after(start + count)


@per_structure
def _unrolled_capacity(reader: Reader) -> int:
    return reader.unrolled_capacity()


class _HostCursor(Cursor):
    def __init__(self, verb: str, reader: HostReader, state: AnyState, end: int | None) -> None:
        super().__init__(verb, reader, state)
        self._state = self._coming_state = placed_for(reader.pipeline, state)
        self._blocks = reader.blocks(verb, state, end)
        self._block: HostBlock | None = None

    @property
    def state(self) -> AnyState:
        return self._state

    def has_more(self) -> bool:
        while self._block is None or self.position == self._block.start + self._block.count:
            if (block := next(self._blocks, None)) is None:
                return False
            self._block = block
        return True

    def peek(self, steps: int) -> Span:
        block = self._block
        assert block is not None
        start = self.position - block.start
        stop = min(start + steps, block.count)
        # Now, since finding it may fail, and the step may then have overwritten its carry.
        self._coming_state = block.state_after(stop)
        return Span(block.rows, start, stop)

    def move_past(self, span: Span) -> int:
        self._state = self._coming_state
        return super().move_past(span)

    def close(self) -> None:
        self._blocks.close()
