"""The launchers, against stand-ins that record their arguments. test_slurm.py uses a real Slurm."""

import contextlib
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import tarfile
import time

import pytest

from capo_jax import cli, storage
from capo_jax.launch import scripts
from capo_jax.methods.backbone import find_source
from capo_jax.settings.config import read_config_file
from tests import support

HOSTILE = "a b'$(touch pwned)`touch pwned`;<script>=1+1"

# `script` is what happens to each slice of two workers in turn: their states, or something else.
GCLOUD = """
import json, pathlib, shutil, sys
folder, words = pathlib.Path(sys.argv[0]).parent, sys.argv[1:]
with (folder / "calls").open("a") as calls:
    print(json.dumps(words), file=calls)
if words[0] == "storage":
    sys.exit("ERROR: HTTPError 403" if "gs://others" in " ".join(words) else None)
state, words = json.loads((folder / "state").read_text()), [word for word in words if word != "alpha"]
verb, fate, error = words[3], state["script"][max(state["slices"] - 1, 0)], None
if verb == "create":
    state |= {"exists": True, "slices": state["slices"] + 1, "polls": 0}
elif not state["exists"]:
    error = "ERROR: NOT_FOUND: Resource 'mine' was not found"
elif verb == "delete":
    state["exists"] = False
elif words[2:4] == ["tpu-vm", "describe"] and "--format=value(state)" in words:
    print("TERMINATED" if fate == "maintained" else "READY")
elif words[2:4] == ["tpu-vm", "describe"]:
    print("10.0.0.1;10.0.0.2")
elif verb == "describe":
    state["polls"] += 1
    lost = "SUSPENDED" if fate == "preempted" and state["polls"] > 3 else "FAILED" if fate == "refused" else None
    if fate == "logged out" and 3 < state["polls"] < 20:
        error = "ERROR: There was a problem refreshing your current auth tokens"
    else:
        print("WAITING_FOR_RESOURCES" if state["polls"] == 1 else lost or "ACTIVE")
elif verb == "scp":
    error = "ERROR: SSH Key is not present in the SSH agent." if "--worker=all" in words else None
    shutil.copy(words[4], folder / "bundle.tar")
elif fate == "broken" and any(word.endswith("install") for word in words):
    error = "ERROR: No matching distribution"
elif any(word.endswith("status") for word in words) and fate in ("no ssh", "maintained", "one lost"):
    error = None if fate == "no ssh" and state["polls"] > 15 else "ssh: Connection timed out"
    print("state=134" if fate == "one lost" else "" if error else "state=0")
elif any(word.endswith("status") for word in words):
    both = fate if isinstance(fate, list) else [0, 0] if fate == "logged out" and state["polls"] > 20 else [fate] * 2
    for own in both:
        print(f"state={own if isinstance(own, int) or own == 'dead' else 'running'}")
(folder / "state").write_text(json.dumps(state))
sys.exit(error)
"""


def stand_in(folder, name, code):
    (folder / name).write_text(f"#!{sys.executable} -S\n{code}")
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def gcloud(folder, script, exists=False):
    (folder / "state").write_text(json.dumps({"script": script, "slices": 0, "polls": 0, "exists": exists}))
    return stand_in(folder, "gcloud", GCLOUD)


def calls(folder):
    """But for the probe of the bucket."""
    return [
        json.loads(line) for line in (folder / "calls").read_text().splitlines() if not line.startswith('["storage')
    ]


TPU = ["launch", "tpu", "--config", "smoke_sweep", "--workdir", f"gs://bucket/{HOSTILE}", "--topology", "v5e-16"]
TPU += ["--project", "p", "--zone", "z", "--name", "mine", "--poll-seconds", "0", "--spot", "--max-restarts", "2"]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        *(([0], 0), (["preempted", 75, 0], 0), ([1], 1), (["broken"], 1), (["refused"], 1), (["preempted"] * 3, 1)),
        ([[134, "dead"], 0], 0),  # One machine was restarted, and the other lost its peer.
        ([134], 1),  # An abort is no preemption.
        ([["running", 2]], 1),  # JAX's first process is on the second worker.
        ([[0, 1]], 1),
        (["logged out"], 0),
        *((["no ssh"], 0), (["maintained", 0], 0), (["one lost", 0], 0)),  # The request is ACTIVE throughout.
    ],
)
def test_a_slice_is_taken_again_after_preemption_and_always_given_back(script, status, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", gcloud(tmp_path, script)["PATH"])
    assert cli.main(TPU) == status
    verbs = [words[3] for words in calls(tmp_path)]
    assert [verb for verb in verbs if verb in ("create", "delete")] == ["create", "delete"] * len(script)
    assert verbs[-1] == "delete"


def test_the_request_and_the_bundle(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(scripts, "_IN_USE", tmp_path / "in-use")
    monkeypatch.setenv("PATH", gcloud(tmp_path, [0])["PATH"])
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert cli.main([*TPU, "--dry-run"]) == 0
    assert not (tmp_path / "calls").exists()
    assert cli.main([*TPU, "--gcloud=--account=lab", "--gcloud=--internal-ip", "--gcloud=--reserved"]) == 0
    assert all("--account=lab" in words for words in calls(tmp_path))
    assert all(("--internal-ip" in words) == (words[3] in ("ssh", "scp")) for words in calls(tmp_path))
    assert "hf_secret" not in capsys.readouterr().out + (tmp_path / "calls").read_text()
    create, copy, second, install = [words for words in calls(tmp_path) if words[3] != "describe"][:4]
    assert " ".join(create[2:-1]) == (
        "queued-resources create mine --project=p --zone=z --account=lab --node-id=mine "
        "--accelerator-type=v5litepod-16 --runtime-version=v2-alpha-tpuv5-lite --spot --reserved"
    )
    assert "--worker=0" in copy and "--worker=1" in second and "--worker=all" in install
    assert not pathlib.Path(copy[4]).exists()

    # The worker's script, with a stand-in for its Python.
    worker = tmp_path / "worker"
    with tarfile.open(tmp_path / "bundle.tar") as bundle:
        bundle.extractall(worker, filter="data")
    assert (worker / "capo_jax/configs/presets.py").exists()
    assert "jax[tpu]==" in (worker / "requirements.txt").read_text()
    assert len(read_config_file(str(worker / "sweep.json")).cells) == 4
    (worker / "venv/bin").mkdir(parents=True)
    stand_in(worker / "venv/bin", "python", "import os, sys; print(os.environ['HF_TOKEN'], sys.argv[-1]); sys.exit(75)")
    monkeypatch.delenv("HF_TOKEN")
    subprocess.run(["bash", worker / "worker.sh", "start"], check=True)
    support.wait_until((worker / "status").exists, timeout=60)
    polled = subprocess.run(["bash", worker / "worker.sh", "status"], capture_output=True, text=True)
    assert (polled.stdout, polled.stderr) == ("state=75\n", f"hf_secret gs://bucket/{HOSTILE}\n")

    def state():
        return subprocess.run(["bash", worker / "worker.sh", "status"], capture_output=True, text=True).stdout

    # A sweep that vanishes, as on a restart of the machine, writes no status.
    stand_in(worker / "venv/bin", "python", "import os, time; print(os.getpgrp(), flush=True); time.sleep(60)")
    (worker / "log").unlink()
    subprocess.run(["bash", worker / "worker.sh", "start"], check=True)
    assert state() == "state=running\n"
    support.wait_until(lambda: (worker / "log").read_text().endswith("\n"), timeout=60)
    os.killpg(int((worker / "log").read_text()), signal.SIGKILL)
    support.wait_until(lambda: state() == "state=dead\n", timeout=60)


def test_a_slice_whose_launcher_is_gone_gives_itself_back_once_its_sweep_has_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", gcloud(tmp_path, [0])["PATH"])
    monkeypatch.setattr(scripts, "_IN_USE", in_use := tmp_path / "in-use")
    assert cli.main(TPU) == 0
    guard = calls(tmp_path)[1][-1].removeprefix("--metadata-from-file=^;;^startup-script=")
    with tarfile.open(tmp_path / "bundle.tar") as bundle:
        bundle.extractall(tmp_path, map(bundle.getmember, ["worker.sh", "secrets.env"]), filter="data")
    (tmp_path / "venv/bin").mkdir(parents=True)
    stand_in(tmp_path / "venv/bin", "python", "import os, time\nwhile not os.path.exists('end'): time.sleep(0.01)")
    (tmp_path / "calls").write_text("")
    gcloud(tmp_path, [0], exists=True)

    def hours_pass():
        os.utime(in_use, (time.time() - 7200,) * 2)
        return calls(tmp_path)

    with subprocess.Popen(["bash", guard], start_new_session=True) as booted:
        try:
            assert booted.wait() == 0
            subprocess.run(["bash", tmp_path / "worker.sh", "start"], check=True)
            hours_pass()
            support.wait_until(lambda: in_use.stat().st_mtime > time.time() - 60, timeout=30)
            assert not calls(tmp_path)
            (tmp_path / "end").touch()
            support.wait_until(hours_pass, timeout=30)
        finally:
            (tmp_path / "end").touch()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(booted.pid, signal.SIGKILL)
    assert (
        " ".join(calls(tmp_path)[0][2:]) == "queued-resources delete mine --project=p --zone=z --force --quiet --async"
    )


def test_a_flag_that_only_gcloud_alpha_has_is_given_to_that(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", gcloud(tmp_path, [0])["PATH"])
    assert cli.main([*TPU, "--gcloud=--autocheckpoint-enabled"]) == 0
    (alpha,) = [words for words in calls(tmp_path) if words[0] == "alpha"]
    assert {"create", "--autocheckpoint-enabled"} < set(alpha)
    assert cli.main([*TPU, "--gcloud=--metadata=startup-script=true"]) == 2
    assert "would be lost" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["data.source", "data.metadata", "eval.source"])
def test_a_local_file_is_refused_for_a_slice(key, tmp_path, capsys):
    (path := tmp_path / "data.csv").write_text("text,annotator,label,split\nSoup.,A,good,train\nSoup.,B,bad,train\n")
    settings = ["--config.data.source=gs://bucket/data.csv", f"--config.{key}={path}", "--config.data.annotators=A"]
    assert cli.main([*TPU, *settings, "--dry-run"]) == 2
    assert f"{path} is on this machine" in capsys.readouterr().err


def test_nothing_is_rented_for_a_bucket_that_cannot_be_written(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PATH", gcloud(tmp_path, [0])["PATH"])
    assert cli.main([*TPU, "--workdir=gs://others/run"]) == 1
    assert "Cannot write gs://others/run, so nothing was rented" in capfd.readouterr().err and not calls(tmp_path)
    assert cli.main([*TPU, "--workdir=gs://others/run", "--no-check"]) == 0


def test_each_size_of_slice_runs_its_own_cells_in_turn(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", gcloud(tmp_path, [0, 0])["PATH"])
    cells = [{"hardware.devices": name, "seed": seed} for seed, name in enumerate(["v5e-4", "v6e-8", "v5e-4", "v6e-8"])]
    arguments = [word for word in TPU if word not in ("--topology", "v5e-16")]
    assert cli.main([*arguments, "--config", support.sweep_file(tmp_path, "llama-nano", cells)]) == 0
    rented = [words[3] == "delete" or words[8] for words in calls(tmp_path) if words[3] in ("create", "delete")]
    assert rented == ["--accelerator-type=v5litepod-4", True, "--accelerator-type=v6e-8", True]
    with tarfile.open(tmp_path / "bundle.tar") as bundle:
        ids = [cell["id"] for cell in json.load(bundle.extractfile("sweep.json"))["cells"]]
        assert f"CELLS=(--cell {ids[1]},{ids[3]})\n" in bundle.extractfile("worker.sh").read().decode()


def test_weights_that_the_boot_disk_cannot_hold_go_to_memory_or_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("capo_jax.launch.requirements.models_of", lambda _: [find_source("llama-70b")])
    assert cli.main([*TPU, "--dry-run"]) == 2
    assert "The models take 131 GiB, and a worker of v5e-16 has room for 89" in capsys.readouterr().err
    assert cli.main([*TPU, "--dry-run", "--topology=v5p-64"]) == 0
    assert "MODELS=/dev/shm/huggingface\n" in capsys.readouterr().out


def test_anothers_slice_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", gcloud(tmp_path, [0], exists=True)["PATH"])
    assert cli.main(TPU) == 1
    assert [words[3] for words in calls(tmp_path)] == ["describe"]


def test_an_interrupted_launcher_gives_the_slice_back(tmp_path):
    process = support.start(*TPU, env=gcloud(tmp_path, ["running"]))
    support.wait_until(
        lambda: (tmp_path / "calls").exists() and "worker.sh status" in (tmp_path / "calls").read_text(), process
    )
    process.send_signal(signal.SIGTERM)
    support.finish(process, status=1)
    assert calls(tmp_path)[-1][3] == "delete"


RECORDER = """
import json, os, pathlib, sys
with (pathlib.Path(sys.argv[0]).parent / "calls").open("a") as calls:
    print(json.dumps([os.path.basename(sys.argv[0]), os.environ.get("CAPO_COORDINATOR"), *sys.argv[1:]]), file=calls)
if sys.argv[0].endswith("srun"):
    assert (os.environ["SRUN_CPUS_PER_TASK"], os.environ["CAPO_NEEDS_ACCELERATOR"]) == ("6", "1")
print("Run sweep agent with: wandb agent lab/p/abc" if "sweep" in sys.argv else "node1\\nnode2")
sys.exit(int(os.environ.get("SRUN_STATUS", 0)) if sys.argv[0].endswith("srun") else 0)
"""


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"), [(75, 0, True), (75, 20, False), (1, 0, False), (0, 0, False)]
)
def test_the_slurm_script_requeues_only_a_stopped_cell(status, restarts, requeued, tmp_path, monkeypatch):
    for name in ("sbatch", "srun", "scontrol"):
        monkeypatch.setenv("PATH", stand_in(tmp_path, name, RECORDER)["PATH"])
    workdir = tmp_path / HOSTILE
    assert (
        cli.main(["launch", "slurm", "--config", "smoke_sweep", "--workdir", str(workdir), "--nodes=2", "--gpus=4"])
        == 0
    )
    script = pathlib.Path(calls(tmp_path)[0][-1])
    assert {"#SBATCH --array=0-3", "#SBATCH --nodes=2", "#SBATCH --gres=gpu:4", "#SBATCH --signal=TERM@180"} < set(
        script.read_text().split("\n")
    )
    slurm = {
        "JOB_NUM_NODES": 2,
        "JOB_NODELIST": "node[1-2]",
        "JOB_ID": 8,
        "CPUS_PER_TASK": 6,
        "ARRAY_JOB_ID": 7,
        "ARRAY_TASK_ID": 3,
        "RESTART_COUNT": restarts,
    }
    env = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()} | {"SRUN_STATUS": str(status)}
    assert subprocess.run(["bash", script], env=env, cwd=tmp_path).returncode == status
    srun = next(words for words in calls(tmp_path) if words[0] == "srun")
    assert (srun[1], srun[-4:]) == ("node1:20008", ["--workdir", str(workdir), "--cell", "3"])
    assert (calls(tmp_path)[-1][2:] == ["requeue", "7_3"]) == requeued
    assert not list(tmp_path.rglob("pwned"))


def test_slurm_jobs_inherit_no_setting_of_jax_from_the_launcher(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("JAX_")]:
        monkeypatch.delenv(name)
    env = stand_in(tmp_path, "sbatch", "import os; print([name for name in os.environ if name.startswith('JAX_')])")
    assert support.capo("launch", "slurm", "--config=smoke", "--workdir", tmp_path / "run", env=env).stdout == "[]\n"


def test_cells_get_the_hardware_that_they_name_or_the_least_that_fits(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", stand_in(tmp_path, "sbatch", RECORDER)["PATH"])
    cells = [{"model.name": name, "hardware.devices": "h100"} for name in ("pythia-14m", "llama-70b", "pythia-410m")]
    cells += [{"hardware.devices": "a100-8", "hardware.per_node": 4, "hardware.memory_gib": 200, "hardware.cpus": 9}]
    cells += [{"seed": 1}]
    config = support.sweep_file(tmp_path, "llama-nano", cells)
    assert cli.main(["launch", "slurm", "--config", config, "--workdir", str(tmp_path / "run"), "--cell=0,1,2,3"]) == 0
    scripts = [pathlib.Path(words[-1]).read_text() for words in calls(tmp_path)]
    assert [re.findall(r"#SBATCH --((?:array|nodes|gres|mem|cpus).*)", script) for script in scripts] == [
        ["array=0,2", "nodes=1", "cpus-per-task=4", "mem=48G", "gres=gpu:1"],
        ["array=1", "nodes=1", "cpus-per-task=32", "mem=384G", "gres=gpu:8"],
        ["array=3", "nodes=2", "cpus-per-task=9", "mem=200G", "gres=gpu:4"],
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["HAS_GPUS=''"]),
        (["--gpus=2"], ["cpus-per-task=8", "mem=96G", "HAS_GPUS=1"]),
        (["--gpus=2", "--cpus=3", "--sbatch=--mem-per-gpu=9G"], ["cpus-per-task=3", "mem-per-gpu=9G", "HAS_GPUS=1"]),
        (["--gpus=2", "--sbatch=--cpus-per-gpu=2"], ["mem=96G", "cpus-per-gpu=2", "HAS_GPUS=1"]),
        (["--sbatch=--gres=gpu:a100:2"], ["cpus-per-task=8", "mem=96G", "HAS_GPUS=1"]),
        (["--sbatch=--gpus-per-node=h100:4"], ["cpus-per-task=16", "mem=192G", "HAS_GPUS=1"]),
    ],
)
def test_gpus_come_with_cores_and_memory(flags, expected, tmp_path, capsys):
    assert cli.main(["launch", "slurm", "--config=smoke", f"--workdir={tmp_path}", "--dry-run", *flags]) == 0
    assert re.findall(r"(?m)^(?:#SBATCH --)?((?:cpus|mem|HAS_GPUS).*)", capsys.readouterr().out) == expected


def test_a_job_that_was_given_accelerators_does_not_run_on_the_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CAPO_NEEDS_ACCELERATOR", "1")
    assert cli.main(["sweep", "--config=smoke", f"--workdir={tmp_path}/run"]) == 2
    assert "found only the CPU" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_nothing_is_submitted_for_a_folder_that_cannot_be_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", stand_in(tmp_path, "sbatch", RECORDER)["PATH"])
    assert cli.main(["launch", "slurm", "--config", "smoke_sweep", "--workdir", str(tmp_path / "sbatch/run")]) == 2
    assert "The work directory cannot be written" in capsys.readouterr().err and not (tmp_path / "calls").exists()


@pytest.mark.full
def test_nothing_is_submitted_or_rented_for_a_model_that_cannot_be_had(tiny_model, tmp_path):
    config = support.sweep_file(tmp_path, "llama-nano", [{"model.name": name} for name in ("some/gated", "some/typo")])
    slurm = ["launch", "slurm", "--config", config, "--workdir", tmp_path / "run"]
    with support.hub({"some/gated": tiny_model("llama")}, tmp_path / "hub", gated=["some/gated"]) as env:
        env |= stand_in(tmp_path, "sbatch", RECORDER) | gcloud(tmp_path, [0])
        refused = support.capo(*slurm, status=2, env=env).stderr
        assert "refused access to some/gated" in refused and "'some/typo' is not a folder or a preset" in refused
        storage.write_text(tmp_path / "hub/token", "hf_member")  # A login that TPU workers would not have.
        assert "refused access" in support.capo(*TPU, "--config", config, status=2, env=env).stderr
        assert not (tmp_path / "calls").exists()
        support.capo(*slurm, "--cell=0", env=env)
    assert not list((tmp_path / "hub").rglob("model.safetensors"))


@pytest.mark.full
def test_a_node_with_no_network_runs_on_what_was_fetched(tiny_model, tmp_path):
    arguments = support.run_arguments("some/model", methods="sft", **{"eval.encoder": "some/bert", "sft.epochs": 1})
    with support.hub({"some/model": tiny_model("llama"), "some/bert": tiny_model("bert")}, tmp_path / "hub") as env:
        assert "2 model(s)" in support.capo("fetch", *arguments[1:], env=env).stdout
    done = support.capo(*arguments, "--workdir", tmp_path / "run", env=env | {"HF_HUB_OFFLINE": "1"})
    assert "attribution" in done.stdout


def test_the_wandb_sweep_runs_each_cell_under_an_agent(tmp_path, monkeypatch):
    stand_in(tmp_path, "python", RECORDER)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert cli.main(["launch", "wandb", "--config", "smoke_sweep", "--workdir", str(tmp_path / HOSTILE)]) == 0
    register, agent = calls(tmp_path)
    assert agent[-3:] == ["agent", "--forward-signals", "lab/p/abc"]
    sweep = json.loads(pathlib.Path(register[-1]).read_text())
    assert sweep["parameters"] == {"cell": {"values": [0, 1, 2, 3]}}
    args = cli.parse([*sweep["command"][3:-1], "--cell=2"]).keywords  # What an agent makes of ${args}.
    assert (args["workdir"], args["numbers"]) == (str(tmp_path / HOSTILE), [2])
    assert read_config_file(args["config"]).settings["wandb.mode"] == "online"


def test_filled_scripts_pass_shellcheck(tmp_path, monkeypatch):
    filled, fill = [], scripts.fill
    monkeypatch.setattr(scripts, "fill", lambda *arguments: filled.append(fill(*arguments)) or filled[-1])
    common = ["--config", "smoke_sweep", "--dry-run", "--workdir", "gs://bucket/a b"]
    for arguments in [*TPU, *common], ["launch", "slurm", *common], ["launch", "wandb", *common]:
        assert cli.main(arguments) == 0
    assert len(filled) == 5
    for script in filled:
        checked = subprocess.run(
            [pathlib.Path(sys.executable).with_name("shellcheck"), "-"], input=script, text=True, capture_output=True
        )
        assert checked.returncode == 0, checked.stdout
