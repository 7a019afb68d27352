"""The stream operators again, as generators that handle one element at a time."""

import itertools

import jax
import numpy as np
import reference_order as order

from jaxflow.data import Masked


def scan(f, carry, values):
    for value in values:
        carry, output = f(carry, value)
        yield jax.tree.map(np.asarray, output)


def unbatch(values):
    def is_masked(part):
        return isinstance(part, Masked)

    for value in values:
        for n in range(len(jax.tree.leaves(value)[0])):
            row = jax.tree.map(lambda x, n=n: x[n], value)
            masks = [x.mask for x in jax.tree.leaves(row, is_leaf=is_masked) if is_masked(x)]
            unmasked = len(masks) < len(jax.tree.leaves(row, is_leaf=is_masked))
            if (unmasked and all(mask.ndim for mask in masks)) or any(mask.any() for mask in masks):
                yield row.value if is_masked(row) and not row.mask.ndim else row


def shuffle(values, key, epoch, size):
    buffer = list(itertools.islice(values, size))
    for n, value in enumerate(values):
        high, low = order.element_key(key, epoch, n, order.BUFFER)
        slot = (high << 32 | low) % size
        yield buffer[slot]
        buffer[slot] = value
    places = sorted(range(len(buffer)), key=lambda n: order.element_key(key, epoch, n, order.DRAIN))
    yield from (buffer[n] for n in reversed(places))


def pack(documents, length, whole):
    documents = (x.value[x.mask] if isinstance(x, Masked) else x for x in documents)
    for pieces in (_first_fit if whole else _end_to_end)(documents, length):
        row = {
            "tokens": pieces,
            "segment_ids": [np.full(len(x), n, np.int32) for n, x in enumerate(pieces, 1)],
            "positions": [np.arange(len(x), dtype=np.int32) for x in pieces],
        }
        yield {k: np.pad(np.concatenate(x), (0, length - _size(x))) for k, x in row.items()}


def _size(pieces):
    return sum(map(len, pieces))


def _end_to_end(documents, length):
    row = []
    for rest in documents:
        while len(rest):
            piece, rest = np.split(rest, [length - _size(row)])
            row.append(piece)
            if _size(row) == length:
                yield row
                row = []
    if row:
        yield row


def _first_fit(documents, length):
    rows = [[] for _ in range(8)]

    def fullest():
        return max(range(8), key=lambda n: _size(rows[n]))

    for piece in (x[n : n + length] for x in documents for n in range(0, len(x), length)):
        roomy = [n for n in range(8) if _size(rows[n]) + len(piece) <= length]
        if len(piece) == length:
            yield [piece]
        elif not roomy:
            yield rows[n := fullest()]
            rows[n] = [piece]
        elif _size(rows[n := roomy[0]]) + len(piece) == length:
            yield [*rows[n], piece]
            rows[n] = []
        else:
            rows[n].append(piece)
    yield from filter(None, sorted(rows, key=_size, reverse=True))
