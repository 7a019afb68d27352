"""The Python functions that users give to `host_map`."""

import contextlib
import logging
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow._programs.tracing import name_of
from jaxflow._tracing import AnyFunction
from jaxflow.data.core.budget import BLOCK_BYTES
from jaxflow.data.core.masked import Masked, cover
from jaxflow.data.core.spec import Array
from jaxflow.data.host import conversion, copying, elements
from jaxflow.data.host.executors import ByValue
from jaxflow.data.host.steps import Records, Step, Values
from jaxflow.data.host.workers import Abandoned, reading, turns_for
from jaxflow.errors import ReadError

_log = logging.getLogger("jaxflow")
_MASKED = ReadError("masked by an earlier host_map")
_MASKED.is_masked = True  # type: ignore[attr-defined]

# Under on_error="mask", failures are raised once they are the rule.
MAX_FAILURES, _FAILING_SHARE, _MAX_IN_A_ROW = 256, 0.9, 1000


class _Raised(NamedTuple):
    error: BaseException
    summary: str

    def __reduce__(self) -> Any:
        """Not every exception survives the way back from another process."""
        return _Raised, (
            RuntimeError("".join(traceback.format_exception(self.error))),
            self.summary,
        )


class _Calls(NamedTuple):
    """How a function is called for some records."""

    function: AnyFunction
    seeds: Sequence[int] | None
    blame: Callable[[int, _Raised], Any]
    """From a record's place among these and what the function raised, its value."""
    turns: Any = None
    """What is held for each call."""
    copies: bool = True
    """Whether results are copied, since the function may fill the same buffer again."""

    def results(self, arguments: Values) -> Iterator[Any]:
        """An argument that is an error stays one."""
        function, seeds, blame, turns, copies = self
        pool, array, new_rng = reading.pool, np.ndarray, np.random.default_rng
        for place, value in enumerate(arguments):
            if pool.is_closed:
                raise Abandoned
            if type(value) is not ReadError:
                if turns is not None:
                    turns.acquire()
                try:
                    value = function(value, new_rng(seeds[place])) if seeds else function(value)
                    if copies and not (type(value) is array and _is_all_of_some_bytes(value)):
                        value = copying.own_copy(value)
                except Exception as error:
                    value = blame(place, _Raised(error, f"{type(error).__name__}: {error}"))
                finally:
                    if turns is not None:
                        turns.release()
            yield value


def _is_all_of_some_bytes(array: Array) -> bool:
    """Such an array, as Pillow gives, cannot change, and keeps nothing else alive."""
    base: object = array.base
    return type(base) is bytes and len(base) == array.nbytes


def _call_each(function: AnyFunction, arguments: list[Any], seeds: Sequence[int] | None) -> Any:
    """What an executor runs."""
    return list(_Calls(function, seeds, lambda place, raised: raised).results(arguments))


def with_seeds(payloads: list[Any], seeds: Sequence[int] | None) -> list[Any]:
    return payloads if seeds is None else list(zip(payloads, seeds, strict=True))


class HostFunction(Step):
    """A payload is its input's, in a pair with a seed if it `has_seeds`."""

    lends_values = True

    def __init__(
        self,
        function: AnyFunction,
        upstream: Step,
        has_seeds: bool,
        threads: int | None,
        executor: Any,
    ) -> None:
        if threads is None and executor is not None:
            threads = 2 * (os.cpu_count() or 1)  # So that no worker waits for its next task.
        super().__init__("host_map", threads)
        self.function, self.executor, self.is_remote = function, executor, executor is not None
        self.upstream, self.has_seeds, self._by_value = upstream, has_seeds, ByValue(function)
        self.inputs, self._turns = [upstream], turns_for(threads) if threads else None

    def __reduce__(self) -> Any:
        return HostFunction, (
            self.function,
            self.upstream,
            self.has_seeds,
            self.threads,
            self.executor,
        )

    def requests(self, records: Records) -> list[tuple[Step, Records]]:
        if self.has_seeds:
            records = Records([payload for payload, _ in records.payloads], records.positions)
        return [(self.upstream, records)]

    def values(self, records: Records, inputs: Sequence[Values]) -> Iterator[Any]:
        return self._values(records, inputs, copies=True)

    def fleeting_values(self, records: Records, inputs: Sequence[Values]) -> Iterator[Any]:
        """A function that takes turns may be called by another thread as soon as it returns."""
        return self._values(records, inputs, copies=self._turns is not None)

    def _values(self, records: Records, inputs: Sequence[Values], copies: bool) -> Iterator[Any]:
        (arguments,) = inputs
        seeds = [seed for _, seed in records.payloads] if self.has_seeds else None
        if self.executor is not None:
            return self._remote_results(iter(arguments), seeds, records.positions)
        if self.upstream.lends_values:  # The function may change its argument.
            arguments = copying.own_copies(arguments)

        def blame(place: int, raised: _Raised) -> ReadError:
            return self._blamed(records.positions[place], raised)

        return _Calls(self.function, seeds, blame, self._turns, copies).results(arguments)

    def _remote_results(
        self, arguments: Iterator[Any], seeds: list[int] | None, positions: Sequence[int]
    ) -> Iterator[Any]:
        """Each task has as many arguments as fit in a block."""
        start = 0
        while start < len(positions):
            copying.copy_into(part := list[Any](), arguments, BLOCK_BYTES)
            own = slice(start, start + len(part))
            results = self._submitted(part, seeds and seeds[own], positions[start])
            for position, result in zip(positions[own], results, strict=True):
                yield self._blamed(position, result) if type(result) is _Raised else result
            start = own.stop

    def _submitted(self, arguments: list[Any], seeds: list[int] | None, position: int) -> list[Any]:
        reading.pool.require_open()
        try:
            with self._turns or contextlib.nullcontext():
                return self.executor.submit(_call_each, self._by_value, arguments, seeds).result()
        except Exception as cause:
            error = self.failure(position, cause)
            error.add_note("The executor failed, or could not send the function or its data.")
            error.is_maskable = False  # type: ignore[attr-defined]
            return [error] * len(arguments)

    def _blamed(self, position: int, raised: _Raised) -> ReadError:
        error = self.failure(position, *raised)
        error.add_note(
            f"It was raised by {name_of(self.function)}, the function given to host_map."
        )
        return error


class MaskingFunction(HostFunction):
    """Gives every result a mask, which is false where the function or the read raised."""

    last_was_real = False
    blank: Any = None
    """What stands in for a failure, once the shapes are known."""

    def __init__(self, size: int, sources: list[Step], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.length, self._sources, self._failed = size, sources, set[int]()
        self._tries = self._failures = self._in_a_row = 0

    def __reduce__(self) -> Any:
        arguments = self.length, self._sources, *super().__reduce__()[1]
        return MaskingFunction, arguments, {"blank": self.blank}

    def shaped_like(self, first: Any) -> Any:
        """Takes the shapes from the first real result, and gives that as later ones will be."""
        if conversion.spec_of(first) is None:
            return first
        first = cover(conversion.as_arrays(first.value), True) if first.mask is True else first
        spec = conversion.spec_of(first)
        assert spec is not None
        self.blank = jax.tree.unflatten(spec.structure, elements.blank(spec))
        return first

    def _values(self, records: Records, inputs: Sequence[Values], copies: bool) -> Iterator[Any]:
        if isinstance(self.upstream, MaskingFunction):  # What that has masked stays so.
            inputs = [(_MASKED if _is_all_masked(value) else value for value in inputs[0])]
        return map(self._masked, super()._values(records, inputs, copies))

    def _masked(self, value: Any) -> Any:
        if type(value) is ReadError and hasattr(value, "is_masked"):  # It may have been pickled.
            self.last_was_real = False
            return self._absent()
        self._tries, self.last_was_real = self._tries + 1, type(value) is not ReadError
        if type(value) is not ReadError:
            self._in_a_row = 0
            has_masks = self.blank is not None and type(self.blank) is not Masked
            if has_masks:  # Each array must be under exactly one.
                return cover(conversion.as_arrays(value), True)
            return value if type(value) is Masked else Masked(value, True)
        if not getattr(value, "is_maskable", True):
            return value
        self._failures, self._in_a_row = self._failures + 1, self._in_a_row + 1
        if len(self._failed) < MAX_FAILURES:
            self._failed.add(value.index)
        size = min(self.length, sum(step.length for step in self._sources) or self.length)
        are_many = len(self._failed) >= min(MAX_FAILURES, _FAILING_SHARE * size)
        is_the_rule = are_many and self._failures >= _FAILING_SHARE * self._tries
        if is_the_rule or self._in_a_row >= _MAX_IN_A_ROW:
            value.args = (
                f"{value} Nearly every element fails ({self._failures:,} of {self._tries:,}, and "
                f"the last {self._in_a_row:,}), so on_error='mask' does not hide it.",
            )
            return value
        if value.__cause__ is not None:  # Its frames hold the function's arrays, in a cycle.
            value.__cause__.__traceback__ = None
        _log.warning("%s. It is masked.", str(value).rstrip("."))
        return self._absent()

    def _absent(self) -> Any:
        return Masked(None, False) if self.blank is None else copying.own_copy(self.blank)


def _is_all_masked(value: Any) -> bool:
    return type(value) is Masked and not np.ndim(value.mask) and not value.mask
