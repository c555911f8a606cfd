"""Judges learn from held-out text alone, so a model gains nothing by repeating its training text."""

import collections
import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from capo_jax.data import demo
from capo_jax.data.builders import load_corpus
from capo_jax.data.corpus import Annotation, Item
from capo_jax.errors import CapoError
from capo_jax.evaluation import baselines
from capo_jax.evaluation.evaluator import Evaluator, Scores
from capo_jax.evaluation.judges import judging
from capo_jax.evaluation.metrics.answers import Case, ItemAnswer
from capo_jax.evaluation.metrics.fitted import Fitted
from capo_jax.evaluation.predictions import Output, Prediction
from capo_jax.evaluation.statistics import intervals

SPLITS = {split: list(demo.generate_items(split, 20)) for split in ("train", "dev", "test")}
TRAINED_ON = {a.explanation for item in SPLITS["train"] for a in item.annotations}


def item(id, **texts):
    return Item(id, {"review": id}, tuple(Annotation(name, "neutral", text) for name, text in texts.items()))


def attributions(fitted, cases):
    """By annotator and item."""
    scores = Scores()
    Evaluator(fitted).score(cases, "m", "dev", scores)
    return {(row["annotator"], row["item"]): row["attribution"] for row in scores.items if "attribution" in row}


def humans(items):
    return [Case(name, each) for each in items for name in dict.fromkeys(a.annotator for a in each.annotations)]


@pytest.mark.parametrize("split", ["dev", "test"])
def test_the_judge_is_scikit_learns_on_the_other_held_out_items(split):
    fitted, scored = Fitted(demo.TASK, SPLITS, split), SPLITS[split][0]
    others = [each for each in SPLITS[split] if fitted.judge("Ann1", each) is not fitted.judge("Ann1", scored)]
    assert len(others) == 16
    others += SPLITS["dev"] if split == "test" else []
    written = [a for each in others for a in each.annotations if a.explanation not in TRAINED_ON]
    assert len(written) < 4 * len(others)
    reference = make_pipeline(
        TfidfVectorizer(analyzer="char", ngram_range=(1, 4), lowercase=False, sublinear_tf=True),
        LogisticRegression(C=10, class_weight="balanced", solver="newton-cg", tol=1e-8),
    ).fit([a.explanation for a in written], [a.annotator for a in written])
    expected = reference.predict_proba([a.explanation for a in scored.annotations]).diagonal()
    assert [ItemAnswer(case, fitted).attribution() for case in humans([scored])] == pytest.approx(expected, abs=5e-3)


def test_a_text_is_not_recognised_from_train_from_test_or_from_a_copy_of_its_item():
    """Nothing tells A from B but the words of the scored item, which stand in each of those places."""
    scored = item("scored", A="xxx", B="zzz")
    splits = {
        "train": [item("trained", A="xxx xxx", B="zzz zzz")],
        "dev": [
            scored,
            scored._replace(id="copy", inputs={"review": " Scored"}),
            item("repeats train", A="xxx  xxx", B="zzz zzz"),
            *(item(str(number), A="same", B="same") for number in range(3)),
        ],
        "test": [item("later", A="xxx", B="zzz")],
    }
    assert list(attributions(Fitted(demo.TASK, splits, "dev"), humans([scored])).values()) == pytest.approx([0.5] * 2)


def test_an_author_with_no_other_held_out_text_has_no_figure_and_the_rest_count_alike():
    dev = [item("0", A="?", B="?", C="?"), item("1", A="?", B="?"), *(item(id, A="?", unseen="?") for id in "234")]
    splits = {"train": [item("trained", A="a", B="b", C="c")], "dev": dev}
    found = attributions(Fitted(demo.TASK, splits, "dev"), humans(dev))
    expected = {(name, "0"): 1 / 2 for name in "AB"} | {("B", "1"): 1 / 3} | {("A", id): 1 / 3 for id in "1234"}
    assert found == pytest.approx(expected, abs=1e-3)
    assert not attributions(Fitted(demo.TASK, splits | {"dev": dev[:1]}, "dev"), humans(dev[:1]))


def resampler(history, rng):
    """Of word bigrams, in the annotator's training text."""
    following = collections.defaultdict(list)
    for annotation in history.annotations:
        for word, after in itertools.pairwise(["", *annotation.explanation.split(), ""]):
            following[word].append(after)

    def output():
        words = [""]
        while word := following[words[-1]][rng.integers(len(following[words[-1]]))]:
            words.append(word)
        return Output("", history.task.labels[0], " ".join(words[1:]))

    return lambda each: Prediction(each.id, output(), [output() for _ in range(4)], [1, 0, 0], [])


@pytest.mark.parametrize("split", ["dev", "test"])
def test_memorising_does_not_beat_the_person_on_varierr(public_data, split):
    """Run with -s, it prints the figures of docs/reference/metrics.md."""
    corpus = load_corpus("varierr")
    fitted, cases = Fitted(corpus.task, corpus.splits, split), humans(corpus.splits[split])
    everyone, rng = baselines.Histories(corpus.task, corpus.splits["train"]), np.random.default_rng(0)
    histories = {name: everyone[name] for name in corpus.annotators}
    resamplers = {name: resampler(history, rng) for name, history in histories.items()}
    methods = {
        "retrieval": lambda case: baselines.retrieval(histories[case.annotator], case.item),
        "bigrams": lambda case: resamplers[case.annotator](case.item),
    }
    human, ids = np.array([ItemAnswer(c, fitted).attribution() for c in cases]), pd.Series([c.item.id for c in cases])
    assert human.mean() > 0.4  # Chance is 0.25.
    for name, predict in methods.items():
        own = np.array([ItemAnswer(case._replace(prediction=predict(case)), fitted).attribution() for case in cases])
        excess = intervals.Bootstrap(ids).mean(ids, pd.Series(own - human)).interval()
        print(f"{split}: human {human.mean():.3f}, {name} {own.mean():.3f}, {np.round(excess, 3)}")
        assert excess.low <= 0


def trials_of(items):
    return [judging.Trial("human", a.annotator, each.id, a.explanation) for each in items for a in each.annotations]


@pytest.mark.parametrize(
    ("split", "tried", "count", "left"), [("dev", 20, 50, 10), ("dev", 5, 3, 5), ("test", 20, 5, 20)]
)
def test_a_judge_is_shown_only_held_out_items_that_it_is_not_asked_about(split, tried, count, left):
    lineup, trials = judging.line_up(SPLITS, split, trials_of(SPLITS[split][:tried]), count, seed=0)
    asked = {trial.item for trial in trials}
    assert len(asked) == left
    allowed = {(a.annotator, a.explanation) for i in SPLITS["dev"] if i.id not in asked for a in i.annotations}
    shown = {(name, text) for name, texts in lineup.examples.items() for text in texts}
    assert shown <= allowed and TRAINED_ON.isdisjoint(text for _, text in shown)
    assert all(min(count, 6) <= len(texts) <= count for texts in lineup.examples.values())


def test_one_held_out_item_is_too_few_to_judge():
    with pytest.raises(CapoError, match="too few held-out explanations to judge dev"):
        judging.line_up(SPLITS | {"dev": SPLITS["dev"][:1]}, "dev", trials_of(SPLITS["dev"][:1]), 5, seed=0)
