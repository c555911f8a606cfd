import math

import numpy as np
import pytest
import sacrebleu
from sklearn.metrics import cohen_kappa_score, f1_score

from capo_jax.data import demo
from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.public import DATA_SETS
from capo_jax.data.tasks import Task
from capo_jax.evaluation import baselines
from capo_jax.evaluation.baselines import Histories
from capo_jax.evaluation.evaluator import Evaluator, Scores
from capo_jax.evaluation.metrics import attribution, labels, style
from capo_jax.evaluation.metrics.answers import Case, ItemAnswer
from capo_jax.evaluation.metrics.fitted import Fitted
from capo_jax.evaluation.predictions import Likelihood, Output, Prediction

NLI, SCALE = DATA_SETS["varierr"].task, DATA_SETS["paraphrase"].task


@pytest.fixture(scope="module")
def corpus():
    return load_corpus("demo")


def bag_of_letters(texts):
    counts = np.array([[text.count(letter) for letter in "aeiost!,"] for text in texts], float).reshape(-1, 8)
    return counts / np.linalg.norm(counts, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def evaluator(corpus):
    return Evaluator(Fitted(corpus.task, corpus.splits, "dev", bag_of_letters))


def score(evaluator, cases, method="m"):
    scores = Scores()
    evaluator.score(cases, method, "dev", scores)
    return {row["metric"]: row["value"] for row in scores.totals if row["annotator"] == "all"}, scores


def imitating(corpus, author_of):
    """Each annotator's model writes exactly what `author_of` that annotator wrote."""

    def prediction(item, name):
        output = Output.parse(corpus.task, corpus.task.response(*item.by(author_of(name))[0][1:3]))
        return Prediction(item.id, output, [output], [float(label == output.label) for label in corpus.task.labels], [])

    return [Case(name, item, prediction(item, name)) for name in corpus.annotators for item in corpus.splits["dev"]]


def test_a_perfect_imitation_scores_as_the_human_does(corpus, evaluator):
    cases = imitating(corpus, lambda name: name)
    perfect, _ = score(evaluator, cases)
    human, _ = score(evaluator, [case._replace(prediction=None) for case in cases], "human")
    assert {metric: perfect[metric] for metric in human} == pytest.approx(human)
    assert human["attribution"] > 0.7
    assert human["attribution_group_20"] == 1
    for metric in ("label_accuracy", "macro_f1", "rouge_l", "embedding_similarity"):
        assert perfect[metric] == pytest.approx(1)
    for metric in ("attribution_excess", "style_kl", "dic", "lewidi_error", "lewidi_soft"):
        assert perfect[metric] == pytest.approx(0, abs=1e-9)


def test_one_voice_for_all_is_at_chance_and_matches_the_libraries(corpus, evaluator):
    cases = imitating(corpus, lambda _: "Ann3")
    totals, scores = score(evaluator, cases)
    for metric in ("attribution", "attribution_plain", "attribution_embedding", "attribution_group_20"):
        assert totals[metric] == pytest.approx(0.25)
    assert min(row["value"] for row in scores.matrices if row["column"] == "Ann3") > 0.8

    own = [ItemAnswer(case, evaluator.fitted) for case in cases if case.annotator == "Ann1"]
    first = {row["metric"]: row["value"] for row in scores.totals if row["annotator"] == "Ann1"}
    assert first["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu([c.texts[0] for c in own], [[c.references[0] for c in own]]).score
    )
    assert first["macro_f1"] == pytest.approx(
        f1_score([c.gold[0] for c in own], [c.label for c in own], average="macro")
    )
    votes = [[item.annotations[index].label for item in corpus.splits["dev"]] for index in range(4)]
    kappas = np.array([[cohen_kappa_score(a, b) for a in votes] for b in votes])
    gap = np.linalg.norm(kappas - 1) / np.linalg.norm(kappas)  # All models agree, and write alike.
    assert (totals["dic"], totals["bae"]) == pytest.approx((gap, 1 - gap))


def test_unparsable_output_is_wrong_and_scores_zero(corpus, evaluator):
    item = corpus.splits["dev"][0]
    output = Output.parse(corpus.task, item.annotations[0].explanation, stopped=False)
    totals, _ = score(evaluator, [Case("Ann1", item, Prediction(item.id, output, [output], [1 / 3] * 3, []))])
    metrics = ("attribution", "attribution_accuracy", "label_accuracy", "rouge_l", "bleu", "parse_rate", "stop_rate")
    assert [totals[metric] for metric in (*metrics, "embedding_similarity", "macro_f1")] == [0] * 9


def test_worked_likelihoods(corpus, evaluator):
    def case(item, own):
        output = Output("", "neutral", "x")
        return Case(
            "Ann1", item, Prediction(item.id, output, [], [0, 1, 0], [own, *[Likelihood(-12, -1, 4, 2, 9)] * 3])
        )

    first, second = corpus.splits["dev"][:2]
    totals, scores = score(
        evaluator, [case(first, Likelihood(-10, -2, 10, 4, 30)), case(second, Likelihood(-20, -1, 5, 2, 10))]
    )
    assert (totals["nll"], totals["nll_label"], totals["nll_explanation"]) == pytest.approx((30 / 15, 3 / 6, 27 / 9))
    assert totals["bits_per_byte"] == pytest.approx(30 / math.log(2) / 40)
    assert (totals["preference_margin"], totals["preference_accuracy"]) == pytest.approx(((2 - 8) / 2, 0.5))
    assert [row["value"] for row in scores.matrices if row["matrix"] == "cross_nll"] == pytest.approx([2, 3, 3, 3])


def test_worked_rouge_and_style():
    item = Item("", {}, (Annotation("A", "neutral", "no"), Annotation("A", "positive", "über cat sat down here")))
    output = Output("", "neutral", "Über the cat sat")
    scores, _ = score(
        Evaluator(Fitted(demo.TASK, {"train": [], "dev": [item]}, "dev")),
        [Case("A", item, Prediction("", output, [output], [1, 0, 0], []))],
    )
    assert [scores[name] for name in ("rouge_1", "rouge_2", "rouge_l")] == pytest.approx([2 / 3, 2 / 7, 2 / 3])
    assert style.features("It isn't soup, it may be.", {"x": "Soup is it"}) == pytest.approx(
        [6, 3 / 6, 1 / 6, 1 / 6, 3 / 6, 5 / 6]
    )
    train = np.array([[0.0]] * 9 + [[1.0]])  # One edge, so two bins.
    expected = 0.875 * math.log(7) + 0.125 * math.log(1 / 7)
    assert style.divergences(np.ones((3, 1)), np.zeros((3, 1)), style.quintiles(train)) == pytest.approx([expected])


def test_either_of_two_gold_labels_counts():
    assert labels.macro_f1(["neutral", "entailment"], [["entailment", "neutral"], ["entailment"]]) == 1
    assert labels.perspectivist_error(NLI, "neutral", ["entailment", "neutral"]) == pytest.approx(1 / 3)
    assert labels.perspectivist_error(SCALE, None, ["2"]) == pytest.approx(7 / 11)


@pytest.mark.parametrize(("ordinal", "alpha"), [(False, 0.743), (True, 0.815)])
def test_krippendorffs_own_example(ordinal, alpha):
    rows = {"A": "123321412...", "B": "1233224125.3", "C": ".3332342251.", "D": "12332441251."}
    votes = {name: {str(i): label for i, label in enumerate(row) if label != "."} for name, row in rows.items()}
    assert labels.krippendorff_alpha(Task("", "", tuple("12345"), ordinal), votes) == pytest.approx(alpha, abs=5e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("varierr", {"lewidi_error": 0.355, "lewidi_soft": 0.595, "label_accuracy": 93 / 192}),
        ("paraphrase", {"lewidi_error": 0.362, "lewidi_soft": 3.231, "label_accuracy": 47 / 200}),
    ],
)
def test_trivial_baselines_give_the_lewidi_figures(public_data, name, expected):
    corpus = load_corpus(name)
    cases = [
        Case(annotator, item, baselines.majority(history, item))
        for annotator in corpus.annotators
        for history in [Histories(corpus.task, corpus.splits["train"])[annotator]]
        for item in corpus.splits["test"]
        if item.by(annotator)
    ]
    evaluator = Evaluator(Fitted(corpus.task, corpus.splits, "test"))
    totals, _ = score(evaluator, cases)
    assert {metric: totals[metric] for metric in expected} == pytest.approx(expected, abs=6e-4)
    if name == "varierr":
        silent = [c._replace(prediction=c.prediction._replace(greedy=Output("", None, ""))) for c in cases]
        assert score(evaluator, silent)[0]["lewidi_error"] == pytest.approx(0.345, abs=6e-4)


def test_prompted_and_retrieved_text_is_the_annotators_own(corpus):
    history, item = Histories(corpus.task, corpus.splits["train"])["Ann3"], corpus.splits["train"][5]
    own = item.by("Ann3")[0].explanation
    assert baselines.retrieval(history, item).greedy.explanation == own
    (nearest,) = baselines.few_shot(history, [item], 3, "nearest", 0)
    assert nearest.count("Label:") == 3
    assert nearest.endswith(own)
    assert baselines.few_shot(history, [item], 3, "random", 0) != baselines.few_shot(history, [item], 3, "random", 1)
    (profile,) = baselines.profile(history, [item])
    assert "clearly" in profile or "obviously" in profile
    assert "perhaps" not in profile


def test_soft_labels_count_annotators_and_not_annotations():
    item = Item(
        "", {}, (Annotation("A", "negative", ""), Annotation("A", "neutral", ""), Annotation("B", "neutral", ""))
    )
    assert labels.soft_label(demo.TASK, item).tolist() == [0.5, 1, 0]


@pytest.mark.filterwarnings("error")
def test_a_crowd_with_one_text_each_is_told_apart_without_a_warning():
    authors = [f"P{index:02}" for index in range(30)]
    assert attribution.fit_classifier(np.eye(30), authors).predict(np.eye(30)).tolist() == authors


def test_rounding_in_the_embeddings_does_not_move_attribution():
    rng = np.random.default_rng(0)
    authors = rng.integers(4, size=600)
    embeddings = (rng.normal(size=(600, 128)) + rng.normal(size=(4, 128))[authors] / 8 + 1) / 4
    here, there = (
        attribution.fit_classifier(features.astype(np.float32), authors).predict_proba(embeddings)
        for features in (embeddings, embeddings + 1e-7 * rng.normal(size=embeddings.shape))
    )
    assert here == pytest.approx(there, abs=1e-4)
