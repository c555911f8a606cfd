"""`model.revision`, against a stand-in for the hub."""

import json
import shutil

import pytest
import safetensors.numpy

from capo_jax import axis, load_config
from capo_jax.errors import CapoError
from capo_jax.workdir.folder import Workdir
from tests import support

NAME = "some/pythia"
COMMITS = {"main": "a" * 40, "step1": "b" * 40}


@pytest.fixture
def hub(tiny_model, tmp_path):
    """(branches, environment). The commits differ in weights and in their EOS token."""
    old = shutil.copytree(tiny_model("gpt_neox"), tmp_path / "old")
    tensors = {name: w / 2 for name, w in safetensors.numpy.load_file(old / "model.safetensors").items()}
    safetensors.numpy.save_file(tensors, old / "model.safetensors")
    about = json.loads((old / "tokenizer_config.json").read_text())
    (old / "tokenizer_config.json").write_text(json.dumps(about | {"eos_token": "~"}))
    folders = {f"{NAME}@{COMMITS['main']}": tiny_model("gpt_neox"), f"{NAME}@{COMMITS['step1']}": old}
    with support.hub(folders, tmp_path / "hub", branches := dict(COMMITS)) as env:
        yield branches, env


@pytest.mark.full
def test_a_revision_is_an_axis_and_is_recorded_and_exported(hub, tmp_path):
    branches, env = hub
    settings = {"methods": ["sft"], "data.annotators": ["Ann1"], "sft.epochs": 1, "eval.max_items": 2}
    config = support.sweep_file(tmp_path, NAME, axis("model.revision", ["", "step1"]), **settings)
    support.capo("sweep", "--config", config, "--workdir", tmp_path / "run", env=env)
    latest, early = (cell.record() for cell in Workdir.open(tmp_path / "run").cells)
    assert (early["model"]["revision"], early["model"]["commit"]) == ("step1", COMMITS["step1"])
    assert latest["model"]["weights"] != early["model"]["weights"]
    shared = {*latest["stages"]} & {*early["stages"]}
    assert [name.partition("-")[0] for name in shared] == ["score"] * 2  # Of the humans, and of the best labels.

    branches["step1"] = COMMITS["main"]  # The run keeps to the commit that it had.
    out = tmp_path / "out"
    support.capo("export", tmp_path / "run", "--cell=1", "--annotator=Ann1", "--method=sft", "--out", out, env=env)
    assert json.loads((out / "adapter_config.json").read_text())["revision"] == COMMITS["step1"]
    branches["main"], other = COMMITS["step1"], tmp_path / "other"
    support.capo("export", tmp_path / "run", "--cell=0", "--annotator=Ann1", "--method=sft", "--out", other, env=env)
    assert json.loads((other / "adapter_config.json").read_text())["revision"] == COMMITS["main"]
    assert json.loads((out / "tokenizer_config.json").read_text())["eos_token"] == "~"


def test_an_unknown_revision_is_named(hub, tmp_path):
    arguments = support.run_arguments(NAME, **{"model.revision": "step2"})
    result = support.capo(*arguments, "--workdir", tmp_path / "run", status=2, env=hub[1])
    assert "model.revision is 'step2', and some/pythia has no such branch" in result.stderr


def test_only_the_hub_has_revisions(tiny_model):
    for name, kind in ("llama-nano", "a preset"), (str(tiny_model("llama")), "a folder"):
        with pytest.raises(CapoError, match=f"model.revision is for a model on the hub, and .* is {kind}"):
            support.experiment(load_config(support.LEAN, {"model.name": name, "model.revision": "step1"})).check()
