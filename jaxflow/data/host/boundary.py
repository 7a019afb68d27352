"""Decides which verbs of a pipeline run on the host.

Python objects exist from a host source, or from where the device hands arrays back, up to the first
verb that computes on them. `as_records` marks where such a stretch begins. It runs when a verb that
takes objects is built, since that verb reads its first record at once, and since the states that
handles store depend on it. `placed` cuts a stream where each stretch ends, and runs when the stream
is read, from Python and inside a trace alike. Both go by what verbs declare, and name none.
"""

import abc
import functools
from typing import Any

import jax

from jaxflow.data.core.budget import MAX_BLOCK, block_length
from jaxflow.data.core.indexed import Operator, rows_at
from jaxflow.data.core.metadata import Lineage, Node, inputs_of, map_inputs, require_decoded
from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.stream import Chained, Pulled, Stream
from jaxflow.data.host.drawing import Draw, Drawn
from jaxflow.data.host.loader import Loader, cache_of
from jaxflow.data.host.loading import FROM_DEVICE, FromDevice, HostOperator, unstacked
from jaxflow.data.host.nodes import HasHostForm, RecordStream, step_of
from jaxflow.data.host.ports import Port, Ports
from jaxflow.data.host.staged import StagedStream
from jaxflow.data.host.stages import RecordStage
from jaxflow.data.host.steps import Records

_BLOCK_BYTES = 2**20


class HostStream(RecordStream):
    """A stream that has only `records`."""

    @property
    def returns_to_device(self) -> bool:
        """Whether it works on blocks of a stream on the device, and hands them straight back."""
        return False

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        raise AssertionError("readers pull a stream only once it is `placed`")


class PlacesItself(Stream):
    """A stream that has a way of its own to call the host."""

    @abc.abstractmethod
    def placed(self, ports: Ports) -> Stream: ...


# Where the host's part begins


def yields_records(node: Node, of_any_shape: bool = False) -> bool:
    """Whether some of its elements can still be had as the Python objects that they were.

    `of_any_shape` also counts numbers that would go back to the device, for a verb that takes them
    in any length.
    """
    if Lineage.DOCUMENTS in node.meta.lineage:
        return True
    if node.passes_elements:
        return any(yields_records(upstream, of_any_shape) for upstream in inputs_of(node))
    if isinstance(node, HostStream) and node.returns_to_device:
        return of_any_shape or Lineage.UNDECODED in node.meta.lineage
    return step_of(node) is not None


def as_records(node: Any, of_any_shape: bool = False) -> Any:
    """The input of a verb that takes objects, with whatever computes on the device marked so."""
    if isinstance(node, Stream):
        reads_in_order = node.passes_elements and isinstance(inputs_of(node)[0], Operator)
        if not (reads_in_order or yields_records(node, of_any_shape)):
            return StreamFromDevice(node.meta, node.source_info, node)
    if isinstance(node, HasHostForm):
        node = node.on_host()
    if node.passes_elements:
        return map_inputs(functools.partial(as_records, of_any_shape=of_any_shape), node)
    return node if isinstance(node, HostOperator | HostStream) else FromDevice(node.meta, node)


@pytree
class StreamFromDevice(HostStream, Chained):
    """A stream of arrays as records."""

    decoder = FROM_DEVICE

    def records(self, state: Any, epoch: int) -> Draw:
        stream = staged(self.upstream)
        capacity = block_length(_BLOCK_BYTES, self.meta.spec.nbytes, MAX_BLOCK)

        def pull(state: Any, count: int) -> Pulled:
            with Loader(cache_of(self.upstream)) as loader:
                return stream.pull(state, epoch, count, capacity, loader)

        def draw(count: int) -> Drawn:
            nonlocal state
            before, count = state, min(count, capacity)
            block, found, after, fault = pull(before, count)
            state, values = after, unstacked(rows_at(jax.device_get(block), slice(int(found))))

            def state_after(taken: int) -> Any:
                return after if taken == count else pull(before, taken).state

            stop = None if found == count else int(fault)
            nbytes = len(values) * self.meta.spec.nbytes
            return Drawn(Records(values, [-1] * len(values)), state_after, stop, nbytes)

        return draw


# Where it ends


def runs_on_host(stream: Stream) -> bool:
    """The host's part reaches as far as verbs only pass records on, so none is decoded in vain."""
    if isinstance(stream, HostStream):
        return not stream.returns_to_device
    if not stream.passes_elements or isinstance(stream, HasHostForm):
        return False
    # The inputs of a zip stay apart, so that each can be collated in its own way.
    return all(
        isinstance(each, Stream) and each.meta.spec == stream.meta.spec and runs_on_host(each)
        for each in inputs_of(stream)
    )


def drawable(stream: Stream) -> Stream:
    """The same stream with the same states, in a form that has `records`."""
    return (
        stream
        if runs_on_host(stream)
        else StreamFromDevice(stream.meta, stream.source_info, stream)
    )


def placed(stream: Stream, ports: Ports) -> Stream:
    """What the device runs of a stream, with a port wherever it needs the host.

    It has the same states as the stream.
    """
    if Lineage.ON_HOST not in stream.meta.lineage:
        return stream
    if runs_on_host(stream):
        return FromHost(
            stream.meta, stream.source_info, stream.start(), ports.to(stream, RecordStage)
        )
    if isinstance(stream, PlacesItself):
        return stream.placed(ports)
    return map_inputs(functools.partial(placed, ports=ports), stream)


def staged(stream: Stream) -> StagedStream:
    """For reading from Python."""
    ports = Ports()
    return StagedStream(placed(stream, ports), ports)


@pytree
class FromHost(Stream):
    """Stands in for a stream that runs on the host."""

    first: Any
    port: Port

    def start(self) -> Any:
        return self.first

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        require_decoded("reading", self.meta)
        return self.port.pull(self.meta.spec, state, epoch, requested, capacity)
