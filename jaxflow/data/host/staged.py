"""Pulls a stream over host data from Python, with the host answering between compiled pieces."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxflow._programs.cost import has_matrix_products
from jaxflow._programs.tracing import closures_in
from jaxflow.data.core import wide
from jaxflow.data.core.budget import BLOCK_BYTES, is_on_accelerator
from jaxflow.data.core.metadata import Lineage
from jaxflow.data.core.placing import in_numpy, no_mesh, on_one_device, shares_in
from jaxflow.data.core.pytree import Ignored
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.stream import Pulled, Stream, int32
from jaxflow.data.host.loader import Loader
from jaxflow.data.host.ports import Ports
from jaxflow.data.host.staging import Staged


class StagedStream:
    """It runs on one device.

    The host reads counts between the pieces, and on an accelerator each piece would first wait
    for all the training that is queued. So there the pieces run on the CPU, unless they are heavy.
    """

    def __init__(self, placed: Stream, ports: Ports) -> None:
        self.placed, self._ports = placed, ports
        self._local = on_one_device(placed)
        self._leaves, self._structure = jax.tree.flatten(self._local)
        self._cpu = _cpu_for(self._local) if is_on_accelerator() else None
        if self._cpu is not None:
            self._leaves = _moved(self._leaves, self._cpu)
        self._programs: dict[int, _Program] = {}

    def prepare(self, capacity: int) -> None:
        """Traces it, on this thread and with this thread's settings."""
        if capacity not in self._programs:
            types, x64 = Spec.of(self._leaves), jax.dtypes.canonicalize_dtype(int)
            with self._settings():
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
        users_device = jax.default_device.value

        def answer(port: int, arguments: Any) -> Any:
            part = self._ports.part(port)
            loader.pool.require_open()
            with jax.default_device(users_device):
                before, result = part.seconds, part.answer(loader, *arguments)
            loader.pool.require_open()
            if usage is not None:
                usage.seconds += part.seconds - before
                usage.nbytes += int(result[1]) * Spec.of(result[0], 1).nbytes
            return result

        self.prepare(capacity)
        staged, constants, structure = self._programs[capacity]
        given = jax.tree.leaves((on_one_device(state), wide.words_of(epoch), int32(requested)))
        if self._cpu is not None:
            given, constants = _moved(given, self._cpu), _moved(constants, self._cpu)
        with self._settings(), loader.cache.letting_go_on_error():
            results = staged(answer, [*constants, *self._leaves, *given])
        pulled: Pulled = jax.tree.unflatten(structure, results)
        # As NumPy's, a block is uploaded like any other that the host has made.
        return pulled if self._cpu is None else pulled._replace(block=in_numpy(pulled.block))

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        device = self._cpu or jax.default_device.value
        with no_mesh(), jax.disable_jit(False), jax.default_device(device):
            yield


def _cpu_for(stream: Stream) -> Any:
    """None if the stream has matrix products or large arrays, or has no need of the host."""
    has_products = any(has_matrix_products(each.program.jaxpr) for each in closures_in(stream))
    is_heavy = has_products or Spec.of(stream).nbytes > BLOCK_BYTES
    if is_heavy or Lineage.ON_HOST not in stream.meta.lineage or shares_in(stream):
        return None
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return None


def _moved(arrays: list[Any], cpu: Any) -> list[Any]:
    """Not committed there, so that a state can also be passed to code on the accelerator."""

    def move(array: Any) -> Any:
        is_elsewhere = isinstance(array, jax.Array) and array.devices() != {cpu}
        return jax.device_put(jax.device_get(array)) if is_elsewhere else array

    with no_mesh(), jax.default_device(cpu):
        return list(map(move, arrays))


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
