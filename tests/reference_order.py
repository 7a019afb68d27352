"""The shuffle order and element keys, in plain Python, moving whole rows of a real grid."""

import itertools

SHUFFLE, SPLIT, RANDOM_MAP, BUFFER, DRAIN, HOST_MAP, SAMPLE = range(1, 8)
GOLDEN = 0x9E3779B97F4A7C15


def scramble(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def secret(seed, purpose, epoch):
    return scramble(scramble(purpose * GOLDEN ^ seed) + epoch * GOLDEN)


def element_key(seed, epoch, index, purpose=RANDOM_MAP):
    return divmod(bits_of(secret(seed, purpose, epoch), index), 2**32)


def bits_of(secret, index):
    return scramble(scramble(secret + index * GOLDEN) ^ secret)


def alias_table(weights):
    """For each column, its chance out of 2**32 and its alias, by one sweep."""
    weights = [weight / max(weights) for weight in weights]
    *_, total = itertools.accumulate(weights)
    mass = [int(weight * (2.0**61 / total)) for weight in weights]
    mass[mass.index(max(mass))] += -sum(mass) % len(mass)
    full = sum(mass) // len(mass)
    heavy = [n for n, x in enumerate(mass) if x >= full]
    aliases = dict(zip(heavy, [*heavy[1:], heavy[-1]], strict=True))
    giver = heavy[0]
    for light in [n for n in range(len(mass)) if n not in heavy]:
        while mass[giver] <= full:
            mass[aliases[giver]] -= full - mass[giver]
            giver = aliases[giver]
        aliases[light] = giver
        mass[giver] -= full - mass[light]
    for later in heavy[heavy.index(giver) : -1]:
        mass[aliases[later]] -= full - mass[later]
    return [(min(round(x / full * 2**32), 2**32 - 1), aliases[n]) for n, x in enumerate(mass)]


def sample(seed, epoch, index, groups, table=None):
    """One member of one of the groups."""
    first = bits_of(secret(seed, SAMPLE, epoch), index)
    number = first % len(groups)
    if table and bits_of(first, 1) >> 32 >= table[number][0]:
        number = table[number][1]
    return groups[number][bits_of(first, 2) % len(groups[number])]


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
