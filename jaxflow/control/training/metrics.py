"""Per-step metrics, gathered on the host."""

import collections
from typing import Any

import jax
import numpy as np

from jaxflow.data.core.budget import is_on_accelerator
from jaxflow.data.core.placing import to_host
from jaxflow.data.core.spec import Spec
from jaxflow.data.core.transfers import first_rows
from jaxflow.data.handles import stream_state
from jaxflow.data.read.cursor import MAX_IN_FLIGHT

_STORED_BYTES = 2**20


class MetricsLog:
    """Rows of metrics in arrays that double as they fill, so that reading them copies nothing."""

    def __init__(self, verb: str, spec: Spec, expected: int = 0) -> None:
        if any(jax.numpy.issubdtype(dtype, jax.dtypes.prng_key) for _, dtype in spec.leaves):
            raise TypeError(f"{verb}: NumPy cannot hold the key in {spec}. Return its key_data.")
        self._structure = spec.structure
        self._columns = [np.empty((expected, *shape), dtype) for shape, dtype in spec.leaves]
        self._coming = collections.deque[tuple[int, int, list[jax.Array]]]()

    def write(self, start: int, count: int, rows: list[jax.Array]) -> None:
        """Begins to fetch the first `count` of the given rows, to stand from row `start` on."""
        if is_on_accelerator():
            rows = [first_rows(each, count) for each in rows]
        self._coming.append((start, count, rows))
        if not all(each.is_fully_addressable or each.is_fully_replicated for each in rows):
            self.collect()  # That takes all processes, and one may fail before its next block.
            return
        for each in rows:
            each.copy_to_host_async()
        if len(self._coming) > MAX_IN_FLIGHT:
            self._store(*self._coming.popleft())

    def collect(self) -> None:
        """Waits for all that has been written."""
        while self._coming:
            self._store(*self._coming.popleft())

    def _store(self, start: int, count: int, rows: list[jax.Array]) -> None:
        for number, new in enumerate(rows):
            column = self._columns[number]
            if len(column) < start + count:
                column = np.empty((2 * start + count, *column.shape[1:]), column.dtype)
                column[:start] = self._columns[number][:start]
                self._columns[number] = column
            column[start : start + count] = to_host(new)[:count]

    def first(self, count: int, writeable: bool = False) -> Any:
        views = [column[:count] for column in self._columns]
        for view in views:
            view.flags.writeable = writeable  # Later results share these rows.
        return jax.tree.unflatten(self._structure, views)


def encode_latest(metrics: Any, spec: Spec) -> dict[str, Any]:
    """The last rows, which a callback needs if it is asked again after a restart."""
    most = max(_STORED_BYTES // max(spec.nbytes, 1), 1)
    latest = jax.tree.map(lambda column: column[-most:], metrics)
    rows = max(map(len, jax.tree.leaves(latest)), default=0)
    return {"spec": spec.labels(), "rows": rows, "values": stream_state.encode(latest)}


def decode_latest(stored: dict[str, Any] | None, spec: Spec, step: int) -> tuple[Any, int]:
    """Those rows and their number. There are none if the step now returns other metrics."""
    if stored is None or stored["spec"] != spec.labels():
        return MetricsLog("run", spec).first(0), 0
    latest, rows = stream_state.decode(stored["values"], spec.tree(stored["rows"])), stored["rows"]
    return jax.tree.map(lambda column: column[max(rows - step, 0) :], latest), min(rows, step)
