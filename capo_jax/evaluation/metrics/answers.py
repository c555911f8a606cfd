"""What metrics are functions of: one answer, one annotator's answers, or everyone's."""

import collections
import functools
import itertools
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from capo_jax import seeds
from capo_jax.data import crowds
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.data.corpus import Item
from capo_jax.data.tasks import Task
from capo_jax.data.words import spaced, words
from capo_jax.evaluation.metrics import attribution, labels, style
from capo_jax.evaluation.metrics.attribution import Attributor, Embed
from capo_jax.evaluation.predictions import Likelihood, Prediction

# The library's own tokenizer drops every letter outside ASCII.
_ROUGE = RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=types.SimpleNamespace(tokenize=words))


class Case(NamedTuple):
    """One annotator on one item. With no prediction, the human's own text is scored."""

    annotator: str
    item: Item
    prediction: Prediction | None = None


class Lineup:
    """Authors whom the classifiers tell from one another: everyone, or in a crowd a share of them."""

    def __init__(self, authors: list[str], vectors: Any, embed: Embed | None) -> None:
        self.authors, self._vectors, self._embed = authors, vectors, embed
        self.written: list[tuple[str, str]] = []  # Their training texts, each with its author.

    @functools.cached_property
    def attributors(self) -> dict[str, Attributor]:
        texts, authors = map(list, zip(*self.written, strict=True))
        return {
            "characters": Attributor(self._vectors, texts, authors),
            "plain": Attributor.of_characters(texts, authors, attribution.plain),
            **({"embedding": Attributor(self._embed, texts, authors)} if self._embed else {}),
        }


class Fitted:
    """What the metrics learn from the human training text."""

    def __init__(self, task: Task, train: Sequence[Item], embed: Embed | None = None) -> None:
        self.task, self.embed = task, embed
        written = [(a, item) for item in train for a in item.annotations if a.explanation]
        texts, authors = [" ".join(a.explanation.split()) for a, _ in written], [a.annotator for a, _ in written]
        self.seen = set(texts)
        self.style = style.quintiles(np.array([style.features(a.explanation, item.inputs) for a, item in written]))
        self.style_features = style.features_of(texts)
        self.vectors: Any = attribution.character_features(texts) if texts else None
        self.lineups: dict[str, Lineup] = {}  # By author.
        for names in crowds.dealt(sorted(set(authors)), crowds.LINEUP, "lineup") if len(set(authors)) > 1 else ():
            self.lineups |= dict.fromkeys(names, Lineup(names, self.vectors, embed))
        for text, author in zip(texts, authors, strict=True) if self.lineups else ():
            self.lineups[author].written.append((text, author))


class ItemAnswer:
    """`texts` are the sampled explanations. There are none where the human gave none to imitate.

    Attributes:
        others: The answers of the item's other annotators, by the same method.
        vectors: Of `texts` and then `references`, where there are two samples or more.
    """

    def __init__(self, case: Case, fitted: Fitted) -> None:
        (self.annotator, self.item, self.prediction), self.fitted = case, fitted
        self.embed: Any = fitted.embed
        self.lineup: Any = fitted.lineups.get(self.annotator)
        self.gold = labels.labels_by(self.item, self.annotator)
        self.references = [" ".join(a.explanation.split()) for a in self.item.by(self.annotator) if a.explanation]
        self.outputs = [self.prediction.greedy, *self.prediction.samples] if self.prediction else []
        self.label = self.outputs[0].label if self.outputs else self.gold[0]
        self.texts = [o.explanation for o in self.outputs[1:]] if self.outputs and self.references else self.references
        self.parsed = [text for text in self.texts if text]
        self.likelihoods = self.prediction.likelihoods if self.prediction else []
        self.likelihood = self.likelihood_of(self.annotator)
        self.others: list[ItemAnswer] = []
        self.vectors: Any = None

    def likelihood_of(self, author: str) -> dict[str, float]:
        """Of `author`'s responses to this item. Empty without a model."""
        own = [each for a, each in zip(self.item.annotations, self.likelihoods, strict=False) if a.annotator == author]
        if not own:
            return {}
        logprob, label_logprob, tokens, label_tokens, size = np.sum(own, axis=0).tolist()
        return {
            "nll": -logprob / tokens,
            "nll_label": -label_logprob / label_tokens,
            "nll_explanation": (label_logprob - logprob) / (tokens - label_tokens),
            "bits_per_byte": -logprob / math.log(2) / size,
            "tokens": tokens,
            "label_tokens": label_tokens,
            "explanation_tokens": tokens - label_tokens,
            "bytes": size,
            "responses": len(own),
        }

    @functools.cached_property
    def pairs(self) -> list[tuple[Likelihood, Likelihood]]:
        """(own, another's) for all of the annotator's pairs, whatever contrast policy was trained on."""
        return [
            (self.likelihoods[index], self.likelihoods[contrast])
            for index, target in enumerate(self.item.annotations)
            if target.annotator == self.annotator and self.likelihoods
            for contrast in ContrastPolicy(self.fitted.task).candidates(self.item, target)
        ]

    def identified(self) -> list[bool]:
        """For each of the annotator's real responses, whether their own model finds it likelier than any other does."""
        own = (index for index, a in enumerate(self.item.annotations) if a.annotator == self.annotator)
        return [all(self.likelihoods[i].logprob > o.likelihoods[i].logprob for o in self.others) for i in own]

    def energy_score(self) -> float:
        if self.vectors is None:
            return math.nan
        return attribution.energy_score((self.vectors @ self.vectors.T).toarray(), len(self.texts))

    def attribution(self, features: str = "characters", human: bool = False) -> float:
        probabilities = self.lineup.attributors[features].probabilities(self.references if human else self.texts)
        return probabilities[:, self.lineup.authors.index(self.annotator)].mean()

    @functools.cached_property
    def taken_for(self) -> dict[str, float]:
        """For each author, the share of the texts for which the classifier names them."""
        probabilities, authors = self.lineup.attributors["characters"].probabilities(self.texts), self.lineup.authors
        named = probabilities.argmax(axis=1)[probabilities.any(axis=1)]
        return dict(zip(authors, np.bincount(named, minlength=len(authors)) / len(self.texts), strict=True))

    def swap_gap(self) -> float:
        """The total variation between its label distributions for the item and for the item's twin."""
        if not (self.prediction and self.prediction.twin_probabilities):
            return math.nan
        return np.abs(np.subtract(self.prediction.label_probabilities, self.prediction.twin_probabilities)).sum() / 2

    @functools.cached_property
    def rouge(self) -> dict[str, float]:
        """The mean over texts of the F1 against the closest reference."""
        scores = [_ROUGE.score_multi(self.references, text) for text in self.texts]
        return {kind: float(np.mean([score[kind].fmeasure for score in scores])) for kind in scores[0]}

    def similarity(self) -> float:
        return (self.embed(self.parsed) @ self.embed(self.references).T).max(axis=1).sum() / len(self.texts)


class Answers:
    """One annotator's, on a whole split."""

    def __init__(self, cases: Sequence[Case], fitted: Fitted) -> None:
        self.fitted, self.annotator, self.prediction = fitted, cases[0].annotator, cases[0].prediction
        self.lineup: Any = fitted.lineups.get(self.annotator)
        self.answers = [ItemAnswer(case, fitted) for case in cases]
        self.labels = [answer.label for answer in self.answers]
        self.explained = [answer for answer in self.answers if answer.texts]
        self.parsed = [text for answer in self.answers for text in answer.parsed]
        for attributor in self.lineup.attributors.values() if self.lineup else ():  # In one batch, which it remembers.
            attributor.probabilities([text for answer in self.explained for text in answer.texts + answer.references])
        if fitted.vectors and (sampled := [a for a in self.explained if a.prediction and len(a.texts) > 1]):
            vectors = fitted.vectors([text for answer in sampled for text in answer.texts + answer.references])
            ends = itertools.accumulate(len(answer.texts + answer.references) for answer in sampled)
            for answer, end in zip(sampled, ends, strict=True):
                answer.vectors = vectors[end - len(answer.texts + answer.references) : end]

    def top_label_share(self) -> float:
        counts = collections.Counter(label for label in self.labels if label is not None)
        return max(counts.values(), default=0) / len(self.labels)

    def group_accuracy(self, size: int) -> float:
        if size > len(self.explained):
            return math.nan
        per_item = [self.lineup.attributors["characters"].probabilities(answer.texts) for answer in self.explained]
        author, rng = self.lineup.authors.index(self.annotator), seeds.generator("groups", self.annotator, size)
        return attribution.group_accuracy(per_item, author, size, rng)

    def bleu(self) -> float:
        references = itertools.zip_longest(*(map(spaced, a.references) for a in self.explained for _ in a.texts))
        texts = [spaced(text) for answer in self.explained for text in answer.texts]
        return sacrebleu.BLEU(force=True).corpus_score(texts, list(references)).score

    @functools.cached_property
    def style_divergences(self) -> dict[str, float]:
        generated = [style.features(text, a.item.inputs) for a in self.explained for text in a.parsed]
        human = [style.features(text, a.item.inputs) for a in self.explained for text in a.references]
        found = style.divergences(np.array(generated), np.array(human), self.fitted.style)
        return {name: found[style.FEATURES.index(name)] for name in self.fitted.style_features}


class Panel:
    """The answers of all annotators: do their models agree with one another as they do?"""

    def __init__(self, by_annotator: Mapping[str, Answers], fitted: Fitted) -> None:
        self.by_annotator, self.several = by_annotator, 1 < len(by_annotator) <= crowds.LINEUP
        self.embed: Any = fitted.embed
        self.parsed = all(own.parsed for own in by_annotator.values())

    def kappas(self, true: bool) -> np.ndarray:
        votes = {
            name: {answer.item.id: answer.gold[0] if true else answer.label for answer in own.answers}
            for name, own in self.by_annotator.items()
        }
        return labels.kappa_matrix(votes)

    def cosines(self) -> np.ndarray:
        centres = np.array([self.embed(own.parsed).mean(axis=0) for own in self.by_annotator.values()])
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
        return centres @ centres.T
