"""Spam as fixed response: answers that do not depend on the item. docs/guides/audit.md gives the model.

Items are sorted into a few classes by what the other annotators said. A fixed responder has one
distribution of labels for all classes. Anyone else has one for each class, and a dissenter's may be the
opposite of everyone's. Both models are Dirichlet-multinomial, so their evidence is exact, and it stays
weak where counts are small or one label is the natural answer.

Shapes: V votes, C classes, K labels.
"""

from typing import NamedTuple

import numpy as np
import scipy.stats
from scipy.special import expit, gammaln, logit, logsumexp
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from capo_jax.data.words import tokens
from capo_jax.evaluation.annotators.votes import Votes

PRIOR = 0.1  # That an annotator is a fixed responder.
THRESHOLD = 0.9
MIN_ITEMS = 20  # Shared with others. Fewer get a score, and never a flag.
DEPENDENCE_LEVEL = 0.01

_FIXED_MIXES = (0.02, 0.5, 50)  # Priors of a fixed responder: one label, mostly one, and all labels alike.
_RESPONSIVE_SHARES = (0.85, 0.13, 0.02)  # Of anyone else: like the others, their opposite, or in any way at all.
_STRENGTHS = (4, 16, 64)  # How closely, in pseudo-counts.
_FOLDS = 5
_MAX_TEXTS = 2000


class Verdict(NamedTuple):
    score: float  # The probability of fixed response. NaN for one who shares no item.
    is_fixed: bool


def judge(votes: Votes) -> list[Verdict]:
    """For each annotator. A high score is overruled by a sign that their labels follow the others', or the text."""
    class_V, has_peers_V = _classes(votes), votes.others_VK.sum(axis=1) > 0

    def table(indices: np.ndarray) -> np.ndarray:
        counts_CK = np.zeros((class_V.max() + 1, votes.labels))
        np.add.at(counts_CK, (class_V[indices], votes.label_V[indices]), has_peers_V[indices])
        return counts_CK

    everyone_CK, verdicts = table(np.arange(len(class_V))), []
    for own in votes.by_annotator:
        own_CK = table(own)
        score = fixed_probability(own_CK, everyone_CK - own_CK) if own_CK.any() else np.nan
        is_suspect = score > THRESHOLD and own_CK.sum() >= MIN_ITEMS
        is_fixed = bool(is_suspect and not (_follows_others(own_CK) or _follows_text(votes, own)))
        verdicts.append(Verdict(score, is_fixed))
    return verdicts


def fixed_probability(own_CK: np.ndarray, others_CK: np.ndarray) -> float:
    usual_CK = (others_CK + 0.5) / (others_CK + 0.5).sum(axis=1, keepdims=True)
    pooled_1K = own_CK.sum(axis=0, keepdims=True)
    fixed = [_evidence(pooled_1K, np.full_like(pooled_1K, weight)) for weight in _FIXED_MIXES]
    alike, opposite = (
        logsumexp([_evidence(own_CK, strength * rows_CK) for strength in _STRENGTHS], b=1 / len(_STRENGTHS))
        for rows_CK in (usual_CK, usual_CK[:, ::-1])
    )
    responsive = logsumexp([alike, opposite, _evidence(own_CK, np.ones_like(own_CK))], b=_RESPONSIVE_SHARES)
    return float(expit(logit(PRIOR) + logsumexp(fixed, b=1 / len(fixed)) - responsive))


def _evidence(counts_CK: np.ndarray, prior_CK: np.ndarray) -> float:
    """The log-probability of a sequence of labels with these counts."""

    def log_beta(x_CK: np.ndarray) -> float:
        return gammaln(x_CK).sum() - gammaln(x_CK.sum(axis=1)).sum()

    return log_beta(prior_CK + counts_CK) - log_beta(prior_CK)


def _classes(votes: Votes) -> np.ndarray:
    """The others' commonest label, or on a scale whether their mean is low, middling or high."""
    others_VK = votes.others_VK
    if not votes.is_scale:
        return others_VK.argmax(axis=1)
    mean_V = others_VK @ np.arange(votes.labels) / np.maximum(others_VK.sum(axis=1), 1)
    # With a rare label, the few items on which others chose it are the ones that tell.
    edges = np.quantile(mean_V, [1 / 3, 2 / 3]) if votes.labels > 2 else np.array([0.0, 0.5])
    return np.digitize(mean_V, np.unique(edges), right=True)


def _follows_others(own_CK: np.ndarray) -> bool:
    seen = own_CK[own_CK.any(axis=1)][:, own_CK.any(axis=0)]
    return min(seen.shape) > 1 and scipy.stats.chi2_contingency(seen).pvalue < DEPENDENCE_LEVEL


def _follows_text(votes: Votes, own: np.ndarray) -> bool:
    """Whether the text predicts when they give their commonest label, as for one who applies a rule of their own."""
    own = own[:_MAX_TEXTS]
    is_usual = votes.label_V[own] == np.bincount(votes.label_V[own]).argmax()
    if min(is_usual.sum(), (~is_usual).sum()) < _FOLDS:
        return False
    texts = [" ".join(votes.items[index].inputs.values()) for index in votes.item_V[own]]
    features = TfidfVectorizer(analyzer=tokens, binary=True, use_idf=False, norm=None).fit_transform(texts)
    scores = cross_val_predict(
        LogisticRegression(solver="liblinear"), features, is_usual, cv=_FOLDS, method="decision_function"
    )
    return (
        scipy.stats.mannwhitneyu(scores[is_usual], scores[~is_usual], alternative="greater").pvalue < DEPENDENCE_LEVEL
    )
