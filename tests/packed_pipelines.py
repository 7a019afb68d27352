"""Packed and mixed streams, as version 0.1 could spell them."""

import numpy as np

import jaxflow as jf

TOKENS = np.arange(1, 241, dtype=np.int32).reshape(40, 6)
MASK = np.random.default_rng(0).random(TOKENS.shape) < 0.6  # with gaps, and padding at both ends


def pipelines():
    data = jf.data
    documents = {
        "padded": lambda: data.from_arrays(data.Masked(TOKENS, MASK)).shuffle(0),
        "padded, host": lambda: data.from_source(list(map(data.Masked, TOKENS, MASK))),
        "list": lambda: data.from_source(list(TOKENS)).shuffle(0),
        "mapped": lambda: data.range(40).filter(lambda n: n % 3 > 0).host_map(TOKENS.__getitem__),
        "iterable": lambda: data.from_iterable(TOKENS),
        "buffered": lambda: data.from_iterable(TOKENS).shuffle(0, 5),
    }
    found = {
        f"{name}, {length}, {whole}": make().pack(length, whole_documents=whole)
        for name, make in documents.items()
        for length, whole in [(4, False), (4, True), (13, True)]
    }
    streams = [data.range(50).skip(10 * n).filter(lambda x: x % 4 > 0).repeat() for n in range(5)]
    mixes = [1, 5, 2, 2, 3], [1, 0, 2, 0, 0], [0, 0, 1, 0, 0]
    return found | {f"mix {weights}": data.mix(streams, weights) for weights in mixes}
