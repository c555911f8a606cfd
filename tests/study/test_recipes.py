"""The keys with which a researcher looks for a better recipe."""

import csv
import math
import signal

import jax
import numpy as np
import pytest

import capo_jax
from capo_jax import storage
from capo_jax.data import demo
from capo_jax.errors import CapoError
from capo_jax.methods.decoder.train import Train
from capo_jax.use.trained import TrainedCell
from tests import support
from tests.support import read_table

SMALL = support.SMALL | {"data.annotators": ["Ann1"], "eval.samples": 1, "train.checkpoint_every": 99}
OVERFITTING = {
    "methods": "sft",
    "data.max_items": 3,
    "lora.rank": 0,  # LoRA on a random model overfits only at rates that make its course chaotic.
    "sft.epochs": 40,
    "sft.learning_rate": 1e-2,
    "train.eval_every": 4,
}


@pytest.fixture
def config(tiny_model):
    return lambda **more: capo_jax.load_config(support.LEAN, {**SMALL, "model.name": str(tiny_model("llama")), **more})


def curve(workdir, method):
    (model,) = TrainedCell(workdir).record["models"][method].values()
    return storage.read_records(workdir / model["curve"])


def dev_nlls(workdir, method="sft"):
    return [point["dev_nll"] for point in curve(workdir, method) if "dev_nll" in point]


def nll(results, method):
    return results.query("method == @method and metric == 'nll' and annotator == 'Ann1'").value.item()


@pytest.mark.full
def test_overfitting_is_warned_of_and_the_best_checkpoint_avoids_it(config, tmp_path, caplog):
    last = capo_jax.run(config(**OVERFITTING), tmp_path / "last")
    measured = dev_nlls(tmp_path / "last")
    assert nll(last, "sft") == pytest.approx(measured[-1], abs=1e-4) and measured[-1] > min(measured) + 0.05
    assert "Dev NLL rose during sft for Ann1" in caplog.text
    assert "flatters CAPO" in storage.read_json(tmp_path / "last/receipt.json")["cells"][0]["warnings"][0]

    caplog.clear()
    more = {"train.keep": "best", "methods": ("sft", "sft_continued"), "capo.learning_rate": 1e-9}
    best = capo_jax.run(config(**OVERFITTING | more), tmp_path / "best")
    assert [nll(best, "sft"), nll(best, "sft_continued")] == pytest.approx([min(measured)] * 2, abs=1e-4)
    assert len(list(tmp_path.glob("best/stages/sft-*/*/step-*"))) == 1
    assert "Dev NLL rose" not in caplog.text


@pytest.mark.full
def test_the_best_checkpoint_outlives_a_kill(tiny_model, tmp_path):
    more = {"train.keep": "best", "data.annotators": "Ann1", "sft.epochs": 400}
    arguments = [*support.run_arguments(tiny_model("llama"), **OVERFITTING | more), "--workdir", tmp_path]
    process = support.start(*arguments)
    support.wait_until(support.exists(tmp_path, "stages/sft-*/*/step-1[0-9][0-9]"), process)
    process.kill()
    support.finish(process, -signal.SIGKILL)
    support.capo(*arguments)
    measured = dev_nlls(tmp_path)
    assert np.argmin(measured) * 4 < 90
    assert nll(capo_jax.open_run(tmp_path).results, "sft") == pytest.approx(min(measured), abs=1e-4)


@pytest.mark.full
def test_sft_can_start_from_the_pooled_model(config, tmp_path):
    more = {"methods": ("sft_pooled", "sft"), "sft.init": "pooled", "sft.epochs": 2}
    capo_jax.run(config(**more), tmp_path)
    pooled, own = curve(tmp_path, "sft_pooled"), curve(tmp_path, "sft")
    assert abs(own[0]["nll"] - dev_nlls(tmp_path, "sft_pooled")[-1]) < 0.25 * (pooled[0]["nll"] - own[0]["nll"])
    assert len(list(tmp_path.glob("stages/sft_pooled-*"))) == 1


def test_no_epochs_of_sft_leave_the_model_as_it_is_for_capo(config, tmp_path):
    results = capo_jax.run(config(**{"sft.epochs": 0}), tmp_path)
    factors = jax.tree.leaves(TrainedCell(tmp_path).adapter("Ann1", "sft"))
    assert sum(not np.any(factor) for factor in factors) == len(factors) / 2  # Each B is still zero.
    first = curve(tmp_path, "capo")[0]
    assert first["loss"] - first["nll"] == pytest.approx(math.log(2), abs=1e-4)
    assert nll(results, "capo") < nll(results, "sft")


@pytest.mark.full
def test_the_schedule_and_loras_layers_reach_the_training(config, tmp_path):
    more = {"methods": "sft", "optimizer.schedule": "constant", "optimizer.warmup": 0, "lora.targets": ["v_proj"]}
    capo_jax.run(config(**more), tmp_path)
    rates = [point["learning_rate"] for point in curve(tmp_path, "sft") if "learning_rate" in point]
    assert rates == pytest.approx([1e-2] * len(rates))
    paths = [
        jax.tree_util.keystr(path)
        for path, _ in jax.tree.leaves_with_path(TrainedCell(tmp_path).adapter("Ann1", "sft"))
    ]
    assert len(paths) == 2 and all("v_proj" in path for path in paths)


def write_later(path, column="review", change=lambda annotation: annotation):
    """More synthetic items, by the annotators of `demo`."""
    with path.open("w", newline="") as file:
        rows = [
            [item.id, item.inputs["review"], *change(annotation)[:3]]
            for item in demo.generate_items("later", 12)
            for annotation in item.annotations
        ]
        csv.writer(file).writerows([["item_id", column, "annotator", "label", "explanation"], *rows])
    return str(path)


@pytest.mark.full
def test_another_file_is_scored_as_test_by_the_models_already_trained(config, tmp_path):
    more = {"methods": "sft", "eval.max_items": 0}
    other = config(**more, **{"eval.source": write_later(tmp_path / "later.csv")})
    trained = [
        {s.name for s in support.experiment(each).steps if isinstance(s, Train)} for each in (config(**more), other)
    ]
    assert trained[0] == trained[1]
    capo_jax.run(other, tmp_path / "run")
    scored = {(row["split"], row["item"]) for row in read_table(tmp_path / "run/scores.csv") if row["nll"]}
    leak = "later-6"  # Its text stands in train.
    assert {item for split, item in scored if split == "test"} == {f"later-{index}" for index in range(12)} - {leak}
    assert {item.split("-")[0] for split, item in scored if split == "dev"} == {"dev"}


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"column": "text"}, "has no input 'review'"),
        ({"change": lambda a: a._replace(label=a.label.replace("neutral", "meh"))}, "has the label 'meh'"),
        ({"change": lambda a: a._replace(annotator=f"new {a.annotator}")}, "has none of the annotators"),
    ],
)
def test_a_file_that_the_models_cannot_answer_is_refused(config, tmp_path, written, message):
    with pytest.raises(CapoError, match=f"later.csv {message}"):
        support.experiment(config(**{"eval.source": write_later(tmp_path / "later.csv", **written)})).check()
