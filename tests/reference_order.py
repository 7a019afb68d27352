"""The shuffle order and element keys, in plain Python, moving whole rows of a real grid."""

import itertools

SHUFFLE, SPLIT, RANDOM_MAP, BUFFER, DRAIN, HOST_MAP = 1, 2, 3, 4, 5, 6
GOLDEN = 0x9E3779B97F4A7C15


def scramble(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def secret(seed, purpose, epoch):
    return scramble(scramble(purpose * GOLDEN ^ seed) + epoch * GOLDEN)


def element_key(seed, epoch, index, purpose=RANDOM_MAP):
    bits = secret(seed, purpose, epoch)
    return divmod(scramble(scramble(bits + index * GOLDEN) ^ bits), 2**32)


def permutation(seed, purpose, epoch, n):
    """Element `i` of the output is element `result[i]` of the input."""
    if n < 2:
        return list(range(n))
    high, low = divmod(secret(seed, purpose, epoch), 2**32)
    width = next(w for w in itertools.count(2, 2) if w * w >= n)
    rows = [range(start, min(start + width, n)) for start in range(0, n, width)]
    columns = [range(start, n, width) for start in range(width)]
    bits = (n - 1).bit_length()
    occupant = list(range(n))
    for number in range(1, min(8 + 2 * (256 // bits**2), 64) + 1):
        salt = number * 0x9E3779B9 % 2**32
        for line, cells in enumerate(rows if number % 2 else columns):
            x = (line ^ (low + salt) % 2**32) * 0x21F0AAAD % 2**32
            x = ((x ^ x >> 16) + (high ^ salt)) * 0x735A2D97 % 2**32
            x = (x ^ x >> 15) * 0x846CA68B % 2**32
            turn = x * len(cells) >> 32
            held = [occupant[cell] for cell in cells]
            for cell, index in zip(cells, held[turn:] + held[:turn], strict=True):
                occupant[cell] = index
    return sorted(range(n), key=occupant.__getitem__)
