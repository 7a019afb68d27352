"""Pulls a stream over host data from Python, with the host answering between compiled pieces."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from jaxflow.data.core import wide
from jaxflow.data.core.placing import no_mesh, on_one_device
from jaxflow.data.core.pytree import Ignored
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import Pulled, Stream, int32
from jaxflow.data.host.loader import Loader
from jaxflow.data.host.ports import Ports
from jaxflow.data.host.staging import Staged


class StagedStream:
    """It runs on one device."""

    def __init__(self, placed: Stream, ports: Ports) -> None:
        self.placed, self._ports = placed, ports
        self._local = on_one_device(placed)
        self._leaves, self._structure = jax.tree.flatten(self._local)
        self._programs: dict[int, _Program] = {}

    def prepare(self, capacity: int) -> None:
        """Traces it, on this thread and with this thread's settings."""
        if capacity not in self._programs:
            types, x64 = Spec.of(self._leaves), jax.dtypes.canonicalize_dtype(int)
            with no_mesh(), jax.disable_jit(False):
                own = Ignored(self._local)
                self._programs[capacity] = _traced(own, self._structure, types, x64, capacity)

    def pull(
        self,
        state: Any,
        epoch: int,
        requested: int,
        capacity: int,
        loader: Loader,
        usage: "Usage | None" = None,
    ) -> Pulled:
        """It adds to `usage` what it asks of the host."""

        def answer(port: int, arguments: Any) -> Any:
            part = self._ports.part(port)
            loader.pool.require_open()
            before, result = part.seconds, part.answer(loader, *arguments)
            loader.pool.require_open()
            if usage is not None:
                usage.seconds += part.seconds - before
                usage.nbytes += int(result[1]) * Spec.of(result[0], 1).nbytes
            return result

        self.prepare(capacity)
        staged, constants, structure = self._programs[capacity]
        given = jax.tree.leaves((on_one_device(state), wide.words_of(epoch), int32(requested)))
        with no_mesh(), jax.disable_jit(False), loader.cache.letting_go_on_error():
            return jax.tree.unflatten(
                structure, staged(answer, [*constants, *self._leaves, *given])
            )


@dataclasses.dataclass
class Usage:
    seconds: float = 0
    nbytes: int = 0


class _Program(NamedTuple):
    staged: Staged
    constants: list[Any]
    results: Any


@functools.lru_cache(32)
def _traced(own: Ignored, structure: Any, types: Spec, x64: Any, capacity: int) -> _Program:
    """Shared by all streams of that structure, whatever their sources."""
    stream, own.value = own.value, None  # The cache keeps its arguments.
    state, words = jax.eval_shape(lambda x: x.start(), stream), wide.zero()
    closed, shapes = jax.make_jaxpr(lambda x, *rest: x.pull(*rest, capacity), return_shape=True)(
        stream, state, words, int32()
    )
    staged = Staged(closed)
    return _Program(staged, list(closed.consts), jax.tree.structure(shapes))
