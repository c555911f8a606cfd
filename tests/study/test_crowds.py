"""Many annotators who each wrote a little: who is skipped, what is summarised, and what stays bounded."""

import collections
import json
import signal
import time

import numpy as np
import pandas as pd
import pytest

import capo_jax
from capo_jax import cli
from capo_jax.data import crowds, demo
from capo_jax.data.builders import load_corpus
from capo_jax.data.contrasts import shuffle_authors
from capo_jax.errors import CapoError, Damaged, Preempted
from capo_jax.evaluation import baselines
from capo_jax.evaluation.evaluator import Evaluator, Scores
from capo_jax.evaluation.metrics.answers import Case
from capo_jax.evaluation.metrics.fitted import Fitted
from capo_jax.methods.table import METHODS
from capo_jax.training import checkpoints, hosts
from capo_jax.training.step import state_shapes
from tests import support
from tests.study import crowd

SETTINGS = {"data.annotators": "", "data.max_items": 0, "eval.max_items": 0, "data.min_annotations": 5}


def experiment(**settings):
    return support.experiment(capo_jax.load_config(support.LEAN, {"model.name": "llama-nano", **settings}))


@pytest.fixture(scope="module")
def ran(tmp_path_factory, tiny_model):
    """(work directory, its annotations, its output). The loner shares no item."""
    folder = tmp_path_factory.mktemp("crowd")
    source = crowd.write(folder / "crowd.jsonl", annotators=20, annotations=160, per_item=4)
    with source.open("a") as file:
        for split, item in zip(["dev", *["train"] * 5], demo.generate_items("test"), strict=False):
            row = {"split": split, "item": item.id, "annotator": "loner", "inputs": item.inputs}
            print(json.dumps(row | {"label": "neutral", "explanation": "It says little."}), file=file)
    arguments = support.run_arguments(tiny_model("llama"), **SETTINGS, **{"data.source": source, "sft.epochs": 1})
    return folder / "run", pd.read_json(source, lines=True), support.capo(*arguments, "--workdir", folder / "run")


def test_those_with_too_little_are_skipped_counted_and_named_once(ran):
    workdir, annotations, output = ran
    written = annotations[annotations.split == "train"].annotator.value_counts()
    few, held_out = set(written.index[written < 5]), set(annotations.annotator[annotations.split == "dev"])
    scores = pd.read_csv(workdir / "scores.csv").query("annotator != 'all'")
    scored = scores.groupby("method").annotator.agg(set)
    assert few & held_out
    assert scored["sft"] == held_out & set(written.index) - few
    assert scored["capo"] == scored["sft"] - {"loner"}
    assert f"{len(few)} of {len(written)} annotators have fewer annotations than" in output.stderr
    assert "no preference pair under capo.contrast=any, and are skipped by capo: loner." in output.stderr
    assert all((output.stdout + output.stderr).count(name) == 1 for name in few)
    (receipt,) = json.loads((workdir / "receipt.json").read_text())["cells"]
    assert [set(own["names"]) for own in receipt["annotators"]["skipped"].values()] == [few, {"loner"}]


def test_a_difference_is_over_the_annotators_that_both_sides_have(ran):
    scores = pd.read_csv(ran[0] / "scores.csv").pivot(
        index=["annotator", "item"], columns="method", values="label_accuracy"
    )
    found = pd.read_csv(ran[0] / "comparisons.csv").query("annotator == 'all' and metric == 'label_accuracy'").iloc[0]
    assert found.difference == pytest.approx((scores.capo - scores.sft).mean(), abs=1e-5)
    assert scores.sft.count() == scores.capo.count() + 1
    people = scores.groupby("annotator").count().gt(0).sum()
    assert f"do not compare: {people.capo} for capo; {people.sft} for sft." in ran[2].stdout


def test_a_crowd_is_summarised_by_how_much_each_wrote(ran):
    output = ran[2]
    assert not any(line.startswith("P00") for line in output.stdout.splitlines())
    assert len(pd.read_csv(ran[0] / "report/tables/crowd-0.csv").query("metric == 'nll'")) > 1
    assert sum(line.startswith("sft ") for line in output.stderr.splitlines()) < 4


@pytest.mark.full
def test_the_report_draws_the_bands(ran):
    assert cli.main(["report", str(ran[0])]) == 0
    bands = pd.read_csv(ran[0] / "report/tables/crowd-0.csv")
    scores = pd.read_csv(ran[0] / "scores.csv").query("method == 'capo' and annotator != 'all'")
    for metric in "nll", "attribution":
        own = bands[bands.metric == metric]
        assert own.annotators.sum() == scores.dropna(subset=metric).annotator.nunique() > 0
        assert own["median"].is_monotonic_increasing
    assert (ran[0] / "report/figures/crowd-0.png").exists()


def test_a_finished_adapter_is_one_file_that_answers_and_shows_damage(ran):
    workdir, item = ran[0], {"review": "The soup was good and the view was poor."}
    run = capo_jax.open_run(workdir)
    assert run.score(item, ["Label: neutral"], "loner", "sft")[0] < 0
    with pytest.raises(CapoError, match="no model of loner, who has no preference pair"):
        run.generate([item], "loner")
    stages = list(workdir.glob("stages/capo-*"))
    assert {sum(path.is_file() for path in stage.rglob("*")) for stage in stages} == {4}

    path, backbone = next(stages[0].rglob("adapter.safetensors")), run._trained.backbone
    whole, shapes = path.read_bytes(), {"weights": state_shapes(backbone.policy, 1, backbone.mesh).weights}
    for content in whole[:-9], whole[:-2] + b"\x7f\x7f":
        path.write_bytes(content)
        with pytest.raises(Damaged, match="is damaged"):
            checkpoints.read(path.parents[1], shapes)
    path.write_bytes(whole)


@pytest.mark.full
def test_a_crowd_resumes_from_single_files_to_the_same_results(ran, tmp_path):
    workdir, _, output = ran
    process = support.start(*output.args[3:-1], tmp_path)
    support.wait_until(support.exists(tmp_path, "stages/capo-*/*/*/weights/adapter.safetensors"), process)
    process.kill()
    process.wait()
    support.capo(*output.args[3:-1], tmp_path)
    assert (tmp_path / "scores.csv").read_text() == (workdir / "scores.csv").read_text()


def test_where_everyone_labels_everything_each_meets_a_circle(tmp_path):
    source = crowd.write(tmp_path / "dense.jsonl", annotators=100, annotations=1000, per_item=100)
    setup = experiment(**{"data.source": str(source)}).inputs
    item = setup.corpus.splits["train"][0]
    circles = crowds.circles(item)
    assert [len(circle.annotations) for circle in circles] == [25] * 4
    assert sorted(crowds.rejoined(circles * 2)[item.id].annotations) == sorted(item.annotations)
    (shuffled,) = shuffle_authors([item], 0)
    assert [[a[1:] for a in c.annotations] for c in crowds.circles(shuffled)] == [
        [a[1:] for a in c.annotations] for c in circles
    ]
    groups = METHODS["capo"].step(setup, "P0007").reference.response_groups(None)
    assert [len(group.responses) for group in groups.values()] == [25] * 8
    for example in METHODS["capo"].examples(setup, "P0007").make()[0]:
        assert example.group.responses == tuple(groups[example.item.id].responses[i] for i in example.annotations)


def test_attribution_in_a_large_crowd_is_within_a_lineup(tmp_path):
    corpus = load_corpus(str(crowd.write(tmp_path / "large.jsonl", annotators=70, annotations=700)))
    items = [item for own in corpus.splits.values() for item in own]
    train = [item._replace(annotations=tuple(a._replace(explanation="x") for a in item.annotations)) for item in items]
    fitted, scores = Fitted(corpus.task, {"train": train, "dev": items}, "dev"), Scores()
    assert sorted(collections.Counter(map(id, fitted.lineups.values())).values()) == [35, 35]
    cases = [Case(a.annotator, item) for item in items for a in item.annotations]
    Evaluator(fitted).score(cases, "human", "dev", scores)
    assert np.nanmean([row.get("attribution", np.nan) for row in scores.items]) > 2 / 35
    assert not scores.matrices


def test_sigterm_ends_work_that_has_nothing_to_save():
    with hosts.deferring_sigterm():
        with pytest.raises(Preempted), hosts.interruptible():
            signal.raise_signal(signal.SIGTERM)
            time.sleep(60)
        signal.raise_signal(signal.SIGTERM)
        assert hosts.should_stop()


def test_nobody_with_enough_is_refused():
    with pytest.raises(CapoError, match=r"sft can serve nobody.*data.min_annotations=500"):
        experiment(**{"data.min_annotations": 500}).check()


def test_a_subset_that_leaves_nobody_enough_is_named():
    with pytest.raises(CapoError, match=r"sft can serve nobody: demo, after data.max_items=96, leaves"):
        experiment(**{"data.min_annotations": 100}).check()


def test_few_shot_examples_keep_to_the_limits_and_too_many_are_refused_before_training():
    settings = {"methods": ("sft", "few_shot"), "data.max_prompt_tokens": 28, "data.max_response_tokens": 12}
    setup = experiment(**settings).inputs
    (item, *_), codec = setup.held_out("dev", "Ann1"), setup.language_model.codec
    assert codec.prompt(item.inputs).cut
    preamble = METHODS["few_shot"].preambles(setup, "Ann1", "dev")[0]
    for example in preamble.split("\n\n"):
        review, response = example.removeprefix("Review: ").split("\n", 1)
        assert not codec.prompt({"review": review}).cut
        assert len(codec.plain(response)) <= 12
    with pytest.raises(CapoError, match=r"few_shot's prompt .* Lower few_shot\.examples"):
        experiment(**{"methods": ("sft", "few_shot"), "data.max_items": 0, "few_shot.examples": 200}).check()


def test_one_annotator_has_rouge_and_bleu():
    corpus, scores = load_corpus("demo").without(["Ann2", "Ann3", "Ann4"]), Scores()
    history = baselines.Histories(corpus.task, corpus.splits["train"])["Ann1"]
    cases = [Case("Ann1", item, baselines.retrieval(history, item)) for item in corpus.splits["dev"][:16]]
    Evaluator(Fitted(corpus.task, corpus.splits, "dev")).score(cases, "retrieval", "dev", scores)
    totals = {row["metric"]: row["value"] for row in scores.totals}
    assert totals["rouge_l"] > 0.3 and totals["bleu"] > 10
    assert "attribution" not in totals


def test_livenli_has_its_published_counts_and_no_votes_in_its_prompt(public_data):
    corpus, table = load_corpus("livenli"), pd.read_csv(public_data / "LiveNLI/livenli.csv", dtype=str)
    items = [item for own in corpus.splits.values() for item in own]
    expected = [(r.uid, r.worker_id, label) for r in table.itertuples() for label in r.multilabel.split(" | ")]
    assert sorted((item.id, *a[:2]) for item in items for a in item.annotations) == sorted(expected)
    assert (len(items), table.worker_id.nunique()) == (122, 48)
    assert {tuple(item.inputs) for item in items} == {("premise", "hypothesis")}
    assert all(a.explanation for item in items for a in item.annotations)


@pytest.mark.full
def test_md_agreement_ends_with_its_table(public_data, tmp_path):
    output = support.capo("run", "--config", support.LEAN, "--config.data.source=md-agreement", "--workdir", tmp_path)
    assert "no preference pair" in output.stderr
    assert "minus sft" in output.stdout
