"""Label models and explainers, from a user's file to the report."""

import csv
import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest

from capo_jax import cli, load_config, open_run, run, storage
from capo_jax.data.builders import load_corpus
from capo_jax.errors import CapoError
from capo_jax.methods.table import METHODS
from tests import support

LABELLERS = tuple(name for name, method in METHODS.items() if not method.answers)
SMALL = {
    "classifier.hidden": 16,
    "classifier.epochs": 12,
    "classifier.learning_rate": 1e-2,
    "edo.members": 4,
    "eval.splits": ("test",),
    "wandb.mode": "disabled",
}
EXPLAINING = {"lora.rank": 4, "sft.epochs": 4, "sft.learning_rate": 2e-2, "eval.samples": 1, "eval.max_items": 6}


def write_planted(path, spoil_test=False):
    """A synthetic corpus. Two annotators say yes to two of three words, one to a single word, and one tosses a coin."""
    rng, words = np.random.default_rng(0), ["red", "blue", "green"]
    with path.open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["item_id", "split", "text", "annotator", "label", "explanation", "strength"])
        for index in range(240):
            split, level = ("train", "train", "dev", "test")[index % 4], rng.integers(3)
            says = {"<b>lax": level > 0, "lax too": level > 0, "strict": level > 1, "coin": rng.random() < 0.5}
            for name, yes in (says | ({"new": level > 0} if split == "test" else {})).items():
                label = "yes" if yes != (spoil_test and split == "test") else "no"
                text = f"{words[level]} " * 4 + str(index % 7) + "." * (split != "train")  # So that none leaks.
                writer.writerow([index, split, text, name, label, name, 3 if label == "no" else level + 1])
    return str(path)


def settings(source, tiny_model, **more):
    return {"data.source": source, "model.name": str(tiny_model("bert")), **SMALL, **more}


def pooled(totals, metric):
    return totals[(totals.metric == metric) & (totals.annotator == "all")].set_index("method").value


@pytest.fixture(scope="module")
def planted_run(tmp_path_factory, tiny_model):
    """Every label model but the random members', which the full tests add."""
    folder = tmp_path_factory.mktemp("rivals")
    methods = ("train_mean", "soft_ce", "passport_blind", "passport", "uniform_per_annotator", "edo_per_annotator")
    given = settings(write_planted(folder / "planted.csv"), tiny_model, methods=methods)
    return folder / "run", given, run(load_config("edo", given), folder / "run")


def test_passport_beats_its_blind_twin_and_edo_the_train_mean(planted_run):
    table = pd.read_csv(planted_run[0] / "comparisons.csv").query("annotator == 'all'")
    high = table.set_index(["method", "baseline", "metric"]).high
    assert high["passport", "passport_blind", "lewidi_error"] < 0
    assert high["edo_per_annotator", "train_mean", "cross_entropy"] < 0
    assert high["soft_ce", "train_mean", "cross_entropy"] < 0
    accuracy = planted_run[2].query("method == 'passport' and metric == 'label_accuracy'").set_index("annotator").value
    assert accuracy["strict"] > 0.9 and accuracy["new"] > 0.7


def test_the_receipt_says_what_ran_and_the_report_shows_it(planted_run, capsys):
    (receipt,) = storage.read_json(planted_run[0] / "receipt.json")["cells"]
    assert receipt["annotators"]["coverage"] == dict.fromkeys(["<b>lax", "coin", "lax too", "strict"], 1)
    assert [(own["items"], own["unseen_annotators"]) for own in receipt["splits"].values()] == [
        (120, 0),
        (60, 0),
        (60, 1),
    ]
    cross_entropy = pooled(planted_run[2], "cross_entropy")
    assert receipt["baselines"]["test"]["train_mean"]["cross_entropy"] == pytest.approx(
        cross_entropy["train_mean"], 1e-5
    )
    edo = receipt["methods"]["edo_per_annotator"]
    assert edo["backbone"].endswith(", frozen") and edo["ensemble"]["diversity_sign"] in ("keep", "suppress")
    assert edo["ensemble"]["calibration_metric"] == "cross_entropy"
    assert receipt["methods"]["uniform_per_annotator"]["ensemble"]["calibration_metric"] is None
    weights = np.array(list(edo["ensemble"]["members"].values()))
    assert edo["ensemble"]["effective_size"] == pytest.approx(1 / np.square(weights).sum())
    served = {name: own["scores"]["test"]["minority_accuracy"] for name, own in receipt["methods"].items()}
    assert served["passport"] > 0.2 > served["passport_blind"]

    assert cli.main(["report", str(planted_run[0])]) == 0
    assert "passport is better than passport_blind in lewidi error" in capsys.readouterr().out
    page = (planted_run[0] / "report/index.html").read_text()
    assert "effective_size" in page and "&lt;b&gt;lax" in page and "<b>lax" not in page


def test_the_receipt_follows_a_split_that_no_step_reads(tiny_model, tmp_path):
    source = write_planted(tmp_path / "planted.csv")
    config = load_config("edo", settings(source, tiny_model, methods=("train_mean",), **{"eval.splits": ("dev",)}))
    run(config, tmp_path / "run")
    pd.read_csv(source).query("split != 'test' or item_id < 8").to_csv(source, index=False)
    run(config, tmp_path / "run")
    assert storage.read_json(tmp_path / "run/receipt.json")["cells"][0]["splits"]["test"]["items"] == 2


@pytest.mark.full
def test_encoders_are_rungs_and_a_lone_label_model_is_compared_with_the_train_mean(planted_run, tmp_path, capsys):
    encoders = [planted_run[1]["model.name"], str(shutil.copytree(planted_run[1]["model.name"], tmp_path / "other"))]
    cells = [{"methods": ["train_mean", "soft_ce"], "encoder.name": name} for name in encoders]
    given = planted_run[1] | {"model.family": "BERT", "data.annotators": []}
    sweep = support.sweep_file(tmp_path, encoders[0], cells, **given)
    assert cli.main(["sweep", "--config", sweep, "--workdir", str(tmp_path / "run")]) == 0
    assert "soft_ce is better than train_mean in cross entropy" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "run/report/tables/labels.csv")
    assert sorted(set(table.model[table.method == "soft_ce"])) == sorted(encoders)


@pytest.mark.full
def test_weights_that_diverge_are_refused(planted_run, tmp_path):
    shutil.copytree(planted_run[0], tmp_path / "run")
    with pytest.raises(CapoError, match="The weights of edo_per_annotator are not finite"):
        run(load_config("edo", planted_run[1] | {"edo.l2": 1e39}), tmp_path / "run")


def test_label_models_answer_new_items_as_they_did_the_test_items(planted_run):
    workdir, given, _ = planted_run
    setup, found = support.experiment(load_config("edo", given)).inputs, open_run(workdir)
    items = setup.corpus.splits["test"][:5]
    for method, annotator in ("passport", "strict"), ("passport", "new"), ("uniform_per_annotator", "all"):
        stored, answers = (
            METHODS[method].step(setup).labels(found._trained.context, "test"),
            found.generate([i.inputs for i in items], annotator, method),
        )
        for item, answer in zip(items, answers, strict=True):
            assert answer["labels"] == stored[item.id][annotator].labels == [answer["label"]]
            assert list(answer["probabilities"].values()) == pytest.approx(
                stored[item.id][annotator].probabilities, abs=1e-3
            )
    with pytest.raises(CapoError, match="Did you mean 'strict'"):
        found.generate([items[0].inputs], "strikt", "passport")


def test_capos_run_has_a_receipt_too(finished_run):
    (receipt,) = storage.read_json(finished_run[0] / "receipt.json")["cells"]
    assert receipt["annotators"]["targets"] == ["Ann1", "Ann2"] and receipt["seeds"]["seed"] == 0
    assert 0 < receipt["methods"]["capo"]["scores"]["dev"]["majority_probability"] < 1


def explain(folder, planted_run, tiny_model, source, methods, **more):
    """By method, what was generated for one annotator."""
    given = planted_run[1] | EXPLAINING | {"data.source": source, "data.annotators": "strict", "methods": methods}
    given |= {"encoder.name": given["model.name"], "model.name": str(tiny_model("llama")), "data.max_items": 24}
    totals = run(load_config(support.LEAN, given | more), folder)
    record = storage.read_json(next(folder.glob("cells/*/cell.json")))
    return totals, {own["method"]: storage.read_records(folder / own["path"]) for own in record["predictions"]}


def assert_serves(workdir, source, method, found):
    items = [item.inputs for item in load_corpus(source).splits["test"][:6]]
    answers = open_run(workdir).generate(items, "strict", method)
    assert [answer["text"] for answer in answers] == [own["greedy"]["text"] for own in found[method]]


def starts(predictions):
    return [prediction["greedy"]["text"].split("\n")[0] for prediction in predictions]


@pytest.mark.full
def test_explainers_get_the_predicted_label_and_only_an_oracle_the_true_one(planted_run, tiny_model, tmp_path):
    source = write_planted(tmp_path / "spoilt.csv", spoil_test=True)
    methods = ("passport", "posthoc", "posthoc_oracle", "prefix_bridge")
    totals, found = explain(tmp_path / "run", planted_run, tiny_model, source, methods)
    record = storage.read_json(next(tmp_path.glob("run/cells/*/cell.json")))
    assert set(record["stages"]) == {
        s.name for s in support.experiment(load_config(support.LEAN, record["settings"])).steps
    }
    guessed = storage.read_records(tmp_path / "run" / record["guesses"]["passport"])[:6]
    predicted = [f"Label: {row['guesses']['strict']['labels'][0]}" for row in guessed]
    gold = pd.read_csv(source).query("split == 'test' and annotator == 'strict'").label[:6]
    assert starts(found["posthoc"]) == starts(found["prefix_bridge"]) == predicted
    assert starts(found["posthoc_oracle"]) == [f"Label: {label}" for label in gold] != predicted

    own = [row["guesses"]["strict"]["probabilities"] for row in guessed]
    of_labels = [np.log(p[label == "yes"] / sum(p)) for p, label in zip(own, gold, strict=True)]
    assert [row["likelihoods"][2]["label_logprob"] for row in found["posthoc"]] == pytest.approx(of_labels, abs=1e-5)
    assert set(pooled(totals, "copy_rate").index) == {"human", *methods[1:]}
    assert set(totals.model[totals.method == "passport"]) == {planted_run[1]["model.name"]}
    assert_serves(tmp_path / "run", source, "prefix_bridge", found)


@pytest.mark.parametrize(
    ("changed", "redone"),
    [
        ({"edo.l2": 0.1}, {"label", "score"}),
        ({"eval.max_items": 3}, {"score"}),
        ({"passport.gamma": 1}, {"passport", "passport_blind", "label", "score"}),
        ({"lora.rank": 2, "sft.epochs": 9, "capo.beta": 1, "train.eval_every": 1}, set()),
        (
            {"encoder.max_tokens": 9},
            {"features", "soft_ce", "passport", "passport_blind", "per_annotator", "label", "score"},
        ),
    ],
)
def test_a_setting_redoes_just_the_steps_that_read_it(changed, redone, planted_run):
    assert (
        support.redone(*(support.experiment(load_config("edo", planted_run[1] | own)) for own in ({}, changed)))
        == redone
    )


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"soft_bce.shares": "intensity", "methods": "soft_bce"}, "has none. Set data.intensity_column"),
        ({"data.intensity_column": "explanation"}, r"planted.csv, row 2: the intensity '.*' is not a number"),
        ({"encoder.name": "llama-nano"}, "has model_type 'llama'. Supported: bert"),
        ({"methods": "sft"}, "has model_type 'bert'. Supported: llama"),
        ({"edo.members": 11}, "at most 10"),
        ({"encoder.max_tokens": 2}, "at least 3"),
    ],
)
def test_mistakes_get_one_message(changed, message, planted_run, tmp_path):
    with pytest.raises(CapoError, match=message):
        run(load_config("edo", planted_run[1] | changed), tmp_path)


def test_unseen_annotators_are_scored_only_if_every_method_can_answer_for_them(planted_run):
    def scored(*methods):
        experiment = support.experiment(load_config("edo", planted_run[1] | {"methods": methods}))
        return {name for _, names in experiment.label_items("test").evaluator("test").scored for name in names}

    assert scored("soft_ce") - scored("soft_ce", "majority") == {"new"}


@pytest.mark.full
def test_a_sweep_may_mix_decoders_and_label_models_and_names_each_backbone(planted_run, tiny_model, tmp_path):
    encoder, decoder = str(tiny_model("bert")), str(tiny_model("llama"))
    cells = [{"methods": ["passport"], "classifier.learning_rate": rate} for rate in (1e-6, 1e-2)]
    given = {"data.source": planted_run[1]["data.source"], "data.annotators": ["strict"], "encoder.name": encoder}
    sweep = support.sweep_file(tmp_path, decoder, [*cells, {"methods": ["sft", "capo", "soft_ce"]}], **given)
    assert cli.main(["sweep", "--config", sweep, "--workdir", str(tmp_path / "run")]) == 0
    assert set(pd.read_csv(tmp_path / "run/report/tables/labels.csv").query("method != 'human'").model) == {encoder}
    assert set(pd.read_csv(tmp_path / "run/results.csv").query("cell == 0").model) == {encoder}
    assert cli.main(["export", str(tmp_path / "run"), "--cell=0", "--annotator=strict", f"--out={tmp_path}/out"]) == 2


@pytest.mark.full
def test_every_label_model_learns_and_none_reads_the_test_labels(tiny_model, tmp_path):
    guesses = []
    for spoilt in (False, True):
        more = {"methods": LABELLERS, "data.intensity_column": "strength", "soft_bce.shares": "intensity"}
        given = settings(write_planted(tmp_path / "planted.csv", spoilt), tiny_model, **more)
        totals = run(load_config("edo", given), folder := tmp_path / str(spoilt))
        record = storage.read_json(next(folder.glob("cells/*/cell.json")))
        guesses.append({method: (folder / path).read_text() for method, path in record["guesses"].items()})
        if not spoilt:
            f1 = pooled(totals, "micro_f1")
            assert (f1.drop("train_mean") > f1["train_mean"] + 0.1).all()
    assert guesses[0] == guesses[1]


@pytest.mark.full
def test_a_fine_tuned_encoder_moves_at_its_own_rate_and_feeds_a_joint_bridge(planted_run, tiny_model, tmp_path):
    more = {"encoder.learning_rate": 1e-3, "prefix_bridge.joint": True, "data.max_items": 60, "edo.members": 2}
    methods = ("train_mean", "passport", "edo_random", "prefix_bridge", "prefix_bridge_oracle")
    totals, found = explain(tmp_path, planted_run, tiny_model, planted_run[1]["data.source"], methods, **more)
    assert_serves(tmp_path, planted_run[1]["data.source"], "prefix_bridge", found)
    assert pooled(totals, "label_accuracy")["passport"] == 1 and not list(tmp_path.glob("stages/features-*"))
    # Twins share the classifier, which is right on every item, so it gives the true label more than half.
    of_labels = pooled(totals, "nll_label")
    assert of_labels["prefix_bridge"] == of_labels["prefix_bridge_oracle"] < np.log(2)
    sizes = totals[totals.method == "passport"].iloc[0]
    assert sizes.trainable_parameters > sizes.parameters


@pytest.mark.full
def test_passport_beats_its_twin_on_a_scale(tiny_model, tmp_path):
    table = pd.read_csv(write_planted(tmp_path / "planted.csv"))
    table["label"] = 2 * (table.label == "yes") + 2 * table.annotator.str.contains("lax") - 2
    table.to_csv(tmp_path / "rated.csv", index=False)
    given = settings(str(tmp_path / "rated.csv"), tiny_model, methods=("passport", "passport_blind"))
    totals = run(load_config("passport", given), tmp_path / "run")
    assert all(
        (found := pooled(totals, name))["passport"] < found["passport_blind"]
        for name in ("lewidi_error", "lewidi_soft")
    )


@pytest.mark.full
@pytest.mark.parametrize("devices", [1, 4])
def test_a_killed_ensemble_resumes_to_the_same_results_on_any_mesh(devices, planted_run, tmp_path):
    given = planted_run[1] | {"train.checkpoint_every": 5}
    flags = support.flags({key: ",".join(v) if isinstance(v, tuple) else v for key, v in given.items()})
    arguments = ["run", "--config", "edo", *flags, "--workdir", tmp_path]
    process = support.start(*arguments)
    support.wait_until(support.exists(tmp_path, "stages/per_annotator-*/attempt-1/step-10"), process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert "cross-entropy" in support.capo(*arguments, env=support.simulated(devices)).stdout
    resumed = pooled(pd.read_csv(tmp_path / "results.csv"), "cross_entropy")
    assert resumed.to_dict() == pytest.approx(pooled(planted_run[2], "cross_entropy").to_dict(), rel=1e-3)
    assert json.loads(next(tmp_path.glob("stages/per_annotator-*/done.json")).read_text())["attempt"] == "attempt-2"
