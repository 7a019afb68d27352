"""Per-step metrics, gathered on the host."""

from typing import Any

import jax
import numpy as np

from jaxflow.control.training.processes import to_host
from jaxflow.data.core.spec import Spec


class MetricsLog:
    """Rows of metrics in arrays that double as they fill, so that reading them copies nothing."""

    def __init__(self, spec: Spec) -> None:
        if any(jax.numpy.issubdtype(dtype, jax.dtypes.prng_key) for _, dtype in spec.leaves):
            raise TypeError(f"run: the metrics {spec} hold a key. Return its jax.random.key_data.")
        self._structure = spec.structure
        self._columns = [np.empty((0, *shape), dtype) for shape, dtype in spec.leaves]

    def write(self, start: int, count: int, rows: Any) -> None:
        """Stores the first `count` of the given rows from row `start` on."""
        for number, new in enumerate(jax.tree.leaves(rows)):
            column = self._columns[number]
            if len(column) < start + count:
                column = np.empty((2 * start + count, *column.shape[1:]), column.dtype)
                column[:start] = self._columns[number][:start]
                self._columns[number] = column
            column[start : start + count] = to_host(new)[:count]

    def first(self, count: int) -> Any:
        views = [column[:count] for column in self._columns]
        for view in views:
            view.flags.writeable = False  # Later results share these rows.
        return jax.tree.unflatten(self._structure, views)
