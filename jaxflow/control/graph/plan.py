"""Works out when each value is live, which gives every loop its test and every Merge its choice.

In TensorFlow, a Switch makes one output dead, and so is all that reads it, up to a Merge or Exit.
Here each value has a *guard*: the outcomes of its frame's predicates under which it is live.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxflow.control.graph.frames import Frame, Frames, entry_of, too_deep, update_of
from jaxflow.control.graph.nodes import (
    MAX_NESTING,
    Kind,
    Operation,
    Value,
    in_order,
    malformed,
    needed_by,
)

Outcome = tuple[Value, bool]
Guard = frozenset[Outcome]
Unit = Operation | Frame
"""What runs as one: a node, or a whole loop."""

ALWAYS: Guard = frozenset()


class Loop(NamedTuple):
    variables: list[Operation]
    changing: list[Operation]
    """The variables that are not passed on as they are. Only these are carried."""
    constants: list[Operation]
    exits: list[Operation]
    test: Value
    """What to evaluate for the predicate, with the control inputs on the way to it."""
    goes_on: Outcome


class Plan:
    def __init__(self, outputs: Sequence[Value]) -> None:
        self.nodes = needed_by(value.operation for value in outputs)
        self.frames = Frames(self.nodes)
        self.loops: dict[Frame, Loop] = {}
        self._guards: dict[Unit, Guard] = {}
        self._origins: dict[Operation, Value] = {}
        self._entered: dict[tuple[Frame, Value], Value] = {}
        for value in outputs:
            if (frame := self.frames.of_result(value.operation)) is not self.frames.root:
                raise malformed(
                    value.operation,
                    f"it is fetched from inside the body of {frame}, where it has a value in each "
                    "iteration. Fetch a loop variable's Exit instead.",
                )
        self._analyse(self.frames.root, depth=0)
        for value in outputs:
            if guard := self.guard(value):
                raise malformed(
                    value.operation,
                    f"it is fetched, but is dead unless {_describe(guard)}. Fetch its Merge with "
                    "the other branch.",
                )

    def unit(self, node: Operation) -> Unit:
        return self.frames.of[node] if node.kind is Kind.EXIT else node

    def guard(self, item: Value | Unit) -> Guard:
        if not isinstance(item, Value):
            return self._guards[item]
        node = item.operation
        if node.kind is Kind.SWITCH:
            return self._guards[node] | {(self.origin(node.inputs[1]), item.index == 1)}
        return self._guards[self.unit(node)]

    def origin(self, value: Value) -> Value:
        """The first value of the frame that this one is merely a copy of."""
        return self._origins.get(value.operation, value)

    def sources(self, unit: Unit, known: Guard | None = None) -> list[Unit]:
        """What must run before a unit, within its frame. `known` rules out inputs of a Merge."""
        if isinstance(unit, Frame):
            nodes = [source for entry in unit.of_kind(Kind.ENTER) for source in entry.sources()]
        elif unit.kind is Kind.ENTER:
            nodes = []
        elif unit.back_edges():
            nodes = unit.after
        elif unit.kind is Kind.MERGE and known is not None:
            nodes = [value.operation for value in self.viable(unit, known)] + unit.after
        else:
            nodes = unit.sources()
        return list(dict.fromkeys(map(self.unit, nodes)))

    def viable(self, merge: Operation, known: Guard) -> list[Value]:
        return [value for value in merge.inputs if _possible(self.guard(value) | known)]

    def open_outcomes(self, merge: Operation, known: Guard) -> list[Guard]:
        """What is yet to be decided: which input is live, and then which control inputs are."""
        if len(viable := self.viable(merge, known)) > 1:
            return [self.guard(value) - known for value in viable]
        guards = (self.guard(self.unit(node)) for node in merge.after)
        return [x - known for x in guards if x - known and _possible(x | known)][:1]

    def decider(self, merge: Operation, known: Guard) -> Value:
        """A predicate that all of a Merge's open outcomes share, and that is live given `known`."""
        common = set.intersection(*({p for p, _ in x} for x in self.open_outcomes(merge, known)))
        if not (live := [p for p in common if self.guard(p) <= known]):
            viable = self.viable(merge, known)
            raise malformed(
                merge,
                f"its inputs {viable[0].operation} and {viable[1].operation} can be live at once. "
                "Merge values from opposite outputs of Switches on one predicate.",
            )
        return min(live, key=lambda value: (value.operation.rank, str(value.index)))

    def _analyse(self, frame: Frame, depth: int) -> None:
        def on_cycle(cycle: list[Unit]) -> Exception:
            return malformed(
                next(unit for unit in cycle if isinstance(unit, Frame)),
                "an Enter depends on an Exit of the same frame. Give each loop a name of its own.",
            )

        own = [node for node in frame.nodes if node.kind is not Kind.EXIT]
        goals = own + [self.unit(x) for node in frame.of_kind(Kind.EXIT) for x in node.sources()]
        for unit in in_order([*goals, *frame.children.values()], self.sources, on_cycle):
            self._guards[unit] = guard = self._guard_of(unit, frame)
            if depth + len(guard) > MAX_NESTING:
                raise too_deep(unit)
            if isinstance(unit, Frame):
                self._analyse(unit, depth + len(guard))
                self.loops[unit] = self._loop(unit)
            elif unit.kind in (Kind.IDENTITY, Kind.LOOP_COND, Kind.SWITCH):
                self._origins[unit] = self.origin(unit.inputs[0])
            elif unit.kind is Kind.ENTER and unit.is_constant:
                source = frame, self.origin(unit.inputs[0])
                self._origins[unit] = self._entered.setdefault(source, unit.output())

    def _guard_of(self, unit: Unit, frame: Frame) -> Guard:
        if isinstance(unit, Frame):
            return self._joint(unit.of_kind(Kind.ENTER))
        if unit.kind is Kind.ENTER or unit.back_edges():
            return ALWAYS
        if unit.kind is not Kind.MERGE:
            return self._joint([unit])
        guards = [self.guard(value) for value in self.viable(unit, ALWAYS) or unit.inputs[:1]]
        shared = frozenset.intersection(*guards)
        self._require_one_live(unit, shared)
        return shared  # A Merge waits for its control inputs, but a dead one does not kill it.

    def _joint(self, nodes: Iterable[Operation]) -> Guard:
        guards = {self.guard(value) for node in nodes for value in node.inputs}
        guards.update(self._guards[self.unit(x)] for node in nodes for x in node.after)
        return guards.pop() if len(guards) == 1 else ALWAYS.union(*guards)

    def _require_one_live(self, merge: Operation, known: Guard) -> None:
        viable = self.viable(merge, known)
        if len(viable) > 1:
            predicate = self.decider(merge, known)
            for outcome in False, True:
                self._require_one_live(merge, known | {(predicate, outcome)})
        elif _possible(known) and not (viable and self.guard(viable[0]) <= known):
            missing = {(p, not outcome) for x in viable for p, outcome in self.guard(x) - known}
            raise malformed(
                merge,
                f"none of its inputs is live when {_describe(known | set(list(missing)[:1]))}. "
                "Give it an input for every branch.",
            )

    def _loop(self, frame: Frame) -> Loop:
        tests, exits = frame.of_kind(Kind.LOOP_COND), frame.of_kind(Kind.EXIT)
        if len(tests) > 1:
            raise malformed(tests[1], f"{frame} already has {tests[0]}, and may have only one.")
        stops = (self.origin(tests[0].output()), False) if tests else None
        for node in exits:
            guard = self._joint([node])
            stops = stops or next(iter(guard), None)
            if guard != {stops}:
                raise malformed(
                    node,
                    "an Exit must be live exactly when its loop ends, but this one is live "
                    f"{f'when {_describe(guard)}' if guard else 'in every iteration'}. Feed it "
                    "from output 0 of a Switch on the loop's predicate.",
                )
        assert stops is not None, "a frame is needed only through an Exit"
        goes_on, variables = (stops[0], not stops[1]), frame.variables()
        for variable in variables:
            if not (guard := self.guard(update_of(variable))) <= {goes_on}:
                raise malformed(
                    update_of(variable).operation,
                    "a NextIteration must be live whenever its loop goes on, but this one needs "
                    f"that {_describe(guard - {goes_on})}. Feed it from output 1 of the loop's "
                    "Switch, and Merge any branches first.",
                )
        # Version 2 loops pass even their sizes round, and those must stay known at trace time.
        changing = [
            variable
            for variable in variables
            if self.origin(update_of(variable).operation.inputs[0]) != variable.output()
        ]
        unchanged = {x.output(): entry_of(x).inputs[0] for x in set(variables) - set(changing)}
        for node in exits:
            if entering := unchanged.get(self.origin(node.inputs[0])):
                self._origins[node] = self.origin(entering)
        constants = [node for node in frame.of_kind(Kind.ENTER) if node.is_constant]
        test = tests[0].output() if tests else stops[0]
        return Loop(variables, changing, constants, exits, test, goes_on)


def _possible(guard: Guard) -> bool:
    return len({predicate for predicate, _ in guard}) == len(guard)


def _describe(guard: Iterable[Outcome]) -> str:
    outcomes = (f"{p.operation.name!r} is {str(outcome).lower()}" for p, outcome in guard)
    return " and ".join(sorted(outcomes))
