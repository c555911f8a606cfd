"""Installs of what is committed, each in a new environment, run far from the checkout."""

import pathlib
import subprocess
import sys

import pytest

from tests import support

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.full
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_the_quickstart_and_the_tutorial(origin, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "venv")
    pip, package = tmp_path / "venv/bin/pip", f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", "dist", package)
        (package,) = tmp_path.glob("dist/capo_jax-*.whl")
    run(pip, "install", "--constraint", ROOT / "constraints.txt", package, "ipykernel")
    installed = {path.name for path in tmp_path.glob("venv/lib/*/site-packages/*")}
    assert not installed & {"configs", "launch", "tests", "third_party", "torch", "tensorflow"}

    capo = tmp_path / "venv/bin/capo"
    assert "the NLL of sft follows" in run(capo, "sweep", "--config", "quickstart", "--workdir", "work")
    assert "#SBATCH" in run(capo, "launch", "slurm", "--config", "smoke_sweep", "--workdir", "sweep", "--dry-run")
    cells, _ = support.run_tutorial(tmp_path / "venv/bin/python", tmp_path)
    assert "model.safetensors" in str(cells[-2].outputs)


@pytest.mark.full
def test_make_install_serves_a_script_beside_the_clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "capo_jax"], check=True)
    subprocess.run(["make", "install", f"PYTHON={sys.executable}"], cwd=tmp_path / "capo_jax", check=True)
    script = "import capo_jax; print(capo_jax.load_config('smoke').data.source)"
    said = subprocess.check_output([tmp_path / "capo_jax/.venv/bin/python", "-c", script], cwd=tmp_path, text=True)
    assert said == "demo\n"
