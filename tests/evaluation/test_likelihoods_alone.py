"""The metrics that need no text, against an example worked by hand."""

import math

import pytest

from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.tasks import Task
from capo_jax.evaluation.evaluator import Evaluator, Scores
from capo_jax.evaluation.metrics import attribution
from capo_jax.evaluation.metrics.answers import Case, Fitted
from capo_jax.evaluation.predictions import Likelihood, Prediction

TASK = Task("Is it good?", "{text}", ("no", "yes"), multilabel=True)
ITEM = Item(
    "1",
    {"text": "Tea"},
    (Annotation("A", "yes", "Hot."), Annotation("A", "no", "Weak."), Annotation("B", "no", "Bad.")),
)
TRAIN = [ITEM._replace(id=str(number)) for number in range(2, 12)]
# By model, the probability of each of the three responses.
MODELS = {"A": (0.3, 0.1, 0.1), "B": (0.1, 0.1, 0.4), "pooled": (0.15, 0.1, 0.1)}


def prediction(model, label_probabilities):
    likelihoods = [Likelihood(math.log(p), -0.1, 5, 2, 20) for p in MODELS[model]]
    return Prediction.from_record(Prediction("1", None, [], label_probabilities, likelihoods).to_record())


@pytest.mark.parametrize("shares", [[0.3, 0.7], []], ids=["with label probabilities", "without"])
def test_predictions_without_text_are_scored_and_no_judge_is_fitted(shares, monkeypatch):
    monkeypatch.setattr(attribution, "fit_classifier", lambda *_: pytest.fail("A judge was fitted."))
    scores, cases = Scores(), [Case(n, ITEM, prediction(n, shares), prediction("pooled", shares)) for n in "AB"]
    Evaluator(Fitted(TASK, {"train": TRAIN, "dev": [ITEM]}, "dev")).score(cases, "m", "dev", scores)
    totals = {row["metric"]: row["value"] for row in scores.totals if row["annotator"] == "all"}
    assert totals["author_log_loss"] == pytest.approx(-math.log(3 / 4 * 1 / 2 * 4 / 5) / 3)
    assert totals["personal_bits"] == pytest.approx((1 + 0 + 2) / 3)
    assert totals["identification"] == pytest.approx(2 / 3)
    assert totals.get("label_accuracy") == (0.5 if shares else None)
    assert not {"attribution", "parse_rate", "stop_rate", "copy_rate", "rouge_l", "words", "bleu"} & set(totals)
    assert bool({"top_label_share", "macro_f1", "cross_entropy"} & set(totals)) == bool(shares)
