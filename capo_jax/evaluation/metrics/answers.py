"""What metrics are functions of: one answer, one annotator's answers, or everyone's."""

import collections
import functools
import itertools
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy
from etils import epy

from capo_jax import seeds
from capo_jax.data import crowds
from capo_jax.data.contrasts import ContrastPolicy
from capo_jax.data.corpus import Item
from capo_jax.data.words import spaced, words
from capo_jax.evaluation.metrics import attribution, labels, style
from capo_jax.evaluation.metrics.fitted import Fitted
from capo_jax.evaluation.predictions import Likelihood, Prediction

with epy.lazy_imports():
    import sacrebleu
    from rouge_score import rouge_scorer


class Case(NamedTuple):
    """One annotator on one item. With no prediction, the human's own text is scored.

    Attributes:
        pooled: The pooled model's prediction for the same annotator and item.
    """

    annotator: str
    item: Item
    prediction: Prediction | None = None
    pooled: Prediction | None = None


class ItemAnswer:
    """`texts` are the sampled explanations. There are none where the human gave none to imitate.

    Attributes:
        judge: Of attribution. It has not seen this item, and is None if it would not know the annotator.
        others: The answers of the item's other annotators, by the same method.
        vectors: Of `texts` and then `references`, where there are two samples or more.
    """

    def __init__(self, case: Case, fitted: Fitted) -> None:
        (self.annotator, self.item, self.prediction, self.pooled), self.fitted = case, fitted
        self.embed: Any = fitted.embed
        self.judge: Any = fitted.judge(self.annotator, self.item)
        self.gold = labels.labels_by(self.item, self.annotator)
        self.references = [" ".join(a.explanation.split()) for a in self.item.by(self.annotator) if a.explanation]
        self.outputs = self.prediction.outputs if self.prediction else []
        self.is_labelled = not self.prediction or bool(self.prediction.greedy or self.prediction.label_probabilities)
        self.label = self.prediction.label(fitted.task) if self.prediction else self.gold[0]
        self.texts = self.references
        if self.prediction and self.references:
            self.texts = [sample.explanation for sample in self.prediction.samples]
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
        own_R = self._logprobs(self.likelihoods)
        return np.all([own_R > self._logprobs(other.likelihoods) for other in self.others], axis=0).tolist()

    def author_log_loss(self) -> np.ndarray:
        """For each of those responses, minus the log of its own model's share of all the models' likelihoods."""
        logprobs_MR = np.array([self._logprobs(answer.likelihoods) for answer in (self, *self.others)])
        return scipy.special.logsumexp(logprobs_MR, axis=0) - logprobs_MR[0]

    def personal_bits(self) -> np.ndarray | float:
        """For each of those responses, the bits that their model saves against the pooled one."""
        if not (self.pooled and self.pooled.likelihoods):
            return math.nan
        return (self._logprobs(self.likelihoods) - self._logprobs(self.pooled.likelihoods)) / math.log(2)

    def _logprobs(self, likelihoods: Sequence[Likelihood]) -> np.ndarray:
        """Of the annotator's own responses, among those of the whole item."""
        both = zip(self.item.annotations, likelihoods, strict=True)
        return np.array([each.logprob for annotation, each in both if annotation.annotator == self.annotator])

    def energy_score(self) -> float:
        if self.vectors is None:
            return math.nan
        return attribution.energy_score((self.vectors @ self.vectors.T).toarray(), len(self.texts))

    def attribution(self, features: str = "characters", human: bool = False) -> float:
        probabilities = self.judge.probabilities(self.references if human else self.texts, features)
        return probabilities[:, self.judge.lineup.authors.index(self.annotator)].mean()

    @functools.cached_property
    def taken_for(self) -> dict[str, float]:
        """For each author, the share of the texts for which the classifier names them."""
        probabilities, authors = self.judge.probabilities(self.texts), self.judge.lineup.authors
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
        # The library's own tokenizer drops every letter outside ASCII.
        scorer = rouge_scorer.RougeScorer(
            ["rouge1", "rouge2", "rougeL"], tokenizer=types.SimpleNamespace(tokenize=words)
        )
        scores = [scorer.score_multi(self.references, text) for text in self.texts]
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
        self.is_labelled = self.answers[0].is_labelled
        self.explained = [answer for answer in self.answers if answer.texts]
        self.judged = [answer for answer in self.explained if answer.judge]
        self.parsed = [text for answer in self.answers for text in answer.parsed]
        self.has_style = bool(self.parsed and fitted.seen)
        if fitted.seen and (sampled := [a for a in self.explained if a.prediction and len(a.texts) > 1]):
            vectors = fitted.vectors([text for answer in sampled for text in answer.texts + answer.references])
            ends = itertools.accumulate(len(answer.texts + answer.references) for answer in sampled)
            for answer, end in zip(sampled, ends, strict=True):
                answer.vectors = vectors[end - len(answer.texts + answer.references) : end]

    def top_label_share(self) -> float:
        counts = collections.Counter(label for label in self.labels if label is not None)
        return max(counts.values(), default=0) / len(self.labels)

    def group_accuracy(self, size: int) -> float:
        if size > len(self.judged):
            return math.nan
        per_item = [answer.judge.probabilities(answer.texts) for answer in self.judged]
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
        self.is_labelled = all(own.is_labelled for own in by_annotator.values())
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
