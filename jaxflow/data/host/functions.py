"""The Python functions that users give to `host_map`."""

import contextlib
import functools
import logging
import os
import threading
import traceback
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow._programs.tracing import name_of
from jaxflow._tracing import AnyFunction
from jaxflow.data.core.masked import Masked, cover
from jaxflow.data.core.records import Record, Step, evaluate
from jaxflow.data.host import elements
from jaxflow.data.host.workers import Abandoned, reading
from jaxflow.errors import ReadError

_log = logging.getLogger("jaxflow")

# Under on_error="mask", failures are raised once they are the rule.
MAX_FAILURES, _FAILING_SHARE, _MAX_IN_A_ROW = 64, 0.9, 1000


class _Raised(NamedTuple):
    error: BaseException
    summary: str

    def __reduce__(self) -> Any:
        """Not every exception survives the way back from another process."""
        return _Raised, (
            RuntimeError("".join(traceback.format_exception(self.error))),
            self.summary,
        )


def _call_each(function: AnyFunction, arguments: list[Any], seeds: list[Any]) -> list[Any]:
    results, pool = [], reading.pool
    for argument, seed in zip(arguments, seeds, strict=True):
        if pool.is_closed:
            raise Abandoned
        if type(argument) is not ReadError:
            try:
                rng = () if seed is None else (np.random.default_rng(seed),)
                # Copied, since the function may fill the same buffer again.
                argument = elements.own_copy(function(argument, *rng))
            except Exception as error:
                argument = _Raised(error, f"{type(error).__name__}: {error}")
        results.append(argument)
    return results


class _ByValue:
    """A function that reaches another process even if it is a lambda, or from a notebook."""

    def __init__(self, function: AnyFunction) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @functools.cached_property
    def _pickled(self) -> bytes:
        import cloudpickle

        return cloudpickle.dumps(self.function)

    def __reduce__(self) -> Any:
        return _unpickled, (self._pickled,)


@functools.lru_cache(4)
def _unpickled(data: bytes) -> AnyFunction:
    import cloudpickle

    return cloudpickle.loads(data)


class HostFunction(Step):
    def __init__(self, function: AnyFunction, threads: int | None, executor: Any = None) -> None:
        if threads is None and executor is not None:
            threads = 2 * (os.cpu_count() or 1)  # So that no worker waits for its next task.
        super().__init__("host_map", threads)
        self.function, self.executor, self.is_remote = function, executor, executor is not None
        self._by_value = _ByValue(function)
        self._turns = threading.Semaphore(threads) if threads else contextlib.nullcontext()

    def __reduce__(self) -> Any:
        return HostFunction, (self.function, self.threads, self.executor)

    def apply(self, records: list[Record]) -> list[Any]:
        arguments = evaluate([record.argument for record in records])
        with self._turns:
            results = self._results(records, arguments, [record.seed for record in records])
        if _Raised not in set(map(type, results)):
            return results
        pairs = zip(records, results, strict=True)
        return [self._blamed(record, x) if type(x) is _Raised else x for record, x in pairs]

    def _results(self, records: list[Record], arguments: list[Any], seeds: list[Any]) -> list[Any]:
        if self.executor is None:
            return _call_each(self.function, arguments, seeds)
        reading.pool.require_open()
        try:
            return self.executor.submit(_call_each, self._by_value, arguments, seeds).result()
        except Exception as cause:
            error = self.failure(records[0].position, cause)
            error.add_note("The executor failed, or could not send the function or its data.")
            error.is_maskable = False  # type: ignore[attr-defined]
            return [error] * len(records)

    def _blamed(self, record: Record, raised: _Raised) -> ReadError:
        error = self.failure(record.position, *raised)
        error.add_note(
            f"It was raised by {name_of(self.function)}, the function given to host_map."
        )
        return error


class MaskingFunction(HostFunction):
    """Gives every result a mask, which is false where the function or the read raised."""

    blank: Any = None
    """What stands in for a failure, once the shapes are known."""

    def __init__(self, size: int, before: list[Step], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.length, self._before, self._failed = size, before, set[int]()
        self._tries = self._failures = self._in_a_row = 0

    def __reduce__(self) -> Any:
        arguments = self.length, self._before, *super().__reduce__()[1]
        return MaskingFunction, arguments, {"blank": self.blank}

    @property
    def last_was_real(self) -> bool:
        return not self._in_a_row

    def shaped_like(self, first: Any) -> Any:
        """Takes the shapes from the first real result, and gives that as later ones will be."""
        if elements.spec_of(first) is None:
            return first
        first = cover(elements.as_arrays(first.value), True) if first.mask is True else first
        spec = elements.spec_of(first)
        assert spec is not None
        self.blank = jax.tree.unflatten(spec.structure, elements.blank(spec))
        return first

    def apply(self, records: list[Record]) -> list[Any]:
        return list(map(self._masked, super().apply(records)))

    def _masked(self, value: Any) -> Any:
        self._tries += 1
        if type(value) is not ReadError:
            self._in_a_row = 0
            has_masks = self.blank is not None and type(self.blank) is not Masked
            if has_masks:  # Each array must be under exactly one.
                return cover(elements.as_arrays(value), True)
            return value if type(value) is Masked else Masked(value, True)
        if not getattr(value, "is_maskable", True):
            return value
        self._failures, self._in_a_row = self._failures + 1, self._in_a_row + 1
        if len(self._failed) < MAX_FAILURES:
            self._failed.add(value.index)
        size = min(step.length for step in (self, *self._before))
        are_many = len(self._failed) >= min(MAX_FAILURES, _FAILING_SHARE * size)
        is_the_rule = are_many and self._failures >= _FAILING_SHARE * self._tries
        if is_the_rule or self._in_a_row >= _MAX_IN_A_ROW:
            value.args = (
                f"{value} Nearly every element fails ({self._failures:,} of {self._tries:,}, and "
                f"the last {self._in_a_row:,}), so on_error='mask' does not hide it.",
            )
            return value
        _log.warning("%s. It is masked.", str(value).rstrip("."))
        return Masked(None, False) if self.blank is None else elements.own_copy(self.blank)
