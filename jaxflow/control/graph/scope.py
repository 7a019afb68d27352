"""Traces a planned graph: a `lax.cond` for each group of Merges, a `while_loop` for each frame."""

import collections
import dataclasses
import functools
import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow._loop import loop as while_loop
from jaxflow.control.graph import capacity
from jaxflow.control.graph.frames import Frame, entry_of, update_of
from jaxflow.control.graph.lists import (
    AnyList,
    Growing,
    NeedsLength,
    Prefix,
    UnknownCapacity,
    Unwritten,
    alike,
)
from jaxflow.control.graph.nodes import (
    Kind,
    Operation,
    Value,
    is_static,
    malformed,
    plain,
)
from jaxflow.control.graph.plan import ALWAYS, Guard, Outcome, Plan, Unit
from jaxflow.errors import GraphError


class Options(NamedTuple):
    max_list_size: int | None = None
    cut: Mapping[Value, Any] = {}
    """Stacked lists that an earlier run has cut to their lengths."""
    is_probe: bool = False
    """Whether this trace only measures a loop, and so leaves its Asserts out."""


@dataclasses.dataclass
class Scope:
    """The top level, one branch, or one part of a loop, with the results traced in it so far."""

    plan: Plan
    results: collections.ChainMap[Unit, Any]
    known: Guard = ALWAYS
    reached: Any = True
    """Under vmap, branches not taken and finished loops still run. This says who got here."""
    options: Options = dataclasses.field(default_factory=Options)

    def read(self, value: Value) -> Any:
        if value in self.options.cut:
            return self.options.cut[value]
        return self.results[value.operation][value.index]

    def _whole(self, value: Value) -> Any:
        """For what cannot take a `Prefix`."""
        if isinstance(found := self.read(value), Prefix):
            raise _at(value, NeedsLength(found))
        return found

    def evaluate(self, values: Sequence[Value]) -> list[Any]:
        """Runs what the values need. Merges wait as long as they can, to share one `lax.cond`."""
        waiting, readers = self._missing([self.plan.unit(value.operation) for value in values])
        ready = [unit for unit, count in reversed(waiting.items()) if not count]
        undecided: dict[Value, list[Operation]] = {}
        oldest: list[tuple[int, int, Value]] = []
        while ready or oldest:
            finished: Sequence[Unit]
            if not ready:
                predicate = heapq.heappop(oldest)[-1]
                finished = merges = undecided.pop(predicate)
                self._branch(predicate, merges)
            elif not self.plan.guard(unit := ready.pop()) <= self.known:
                finished = [unit]  # It is traced later, inside its branch.
            elif isinstance(unit, Operation) and self._is_undecided(unit):
                predicate = self.plan.decider(unit, self.known)
                if predicate not in undecided:
                    heapq.heappush(oldest, (unit.rank, id(unit), predicate))
                undecided.setdefault(predicate, []).append(unit)
                continue
            else:
                self._run(unit)
                finished = [unit]
            for reader in (reader for unit in finished for reader in readers[unit]):
                waiting[reader] -= 1
                if not waiting[reader]:
                    ready.append(reader)
        return [self.read(value) for value in values]

    def _missing(self, goals: list[Unit]) -> tuple[dict[Unit, int], dict[Unit, list[Unit]]]:
        """For each unit yet to run: how many sources it waits for, and which units wait for it."""
        waiting: dict[Unit, int] = {}
        readers = collections.defaultdict(list)
        pending = [unit for unit in goals if unit not in self.results]
        while pending:
            if (unit := pending.pop()) not in waiting:
                sources = [x for x in self.plan.sources(unit, self.known) if x not in self.results]
                waiting[unit] = len(sources)
                pending += sources
                for source in sources:
                    readers[source].append(unit)
        return waiting, readers

    def _is_undecided(self, node: Operation) -> bool:
        return node.kind is Kind.MERGE and bool(self.plan.open_outcomes(node, self.known))

    def _run(self, unit: Unit) -> None:
        if isinstance(unit, Frame):
            self._loop(unit)
        elif unit.kind is Kind.MERGE:
            (live,) = self.plan.viable(unit, self.known)
            self.results[unit] = self.read(live), np.int32(unit.inputs.index(live))
        elif unit.function is None:
            if unit.kind in (Kind.SWITCH, Kind.LOOP_COND):
                _require_predicate(unit, plain(self.read(unit.inputs[-1])))
            read = self._whole if unit.kind is Kind.SWITCH else self.read
            self.results[unit] = [read(unit.inputs[0])] * (1 + (unit.kind is Kind.SWITCH))
        elif unit.kind is Kind.CHECK and self.options.is_probe:
            self.results[unit] = collections.defaultdict(lambda: self.read(unit.inputs[0]))
        else:
            reached = [self.reached] if unit.kind is Kind.CHECK else []
            try:
                self.results[unit] = unit.function(*reached, *map(self.read, unit.inputs))
            except NeedsLength as error:
                error.args = (f"{unit}: {error}",)
                raise _at(
                    next(x for x in unit.inputs if self.read(x) is error.prefix), error
                ) from None
            except GraphError as error:
                raise type(error)(f"{unit}: {error}") from None
            except Exception as error:
                error.add_note(f"This happened in the graph's node {unit}.")
                raise

    def _within(self, outcome: Outcome, reached: Any) -> "Scope":
        return Scope(
            self.plan, self.results.new_child(), self.known | {outcome}, reached, self.options
        )

    def _branch(self, predicate: Value, merges: list[Operation]) -> None:
        choice = plain(self.read(predicate))
        _require_predicate(predicate.operation, choice)
        wanted = [merge.output(index) for merge in merges for index in (0, 1)]
        if is_static(choice):  # Shape arithmetic has settled it.
            outputs = self._within((predicate, bool(choice)), self.reached).evaluate(wanted)
        else:
            traced: dict[bool, list[Any]] = {}

            def branch(outcome: bool) -> list[Any]:
                scope = self._within((predicate, outcome), self.reached & (choice == outcome))
                traced[outcome] = [plain(value) for value in scope.evaluate(wanted)]
                return traced[outcome]

            def completed(outcome: bool) -> list[Any]:
                return list(map(alike, branches[outcome](), types[not outcome]))

            branches = [jax.jit(functools.partial(branch, outcome)) for outcome in (False, True)]
            types = [branch.eval_shape() for branch in branches]
            for value, if_false, if_true in zip(wanted, *types, strict=True):
                both = if_false, if_true
                if isinstance(if_false, AnyList):
                    both = jax.eval_shape(lambda x, y: (alike(x, y), alike(y, x)), *both)
                if change := _difference(*both):
                    raise malformed(
                        value.operation,
                        f"its inputs are {change}. Give the branches one shape and dtype.",
                    )
            outputs = jax.lax.cond(choice, lambda: completed(True), lambda: completed(False))
            outputs = list(map(_agreed, traced[False], traced[True], outputs))
        for number, merge in enumerate(merges):
            self.results[merge] = outputs[2 * number : 2 * number + 2]

    def _loop(self, frame: Frame) -> None:
        loop = self.plan.loops[frame]
        entered: dict[Unit, Any] = {node: [self._whole(node.inputs[0])] for node in loop.constants}
        initial = {node: self._whole(entry_of(node).inputs[0]) for node in loop.variables}

        def iteration(carry: list[Any], options: Options = self.options) -> tuple[Scope, Any]:
            values = {**initial, **dict(zip(loop.changing, carry, strict=True))}
            bound = dict(entered)
            bound.update((node, _Variable(node, x)) for node, x in values.items())
            scope = Scope(self.plan, collections.ChainMap(bound), ALWAYS, self.reached, options)
            predicate = plain(scope.evaluate([loop.test])[0])
            _require_predicate(loop.test.operation, predicate)
            goes_on = predicate if loop.goes_on[1] else jnp.logical_not(predicate)
            return scope, goes_on if self.reached is True else goes_on & self.reached

        def probe(carry: list[Any]) -> tuple[list[Any], list[Any]]:
            scope, _ = iteration(carry, options := self.options._replace(is_probe=True))

            def read(value: Value) -> Any:
                guard = self.plan.guard(value)
                inner = Scope(self.plan, scope.results.new_child(), guard, True, options)
                return plain(inner.evaluate([value])[0])

            outcomes = capacity.implied(self.plan, loop.goes_on, read)
            return step(carry, options), [
                jnp.all(jnp.asarray(read(x), bool) == y) for x, y in outcomes
            ]

        def step(carry: list[Any], options: Options = self.options) -> list[Any]:
            scope, goes_on = iteration(carry, options)
            body = scope._within(loop.goes_on, goes_on)
            body.evaluate([update_of(node) for node in loop.variables])
            return [plain(body.read(update_of(node))) for node in loop.changing]

        def checked_step(carry: list[Any]) -> list[Any]:
            following = step(carry)
            for node, before, after in zip(loop.changing, carry, following, strict=True):
                if change := _difference(before, alike(after, before)):
                    raise malformed(
                        node,
                        f"its shape or dtype changes between iterations: it is {change}. A "
                        "compiled loop needs one type for each variable; pad it to its full size.",
                    )
            return list(map(alike, following, carry))

        start = [plain(initial[node]) for node in loop.changing]
        before, lengths = start, dict[int, Any]()
        if frame.grows_lists():
            try:
                start, lengths = capacity.with_capacities(start, probe, self.options.max_list_size)
            except UnknownCapacity as error:
                raise UnknownCapacity(f"{frame}: {error}") from None
        if any(isinstance(value, Unwritten | Growing) for value in start):
            start = list(map(alike, start, jax.eval_shape(step, start)))
        final = while_loop(lambda carry: iteration(carry)[1], checked_step, start)
        final = [capacity.released(before[n], x, lengths.get(n)) for n, x in enumerate(final)]
        ended = iteration(final)[0]._within((loop.goes_on[0], not loop.goes_on[1]), self.reached)
        ended.evaluate([x.output() for node in loop.exits for x in node.after])
        outputs = ended.evaluate([node.inputs[0] for node in loop.exits])
        self.results[frame] = None
        self.results.update({node: [x] for node, x in zip(loop.exits, outputs, strict=True)})


@dataclasses.dataclass
class _Variable:
    merge: Operation
    value: Any

    def __getitem__(self, index: int) -> Any:
        if index:
            raise malformed(self.merge, "the index output of a loop's Merge is not supported.")
        return self.value


def _at(value: Value, error: NeedsLength) -> NeedsLength:
    error.value, error.prefix = value, None
    return error


def _require_predicate(node: Operation, value: Any) -> None:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic | bool)
    if not is_array or jnp.shape(value) or jnp.result_type(value) != np.bool_:
        raise malformed(
            node,
            f"the predicate is {_type_of(value)}, where a boolean scalar is needed. Compare it, "
            "and reduce an array with any or all.",
        )


def _agreed(if_false: Any, if_true: Any, chosen: Any) -> Any:
    """A size that both branches give stays known at trace time."""
    known = is_static(if_false) and is_static(if_true) and if_true.dtype.kind == "i"
    return if_true if known and (if_false == if_true).all() else chosen


def _type_of(value: Any) -> str:
    def label(leaf: Any) -> str:
        return f"{(kind := jax.typeof(leaf)).dtype}{list(kind.shape)}"

    return str(jax.tree.map(label, value)).replace("'", "")


def _difference(first: Any, second: Any) -> str | None:
    one, other = _type_of(first), _type_of(second)
    same = one == other and jax.tree.structure(first) == jax.tree.structure(second)  # type: ignore[operator]
    return None if same else f"{one} and then {other}"
