"""Methods without training: two that need no model, and the preambles that prompt one."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from capo_jax import seeds
from capo_jax.data import crowds
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.tasks import Task
from capo_jax.data.words import words
from capo_jax.evaluation.metrics import labels, style
from capo_jax.evaluation.predictions import Output, Prediction


class Histories:
    """All training annotations, and what is worked out once for everyone. `[name]` gives one annotator's."""

    def __init__(self, task: Task, train: Sequence[Item]) -> None:
        self.task, self.train = task, train
        self.items = crowds.by_annotator(self.train)

    def __getitem__(self, annotator: str) -> "History":
        return History(self, annotator)

    @functools.cached_property
    def mean_soft_label(self) -> list[float]:
        return labels.mean_soft_label(self.task, self.train).tolist()

    @functools.cached_property
    def phrases(self) -> dict[str, list[str]]:
        """By annotator, those that tell them from the rest of their lineup."""
        found: dict[str, list[str]] = {}
        for names in crowds.dealt(sorted(self.items), crowds.LINEUP, "lineup"):
            own = [(a.explanation, name) for name in names for a in self[name].annotations]
            if any(words(text) for text, _ in own):
                found |= style.telling_phrases([text for text, _ in own], [name for _, name in own], 5)
        return found


class History:
    """One annotator's training annotations."""

    def __init__(self, everyone: Histories, annotator: str) -> None:
        self.everyone, self.task, self.annotator = everyone, everyone.task, annotator
        self.items = everyone.items[annotator]
        self.annotations = [annotation for item in self.items for annotation in item.by(annotator)]
        self.explains = any(annotation.explanation for annotation in self.annotations)
        self.label_counts = collections.Counter(annotation.label for annotation in self.annotations)

    def nearest(self, inputs: Mapping[str, str], count: int) -> list[Item]:
        """By the cosine of TF-IDF character n-grams of the inputs, nearest first."""
        vectorizer, vectors = self._index
        similarity = (vectors @ vectorizer.transform([" ".join(inputs.values())]).T).toarray()[:, 0]
        return [self.items[index] for index in np.argsort(-similarity, kind="stable")[:count]]

    def first(self, item: Item) -> Annotation:
        return item.by(self.annotator)[0]

    @functools.cached_property
    def _index(self) -> tuple:
        from sklearn.feature_extraction.text import TfidfVectorizer

        vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
        return vectorizer, vectorizer.fit_transform([" ".join(item.inputs.values()) for item in self.items])


def majority(history: History, item: Item) -> Prediction:
    """The annotator's commonest label, with no explanation. Its soft label is the training mean."""
    label = max(history.task.labels, key=history.label_counts.__getitem__)
    output = Output(history.task.label_line(label), label, "")
    return Prediction(item.id, output, [], history.everyone.mean_soft_label, [])


def retrieval(history: History, item: Item) -> Prediction:
    """The annotator's response to the nearest training item."""
    task, found = history.task, history.first(history.nearest(item.inputs, 1)[0])
    output = Output.parse(task, task.response(found.label, found.explanation))
    return Prediction(item.id, output, [output], [float(label == found.label) for label in task.labels], [])


def zero_shot(history: History, items: Sequence[Item]) -> list[str]:
    """The preamble of each item: here only the format, which trained models learn from the data."""
    choices = ", ".join(history.task.labels)
    if not history.explains:
        return [f'Answer with "Label:" and one of {choices}.'] * len(items)
    lines = [f'"Label:" and one of {choices}', '"Explanation:" and your reason']
    return [f"Answer in two lines: {'; then '.join(lines[::-1] if history.task.explains_first else lines)}."] * len(
        items
    )


def few_shot(
    history: History, items: Sequence[Item], examples: int, selection: str, seed: int, cut: Callable = lambda item: item
) -> list[str]:
    """`cut` shortens an example to the limits of a prompt and a response."""

    def preamble(item: Item) -> str:
        if selection == "nearest":
            shown = history.nearest(item.inputs, examples)[::-1]  # The nearest stands next to the item.
        else:
            order = seeds.generator(seed, "few_shot", history.annotator, item.id).permutation(len(history.items))
            shown = [history.items[index] for index in order[:examples]]
        task, shown = history.task, list(map(cut, shown))
        return "\n\n".join(f"{task.show(each.inputs)}\n{task.response(*history.first(each)[1:3])}" for each in shown)

    return [preamble(item) for item in items]


def profile(history: History, items: Sequence[Item]) -> list[str]:
    """A description of the annotator, made by a fixed rule from their training annotations."""
    total = len(history.annotations)
    shares = ", ".join(f"{label} {count / total:.0%}" for label, count in history.label_counts.most_common())
    if not history.explains:
        return [f"Answer as an annotator whose labels are {shares}. {each}" for each in zero_shot(history, items)]
    length = np.mean([len(words(annotation.explanation)) for annotation in history.annotations])
    quoted = ", ".join(f'"{phrase}"' for phrase in history.everyone.phrases.get(history.annotator, ()))
    description = (
        f"Answer as an annotator whose labels are {shares}, and whose explanations have about {length:.0f} words."
    )
    habits = f" They often write {quoted}." if quoted else ""
    return [f"{description}{habits} {instruction}" for instruction in zero_shot(history, items)]
