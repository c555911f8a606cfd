"""The scores of one item's predicted labels, whatever made them. The last axis of an array is the labels'."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from capo_jax.data.corpus import Item
from capo_jax.data.tasks import Task
from capo_jax.evaluation.metrics import labels

_SMALLEST = 1e-12  # LeWiDi clips probabilities to this.


class LabelPrediction(NamedTuple):
    """What one annotator is expected to give: labels with the likeliest first, and the probability of each label."""

    labels: Sequence[str]
    probabilities: Sequence[float]


def cross_entropy(predicted: np.ndarray, gold: np.ndarray) -> np.ndarray:
    return -(gold * np.log(np.maximum(predicted, _SMALLEST))).sum(axis=-1)


def manhattan(predicted: np.ndarray, gold: np.ndarray) -> np.ndarray:
    return np.abs(predicted - gold).sum(axis=-1)


def brier(predicted: np.ndarray, gold: np.ndarray) -> np.ndarray:
    return np.square(predicted - gold).sum(axis=-1)


def soft_bce(predicted: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """Of shares, which need not add up to 1."""
    return (cross_entropy(predicted, gold) + cross_entropy(1 - predicted, 1 - gold)) / gold.shape[-1]


# Between two distributions.
DISTANCES = {"cross_entropy": cross_entropy, "manhattan": manhattan, "brier": brier}


class ItemLabels:
    """One item, over the annotators in `predictions`. Its predicted soft label is the mean of their probabilities."""

    def __init__(self, task: Task, item: Item, predictions: Mapping[str, LabelPrediction]) -> None:
        self.task, self.item, self.predictions = task, item, predictions
        self.gold = labels.soft_label(task, item, predictions)
        shares = np.mean([own.probabilities for own in predictions.values()], axis=0)
        self.shares = shares if task.multilabel else _distribution(shares)
        self._votes = labels.soft_label(task, item)
        given = labels.labels_of(item)
        self._pairs = [(own, given[name]) for name, own in predictions.items()]

    def distance(self, name: str) -> np.ndarray:
        return DISTANCES[name](_distribution(self.shares), _distribution(self.gold))

    def errors(self) -> list[float]:
        return [
            len(set(own.labels) ^ set(gold)) / len(self.task.labels)
            if len(own.labels) > 1
            else labels.perspectivist_error(self.task, next(iter(own.labels), None), gold)
            for own, gold in self._pairs
        ]

    def by_side(self, side: str, figure: str) -> list[float]:
        """An annotator is in the minority if none of their labels has the most votes of all who labelled the item."""
        found = []
        for own, gold in self._pairs:
            given = np.array([label in gold for label in self.task.labels])
            if (self._votes[given].max() == self._votes.max()) == (side == "majority"):
                probability = _distribution(np.array(own.probabilities))[given].sum()
                found.append(any(label in gold for label in own.labels[:1]) if figure == "accuracy" else probability)
        return found or [np.nan]


def floors(task: Task, item: Item, annotators: Iterable[str]) -> dict[str, float]:
    """What the true soft label itself scores, where that is above 0."""
    gold = labels.soft_label(task, item, list(annotators))
    entropy = cross_entropy(_distribution(gold), _distribution(gold))
    return {"cross_entropy": abs(float(entropy)), "soft_bce": abs(float(soft_bce(gold, gold)))}


def recalls(predicted: Sequence[ItemLabels]) -> dict[str, float]:
    """For each label that was given, the share of those annotations in which it was predicted."""
    hits: dict[str, list[bool]] = {label: [] for own in predicted[:1] for label in own.task.labels}
    for own in predicted:
        for annotation in (a for a in own.item.annotations if a.annotator in own.predictions):
            hits[annotation.label].append(annotation.label in own.predictions[annotation.annotator].labels)
    return {label: sum(own) / len(own) for label, own in hits.items() if own}


def _distribution(shares: np.ndarray) -> np.ndarray:
    return shares / max(shares.sum(), _SMALLEST)


def chosen_labels(task: Task, probabilities_C: np.ndarray, thresholds_C: np.ndarray | float) -> list[str]:
    """The label that is furthest above its threshold, then any others above theirs if the task allows several."""
    margins_C = probabilities_C - thresholds_C
    first, *rest = np.argsort(-margins_C, kind="stable")
    several = task.multilabel and not task.ordinal
    return [task.labels[index] for index in (first, *(i for i in rest if several and margins_C[i] >= 0))]
