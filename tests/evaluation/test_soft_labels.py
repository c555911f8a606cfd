from math import log

import numpy as np
import pytest

from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.tasks import Task
from capo_jax.evaluation.evaluator import LabelEvaluator, Scores
from capo_jax.evaluation.metrics import labels, soft_labels
from capo_jax.evaluation.metrics import table as metrics
from capo_jax.evaluation.metrics.soft_labels import LabelPrediction


def item(*votes):
    return Item("0", {}, tuple(Annotation(*vote, "") for vote in votes))


def scores_of(*arguments):
    return metrics.measure(soft_labels.ItemLabels(*arguments))


def test_one_label_an_annotator():
    task, voted = Task("", "", ("a", "b")), item("Pa", "Qa", "Rb")
    predictions = {
        "P": LabelPrediction("a", [0.9, 0.1]),
        "Q": LabelPrediction("b", [0.4, 0.6]),
        "R": LabelPrediction("b", [0.2, 0.8]),
    }
    assert scores_of(task, voted, predictions) == pytest.approx(
        {
            "cross_entropy": log(2),
            "soft_bce": log(2),
            "manhattan": 1 / 3,
            "lewidi_soft": 1 / 3,
            "brier": 2 / 36,
            "micro_f1": 1,
            "lewidi_error": 1 / 3,
            "majority_accuracy": 0.5,
            "majority_probability": 0.65,
            "minority_accuracy": 1,
            "minority_probability": 0.8,
        }
    )
    assert soft_labels.recalls([soft_labels.ItemLabels(task, voted, predictions)]) == {"a": 0.5, "b": 1}


def test_several_labels_an_annotator():
    task, prediction = Task("", "", ("a", "b", "c"), multilabel=True), LabelPrediction("ab", [0.8, 0.6, 0.2])
    found = scores_of(task, item("Pa", "Pb", "Qa"), {"P": prediction, "Q": prediction})
    assert found["lewidi_error"] == pytest.approx(1 / 6) and "minority_accuracy" not in found
    assert found["soft_bce"] == pytest.approx(-(log(0.8) + 0.5 * log(0.6) + 0.5 * log(0.4) + log(0.8)) / 3)
    assert found["cross_entropy"] == pytest.approx(-2 / 3 * log(0.8 / 1.6) - 1 / 3 * log(0.6 / 1.6))


@pytest.mark.parametrize(
    ("name", "floor", "of_mean"),
    [
        ("armis", 0.2318, 0.6841),
        pytest.param("convabuse", 0.0861, 0.4533, marks=pytest.mark.full),
        pytest.param("hs-brexit", 0.1807, 0.3883, marks=pytest.mark.full),
        pytest.param("md-agreement", 0.3372, 0.6530, marks=pytest.mark.full),
    ],
)
def test_the_floor_and_the_train_mean_match_those_of_the_files_rounded_soft_labels(name, floor, of_mean, public_data):
    corpus, scores = load_corpus(name), Scores()
    mean = np.mean([labels.soft_label(corpus.task, each) for each in corpus.splits["train"]], axis=0)
    evaluator = LabelEvaluator(corpus.task, corpus.splits["test"], (), "test")
    evaluator.score_floors(scores)
    evaluator.score(
        {each.id: {"all": LabelPrediction("0", mean)} for each in corpus.splits["test"]}, "train_mean", scores
    )
    found = [row["value"] for row in scores.totals if row["metric"] == "cross_entropy"]
    assert found == pytest.approx([floor, of_mean], abs=1.5e-3)
