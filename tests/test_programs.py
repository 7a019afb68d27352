"""Functions are traced at every call, and compiled once for each thing that they compute."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations

import jaxflow as jf
from jaxflow._programs import compiling
from jaxflow.control import fold, run, while_loop

ROWS = jf.data.from_arrays(np.float32([1, 2, 3]))


def total(ds):
    return float(sum(float(x) for x in ds))


def users_of(f):
    """For each verb, a call that gives f(1) + f(2) + f(3). Its functions are made only once."""
    noisy, scanned, spread = lambda x, _: f(x), lambda c, x: (c, f(x)), lambda x: f(x)[None]
    added, logged = lambda c, x: c + f(x), lambda c, x: (c + f(x), x)
    counted, stepped = lambda n: (n + 1, f(n)), lambda c: (c[0] + 1, c[1] + f(c[0]))
    unfinished = lambda c: c[0] < 4  # noqa: E731
    one, zero = np.float32(1), np.float32(0)
    on_host = jf.data.from_source([1.0, 2.0, 3.0])
    return {
        "map": lambda: total(ROWS.map(f)),
        "random_map": lambda: total(ROWS.random_map(noisy, 0)),
        "flat_map": lambda: total(ROWS.flat_map(spread)),
        "scan": lambda: total(ROWS.scan(scanned, zero)),
        "unfold": lambda: total(jf.data.unfold(counted, one).take(3)),
        "fold": lambda: float(fold(added, zero, ROWS)[0]),
        "fold on the host": lambda: float(fold(added, zero, on_host)[0]),
        "fold under vmap": lambda: jax.vmap(lambda c: fold(added, c, ROWS)[0])(zero[None]).item(),
        "run": lambda: float(run(logged, zero, ROWS, progress=False).carry),
        "while_loop": lambda: float(while_loop(unfinished, stepped, (one, zero))[1]),
    }


@pytest.mark.parametrize("verb", users_of(abs))
def test_a_changed_variable_is_seen(verb):
    class Settings:
        rate = 1.0

    # These are changed in place, and JAX keeps its 32-bit copies of 64-bit arrays.
    wide, scalar, narrow = np.zeros(2), np.zeros(()), np.zeros((), np.float32)

    def f(x):
        later = jax.lax.cond(x > 0, lambda: x * 0 + scalar, lambda: x)
        return jax.nn.relu(x) * Settings.rate + (x * wide).sum() + later + narrow

    call = users_of(f)[verb]
    assert call() == 6
    Settings.rate = 10.0
    assert call() == 60
    wide += 1
    assert call() == 72
    scalar += 1
    narrow += 2
    assert call() == 81
    scalar -= 1
    narrow -= 2
    assert call() == 72


@pytest.mark.parametrize("verb", ["filter", "take_while"])
def test_a_changed_threshold_is_seen(verb):
    def is_small(x):
        return x < limit

    limit = 2
    first = getattr(ROWS, verb)(is_small)
    limit = 3
    assert (total(first), total(getattr(ROWS, verb)(is_small))) == (1, 3)


@pytest.mark.parametrize("verb", [x for x in users_of(abs) if "host" not in x])
def test_a_new_function_with_the_same_body_compiles_nothing(verb):
    def call(scale):
        table = jnp.asarray(np.full(2000, scale, np.float32))
        layer = jax.checkpoint(lambda x: jax.jit(lambda y: y * jnp.array([1.0]))(x)[0])
        return users_of(lambda x: jax.nn.relu(layer(x)) * table[x.astype(int)])[verb]()

    assert call(1) == 6
    with compilations() as seen:
        assert call(2) == 12
    assert not seen


def test_nor_does_a_users_jit_that_takes_the_dataset():
    first = jax.jit(lambda ds: ds[0])
    assert first(ROWS.map(lambda x: jax.nn.relu(x) + 1)) == 2
    with compilations() as seen:
        second = first(ROWS.map(lambda x: jax.nn.relu(x) + 1))
    assert second == 2
    assert not seen


def test_nor_does_a_step_that_differentiates_a_loop():
    def train():
        def grown(w):
            return while_loop(lambda x: x < 9, lambda x: jax.nn.relu(x * w), 1.0)

        return float(fold(lambda c, x: c + jax.grad(grown)(x + 1), 0.0, ROWS)[0])

    assert train() == 4 * 2**3 + 2 * 3 + 2 * 4
    with compilations() as seen:
        train()
    assert not seen


def test_a_jitted_function_keeps_jaxs_own_caching():
    traces = []

    @jax.jit
    def step(carry, x):
        traces.append(None)
        return carry + x

    assert [float(fold(step, np.float32(0), ROWS)[0]) for _ in range(3)] == [6] * 3
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: 1 / (x * 0.0), lambda x: 1 / (x * -0.0)),
        (lambda x: x - x**2, lambda x: x**2 - x),
        (lambda x: x**2, lambda x: x**3),
        (jax.jit(lambda x: (x * np.ones(2)).sum()), jax.jit(lambda x: (x * np.zeros(2)).sum())),
        (
            lambda x: jax.lax.cond(x > 0, jnp.sin, abs, x),
            lambda x: jax.lax.cond(x > 0, abs, jnp.sin, x),
        ),
        *[[lambda x, f=f: jax.pure_callback(f, x, x) for f in (np.sin, np.cos)]],
    ],
)
def test_functions_that_differ_a_little_are_told_apart(first, second):
    results = [[float(ROWS.map(f)[2]), float(f(ROWS[2]))] for f in (first, second)]
    assert results[0] != results[1]
    np.testing.assert_allclose(*np.transpose(results), 1e-6)


def scaled_by_vjp(factor):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * factor,))
    return identity


def scaled_by_jvp(factor):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, *_: tangent * factor)
    return identity


@pytest.mark.parametrize("scaled", [scaled_by_vjp, scaled_by_jvp])
def test_functions_that_differ_only_in_their_derivative_are_told_apart(scaled):
    for factor in 2.0, -1.0, np.float32([5]), np.float32([7]):
        f, x = scaled(factor), jnp.ones(1)
        ways = [
            lambda x, f=f: jf.data.from_arrays(x[None]).map(f)[0],
            lambda x, f=f: fold(lambda c, _: f(c), x, ROWS.take(1))[0],
            lambda x, f=f: while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
        ]
        assert [way(x) for way in ways] == [1] * 3
        assert [jax.jacrev(way)(x).item() for way in ways] == [factor] * 3


def test_compiled_code_is_freed_once_its_pipeline_is_gone_and_old():
    def compiled(offset):
        ds = ROWS.map(lambda x: x + offset)
        assert fold(lambda c, x: c + x * offset, 0.0, ds)[0] == (6 + 3 * offset) * offset
        assert ds[0] == 1 + offset
        return ds

    def count_after_many_others():
        for size in range(compiling._RECENT):
            jax.eval_shape(lambda size=size: jf.data.range(size + 1)[0])
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    kept = compiled(11)
    before = count_after_many_others()
    for offset in 12, 13, 14:
        compiled(offset)
    assert count_after_many_others() <= before
    with compilations() as seen:
        kept[1]
    assert not seen


@pytest.mark.parametrize("verb", users_of(abs))
def test_an_error_names_the_users_function(verb):
    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        users_of(lambda x: x if x > 0 else -x)[verb]()
    assert "tracing the function <lambda> at " + __file__ in str(caught.value)
    assert f"traced <lambda> ({__file__}:" in "".join(caught.value.__notes__)


def test_with_jit_disabled_a_step_sees_concrete_values():
    seen = []

    def step(carry, x):
        seen.append(None if isinstance(x, jax.core.Tracer) else float(x))
        return carry + x

    with jax.disable_jit():
        assert fold(step, 0.0, ROWS)[0] == 6
        assert run(lambda *x: (step(*x), None), 0.0, ROWS, progress=False).carry == 6
    assert [x for x in seen if x] == [1, 2, 3] * 2
