"""Is there a stable annotator signal in a corpus? Everything here reads human annotations only.

Shapes: N explanations, D embedding width, A annotators.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from capo_jax import seeds
from capo_jax.data.corpus import Corpus, Item
from capo_jax.errors import CapoError
from capo_jax.evaluation.metrics import attribution, labels, style
from capo_jax.evaluation.metrics.attribution import Attributor, Embed
from capo_jax.progress import progress_bar

GROUP_SIZES = (1, 2, 3, 5, 10, 20, 30, 40)
PERMUTATIONS = 199
MOST_ANNOTATORS = 30  # Of a crowd, those who wrote most are compared.
MOST_ANNOTATIONS = 5000  # Of a larger split, evenly spaced items are embedded and classified.


class _Written(NamedTuple):
    """An author is -1 if they are not among those compared."""

    texts: list[str]
    authors_N: np.ndarray
    items_N: np.ndarray

    def compared(self) -> "_Written":
        (rows,) = np.nonzero(self.authors_N >= 0)
        return _Written([self.texts[row] for row in rows], self.authors_N[rows], self.items_N[rows])


def _written(items: Sequence[Item], annotators: Sequence[str]) -> _Written:
    """Every explanation of the items that one of `annotators` explained."""
    numbers = {name: number for number, name in enumerate(annotators)}
    explained = ([a for a in item.annotations if a.explanation] for item in items)
    kept = (own for own in explained if any(a.annotator in numbers for a in own))
    found = [(a.explanation, numbers.get(a.annotator, -1), index) for index, own in enumerate(kept) for a in own]
    if len({author for _, author, _ in found} - {-1}) < 2:
        raise CapoError(
            "The analysis needs explanations by two annotators or more, in train and in test. "
            "`capo audit` works on labels alone."
        )
    texts, authors, indices = zip(*found, strict=True)
    return _Written(list(texts), np.array(authors), np.array(indices))


def _spaced(items: Sequence[Item]) -> Sequence[Item]:
    return items[:: sum(len(item.annotations) for item in items) // MOST_ANNOTATIONS + 1]


def analyze(corpus: Corpus, embed: Embed, seed: int = 0) -> dict[str, Any]:
    """Descriptions are of the train split. Attribution is fitted on train and scored on test."""
    items = corpus.splits["train"]
    written = collections.Counter(a.annotator for item in items for a in item.annotations if a.explanation)
    present = {a.annotator for item in _spaced(items) for a in item.annotations if a.explanation}
    annotators = sorted(sorted(present, key=lambda name: (-written[name], name))[:MOST_ANNOTATORS])
    seen, test = (_written(_spaced(corpus.splits[split]), annotators) for split in ("train", "test"))
    seen_ND, test_ND = np.split(embed(seen.texts + test.texts), [len(seen.texts)])
    train, train_ND = seen.compared(), seen_ND[seen.authors_N >= 0]
    residuals_ND = (seen_ND - group_means(seen_ND, seen.items_N))[seen.authors_N >= 0]
    spaces = {"raw": (train_ND, test_ND), "residual": (residuals_ND, test_ND - group_means(test_ND, test.items_N))}
    tests, characters = {}, {}
    with progress_bar("Classifiers", 4) as advance:
        for name, (fit, held) in spaces.items():
            scores_NA = attribution.fit_classifier(fit, train.authors_N).predict_log_proba(held)
            tests[name] = _attribution_by_group(scores_NA, test, seed)
            advance()
        for name, clean in ("as_typed", str), ("plain", attribution.plain):
            characters[name] = _character_accuracy(train, test.compared(), clean)
            advance()
    votes = labels.first_votes(items, annotators)
    counts = {name: collections.Counter(a.label for item in items for a in item.by(name)) for name in annotators}
    features = {
        name: [style.features(a.explanation, i.inputs) for i in items for a in i.by(name)] for name in annotators
    }
    kept = style.features_of(train.texts)
    return {
        "source": corpus.name,
        "annotators": list(annotators),
        "crowd": len(written),
        "labels": {
            name: {label: own[label] / own.total() for label in corpus.task.labels} for name, own in counts.items()
        },
        "kappa": labels.kappa_matrix(votes).tolist(),
        "alpha": labels.krippendorff_alpha(corpus.task, labels.first_votes(items, corpus.annotators)),
        "style": {
            name: {key: float(np.mean(own, axis=0)[style.FEATURES.index(key)]) for key in kept}
            for name, own in features.items()
        },
        "warnings": style.notes(kept),
        "variance": {
            "item": variance_share(seen_ND, seen.items_N),
            "annotator": variance_share(train_ND, train.authors_N),
        },
        "chance": 1 / len(annotators),
        **{
            part: {name: result[part] for name, result in tests.items()}
            for part in ("attribution", "shuffled", "p_value")
        },
        "characters": characters,
        "phrases": style.telling_phrases(train.texts, [annotators[index] for index in train.authors_N]),
    }


def group_means(vectors_ND: np.ndarray, groups_N: np.ndarray) -> np.ndarray:
    """Each row replaced by the mean of its group."""
    sums = np.zeros((groups_N.max() + 1, vectors_ND.shape[1]))
    np.add.at(sums, groups_N, vectors_ND)
    return sums[groups_N] / np.bincount(groups_N)[groups_N, None]


def variance_share(vectors_ND: np.ndarray, groups_N: np.ndarray) -> float:
    """The sum of squares between groups, over the total."""
    centred_ND = vectors_ND - vectors_ND.mean(axis=0)
    return float(np.square(group_means(centred_ND, groups_N)).sum() / np.square(centred_ND).sum())


def _character_accuracy(train: _Written, test: _Written, clean: Any) -> float:
    attributor = Attributor.of_characters(train.texts, train.authors_N.tolist(), clean)
    return float((attributor.probabilities(test.texts).argmax(axis=1) == test.authors_N).mean())


def _attribution_by_group(scores_NA: np.ndarray, test: _Written, seed: int) -> dict[str, dict[str, float]]:
    """Accuracy by group size, and a permutation test that shuffles authors within each test item.

    The classifier is linear, so a group's mean score names the same author as its mean embedding does.
    """
    rng = seeds.generator(seed, "analysis")
    # Explanations lie in the order of their items, so this sort moves each only within its item.
    shuffles = [np.lexsort((rng.random(len(scores_NA)), test.items_N)) for _ in range(PERMUTATIONS)]
    own = {author: np.flatnonzero(test.authors_N == author) for author in range(scores_NA.shape[1])}
    result: dict[str, dict[str, float]] = {"attribution": {}, "shuffled": {}, "p_value": {}}
    for size in GROUP_SIZES:
        drawn = [rows[attribution.draw_groups(len(rows), size, rng)] for rows in own.values() if len(rows) >= size]
        if len(drawn) < 2:
            break
        groups = np.concatenate(drawn)
        starts = np.arange(0, groups.size + 1, size)
        members = scipy.sparse.csr_array((np.ones(groups.size), groups.ravel(), starts), (len(groups), len(scores_NA)))
        observed, *null = (
            float(((members @ scores_NA[order]).argmax(axis=1) == test.authors_N[groups[:, 0]]).mean())
            for order in [np.arange(len(scores_NA)), *shuffles]
        )
        result["attribution"][str(size)] = observed
        result["shuffled"][str(size)] = float(np.mean(null))
        result["p_value"][str(size)] = (1 + sum(value >= observed for value in null)) / (1 + PERMUTATIONS)
    return result
