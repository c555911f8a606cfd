"""A sweep on a real one-node Slurm, started for the test in a network namespace that has only loopback.

It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
"""

import contextlib
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import tempfile

import pytest

from capo_jax import axis
from capo_jax.workdir.folder import Workdir
from tests import support
from tests.support import read_table

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes={host} Default=YES
"""


@pytest.fixture
def cluster():
    """A function that runs a command on the cluster's login node, and returns its output."""
    needed = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nsenter")
    assert os.geteuid() == 0 and all(map(shutil.which, needed)), f"this test needs root, and {', '.join(needed)}"
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder))
        (folder / "spool").mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        inside, env = (
            ["nsenter", f"--net=/run/netns/{folder.name}"],
            os.environ | {"SLURM_CONF": str(folder / "slurm.conf")},
        )

        def run(*command):
            done = subprocess.run([*inside, *map(str, command)], env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        def serve(*command):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            stack.callback(lambda: print(pathlib.Path(log.name).read_text()[-3000:]))  # Shown if the test fails.
            daemon = stack.enter_context(subprocess.Popen([*inside, *command], env=env, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        subprocess.run(["ip", "netns", "add", folder.name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", folder.name])
        run("ip", "link", "set", "lo", "up")
        run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # getaddrinfo wants an address besides 127.0.0.1.
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        serve("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        support.wait_until((folder / "munge.socket").exists, timeout=30)
        serve("slurmctld", "-D")
        serve("slurmd", "-D")
        support.wait_until(lambda: "idle" in run("sinfo"), timeout=20, pause=0.5)
        stack.callback(run, "scancel", "--user=root")
        yield run


@pytest.mark.full
def test_a_job_array_runs_every_cell_and_requeues_a_stopped_one(cluster, finished_run, tiny_model, tmp_path):
    config = support.sweep_file(tmp_path, tiny_model("llama"), axis("capo.beta", [0.1, 0.5]))
    workdir = tmp_path / "a b$(x)"
    launch = ["launch", "slurm", "--config", config, "--workdir", workdir, "--parallel", "1", "--cpus", "2"]
    job = cluster(sys.executable, "-m", "capo_jax", *launch).split()[-1]
    support.wait_until(support.exists(workdir, "stages/sft-*/*/step-3"))
    cluster("scancel", "--signal=TERM", f"{job}_0")  # What --signal sends before the time limit.
    support.wait_until(lambda: "Restarts=1" in cluster("scontrol", "show", "job", f"{job}_0"), timeout=120)
    support.wait_until(lambda: "PENDING" in cluster("squeue", "-h", "-j", f"{job}_0", "-o", "%T"), timeout=120)
    cluster("scontrol", "update", f"JobId={job}_0", "StartTime=now")  # Slurm would hold it for two minutes.
    support.wait_until(lambda: not cluster("squeue", "--noheader").strip(), timeout=900, pause=1)

    assert [cell.status().state for cell in Workdir.open(workdir).cells] == ["done", "done"]
    (log,) = workdir.glob("launch/*/cell-0.log")
    assert "Stopped on SIGTERM" in log.read_text()
    rows = read_table(workdir / "results.csv")
    assert [row for row in rows if row["cell"] == "0"] == read_table(finished_run[0] / "results.csv")
    assert (workdir / "report/index.html").exists()
