import os
import signal
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, compilations, cpu_mesh, cpus, needs_checkpoints
from reference_order import SHUFFLE, permutation
from training_job import digest, digests, numbers

import jaxflow as jf


def run(*args, progress=False, **options):
    return jf.control.run(*args, progress=progress, **options)


@pytest.mark.accelerator
@pytest.mark.parametrize("every", [None, 1, 7, 256, 10**9])
def test_results_do_not_depend_on_chunking(every):
    ds, expected = numbers().take(600), digests(600)
    result = run(digest, np.uint32(0), ds, every=every)
    assert result.metrics["digest"].tolist() == expected
    assert (int(result.carry), result.first_step, result.step) == (expected[-1], 0, 600)
    assert ds.done(result.state)


def test_more_steps_than_one_chunk_can_record():
    def step(count, x):
        return count + 1, jnp.full(200_000, x)  # five of these fill a chunk

    result = run(step, 0, jf.data.range(23))
    assert result.metrics[:, -1].tolist() == list(range(23))


@pytest.mark.accelerator
def test_steps_count_from_the_start_of_the_job():
    first = run(digest, np.uint32(0), numbers(), until_step=13)
    seen = []

    def callback(result):
        seen.append((result.step, int(result.carry), result.metrics["digest"]))

    second = run(
        digest,
        first.carry,
        numbers(),
        state=first.state,
        until_step=32,
        every=10,
        callback=callback,
    )
    expected = digests(32)
    assert (second.first_step, second.metrics["digest"].tolist()) == (13, expected[13:])
    assert [(n, carry, rows.tolist()) for n, carry, rows in seen] == [
        (n, expected[n - 1], expected[13:n]) for n in (20, 30, 32)
    ]
    again = run(digest, second.carry, numbers(), state=second.state, until_step=32)
    assert (again.step, again.carry, again.metrics["digest"].shape) == (32, second.carry, (0,))


def test_a_callback_stops_endless_data_and_may_keep_what_it_saw():
    start, kept = jnp.uint32(0), []

    def callback(result):
        kept.append(result.carry)
        return result.step >= 15

    assert run(digest, start, numbers(), every=5, callback=callback).step == 15
    assert [int(carry) for carry in [start, *kept]] == [0, *digests(15)[4::5]]


def placed(value, where):
    if where == "device":
        return jax.device_put(value, cpus(4)[3])
    if where == "mesh":
        return jax.device_put(value, jax.NamedSharding(cpu_mesh((8,), ("d",)), jax.P()))
    return value


@pytest.mark.parametrize(
    ("start", "carry_on", "data_on"),
    [
        (np.float32(0), None, None),
        (0, None, None),
        (0.0, None, None),
        (0.0, "device", None),
        (0.0, None, "device"),
        (0.0, None, "mesh"),
    ],
)
def test_it_compiles_once(start, carry_on, data_on):
    def step(carry, x):
        return (carry[0] + x / 2, carry[1] + 1), None

    def train(n):
        ds = jf.data.from_arrays(placed(np.arange(50), data_on))
        return float(run(step, (placed(start, carry_on), 0), ds, until_step=n, every=7).carry[0])

    jax.clear_caches()  # Other cases have compiled the same program.
    with compilations() as first:
        assert train(50) == 612.5
    with compilations() as second:
        assert train(9) == 18
    assert sum("jit(chunk)" in line for line in first) == 1
    assert not second


def test_the_step_is_traced_once():
    traces = []

    def step(carry, x):
        traces.append(None)
        return {"total": carry["total"] + x, "reset": 1.0}, x

    run(step, {"total": jnp.zeros((), int), "reset": jnp.zeros(())}, jf.data.range(50), every=7)
    assert len(traces) == 1


def test_a_python_number_keeps_its_weak_type_through_a_checkpoint(tmp_path):
    needs_checkpoints()

    def step(carry, _):
        return (carry[0] * carry[1], carry[1]), None

    for until_step in (2, 4):
        start = jnp.ones(2, jnp.bfloat16), 0.5
        result = run(step, start, numbers(), until_step=until_step, checkpoint_dir=tmp_path)
    assert_same(result.carry[0], jnp.full(2, 1 / 16, jnp.bfloat16))


def test_ctrl_c_keeps_the_finished_work(tmp_path):
    needs_checkpoints()
    started = threading.Event()

    def press():
        started.wait()
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    def step(carry, x):
        jax.debug.callback(started.set)
        return digest(carry, x)

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        run(step, np.uint32(0), numbers(), checkpoint_dir=tmp_path)
    assert isinstance(caught.value, jf.Interrupted)
    result = caught.value.result
    expected = digests(result.step + 5)
    assert result.metrics["digest"].tolist() == expected[:-5]
    for carry, where in [
        (result.carry, {"state": result.state}),
        (np.uint32(0), {"checkpoint_dir": tmp_path}),
    ]:
        rest = run(digest, carry, numbers(), until_step=result.step + 5, **where)
        assert rest.metrics["digest"].tolist() == expected[-5:]


@pytest.mark.usefixtures("on_cpu")  # Two signals count as two only on the main thread.
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_finishes_the_chunk_and_a_second_abandons_it(presses):
    def press(count):
        for _ in range(presses if count == 12 else 0):
            signal.raise_signal(signal.SIGINT)

    def step(count, _):
        jax.debug.callback(press, count)
        return count + 1, count

    with pytest.raises(jf.Interrupted) as caught:
        run(step, 0, numbers(), until_step=99, every=5)
    result = caught.value.result
    assert (result.step > 12) == (presses == 1)
    assert result.metrics.tolist() == list(range(int(result.carry))) == list(range(result.step))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_it_runs_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run, digest, np.uint32(0), numbers(), until_step=9).result()
    assert int(result.carry) == digests(9)[-1]


def test_ctrl_c_in_a_callback():
    def callback(result):
        if result.step == 20:
            raise KeyboardInterrupt

    with pytest.raises(jf.Interrupted, match="after step 20") as caught:
        run(digest, np.uint32(0), numbers(), every=10, callback=callback)
    assert int(caught.value.result.carry) == digests(20)[-1]


@pytest.mark.parametrize(
    ("answer", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: {"score": 0.3}, TypeError)]
)
def test_a_faulty_callback_loses_no_work(answer, error, tmp_path):
    needs_checkpoints()
    with pytest.raises(error) as caught:
        run(digest, np.uint32(0), numbers(), callback=lambda _: answer(), checkpoint_dir=tmp_path)
    result = caught.value.result
    assert int(result.carry) == digests(result.step)[-1]
    assert [path.name for path in tmp_path.iterdir()] == [f"jaxflow_{result.step}"]


def test_the_bar_shows_steps_rate_and_latest_metrics(capsys):
    def step(carry, x):
        return carry, {"loss": 1 / (x + 1), "seen": x + 1, "a": jnp.arange(4)}

    run(step, (), jf.data.range(400))
    assert capsys.readouterr() == ("", "")
    run(step, (), jf.data.range(400), progress=True, every=200, validate=lambda _: 0.5)
    out, err = capsys.readouterr()
    last = err.split("\r")[-1]
    assert not out
    assert "400/400" in last
    assert "step/s, score=0.5, loss=0.0025, seen=400, a=1.5]" in last


def optax_job():
    TrainState = pytest.importorskip("flax.training.train_state").TrainState
    optax = pytest.importorskip("optax")
    optimizer = optax.adam(0.05)

    def step(state, batch):
        x, y = batch
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((x @ p["w"] - y) ** 2))(state.params)
        return state.apply_gradients(grads=grads), loss

    return step, TrainState.create(apply_fn=None, params={"w": jnp.zeros((3, 1))}, tx=optimizer)


def nnx_job():
    # Flax imports private JAX names, so it can lag behind the newest JAX.
    optax = pytest.importorskip("optax")
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.05, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.relu, nnx.Linear(8, 1, rngs=rngs))

    def step(carry, batch):
        (model, optimizer), (x, y) = carry, batch
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
        optimizer.update(model, grads)
        return (model, optimizer), loss

    return step, (model, nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param))


def equinox_job():
    optax = pytest.importorskip("optax")
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.01), eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0))])
    optimizer = optax.adam(0.05)

    def step(carry, batch):
        (model, moments, key), (x, y) = carry, batch
        key, subkey = jax.random.split(key)

        def loss_of(model):
            return jnp.mean((jax.vmap(lambda row: model(row, key=subkey))(x) - y) ** 2)

        loss, grads = eqx.filter_value_and_grad(loss_of)(model)
        updates, moments = optimizer.update(grads, moments)
        return (eqx.apply_updates(model, updates), moments, key), loss

    return step, (model, optimizer.init(eqx.filter(model, eqx.is_array)), jax.random.key(1))


def arrays_in(carry):
    leaves = [leaf for leaf in jax.tree.leaves(carry) if isinstance(leaf, jax.Array)]
    is_key = [jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves]
    return [
        np.array(jax.random.key_data(x) if key else x)
        for x, key in zip(leaves, is_key, strict=True)
    ]


@pytest.mark.usefixtures("on_cpu")  # On a GPU the same bits take XLA's determinism flags.
@pytest.mark.parametrize("job", [optax_job, nnx_job, equinox_job])
def test_model_libraries_train_and_resume_bit_for_bit(job, tmp_path):
    needs_checkpoints()
    x = np.random.default_rng(0).normal(size=(256, 3))
    ds = jf.data.from_arrays((x, x @ [[1], [-2], [0.5]])).shuffle(0).repeat().batch(32)
    step, carry = job()
    before = arrays_in(carry)
    whole = run(step, carry, ds, until_step=120)
    assert whole.metrics[-20:].mean() < whole.metrics[0] / 8
    assert_same(arrays_in(carry), before)

    head = run(step, carry, ds, until_step=50, every=20, checkpoint_dir=tmp_path)
    for rest in (
        run(*job(), ds, until_step=120, checkpoint_dir=tmp_path),
        run(step, head.carry, ds, state=head.state, until_step=120),
    ):
        assert_same(rest.metrics, whole.metrics[50:])
        assert_same(arrays_in(rest.carry), arrays_in(whole.carry))


@pytest.mark.accelerator
@pytest.mark.parametrize("restarts", [False, True])
def test_a_forecaster_learns_what_it_learns_in_a_plain_loop(restarts, tmp_path):
    """The demo's network and pipeline, beside batches that NumPy cuts in the reference order."""
    optax = pytest.importorskip("optax")
    optimizer, random = optax.adam(3e-3), np.random.default_rng(0)
    series = np.float32(np.sin(np.arange(600) / 5) + random.normal(0, 0.05, 600))
    params = {
        "hidden": np.float32(random.normal(size=(24, 16)) / 8),
        "output": np.zeros((16, 8), np.float32),
    }

    def loss_of(params, past, future):
        correction = jnp.tanh((past[:, 8:] - past[:, :-8]) @ params["hidden"]) @ params["output"]
        return jnp.mean((past[:, -8:] + correction - future) ** 2)

    def step(carry, batch):
        params, moments = carry
        loss, grads = jax.value_and_grad(loss_of)(params, *batch)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    start = params, optimizer.init(params)
    windows = np.lib.stride_tricks.sliding_window_view(series[:480] * 2, 32 + 8)
    order = [permutation(0, SHUFFLE, epoch, len(windows)) for epoch in range(7)]
    looped, losses, jitted = start, [], jax.jit(step)
    for batch in windows[np.reshape(order, (-1, 21))]:
        looped, loss = jitted(looped, (batch[:, :32], batch[:, 32:]))
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 10

    train, _ = jf.data.from_arrays(series).split([0.8, 0.2], context=32)
    ds = train.map(lambda x: x * 2).forecast_windows(32, 8).shuffle(0).repeat(7).batch(21)
    if restarts:
        needs_checkpoints()
        run(step, start, ds, until_step=50, checkpoint_dir=tmp_path)
    result = run(step, start, ds, checkpoint_dir=tmp_path if restarts else None)
    assert (result.first_step, result.step) == (50 if restarts else 0, len(losses))
    np.testing.assert_allclose(result.metrics, losses[result.first_step :], rtol=1e-3)
    for name in params:
        np.testing.assert_allclose(result.carry[0][name], looped[0][name], atol=1e-4)


def test_tied_nnx_weights_stay_tied(tmp_path):
    needs_checkpoints()
    optax = pytest.importorskip("optax")
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def start():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs))
        model.layers[1].kernel = model.layers[0].kernel
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), 0

    def step(carry, x):
        model, optimizer, count = carry
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x) - x) ** 2))(model))
        return model, optimizer, count + 1

    ds, eager = jf.data.from_arrays(np.eye(2)).repeat(3), start()
    for x in ds:
        eager = step(eager, x)
    for until_step in (2, 6):
        options = {"until_step": until_step, "checkpoint_dir": tmp_path}
        result = run(lambda carry, x: (step(carry, x), None), start(), ds, **options)
    stored = jf.control.load(tmp_path).carry
    assert stored["2"] == 6
    assert_same(
        stored["0"]["layers"]["0"]["kernel"]["value"], result.carry[0].layers[1].kernel[...]
    )
    for model, _, count in (result.carry, jf.control.fold(step, start(), ds)[0]):
        assert count == 6
        assert model.layers[1].kernel is model.layers[0].kernel
        np.testing.assert_allclose(model(jnp.eye(2)), eager[0](jnp.eye(2)), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ds: run(jnp.add, 0, ds), TypeError, r"pair \(carry, metrics\)"),
        (lambda ds: run(lambda c, x: c, (0, 0), ds), TypeError, r"Return \(carry, metrics\)"),
        (
            lambda ds: run(lambda c, x: ({"w": c["w"][1:]}, x), {"w": jnp.ones(2)}, ds),
            TypeError,
            r"carry\['w'\] from float32\[2\] to float32\[1\]",
        ),
        (lambda ds: run(lambda c, x: (["b"], x), ["a"], ds), TypeError, r"\[0\] from 'a' to 'b'"),
        (
            lambda ds: run(digest, [types.SimpleNamespace()], ds),
            TypeError,
            "SimpleNamespace, whose",
        ),
        (lambda ds: run(digest, [jax.new_ref(0.0)], ds), TypeError, "neither trained nor saved"),
        (lambda ds: run(lambda c, x: (x, x), 0.5, ds), TypeError, r"float32\[\] to int32"),
        (lambda ds: run(lambda c, x: (c, c), jax.random.key(0), ds), TypeError, "key_data"),
        (
            lambda ds: run(lambda c, x: ([{"a": (x, x)}], x), [{"a": (0,)}], ds),
            TypeError,
            r"structure of carry\[0\]\['a'\] from",
        ),
        (lambda ds: run(digest, np.array(2**40), ds), ValueError, "does not fit int32"),
        (lambda ds: run(digest, 0, ds, keep=0), ValueError, "keep is 0"),
        (lambda ds: run(digest, 0, ds, patience=2), ValueError, "Pass validate and every"),
        (lambda ds: run(digest, 0, ds, save_every=2), ValueError, "pass a checkpoint_dir"),
        (lambda ds: run(digest, 0, ds, changed="rows"), ValueError, "changed holds 'rows'"),
        (
            lambda ds: run(digest, np.uint32(0), ds, validate=lambda _: jnp.ones(2)),
            TypeError,
            "validate returned .* one number",
        ),
        (lambda ds: run(digest, 0, ds, every=0), ValueError, "every is 0"),
        (lambda ds: run(digest, 0, ds, until_step=1e3), TypeError, "until_step is 1000.0"),
        (lambda ds: run(digest, 0, ds, callback=5), TypeError, "callback is 5"),
        (
            lambda ds: run(digest, np.uint32(0), ds, state="jaxflow1."),
            TypeError,
            "from_string_handle",
        ),
        (lambda ds: jax.jit(lambda: run(digest, 0, ds))(), TypeError, "use fold"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(jf.data.range(3))


def test_a_file_is_refused_as_a_checkpoint_dir():
    needs_checkpoints()
    with pytest.raises(OSError, match="cannot make the folder"):
        run(digest, 0, jf.data.range(3), checkpoint_dir=__file__)


@pytest.mark.parametrize(
    "ds",
    [
        jf.data.range(100).forecast_windows(96, 24).repeat().batch(32),
        jf.data.range(9).filter(lambda x: x < 0),
        jf.data.range(9).filter(lambda x: x < 0).repeat(),
    ],
)
def test_nothing_to_train_on_is_an_error(ds):
    with pytest.raises(ValueError, match=r"(?s)dataset is empty.*range\(length="):
        run(lambda n, x: (n + 1, None), 0, ds, until_step=1000)


def test_a_job_that_has_nothing_left_to_do_is_not():
    def count(n, _):
        return n + 1, None

    for ds in jf.data.range(3), jf.data.range(3).filter(jnp.isreal):
        assert run(count, 0, ds, until_step=0).step == 0
        assert run(count, 3, ds, state=run(count, 0, ds).state).carry == 3
