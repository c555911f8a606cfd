"""Whole runs of `capo run`."""

import math
import shutil
import signal
import subprocess

import jax
import numpy as np
import pytest

from capo_jax import cli, storage
from capo_jax.data.builders import load_corpus
from capo_jax.use.trained import TrainedCell
from capo_jax.workdir.folder import Workdir
from tests import support
from tests.support import read_table


def results(workdir):
    return (workdir / "results.csv").read_text()


def curves(workdir):
    """Losses and learning rates at every step, which differ if any batch does."""
    models = Workdir.open(workdir).cell(0).record()["models"]
    return {
        (method, name): [point | {"tokens_per_second": 0} for point in storage.read_records(workdir / model["curve"])]
        for method, own in models.items()
        for name, model in own.items()
    }


def test_the_results_have_each_annotator_and_the_table_each_method(finished_run):
    workdir, _, table = finished_run
    rows = read_table(workdir / "results.csv")
    found = {(row["method"], row["annotator"], row["metric"]): row["value"] for row in rows}
    assert len(found) == len(rows)
    printed = [line.split()[:3] for line in table.splitlines()]
    for method in ("sft", "capo"):
        assert {(method, annotator, "attribution") for annotator in ("Ann1", "Ann2")} < set(found)
        assert [method, *(f"{float(found[method, 'all', name]):.3f}" for name in ("attribution", "nll"))] in printed
    assert ["human", f"{float(found['human', 'all', 'attribution']):.3f}", "-"] in printed


def test_methods_without_training_are_scored_alike(tiny_model, tmp_path):
    methods = ["majority", "retrieval", "zero_shot", "few_shot", "profile"]
    settings = {"methods": ",".join(methods), "data.annotators": "Ann1", "few_shot.examples": 1}
    assert cli.main([*map(str, support.run_arguments(tiny_model("llama"), **settings)), f"--workdir={tmp_path}"]) == 0
    assert Workdir.open(tmp_path).cell(0).record()["models"] == {}
    rows = read_table(tmp_path / "results.csv")
    assert {row["method"] for row in rows if row["metric"] == "label_accuracy"} >= set(methods)
    nll = {row["method"]: row["value"] for row in rows if row["metric"] == "nll"}
    assert set(nll) == {"zero_shot", "few_shot", "profile"}
    assert len(set(nll.values())) == 3  # Each preamble reaches the model.


def test_each_pairs_first_loss_is_ln_2_and_all_metrics_are_logged(finished_run):
    points = curves(finished_run[0])["capo", "Ann2"]
    assert points[0]["loss"] - points[0]["nll"] == pytest.approx(math.log(2), abs=1e-4)
    assert {
        "logps/chosen",
        "logps/rejected",
        "rewards/margins",
        "rewards/accuracies",
        "grad_norm",
        "learning_rate",
    } < set(points[0])
    rows = read_table(finished_run[0] / "results.csv")
    (nll,) = (
        row["value"] for row in rows if (row["method"], row["annotator"], row["metric"]) == ("capo", "Ann2", "nll")
    )
    assert points[-1]["dev_nll"] == pytest.approx(float(nll), rel=1e-4)


def test_the_reference_is_that_annotators_sft_model_as_peft_scores_it(finished_run, tiny_model, tmp_path):
    import peft

    from third_party import transformers_reference as reference

    workdir, trained = finished_run[0], TrainedCell(finished_run[0])
    assert cli.main(["export", str(workdir), "--annotator", "Ann2", "--method", "sft", "--out", str(tmp_path)]) == 0
    model = peft.PeftModel.from_pretrained(reference.load(tiny_model("llama")), tmp_path)
    capo_stage = storage.read_json(
        (workdir / trained.record["models"]["capo"]["Ann2"]["checkpoint"]).parents[1] / "done.json"
    )
    (path,) = (workdir / "stages" / capo_stage["fields"]["reference"]).glob("*/reference.jsonl")
    for item, stored in zip(load_corpus("demo").splits["train"][:4], storage.read_records(path), strict=False):
        prompt = trained.codec.prompt(item.inputs).ids
        expected = [reference.response_logprob(model, prompt, trained.codec.response(a).ids) for a in item.annotations]
        np.testing.assert_allclose(stored["logprobs"], expected, atol=1e-3)


def test_a_finished_run_trains_nothing_even_after_a_move(finished_run, tmp_path, capsys):
    workdir, arguments, table = finished_run
    moved = shutil.copytree(workdir, tmp_path / "moved")
    before = set((moved / "stages").rglob("*"))
    assert cli.main([*arguments, "--workdir", str(moved)]) == 0
    output = capsys.readouterr()
    assert (output.out.replace(str(moved), str(workdir)), results(moved)) == (table, results(workdir))
    assert set((moved / "stages").rglob("*")) == before
    assert "Loading" not in output.err


KILLS = {
    "in sft": "stages/sft-*/*/step-3",
    "in the reference pass": "stages/reference-*/lease-1.json",
    "in capo": "stages/capo-*/*/step-3",
    "between the markers of two adapters": "stages/capo-*/done.json",
    "in prediction": "stages/predict-*/done.json",
    "in scoring": "stages/score-*/lease-1.json",
}


@pytest.mark.parametrize(
    "moments",
    [["in sft", "in capo"], pytest.param(list(KILLS), marks=pytest.mark.full)],
    ids=["training", "everywhere"],
)
def test_a_run_killed_again_and_again_ends_the_same(moments, finished_run, tmp_path):
    workdir, arguments, _ = finished_run
    for moment in moments:
        process = support.start(*arguments, "--workdir", tmp_path)
        support.wait_until(support.exists(tmp_path, KILLS[moment]), process)
        process.kill()
        support.finish(process, -signal.SIGKILL)
        assert Workdir.open(tmp_path).cell(0).status().state == "interrupted"
    support.capo(*arguments, "--workdir", tmp_path)
    assert results(tmp_path) == results(workdir)
    assert curves(tmp_path) == curves(workdir)


@pytest.mark.full
def test_compiles_do_not_grow_with_epochs_or_annotators(tiny_model, tmp_path):
    compiled = []

    def listen(event, _, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled.append(details["fun_name"])

    def run(name, settings):
        compiled.clear()
        shared = {"batch.adapters": 1, "data.max_items": 4, "train.checkpoint_every": 99, "sft.epochs": 1}
        assert (
            cli.main(
                [
                    *support.run_arguments(tiny_model("llama_tied"), **shared | settings),
                    "--workdir",
                    str(tmp_path / name),
                ]
            )
            == 0
        )
        return [name for name in compiled if any(part in name for part in ("train_step", "score_rows", "begin"))]

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        first = run("small", {"data.annotators": "Ann1"})
        assert first == ["jit(train_step)", "jit(score_rows)", "jit(begin)"]  # SFT and CAPO share their step.
        assert run("large", {"data.annotators": "Ann2,Ann3", "sft.epochs": 3, "capo.epochs": 2}) == []
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.full
def test_a_disk_that_fills_in_a_save_gives_one_message(tmp_path, tiny_model):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("Mounting a small disk needs root")
    try:
        said = support.capo(*support.run_arguments(tiny_model("llama")), "--workdir", tmp_path / "w", status=1).stderr
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
    assert "Traceback" not in said and "disk is full" in said.splitlines()[-1]
