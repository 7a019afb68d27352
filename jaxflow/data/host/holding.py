"""Keeps all that one view of a `zip` has read until the others have had it.

A view with a `filter` or a shuffle buffer may read far more in one pull than the cache holds. The
next view would then read those records again, which is wrong if they differ from read to read.
"""

import functools
from typing import Any

import jax

from jaxflow.data.core.pytree import pytree
from jaxflow.data.core.stream import Chained, Pulled, Stream, int32
from jaxflow.data.host.loader import Loader
from jaxflow.data.host.ports import SCALAR, HostPart, Port, Ports


@pytree
class _Holding(Chained):
    port: Port

    def pull(self, state: Any, epoch: jax.Array, requested: jax.Array, capacity: int) -> Pulled:
        # Passing the counts through the host puts its calls before and after all the reads.
        call = functools.partial(self.port.call, (SCALAR, SCALAR))
        pulled = self.upstream.pull(state, epoch, call(requested, int32(1))[0], capacity)
        return pulled._replace(count=call(pulled.count, int32(0))[0])


class _Holder(HostPart):
    def answer(self, loader: Loader, *arguments: Any) -> Any:
        count, begins = arguments
        if begins:
            loader.cache.hold()
        else:
            loader.cache.let_go()
        return count, int32()


def _holder(stream: None) -> HostPart:
    return _Holder()


def holding(placed: Stream, ports: Ports) -> Stream:
    """The same stream, during each pull of which the cache drops nothing."""
    return _Holding(placed.meta, placed.source_info, placed, ports.to(None, _holder))
