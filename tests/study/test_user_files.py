"""Launchers carry a user's config file, and the modules beside it that it imports."""

import shutil
import sys
import tarfile

import pytest

import capo_jax
from capo_jax import cli
from capo_jax.settings import registry
from capo_jax.settings.config import ADDED
from tests import support
from tests.study.test_launching import TPU, gcloud

FILES = {
    "study.py": f"""
import capo_jax
from lab_losses import hinge

hinge.MARGIN = 2.0
SETTINGS = {{"capo.loss": "hinge", "hinge.scale": 3.0, "eval.metrics": ("wordiness",)}}

def get_config():
    return capo_jax.load_config({support.LEAN!r}, SETTINGS)

@capo_jax.register("metric", "wordiness")
def words(text, own):
    import lab_words
    return lab_words.count(text)
""",
    "lab_losses/__init__.py": "",
    "lab_losses/means.py": "def mean(losses, valid):\n    return (losses * valid).mean(axis=-1)\n",
    "lab_losses/hinge.py": """
import capo_jax
from .means import mean

MARGIN = 1.0

@capo_jax.register("loss", "hinge")
def hinge(target, contrast, valid, beta, *, scale=1.0):
    return scale * mean((MARGIN - beta * (target.reward - contrast.reward)).clip(0), valid)
""",
    "lab_words.py": "def count(text):\n    return len(text.split())  # Or “tokens”.\n",
    "lab_unused.py": "TOKEN = 'of another project'\n",
}


def forget():
    registry._registered.clear()
    ADDED.clear()
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        (tmp_path / "own" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "own" / name).write_text(text)
    yield str(tmp_path / "own/study.py")
    forget()


def step_names(config):
    return {step.name for step in support.experiment(capo_jax.load_config(str(config))).steps}


@pytest.mark.parametrize("launcher", ["slurm", "wandb", "tpu"])
def test_a_worker_gets_the_files_as_they_were_at_the_launch(launcher, config, tmp_path, monkeypatch):
    if launcher == "tpu":
        monkeypatch.setenv("PATH", gcloud(tmp_path, [0])["PATH"])
        assert cli.main([*TPU, "--config", config]) == 0
        with tarfile.open(tmp_path / "bundle.tar") as bundle:
            bundle.extract("sweep.json", tmp_path / "w", filter="data")
    else:
        monkeypatch.setattr("capo_jax.cli.launch._run", lambda launch: None)
        monkeypatch.setattr(shutil, "which", lambda program: program)
        assert cli.main(["launch", launcher, "--config", config, f"--workdir={tmp_path}/w"]) == 0
    (frozen,), expected = (tmp_path / "w").rglob("sweep.json"), step_names(config)
    assert "another project" not in frozen.read_text()

    forget()
    for name in FILES:  # A Slurm job starts in the folder that it was submitted from.
        (tmp_path / "own" / name).write_text("raise ValueError('edited since')")
    sys.path.insert(0, str(tmp_path / "own"))
    assert step_names(frozen) == expected
