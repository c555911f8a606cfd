"""Metrics of labels: accuracy, the LeWiDi 2025 scores, and agreement between annotators."""

import collections
import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import scipy
from etils import epy

from capo_jax.data.corpus import Item
from capo_jax.data.tasks import Task

with epy.lazy_imports():
    from sklearn import metrics

_UNPARSED = "\0"

Votes = Mapping[str, Mapping[str, str | None]]  # annotator -> item -> label


def labels_by(item: Item, annotator: str) -> list[str]:
    return [annotation.label for annotation in item.by(annotator)]


def labels_of(item: Item) -> dict[str, list[str]]:
    """By annotator."""
    given = collections.defaultdict(list)
    for annotation in item.annotations:
        given[annotation.annotator].append(annotation.label)
    return given


def resolve_gold(predicted: str | None, gold: Sequence[str]) -> str:
    """Of an annotator's labels, the one that was predicted, or else the first. Either counts as right."""
    return predicted if predicted is not None and predicted in gold else gold[0]


def macro_f1(predicted: Sequence[str | None], gold: Sequence[Sequence[str]]) -> float:
    truth = [resolve_gold(*pair) for pair in zip(predicted, gold, strict=True)]
    present = sorted({*truth, *filter(None, predicted)})
    return float(metrics.f1_score(truth, [label or _UNPARSED for label in predicted], labels=present, average="macro"))


def soft_label(task: Task, item: Item, annotators: Collection[str] | None = None) -> np.ndarray:
    """For each label, the share of the item's annotators who gave it."""
    given = labels_of(item)
    return np.array([[label in given[name] for label in task.labels] for name in annotators or given]).mean(axis=0)


def mean_soft_label(task: Task, items: Sequence[Item]) -> np.ndarray:
    return np.mean([soft_label(task, item) for item in items], axis=0)


def perspectivist_error(task: Task, predicted: str | None, gold: Sequence[str]) -> float:
    """LeWiDi's error for one annotator: steps off over the number of labels, or the share of wrong bits.

    An unparsable output is the furthest label of a scale, and no label otherwise.
    """
    if task.ordinal:
        guesses = [predicted] if predicted is not None else task.labels
        return max(min(task.distance(guess, label) for label in gold) for guess in guesses) / len(task.labels)
    return float(np.mean([(label == predicted) != (label in gold) for label in task.labels]))


def soft_distance(task: Task, predicted: np.ndarray, gold: np.ndarray) -> float:
    """LeWiDi's distance of soft labels: Wasserstein-1 on a scale, and Manhattan otherwise."""
    if task.ordinal:
        steps = np.arange(len(task.labels))
        return float(scipy.stats.wasserstein_distance(steps, steps, predicted, gold))
    gaps = np.abs(predicted - gold)
    return float(2 * gaps.mean() if task.multilabel else gaps.sum())  # Multi-label: a yes/no pair a label.


def first_votes(items: Sequence[Item], annotators: Sequence[str]) -> Votes:
    votes: dict[str, dict[str, str]] = {name: {} for name in annotators}
    for item in items:
        for annotation in (own for own in item.annotations if own.annotator in votes):
            votes[annotation.annotator].setdefault(item.id, annotation.label)
    return votes


def kappa_matrix(votes: Votes) -> np.ndarray:
    """Cohen's kappa of each pair on the items that they share, or NaN if they share none.

    Two who give one and the same label throughout agree no more than chance, so they get 0.
    """
    matrix = np.eye(len(votes))
    for (i, first), (j, second) in itertools.combinations(enumerate(votes.values()), 2):
        shared = [(first[item] or _UNPARSED, second[item] or _UNPARSED) for item in first if item in second]
        with warnings.catch_warnings(action="ignore"):
            kappa = np.nan_to_num(metrics.cohen_kappa_score(*zip(*shared, strict=True))) if shared else np.nan
        matrix[i, j] = matrix[j, i] = kappa
    return matrix


def krippendorff_alpha(task: Task, votes: Votes) -> float:
    """With the ordinal metric on a scale, and the nominal one otherwise."""
    counts: dict[str, np.ndarray] = {}
    for given in votes.values():
        for item, label in given.items():
            counts.setdefault(item, np.zeros(len(task.labels)))[task.labels.index(str(label))] += 1
    units = [unit for unit in counts.values() if unit.sum() > 1]
    if not units:
        return float("nan")
    coincidences = np.sum([(np.outer(unit, unit) - np.diag(unit)) / (unit.sum() - 1) for unit in units], axis=0)
    totals = coincidences.sum(axis=0)
    ranks = totals.cumsum() - totals / 2
    distances = np.subtract.outer(ranks, ranks) ** 2 if task.ordinal else 1 - np.eye(len(totals))
    expected = (np.outer(totals, totals) * distances).sum() / (totals.sum() - 1)
    return float(1 - (coincidences * distances).sum() / expected) if expected else float("nan")


def relative_gap(truth: np.ndarray, other: np.ndarray) -> float:
    """|other - truth| / |truth| in the Frobenius norm, over the entries that both have."""
    known = ~np.isnan(truth + other)
    return float(np.linalg.norm((other - truth)[known]) / np.linalg.norm(truth[known]))
