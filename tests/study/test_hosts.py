"""Two real processes on loopback, against the run that one process made."""

import contextlib
import os
import pathlib
import signal
import socket
import subprocess
import sys

import pytest

from capo_jax import cli
from capo_jax.cli import process as process_settings
from capo_jax.errors import Preempted
from tests import support
from tests.support import read_table


@contextlib.contextmanager
def two_hosts(*arguments, devices=2, of_second=None, start=support.start, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"CAPO_COORDINATOR": coordinator, "CAPO_PROCESS_COUNT": "2", "CAPO_HEARTBEAT_SECONDS": "20"}
    env |= support.simulated(devices) | {"CAPO_STALL_SECONDS": "120", **variables}
    owns = {"CAPO_PROCESS_INDEX": "0"}, {"CAPO_PROCESS_INDEX": "1", **(of_second or {})}
    processes = [start(*arguments, env=env | own) for own in owns]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def assert_same_results(workdir, expected):
    ours, theirs = (read_table(folder / "results.csv") for folder in (workdir, expected))
    assert [row | {"value": ""} for row in ours] == [row | {"value": ""} for row in theirs]
    assert [float(row["value"]) for row in ours] == pytest.approx([float(r["value"]) for r in theirs], 1e-3, 1e-4)


def test_two_processes_with_more_devices_than_rows_match_one(finished_run, tmp_path):
    expected, arguments, _ = finished_run
    with two_hosts(*arguments, "--workdir", tmp_path, "--config.mesh.fsdp=4") as processes:
        leader, other = map(support.finish, processes)
    assert_same_results(tmp_path, expected)
    assert ("attribution" in leader.stdout, "attribution" in other.stdout) == (True, False)
    assert ("Loading" in leader.stderr, "Loading" in other.stderr) == (True, False)


@pytest.mark.full
def test_when_one_cannot_get_the_model_both_say_so(tiny_model, tmp_path):
    with (
        support.hub({"some/model": tiny_model("llama")}, tmp_path / "hub") as env,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in env.items():
            patch.setenv(name, value)
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
        with two_hosts(*support.run_arguments("some/model"), "--workdir", tmp_path / "run", of_second=offline) as both:
            for process in both:
                assert "On process 1: Cannot download config.json" in support.finish(process, 2, timeout=200).stderr


@pytest.mark.parametrize(("coordinator", "is_kept"), [("", True), ("127.0.0.1:1", False)])
def test_hosts_keep_no_compiled_programs_of_their_own(coordinator, is_kept, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {"CAPO_CACHE_DIR": os.environ["CAPO_CACHE_DIR"], "CAPO_COORDINATOR": coordinator}
    )
    monkeypatch.setattr(process_settings, "_quieten_gpu_plugin", lambda is_needed: None)
    monkeypatch.setattr(process_settings, "_keep_torch_out", lambda: None)
    process_settings.prepare(cli.parse(["run", "--config=smoke", "--workdir=run"]))
    assert ("JAX_COMPILATION_CACHE_DIR" in os.environ) == is_kept


@pytest.mark.full
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_is_killed_the_other_exits_and_one_process_resumes(victim, finished_run, tmp_path):
    expected, arguments, _ = finished_run
    with two_hosts(*arguments, "--workdir", tmp_path, "--config.mesh.tensor=2") as processes:
        support.wait_until(support.exists(tmp_path, "stages/sft-*/*/step-3"), *processes)
        processes[victim].kill()
        processes[1 - victim].communicate(timeout=180)
        assert processes[1 - victim].returncode not in (0, None)
    assert "resumed at" in support.capo(*arguments, "--workdir", tmp_path).stderr
    assert_same_results(tmp_path, expected)


@pytest.mark.full
def test_sigterm_to_one_saves_on_both_and_another_mesh_resumes(finished_run, tmp_path):
    expected, arguments, _ = finished_run
    with two_hosts(*arguments, "--workdir", tmp_path, devices=1) as processes:
        support.wait_until(support.exists(tmp_path, "stages/sft-*/*/step-3"), *processes)
        processes[1].send_signal(signal.SIGTERM)
        for process in processes:
            support.finish(process, Preempted.exit_status)
    support.capo(*arguments, "--workdir", tmp_path, "--config.mesh.data=2", env=support.simulated(4))
    assert_same_results(tmp_path, expected)


def start_script(code, *arguments, env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command, root = [sys.executable, "-c", code, *map(str, arguments)], pathlib.Path(__file__).parents[2]
    return subprocess.Popen(command, env=os.environ | env, cwd=root, **pipes)


RESUMING = """
import contextlib, dataclasses, sys, jax
from capo_jax.training import hosts, meshes
hosts.connect()
from tests.training.test_loop import Objective, Recipe, Trainer, pairwise, support, train

def kill(points):
    if points[-1]["step"] == 6:
        raise InterruptedError

policy, base, mesh = support.load(sys.argv[1], mesh=meshes.make_mesh(fsdp=4))
trainer, nlls = Trainer(Recipe(policy, Objective(pairwise)), base, mesh, checkpoint_every=4), [3, 1, 2, 2, 2, 2, 2]
with contextlib.suppress(InterruptedError):
    train(trainer, sys.argv[2] + "/resumed", kill, dev_nlls=nlls)
steps = set()
resumed = train(trainer, sys.argv[2] + "/resumed", lambda points: steps.add(points[-1]["step"]), dev_nlls=nlls)
at_odds = dataclasses.replace(trainer, checkpoint_every=0, checkpoint_minutes=[1e-9, 1e9][jax.process_index()])
print("Resumed:", sorted(steps), resumed == train(at_odds, sys.argv[2] + "/whole", dev_nlls=nlls))
"""


@pytest.mark.full
def test_two_processes_resume_to_an_earlier_best_and_save_by_the_first_ones_clock(tiny_model, tmp_path):
    with two_hosts(RESUMING, tiny_model("llama"), tmp_path, start=start_script) as processes:
        assert all("Resumed: [5, 6, 7] True" in support.finish(process).stdout for process in processes)
    assert [path.name for path in tmp_path.glob("*/step-*")] == ["step-2", "step-2"]


MANY_LEAVES = """
import jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from capo_jax.models import axes
from capo_jax.training import hosts, meshes
hosts.connect()

split = NamedSharding(meshes.make_mesh(fsdp=4), PartitionSpec("fsdp"))
leaves = [jax.make_array_from_callback((8,), split, (np.arange(8) + start).__getitem__) for start in range(120)]
for _ in range(5):
    whole = meshes.resharded(leaves, axes.replicated(meshes.make_mesh(data=4)))
print("Sum:", np.sum(jax.device_get(whole)))
"""


def test_two_processes_gather_more_leaves_than_xla_queues_programs():
    with two_hosts(MANY_LEAVES, start=start_script) as processes:
        for process in processes:
            assert f"Sum: {120 * 28 + 8 * sum(range(120))}" in support.finish(process, timeout=200).stdout


SLOW_AND_THEN_STUCK = """
import time, jax
from capo_jax.training import hosts

def take(seconds):
    time.sleep(seconds * jax.process_index())

hosts.connect()
hosts.everywhere(lambda: take(5))  # As a download does.
jax.jit(lambda: take(5))()  # While it is being compiled.
print(hosts.on_leader(lambda: "healthy"), flush=True)
take(600)
hosts.on_leader(lambda: None)
"""


@pytest.mark.full
def test_a_stuck_process_ends_the_job_and_one_that_loads_or_compiles_does_not():
    with two_hosts(SLOW_AND_THEN_STUCK, start=start_script, CAPO_STALL_SECONDS="3") as processes:
        (output, waiting), (_, stuck) = (process.communicate(timeout=90) for process in processes)
        assert all(process.returncode for process in processes)
    assert "healthy" in output
    assert all("No process has made progress for 3 seconds" in said for said in (waiting, stuck))
    assert ("in take" in waiting, "in take" in stuck) == (False, True)
