import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import types

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from jax.experimental import multihost_utils

from capo_jax import storage
from capo_jax.data.pipeline import RowStream
from capo_jax.errors import Damaged, Preempted, RunError
from capo_jax.training import checkpoints, hosts
from capo_jax.training.checkpoints import Checkpoints
from capo_jax.training.loop import AdapterRun, Hyperparameters, Trainer
from capo_jax.training.losses import pairwise
from capo_jax.training.objectives import Objective
from capo_jax.training.step import Recipe, state_shapes
from capo_jax.training.tracking import Curve
from tests import support

STEPS = 7


@pytest.fixture(scope="module")
def trainer(tiny_model):
    policy, base, mesh = support.load(tiny_model("llama"))
    return Trainer(Recipe(policy, Objective(pairwise)), base, mesh, checkpoint_every=2)


def train(trainer, folder, listener=lambda points: None, poisoned_step=None, is_light=False, dev_nlls=None):
    """The final weights and the curve. With `dev_nlls`, one for each step, the weights are those of the best."""
    folder, policy = epath.Path(folder), trainer.recipe.policy
    stream = RowStream(support.packed(support.random_groups(20), 64)[:STEPS], 0, 1, 1)
    if poisoned_step:
        stream.row(poisoned_step - 1, 0).reference[:] = np.nan
    curve, saves = Curve(folder / "curve", [folder / "curve"], listener), Checkpoints(folder, is_light=is_light)
    own = Hyperparameters(STEPS, 1e-2, warmup=0.3)
    run = AdapterRun("A", stream, own, lambda: policy.initial_lora(0), lambda _: None, saves, curve)
    if dev_nlls:
        run = dataclasses.replace(
            run, dev_nll=lambda _: dev_nlls[curve.points[-1]["step"] - 1], eval_every=1, keeps_best=True
        )
    for error in filter(None, trainer.train([run], "test")):
        raise error
    weights = checkpoints.read(saves.keep_newest(), {"weights": state_shapes(policy, 1, trainer.mesh).weights})
    points = [
        {k: v for k, v in point.items() if k != "tokens_per_second"} for point in storage.read_records(folder / "curve")
    ]
    return jax.tree.map(np.ndarray.tolist, multihost_utils.process_allgather(weights, tiled=True)), points


@pytest.fixture(scope="module")
def undisturbed(trainer, tmp_path_factory):
    return train(trainer, tmp_path_factory.mktemp("loop"))


def saved(folder):
    return sorted(path.name for path in folder.iterdir() if path.name.removeprefix("step-").isdecimal())


def stop_after(trainer, folder, step, **options):
    def terminate(points):
        if points[-1]["step"] == step - 1:  # Metrics arrive one step late.
            os.kill(os.getpid(), signal.SIGTERM)

    with hosts.deferring_sigterm(), pytest.raises(Preempted):
        train(trainer, folder, terminate, **options)


def test_sigterm_saves_at_the_next_step_and_the_run_goes_on_from_there(trainer, undisturbed, tmp_path):
    stop_after(dataclasses.replace(trainer, checkpoint_every=100), tmp_path, 3)
    assert saved(tmp_path) == ["step-3"]
    steps = []
    assert train(trainer, tmp_path, lambda points: steps.append(points[-1]["step"])) == undisturbed
    assert steps == [4, 5, 6, 7]
    assert saved(tmp_path) == ["step-7"]


def test_the_alarm_rings_by_time_and_the_hosts_seldom_talk(monkeypatch):
    clock, talks = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(hosts, "time", clock)
    monkeypatch.setattr(hosts, "on_leader", lambda action: talks.append(clock.now) or action())
    alarm, rung = hosts.Alarm(600), []
    for step in range(1, 30_001):
        clock.now += 90 if step == 1 else 0.1  # The first compiles.
        rung += [clock.now] * alarm.rings(step)
    assert rung == pytest.approx([600, 1200, 1800, 2400, 3000], abs=1)
    assert len(talks) < 50


@pytest.fixture
def saves(monkeypatch):
    """The steps that are saved, where each step takes a minute."""
    steps, save, clock = [], Checkpoints.save, types.SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def should_stop():
        clock.now += 60
        return False

    monkeypatch.setattr(hosts, "time", clock)
    monkeypatch.setattr(hosts, "should_stop", should_stop)
    monkeypatch.setattr(Checkpoints, "save", lambda *given, **named: steps.append(given[1]) or save(*given, **named))
    return steps


def test_saves_are_by_time_and_a_new_best_waits_for_the_next(trainer, undisturbed, saves, tmp_path):
    timed, nlls = dataclasses.replace(trainer, checkpoint_every=0, checkpoint_minutes=3), [5, 4, 6, 3, 2, 7, 7]
    assert train(timed, tmp_path / "last", is_light=True) == undisturbed
    assert saves == [3, 6, 7]
    saves.clear()
    best = train(timed, tmp_path / "best", is_light=True, dev_nlls=nlls)
    assert saves == [2, 3, 5, 6, 7] and saved(tmp_path / "best") == ["step-5"]
    assert best == train(dataclasses.replace(trainer, checkpoint_every=1), tmp_path, is_light=True, dev_nlls=nlls)


@pytest.mark.parametrize("best", [2, 4, 6])
@pytest.mark.parametrize("killed", [2, 5, 7])
def test_a_run_that_is_killed_ends_with_the_same_best(best, killed, trainer, saves, tmp_path):
    def kill(points):
        if points[-1]["step"] == killed:
            raise KeyboardInterrupt

    timed = dataclasses.replace(trainer, checkpoint_every=0, checkpoint_minutes=3)
    options = {"is_light": True, "dev_nlls": [abs(step - best) for step in range(1, STEPS + 1)]}
    with pytest.raises(KeyboardInterrupt):
        train(timed, tmp_path / "killed", kill, **options)
    assert train(timed, tmp_path / "killed", **options) == train(timed, tmp_path / "whole", **options)
    assert saved(tmp_path / "killed") == [f"step-{best}"]


@pytest.mark.parametrize("damage", ["truncated", "flipped", "checksum", "unfinished"])
def test_a_bad_newest_checkpoint_gives_way_to_the_one_before(damage, trainer, undisturbed, tmp_path, caplog):
    stop_after(trainer, tmp_path, 6)
    assert saved(tmp_path) == ["step-4", "step-6"]
    if damage == "unfinished":
        (tmp_path / "step-6").rename(tmp_path / "step-6.orbax-checkpoint-tmp")
    elif damage == "checksum":
        about = json.loads((path := tmp_path / "step-6/about/metadata").read_text())
        about["checksums"]["weights"] += 1
        path.write_text(json.dumps(about))
    else:
        for path in (tmp_path / "step-6/weights").rglob("d/*"):  # All, since some are superseded and never read.
            content = bytearray(path.read_bytes())
            content[len(content) // 2] ^= 1
            path.write_bytes(content[:100] if damage == "truncated" else content)
    steps = []
    assert train(trainer, tmp_path, lambda points: steps.append(points[-1]["step"])) == undisturbed
    assert steps == [5, 6, 7]
    assert ("step-6 is damaged" in caplog.text) == (damage != "unfinished")


@pytest.mark.parametrize(("lost", "first"), [(None, 7), ("optimizer", 5), ("weights", 5)])
def test_plain_files_resume_as_orbaxs_do(lost, first, trainer, undisturbed, tmp_path):
    stop_after(trainer, tmp_path, 6, is_light=True)
    if lost:
        (tmp_path / "step-6" / lost / "adapter.safetensors").unlink()
    steps = []
    assert train(trainer, tmp_path, lambda points: steps.append(points[-1]["step"]), is_light=True) == undisturbed
    assert steps == list(range(first, 8))


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(trainer, undisturbed, tmp_path):
    with pytest.raises(RunError, match="not finite for A at step 4"):
        train(trainer, tmp_path, poisoned_step=4)
    assert saved(tmp_path) == ["step-2"]
    assert train(trainer, tmp_path) == undisturbed


@pytest.mark.parametrize("step", [4, STEPS])
def test_a_failed_background_save_is_an_error_that_spares_the_last_checkpoint(
    step, trainer, undisturbed, tmp_path, monkeypatch, caplog
):
    finalize = ocp.CompositeCheckpointHandler.finalize

    def full_disk(self, directory):
        if f"step-{step}" in directory.name:
            raise OSError(28, "No space left on device")
        finalize(self, directory)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="the disk is full"):
        patch.setattr(ocp.CompositeCheckpointHandler, "finalize", full_disk)
        train(trainer, tmp_path)
    assert saved(tmp_path)[-1] == f"step-{(step - 1) // 2 * 2}"
    assert not list(tmp_path.glob("*.orbax-checkpoint-tmp*"))
    assert "Traceback" not in caplog.text
    assert train(trainer, tmp_path) == undisturbed


def test_a_save_that_fails_for_another_cause_names_it_with_no_traceback(trainer, tmp_path, monkeypatch, caplog):
    async def failing(*_):
        raise OSError(5, "Input/output error")

    async def async_save(*_, **__):
        return [ocp.future.CommitFutureAwaitingContractedSignals(failing())]

    monkeypatch.setattr(ocp.JsonCheckpointHandler, "async_save", async_save)
    with pytest.raises(RunError, match=r"Cannot save a checkpoint .*Input/output error"):
        train(trainer, tmp_path)
    assert "Traceback" not in caplog.text


def test_the_reads_that_orbax_abandons_are_not_logged_but_other_errors_are(trainer, tmp_path, caplog):
    stop_after(trainer, tmp_path, 2)
    for path in (tmp_path / "step-2/weights").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:100])
    shapes = {"weights": state_shapes(trainer.recipe.policy, 1, trainer.mesh).weights}
    with pytest.raises(Damaged) as raised:
        checkpoints.read(epath.Path(tmp_path / "step-2"), shapes)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        for error in (raised.value.__cause__.with_traceback(None), ValueError("the user's own")):
            loop.create_future().set_exception(error)  # Logged as it is freed, since nobody asked for its result.
    assert [str(record.exc_info[1]) for record in caplog.records if record.exc_info] == ["the user's own"]
