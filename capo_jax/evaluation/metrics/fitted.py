"""What the metrics learn from human text, before they see any model's."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from capo_jax import seeds
from capo_jax.data import crowds
from capo_jax.data.corpus import Item, annotators_of
from capo_jax.data.tasks import Task
from capo_jax.evaluation import held_out
from capo_jax.evaluation.metrics import attribution, style
from capo_jax.evaluation.metrics.attribution import Attributor, Embed, Featurize, NGrams

FOLDS = 5


class Written(NamedTuple):
    """A held-out explanation. Its `fold` is None unless its item is of the scored split."""

    text: str
    author: str
    fold: int | None


class Lineup:
    """Authors whom the classifiers tell from one another: everyone, or in a crowd a share of them."""

    def __init__(self, written: Sequence[Written], embed: Embed | None) -> None:
        self.written, self.embed = written, embed
        self.authors = sorted({each.author for each in written})

    @functools.cached_property
    def ngrams(self) -> dict[str, NGrams]:
        texts = [each.text for each in self.written]
        # Of a text that is all punctuation a space is left, since no classifier can be fitted without a feature.
        return {"characters": NGrams(texts), "plain": NGrams(texts, lambda text: attribution.plain(text) or " ")}

    @functools.cached_property
    def judges(self) -> list["Judge"]:
        """For each fold, the one that has not seen it."""
        return [Judge(self, [each for each in self.written if each.fold != fold]) for fold in range(FOLDS)]


class Judge:
    """The classifiers of a lineup, fitted on some of its texts. It `knows` their authors, if they are several."""

    def __init__(self, lineup: Lineup, written: Sequence[Written]) -> None:
        self.lineup = lineup
        self._texts, self._authors = [each.text for each in written], [each.author for each in written]
        self.knows = set(self._authors) if len(set(self._authors)) > 1 else set()

    @functools.cached_property
    def attributors(self) -> dict[str, Attributor]:
        """Balanced, since leaving a fold out would otherwise lower the prior of just those who wrote it."""
        features = {name: ngrams.tfidf(self._texts) for name, ngrams in self.lineup.ngrams.items()}
        if self.lineup.embed:
            features["embedding"] = self.lineup.embed
        return {name: Attributor(each, self._texts, self._authors, balanced=True) for name, each in features.items()}

    def probabilities(self, texts: Sequence[str], features: str = "characters") -> np.ndarray:
        """[texts, the lineup's authors]. An author whom it does not know gets 0."""
        found = np.zeros((len(texts), len(self.lineup.authors)))
        found[:, self._columns] = self.attributors[features].probabilities(texts)
        return found

    @functools.cached_property
    def _columns(self) -> list[int]:
        return [column for column, author in enumerate(self.lineup.authors) if author in self.knows]


class Fitted:
    """For scoring one split, "dev" or "test", of the whole `splits`. One serves all methods and all models.

    The judges of attribution are cross-fitted on held-out text. The rest is taken from train, and only describes
    texts: it knows no authors, and a model's texts are compared with the person's held-out ones.

    Attributes:
        seen: The training explanations.
        lineups: By author.
    """

    def __init__(self, task: Task, splits: held_out.Splits, split: str, embed: Embed | None = None) -> None:
        self.task, self.embed, self._train = task, embed, splits["train"]
        texts = held_out.explanations(self._train)
        self.seen, self.style_features = set(texts), style.features_of(texts)

        keys = sorted(set(map(held_out.inputs_key, splits[split])), key=lambda key: seeds.derive("judge", key))
        self._folds = {key: place % FOLDS for place, key in enumerate(keys)}
        items, by_author = held_out.untrained_on(splits, split), collections.defaultdict(list)
        for item in items:
            fold = self._folds.get(held_out.inputs_key(item))
            for a in item.annotations:
                by_author[a.annotator].append(Written(held_out.as_scored(a.explanation), a.annotator, fold))
        self.lineups: dict[str, Lineup] = {}
        for names in crowds.dealt(annotators_of(items), crowds.LINEUP, "lineup"):
            lineup = Lineup([each for name in names for each in by_author[name]], embed)
            self.lineups |= dict.fromkeys(names, lineup)

    def judge(self, annotator: str, item: Item) -> Judge | None:
        """For an item of the split. None if the judge of its fold has no text by the annotator, or by anyone else."""
        if annotator not in self.lineups:
            return None
        judge = self.lineups[annotator].judges[self._folds[held_out.inputs_key(item)]]
        return judge if annotator in judge.knows else None

    @functools.cached_property
    def vectors(self) -> Featurize:
        """The space of the energy score, which is proper in any space that does not depend on the scored item."""
        return attribution.character_features(held_out.explanations(self._train))

    @functools.cached_property
    def style(self) -> list[np.ndarray]:
        explained = ((a.explanation, item.inputs) for item in self._train for a in item.annotations if a.explanation)
        return style.quintiles(np.array([style.features(text, inputs) for text, inputs in explained]))
