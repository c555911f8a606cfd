"""A corpus's labels as arrays, and what each annotator's peers said.

Shapes: V votes, I items, K labels, A annotators.
"""

import dataclasses
import functools
from typing import Self

import numpy as np

from capo_jax.data.corpus import Corpus, Item, annotators_of
from capo_jax.data.tasks import Task


@dataclasses.dataclass(frozen=True)
class Votes:
    """Each annotator's first label on each item, over all splits."""

    task: Task
    items: list[Item]
    annotators: tuple[str, ...]
    item_V: np.ndarray
    annotator_V: np.ndarray
    label_V: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        items = [item for own in corpus.splits.values() for item in own]
        annotators = annotators_of(items)
        person, label = ({name: i for i, name in enumerate(names)} for names in (annotators, corpus.task.labels))
        votes = [
            (index, person[name], label[given])
            for index, item in enumerate(items)
            for name, given in {a.annotator: a.label for a in reversed(item.annotations)}.items()
        ]
        return cls(corpus.task, items, annotators, *np.array(votes).T)

    @property
    def labels(self) -> int:
        return len(self.task.labels)

    @property
    def is_scale(self) -> bool:
        """Whether a mean of labels means something."""
        return self.task.ordinal or self.labels == 2

    @functools.cached_property
    def by_annotator(self) -> list[np.ndarray]:
        """The indices of each one's votes."""
        return np.split(np.argsort(self.annotator_V, kind="stable"), np.bincount(self.annotator_V).cumsum()[:-1])

    def counts(self, kept_V: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[I, K]"""
        cells = self.item_V[kept_V] * self.labels + self.label_V[kept_V]
        return np.bincount(cells, minlength=len(self.items) * self.labels).reshape(-1, self.labels)

    @functools.cached_property
    def others_VK(self) -> np.ndarray:
        """How many other annotators gave each label to the vote's item."""
        others_VK = self.counts().astype(np.int32)[self.item_V]
        others_VK[np.arange(len(others_VK)), self.label_V] -= 1
        return others_VK

    def kappas(self) -> np.ndarray:
        """[A] Cohen's kappa of each annotator against all others, pooled over the pairs on shared items."""
        kappas_A = np.full(len(self.annotators), np.nan)
        for index, own in enumerate(self.by_annotator):
            table_KK = np.zeros((self.labels, self.labels))
            np.add.at(table_KK, self.label_V[own], self.others_VK[own])
            if total := table_KK.sum():
                chance = table_KK.sum(axis=0) @ table_KK.sum(axis=1) / total**2
                kappas_A[index] = (np.trace(table_KK) / total - chance) / (1 - chance) if chance < 1 else np.nan
        return kappas_A
