import asyncio
import contextlib
import json
import multiprocessing
import random
import shutil
import signal
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import training_job
from helpers import assert_same
from training_job import digest, digests, numbers

import jaxflow as jf


def run(folder, until_step, step=digest, carry=None, ds=None):
    carry = np.uint32(0) if carry is None else carry
    options = {"until_step": until_step, "every": 10, "checkpoint_dir": folder, "progress": False}
    return jf.control.run(step, carry, ds or numbers(), **options)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_running_again_finishes_the_job_and_keeps_the_last_three(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "10").mkdir()
    assert run(".", 25).step == 25
    for first_step in (25, 55):
        result = run(".", 55)
        assert (result.first_step, int(result.carry)) == (first_step, digests(55)[-1])
        assert result.metrics["digest"].tolist() == digests(55)[first_step:]
    assert run(".", 30).step == 55  # an earlier phase of a script that was restarted later
    assert names(tmp_path) == ["10", "jaxflow_40", "jaxflow_50", "jaxflow_55"]


@pytest.mark.parametrize("name", ["layers=[64, 64]/run", "é 100%20 *?#{a}", "a.b:c"])
def test_any_folder_name_works(name, tmp_path, caplog):
    run(tmp_path / name, 10)
    assert not caplog.text
    assert run(tmp_path / name, 20).first_step == 10


def test_a_save_that_cannot_be_read_back_is_an_error_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(ocp.Checkpointer, "save", lambda *_: None)
    with pytest.raises(jf.CheckpointError, match="could not save step 10"):
        run(tmp_path, 30)
    assert not names(tmp_path)


def test_the_save_comes_before_the_callback(tmp_path):
    seen = []
    jf.control.run(
        digest,
        np.uint32(0),
        numbers().take(4),
        every=2,
        callback=lambda _: seen.append(names(tmp_path)),
        checkpoint_dir=tmp_path,
        progress=False,
    )
    assert seen == [["jaxflow_2"], ["jaxflow_2", "jaxflow_4"]]


def test_without_every_it_saves_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxflow.control.training.run._SAVE_SECONDS", 0)
    ds = numbers().take(40)
    jf.control.run(digest, np.uint32(0), ds, checkpoint_dir=tmp_path, progress=False)
    assert len(names(tmp_path)) > 1


@pytest.mark.parametrize(
    "carry",
    [
        (),
        {"empty": np.zeros((0, 3), np.float32), "none": None},
        [np.True_, np.complex64(1j), np.full((2, 3), -0.0, jnp.bfloat16), np.float32(np.nan)],
    ],
)
def test_any_arrays_survive(carry, tmp_path):
    def step(carry, _):
        return carry, None

    run(tmp_path, 1, step, carry)
    result = run(tmp_path, 2, step, jax.tree.map(np.zeros_like, carry))
    assert result.first_step == 1
    assert_same(result.carry, carry)


def test_a_sharded_carry_is_restored_sharded(tmp_path):
    def step(carry, x):
        return carry + x, None

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
    run(tmp_path, 3, step, jnp.arange(8), jf.data.range(9))
    result = run(tmp_path, 4, step, jax.device_put(jnp.zeros(8, int), sharding), jf.data.range(9))
    assert (result.carry.tolist(), result.carry.sharding) == (list(range(6, 14)), sharding)


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        ({"ds": numbers(seed=1)}, jf.HandleError, "jaxflow_20.* key is 0 in the handle but 1"),
        (
            {"carry": np.uint32([0, 0])},
            ValueError,
            r"has uint32\[\] where this one has uint32\[2\]",
        ),
        ({"carry": {"w": 0.0}, "step": lambda c, x: (c, x)}, ValueError, r"has w:float32\[\]"),
    ],
)
def test_another_jobs_checkpoint_is_refused_and_untouched(other, error, message, tmp_path):
    run(tmp_path, 20)
    for leftover in ("jaxflow_30", "jaxflow_40.partial"):
        (tmp_path / leftover).mkdir()
    before = contents(tmp_path)
    with pytest.raises(error, match=message):
        run(tmp_path, 50, **other)
    assert contents(tmp_path) == before


def edit_job(folder, **changes):
    job = json.loads((folder / "job.json").read_text())
    (folder / "job.json").write_text(json.dumps(job | changes))


def test_a_newer_format_is_refused(tmp_path):
    run(tmp_path, 20)
    edit_job(tmp_path / "jaxflow_20", version=2)
    with pytest.raises(jf.CheckpointError, match="version 2"):
        run(tmp_path, 30)


def truncate_all(folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def swap_in_older_arrays(folder):
    shutil.rmtree(folder / "carry")
    shutil.copytree(folder.with_name("jaxflow_10") / "carry", folder / "carry")


@pytest.mark.parametrize(
    "damage",
    [
        truncate_all,
        swap_in_older_arrays,
        lambda folder: truncate_all(folder / "carry"),
        lambda folder: shutil.rmtree(folder / "carry"),
        lambda folder: (folder / "job.json").unlink(),
        lambda folder: edit_job(folder, handle="jaxflow1.cut"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_and_kept(damage, tmp_path, caplog):
    run(tmp_path, 20)
    damage(tmp_path / "jaxflow_20")
    result = run(tmp_path, 30)
    assert (result.first_step, int(result.carry)) == (10, digests(30)[-1])
    assert names(tmp_path) == ["jaxflow_10", "jaxflow_20", "jaxflow_20.damaged1", "jaxflow_30"]
    assert "Passing over" in caplog.text


def test_a_job_does_not_start_over_when_several_checkpoints_all_fail(tmp_path):
    run(tmp_path, 20)
    truncate_all(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jf.CheckpointError, match="none of the 2 checkpoints"):
        run(tmp_path, 30)
    assert contents(tmp_path) == before


def test_ctrl_c_during_a_save_finishes_the_save(tmp_path, monkeypatch):
    save = ocp.Checkpointer.save

    def press_then_save(*args):
        signal.raise_signal(signal.SIGINT)
        save(*args)

    monkeypatch.setattr(ocp.Checkpointer, "save", press_then_save)
    with pytest.raises(jf.Interrupted, match=r"(?s)after step 10.*is saved in .* Run again"):
        run(tmp_path, 30)
    monkeypatch.undo()
    assert names(tmp_path) == ["jaxflow_10"]
    assert int(run(tmp_path, 10).carry) == digests(10)[-1]


def test_saving_works_inside_a_running_event_loop_as_in_jupyter(tmp_path):
    async def cell():
        return run(tmp_path, 10).step, run(tmp_path, 20).first_step

    assert asyncio.run(cell()) == (10, 10)


def test_a_missing_orbax_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match="`checkpoint` extra"):
        run(tmp_path, 10)


@contextlib.contextmanager
def child(target, *args):
    """A real process, forked from a server that has done the slow imports, and killed on exit."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxflow", "optax", "orbax.checkpoint"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=target, args=(*args, sender))
    process.start()
    sender.close()
    try:
        yield receiver
    finally:
        process.kill()
        process.join()
        receiver.close()


def finish(checkpoint_dir, every):
    with child(training_job.train, checkpoint_dir, every) as pipe:
        while isinstance(message := pipe.recv(), int):
            pass
        return message


@pytest.mark.slow
def test_twenty_kills_change_no_bit(tmp_path):
    moments, torn = random.Random(0), 0
    for attempt in range(20):
        with child(training_job.train, tmp_path, 50) as pipe:
            if attempt % 5 == 4:  # while starting, restoring or compiling
                time.sleep(moments.uniform(0, 1))
                continue
            assert isinstance(pipe.recv(), int), "the job finished before its last kill"
            if attempt % 2:
                while not any(tmp_path.glob("*.partial")):
                    assert not pipe.poll() or isinstance(pipe.recv(), int)
            time.sleep(moments.uniform(0, 0.01 if attempt % 2 else 0.08))
        torn += any(tmp_path.glob("*.partial"))
    carry, first_step = finish(tmp_path, 1000)
    assert torn >= 3
    assert 16 * 50 <= first_step < 6000
    assert_same(carry, finish(None, None)[0])
    assert len(names(tmp_path)) == 3


def test_a_full_disk_is_an_error_that_keeps_the_last_checkpoint(tmp_path):
    with child(training_job.fill_the_disk, tmp_path) as pipe:
        message, unsaved_step = pipe.recv()
    assert "could not save step 20" in message
    assert (unsaved_step, names(tmp_path)) == (20, ["jaxflow_10"])
    blank = jnp.zeros(100_000, jnp.uint32)
    result = run(tmp_path, 10, training_job.noise, blank, jf.data.range(30))
    assert result.first_step == 10
    assert_same(result.carry, training_job.noise(blank, 9)[0])
