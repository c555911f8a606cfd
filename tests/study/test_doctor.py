import json
import subprocess
import sys

import pytest

from capo_jax import cli, storage
from capo_jax.compute.doctor import Doctor
from capo_jax.errors import CapoError
from capo_jax.models import fused
from capo_jax.training import attention_check
from tests import support
from tests.study.test_hosts import two_hosts

CHECKS = ["devices", "step", "decoding", "bfloat16", "attention", "workdir", "speed"]

# Of the two sides, only the devices' takes its batch in one part. The libraries are those that a bare host lacks.
PLANTED = """
import sys
sys.modules.update(dict.fromkeys(["grain", "ml_collections", "tensorflow_datasets", "wandb"]))
import jax
from capo_jax import cli
from capo_jax.training import step
right = step._accumulate
step._accumulate = lambda f, parts, *rows: jax.tree.map(lambda x: x * (1 + (parts == 1) / 1e3), right(f, parts, *rows))
cli.script()
"""


@pytest.mark.full
def test_a_wrong_result_and_a_folder_that_cannot_be_written_fail_with_advice(tmp_path):
    (tmp_path / "file").touch()  # Root could write to any folder.
    command = [sys.executable, "-c", PLANTED, "doctor", "--json", "--workdir", tmp_path / "file/run"]
    done = subprocess.run(command, capture_output=True, text=True)
    found = json.loads(done.stdout)
    failed = {check["name"]: check for check in found["checks"] if not check["ok"]}
    assert (done.returncode, found["ok"], list(failed)) == (1, False, ["step", "workdir"]), failed
    assert failed["step"]["error"] == pytest.approx(1e-3, rel=0.05) and "Do not train" in failed["step"]["advice"]
    assert f"Cannot write {tmp_path}/file/run" in failed["workdir"]["detail"]
    assert "permissions" in failed["workdir"]["advice"]


def test_a_folder_must_keep_a_checkpoint_and_refuse_a_second_creator(tmp_path, monkeypatch):
    doctor = Doctor(str(tmp_path))
    assert doctor.files().ok and not list(tmp_path.iterdir())
    write = storage.write_bytes
    monkeypatch.setattr(storage, "write_bytes", lambda path, content, exclusive=False: write(path, content))
    with pytest.raises(CapoError, match="lets two workers create the same file"):
        doctor.files()


@pytest.mark.parametrize(("error", "ok"), [(2**-8, True), (0.5, False)])
def test_it_compares_and_times_a_devices_kernel(error, ok, monkeypatch):
    monkeypatch.setitem(fused.KERNELS, "cpu", None)
    monkeypatch.setattr(attention_check, "compare", attention_check.compare.__wrapped__)
    monkeypatch.setattr(attention_check, "_measure", lambda shape: (error, 2.0, 1.0))
    found = Doctor().attention()
    assert found.ok == ok and found.figures == {"error": error, "xla_seconds": 2.0, "fused_seconds": 1.0}
    assert "takes 0.50 times as long" in found.detail


@pytest.mark.full
def test_it_passes_on_the_cpu(tmp_path, capsys):
    assert cli.main(["doctor", "--workdir", str(tmp_path)]) == 0
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [["ok", name] for name in CHECKS]


@pytest.mark.full
def test_it_passes_on_eight_devices():
    found = json.loads(support.capo("doctor", "--json", env=support.simulated(8)).stdout)
    assert found["ok"] and found["checks"][0]["mesh"] == {"data": 1, "fsdp": 4, "tensor": 2}


@pytest.mark.full
def test_it_passes_on_two_hosts(tmp_path):
    with two_hosts("doctor", "--workdir", tmp_path, devices=1) as processes:
        leader, other = map(support.finish, processes)
    assert "2 x cpu in 2 process(es)" in leader.stdout and "ok" not in other.stdout
