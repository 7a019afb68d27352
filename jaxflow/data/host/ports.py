"""How the device's part of a stream calls the host's: between compiled pieces, or by a callback."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxflow.data.core.pytree import pytree, static
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import Pulled, Stream, int32
from jaxflow.data.host.cache import Cache
from jaxflow.data.host.loader import Loader, prepare_for_callbacks
from jaxflow.data.host.staging import host_call

SCALAR: Any = jax.ShapeDtypeStruct((), np.int32)


class HostPart(abc.ABC):
    """What answers a port."""

    seconds = 0.0
    """What its answers so far took to make, whether or not anyone waited for them."""

    @abc.abstractmethod
    def answer(self, loader: Loader, *arguments: Any) -> Any:
        """It takes and gives NumPy arrays. Its first two results are a block and a count."""


MakePart = Callable[[Any], HostPart]
"""From the stream that the host is to run, if there is one."""


class Port(abc.ABC):
    @abc.abstractmethod
    def call(self, shapes: Any, *arguments: Any) -> Any:
        """The host's answer, which has those shapes."""

    def pull(self, row: Spec, state: Any, epoch: Any, requested: Any, capacity: int) -> Any:
        shapes = Pulled(row.tree(capacity), SCALAR, Spec.of(state).tree(), SCALAR)
        return self.call(shapes, state, epoch, requested, int32(capacity))


@pytree
class Marker(Port):
    """For reading from Python, which finds the marker in the traced program and answers it.

    It holds no source or function, so no compiled code keeps one alive.
    """

    number: int = static()

    def call(self, shapes: Any, *arguments: Any) -> Any:
        return host_call(self.number, shapes, *arguments)


@pytree
class Callback(Port):
    """For reading inside a user's trace."""

    stream: Stream | None
    make_part: MakePart = static()
    cache: Cache = static()

    def call(self, shapes: Any, *arguments: Any) -> Any:
        # A callback may hold no traced array, so the stream's are passed to it.
        leaves, structure = jax.tree.flatten(self.stream)
        make_part, cache = self.make_part, self.cache

        def answer(*given: Any) -> Any:
            leaves, arguments = jax.tree.map(np.asarray, given)
            stream = jax.tree.unflatten(structure, leaves)
            if stream is not None:
                prepare_for_callbacks(stream)
            with Loader(cache) as loader:
                return make_part(stream).answer(loader, *arguments)

        given = jax.lax.stop_gradient((leaves, arguments))
        return jax.pure_callback(answer, shapes, *given, vmap_method="sequential")


class Ports:
    """Makes the ports of one stream: callbacks if it has their `cache`, and otherwise markers."""

    def __init__(self, cache: Cache | None = None) -> None:
        self.cache = cache
        self._streams: list[tuple[Stream | None, MakePart]] = []
        self._parts: dict[int, HostPart] = {}

    def to(self, stream: Stream | None, make_part: MakePart) -> Port:
        if self.cache is not None:
            return Callback(stream, make_part, self.cache)
        self._streams.append((stream, make_part))
        return Marker(len(self._streams) - 1)

    def part(self, number: int) -> HostPart:
        """What answers a marker."""
        if number not in self._parts:
            stream, make_part = self._streams[number]
            self._parts[number] = make_part(stream)
        return self._parts[number]
