"""Two real processes on loopback, against the run that one process made."""

import contextlib
import os
import signal
import socket
import subprocess

import pytest

from capo_jax import cli
from capo_jax.cli import process as process_settings
from capo_jax.errors import Preempted
from tests import support
from tests.support import read_table


@contextlib.contextmanager
def two_hosts(*arguments, devices=2, of_second=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"CAPO_COORDINATOR": coordinator, "CAPO_PROCESS_COUNT": "2", "CAPO_HEARTBEAT_SECONDS": "20"}
    env["JAX_NUM_CPU_DEVICES"] = str(devices)
    owns = {"CAPO_PROCESS_INDEX": "0"}, {"CAPO_PROCESS_INDEX": "1", **(of_second or {})}
    processes = [support.start(*arguments, env=env | own) for own in owns]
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

    def run():
        with two_hosts(*arguments, "--workdir", tmp_path, "--config.mesh.fsdp=4") as processes:
            return [support.finish(process, timeout=240) for process in processes]

    try:
        leader, other = run()
    except subprocess.TimeoutExpired:  # Gloo can stall. docs/hardware.md tells users to resume, and so does this.
        leader, other = run()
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
    assert "sft Ann1, Ann2: 0/" not in support.capo(*arguments, "--workdir", tmp_path).stderr
    assert_same_results(tmp_path, expected)


@pytest.mark.full
def test_sigterm_to_one_saves_on_both_and_another_mesh_resumes(finished_run, tmp_path):
    expected, arguments, _ = finished_run
    with two_hosts(*arguments, "--workdir", tmp_path, devices=1) as processes:
        support.wait_until(support.exists(tmp_path, "stages/sft-*/*/step-3"), *processes)
        processes[1].send_signal(signal.SIGTERM)
        for process in processes:
            support.finish(process, Preempted.exit_status)
    support.capo(*arguments, "--workdir", tmp_path, "--config.mesh.data=2", env={"JAX_NUM_CPU_DEVICES": "4"})
    assert_same_results(tmp_path, expected)
