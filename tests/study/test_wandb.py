"""The real W&B client and agent, against a stand-in for the server."""

import contextlib
import json
import signal
import subprocess
import sys

import psutil
import pytest
from etils import epath

from capo_jax import axis, storage
from capo_jax.errors import Preempted
from capo_jax.training import tracking
from capo_jax.training.tracking import Tracker
from capo_jax.workdir.folder import Workdir
from tests import support
from tests.study import wandb_server

pytestmark = pytest.mark.full

POINTS = [{"step": step, "loss": 1 / step} for step in range(1, 31)]
UNTIL_KILLED = f"""
import sys, time
from etils import epath
from capo_jax.training.tracking import Tracker
Tracker(epath.Path(sys.argv[1]), sys.argv[2], {{}}, project="p").curve("sft/A", "key", {POINTS[:20]})
print(flush=True)
time.sleep(300)
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    import wandb

    with wandb_server.serving() as server:
        folders = {f"WANDB_{name}_DIR": str(tmp_path / "client") for name in ("CONFIG", "DATA", "CACHE")}
        own = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40, "NETRC": str(tmp_path / "netrc")}
        for name, value in (own | folders | {"WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "0.2"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        wandb.teardown()
        yield server
        wandb.teardown()


@contextlib.contextmanager
def killed_at_the_end(process):
    """With all that it has started, as when its machine is lost."""
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
        process.wait()


def steps(history, curve):
    return [row[f"{curve}/step"] for row in history if f"{curve}/loss" in row]


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_after_a_kill_each_point_is_there_once(mode, server, tmp_path):
    command = [sys.executable, "-c", UNTIL_KILLED, tmp_path, mode]
    with killed_at_the_end(subprocess.Popen(command, stdout=subprocess.PIPE)) as process:
        process.stdout.readline()
        if mode == "online":
            support.wait_until(lambda: any(len(run.history) == 20 for run in list(server.runs.values())), timeout=60)
    tracker = Tracker(epath.Path(tmp_path), mode, {}, project="p")
    for known in range(11, 31):  # The checkpoint was at step 10.
        tracker.curve("sft/A", "key", POINTS[:known])
    tracker.close()
    (history,) = [run.history for run in server.runs.values()] or [r["history"] for r in support.wandb_runs(tmp_path)]
    assert steps(history, "sft/A") == list(range(1, 31))


def test_an_error_in_one_call_loses_neither_the_run_nor_the_next(server, tmp_path, caplog):
    for known in (10, 30):
        tracker = Tracker(epath.Path(tmp_path), "online", {}, project="p")
        tracker.results({}, [{"text": "a"}, {"text": "b", "more": "than the columns"}])
        tracker.curve("sft/A", "key", POINTS[:known])
        tracker.close()
    (run,) = server.runs.values()
    assert (steps(run.history, "sft/A"), run.exit_codes) == (list(range(1, 31)), [0, 0])
    assert caplog.text.count("W&B failed") == 2 and "in use" not in caplog.text


def test_an_agents_run_that_no_cell_took_is_ended_too(server, tmp_path, monkeypatch):
    for name, value in {"SWEEP_ID": "grid", "RUN_ID": "run0", "PROJECT": "p"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    server.given["run0"] = 0
    tracking.end_agents_run("interrupted")
    tracking.end_agents_run("done")
    assert (server.runs["run0"].exit_codes, server.queue) == ([Preempted.exit_status], [("run0", 0)])


def test_a_preempted_agents_cell_is_queued_again_and_the_report_has_its_own_run(server, tiny_model, tmp_path):
    config = support.sweep_file(tmp_path, tiny_model("llama"), axis("capo.beta", [0.1, 0.5]))
    workdir = tmp_path / "work"
    with killed_at_the_end(support.start("launch", "wandb", "--config", config, "--workdir", workdir)) as launcher:
        support.wait_until(support.exists(workdir, "stages/sft-*/*/step-3"), launcher, timeout=120)
        launcher.send_signal(signal.SIGTERM)
        said = launcher.communicate(timeout=120)[1]
    assert "Stopped on SIGTERM" in said and server.queue == [("run0", 0), ("run1", 1)]
    another = said.partition("To add an agent, run: ")[2].splitlines()[0].split()
    with killed_at_the_end(subprocess.Popen([sys.executable, "-m", *another], stderr=subprocess.PIPE)) as agent:
        said = agent.communicate(timeout=400)[1].decode()
    assert "W&B failed" not in said, said

    runs, cells = dict(server.runs), Workdir.open(workdir).cells
    for cell, exit_codes in zip(cells, ([Preempted.exit_status, 0], [0]), strict=True):
        run = runs.pop(f"run{cell.number}")
        assert (run.exit_codes, run.about["sweep"], run.about["groupName"]) == (exit_codes, "grid", "mine")
        assert json.loads(run.about["config"])["capo.beta"]["value"] == cell.settings["capo.beta"]
        for method in ("sft", "capo"):
            local = storage.read_records(workdir / cell.record()["models"][method]["Ann2"]["curve"])
            assert steps(run.history, f"{method}/Ann2") == [point["step"] for point in local if "loss" in point]
        assert run.summary["gain_of"] == "capo - sft, nll on dev; lower is better"
        assert {row["annotator"] for row in run.table("generations")} == {"Ann1", "Ann2"}
    (report,) = runs.values()
    assert (report.about["jobType"], report.about["groupName"], report.exit_codes) == ("report", "mine", [0])
    assert not report.about.get("sweep") and "cell" not in json.loads(report.about["config"])
    assert {row["cells"] for row in report.table("comparisons")} == {"0", "1"}
    images = [value["path"] for key, value in report.summary.items() if key.startswith("figures/")]
    assert len(images) == len(list(workdir.glob("report/figures/*.png"))) > 0
    assert all(report.files[path].startswith(b"\x89PNG") for path in images)
