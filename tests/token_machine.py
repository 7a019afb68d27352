"""Runs a `Graph` as TensorFlow's executor does: by passing tokens tagged with their iteration."""

import collections

DEAD = object()


def interpret(graph, feeds, outputs):
    readers = collections.defaultdict(list)
    for node in graph.operations:
        for slot, value in enumerate(node.inputs):
            readers[value].append((node, slot))
    tokens, arrived = collections.deque(), collections.defaultdict(dict)
    constants, iterations = collections.defaultdict(list), collections.defaultdict(set)
    results = {}

    def emit(node, tag, *values):
        tokens.extend((node.output(index), tag, value) for index, value in enumerate(values))

    def begin(tag):
        """A tag is a path of (frame, iteration). Each iteration gets the frame's constants."""
        frame = tag[:-1], tag[-1][0]
        if tag not in iterations[frame]:
            iterations[frame].add(tag)
            for node, value in constants[frame]:
                emit(node, tag, value)

    def fire(node, tag, inputs):
        first, dead = inputs[0], any(value is DEAD for value in inputs)
        if node.type == "Enter":
            frame, inside = (tag, node.frame_name), (*tag, (node.frame_name, 0))
            begin(inside)
            if node.is_constant:
                constants[frame].append((node, first))
            for each in iterations[frame] if node.is_constant else [inside]:
                emit(node, each, first)
        elif node.type == "NextIteration":
            if not dead:
                begin(following := (*tag[:-1], (tag[-1][0], tag[-1][1] + 1)))
                emit(node, following, first)
        elif node.type == "Exit":
            if not dead:  # A dead loop's Exits stay silent, which a Merge takes as dead.
                emit(node, tag[:-1], first)
        elif node.type == "Switch":
            emit(
                node, tag, *(DEAD if dead or bool(inputs[1]) != side else first for side in (0, 1))
            )
        elif node.type == "LoopCond":
            emit(node, tag, first)
        else:
            emit(node, tag, DEAD if dead else node.function(*inputs)[0])

    for node in graph.operations:
        if not node.inputs:
            emit(node, (), feeds[node.name] if node.type == "Placeholder" else node.function()[0])
    while tokens:
        value, tag, data = tokens.popleft()
        if not tag:
            results[value] = data
        for node, slot in readers[value]:
            if node.type == "Merge":
                if data is not DEAD:
                    assert not arrived[node, tag], f"{node} has two live inputs"
                    arrived[node, tag][slot] = data
                    emit(node, tag, data, slot)
                continue
            arrived[node, tag][slot] = data
            if len(arrived[node, tag]) == len(node.inputs):
                fire(node, tag, [arrived[node, tag][n] for n in range(len(node.inputs))])
    return [results[value] for value in outputs]
