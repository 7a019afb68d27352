import contextlib
import logging
import re

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params


def values(ds):
    """Every element, read in one fetch, as nested lists."""
    if not len(ds):
        return []
    return jax.tree.map(lambda x: x.tolist(), ds.batch(len(ds))[0])


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted), strict=True)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


@contextlib.contextmanager
def compilations():
    """Collects a log line for each XLA compilation in the block."""
    seen = []

    class Collect(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Compiling"):
                seen.append(record.getMessage())

    logger, handler = logging.getLogger("jax"), Collect()
    logger.addHandler(handler)
    try:
        with jax.log_compiles():
            yield seen
    finally:
        logger.removeHandler(handler)


def assert_no_collectives(lowered):
    program = lowered.compile().as_text()
    assert not re.findall(
        r"all-reduce|all-gather|all-to-all|collective-\w+|reduce-scatter", program
    )
