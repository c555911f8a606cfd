"""The metrics that caricature cannot win."""

import collections
import itertools

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.feature_extraction.text import TfidfVectorizer

from capo_jax.data import demo
from capo_jax.evaluation.evaluator import Evaluator, Scores
from capo_jax.evaluation.metrics.answers import Case
from capo_jax.evaluation.metrics.fitted import Fitted
from capo_jax.evaluation.predictions import Likelihood, Output, Prediction

TRAIN = list(demo.generate_items("train", 150))
NAMES = ("Ann1", "Ann2", "Ann3", "Ann4")


@pytest.fixture(scope="module")
def evaluator():
    return Evaluator(Fitted(demo.TASK, {"train": TRAIN, "dev": list(demo.generate_items("dev"))}, "dev"))


def saying(item, texts, logprobs=()):
    outputs = [Output.parse(demo.TASK, demo.TASK.response("neutral", text) if text else "?") for text in texts]
    return Prediction(item.id, outputs[0], outputs, [0, 1, 0], [Likelihood(x, -1.0, 9, 2, 30) for x in logprobs])


def totals(evaluator, cases):
    scores = Scores()
    evaluator.score(cases, "m", "dev", scores)
    return {(row["metric"], row["annotator"]): row["value"] for row in scores.totals}


@pytest.mark.parametrize("texts", [["I think so.", "The soup: good", "Clearly bad!"], ["Here it is", "", "Here it is"]])
def test_the_energy_score_is_the_formula_on_scikit_learns_vectors(evaluator, texts):
    item = next(demo.generate_items("dev"))
    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(1, 4), lowercase=False, sublinear_tf=True)
    vectorizer.fit([a.explanation for each in TRAIN for a in each.annotations])
    x, y = (vectorizer.transform(own).toarray() for own in (texts, [item.by("Ann1")[0].explanation]))
    found = totals(evaluator, [Case("Ann1", item, saying(item, texts))])
    assert found["energy_score", "all"] == pytest.approx(cdist(x, y).mean() - pdist(x).mean() / 2, abs=1e-6)
    assert ("energy_score", "all") not in totals(evaluator, [Case("Ann1", item, saying(item, texts[:1]))])


def test_identification_asks_whose_model_finds_a_response_likeliest(evaluator):
    item = next(demo.generate_items("dev"))
    # By model, for the responses of Ann1 to Ann4. Ann2's is likelier to Ann1's model, and Ann3's is a tie.
    logprobs = {"Ann1": (-5, -1, -9, -9), "Ann2": (-6, -2, -3, -9), "Ann3": (-7, -9, -3, -9)}
    found = totals(evaluator, [Case(name, item, saying(item, ["a"], own)) for name, own in logprobs.items()])
    assert [found["identification", name] for name in (*logprobs, "all")] == pytest.approx([1, 0, 0, 1 / 3])
    assert ("identification", "all") not in totals(evaluator, [Case("Ann1", item, saying(item, ["a"], (-1,) * 4))])


def test_the_true_annotator_wins_the_energy_score_and_a_sharpened_copy_wins_attribution(evaluator):
    """The simulated annotators' distributions are taken from 400 draws for each item, and raised to a power."""
    rng, cases = np.random.default_rng(0), collections.defaultdict(list)
    for item in demo.generate_items("dev"):
        draws = [demo.annotate(item.inputs["review"], rng) for _ in range(400)]
        for (index, name), power in itertools.product(enumerate(NAMES), (0.2, 1, 4)):
            texts, counts = np.unique([each[index].explanation for each in draws], return_counts=True)
            samples = rng.choice(texts, 8, p=counts**power / (counts**power).sum()).tolist()
            cases[power].append(Case(name, item, saying(item, samples)))
    flattened, true, sharpened = (totals(evaluator, own) for own in cases.values())
    energy, attribution = ("energy_score", "all"), ("attribution", "all")
    assert true[energy] < min(flattened[energy], sharpened[energy]) - 0.005
    assert sharpened[attribution] > true[attribution] + 0.05 > flattened[attribution] + 0.1
