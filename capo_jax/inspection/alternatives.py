"""Sparse models of one annotator's labels that are equally good on dev, and use different words.

Shapes: N annotations, K cues, C labels.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats
from sklearn.linear_model import LogisticRegression

from capo_jax.data.corpus import Item
from capo_jax.inspection import cues
from capo_jax.storage import Record

_MOST_CUES = 10
_MOST_MODELS = 6
_MOST_FITS = 60
_TOLERANCE = 0.02  # Nats. Within this, or within a standard error, two models count as equally good.


class _Fit(NamedTuple):
    """`losses_N` are on dev."""

    used: tuple[int, ...]
    labels: tuple[str, ...]
    losses_N: np.ndarray
    accuracy: float

    def is_as_good_as(self, other: "_Fit") -> bool:
        gaps_N = self.losses_N - other.losses_N
        return bool(gaps_N.mean() <= max(_TOLERANCE, scipy.stats.sem(gaps_N) if len(gaps_N) > 1 else 0))


class _Search:
    def __init__(self, train: Sequence[Item], dev: Sequence[Item], annotator: str) -> None:
        self.cues = cues.common_words([item.inputs for item in train])
        (self._x_NK, self._y_N), self._dev = self._table(train, annotator), self._table(dev, annotator)

    def fit(self, banned: frozenset[int]) -> _Fit:
        """Adds the word that goes most with what is still unexplained, while that lowers the extended BIC."""
        x_NK, names = self._x_NK, np.unique(self._y_N)
        given_NC, used = self._y_N[:, None] == names, tuple[int, ...]()
        centred_NK, model = x_NK - x_NK.mean(axis=0), self._model(used)
        while len(used) < _MOST_CUES:
            predicted_NC = model.predict_proba(self._columns(x_NK, used))
            scores_K = np.square(centred_NK.T @ (given_NC - predicted_NC)).sum(axis=1) / (x_NK.var(axis=0) + 1e-9)
            scores_K[[*used, *banned]] = 0
            if not scores_K.any():
                break
            larger = self._model(more := (*used, int(scores_K.argmax())))
            gain = np.log(larger.predict_proba(self._columns(x_NK, more)) / predicted_NC)[given_NC].sum()
            if gain < (len(names) - 1) * np.log(len(x_NK)) / 2 + np.log(len(self.cues)):
                break
            used, model = more, larger
        return self._judged(used, model)

    def constant(self) -> _Fit:
        return self._judged((), self._model(()))

    def _model(self, used: tuple[int, ...]) -> LogisticRegression:
        return LogisticRegression(C=10, max_iter=1000).fit(self._columns(self._x_NK, used), self._y_N)

    def _judged(self, used: tuple[int, ...], model: LogisticRegression) -> _Fit:
        x_NK, y_N = self._dev
        predicted_NC, given_NC = model.predict_proba(self._columns(x_NK, used)), y_N[:, None] == model.classes_
        weights_CK = model.coef_ if len(model.coef_) > 1 else np.concatenate([-model.coef_, model.coef_])
        toward = tuple(model.classes_[weights_CK.argmax(axis=0)[1:]].tolist())
        losses_N = -np.log(np.maximum((predicted_NC * given_NC).sum(axis=1), 1e-6))
        return _Fit(used, toward, losses_N, float(np.mean(model.classes_[predicted_NC.argmax(axis=1)] == y_N)))

    def _table(self, items: Sequence[Item], annotator: str) -> tuple[np.ndarray, np.ndarray]:
        rows = [(item.inputs, own.label) for item in items for own in item.by(annotator)]
        present_NK = cues.presence([inputs for inputs, _ in rows], self.cues)
        return present_NK.astype(float), np.array([label for _, label in rows])

    @staticmethod
    def _columns(x_NK: np.ndarray, used: tuple[int, ...]) -> np.ndarray:
        """After a column of zeros, so that a model may use no word."""
        return np.pad(x_NK[:, list(used)], [(0, 0), (1, 0)])


def find(train: Sequence[Item], dev: Sequence[Item], annotator: str) -> Record:
    """`needed` are the words without which no model is as good as the best. The items are the annotator's."""
    if len({own.label for item in train for own in item.by(annotator)}) < 2:
        return {"models": [], "needed": [], "constant": None, "dev_items": len(dev)}
    search, waiting, fits = (
        _Search(train, dev, annotator),
        collections.deque([frozenset[int]()]),
        dict[frozenset, _Fit](),
    )
    first = search.fit(frozenset())
    for _ in range(_MOST_FITS):
        if waiting and (fit := search.fit(banned := waiting.popleft())).is_as_good_as(first):
            waiting += [banned | {index} for index in fit.used if frozenset(fit.used) not in fits]
            fits.setdefault(frozenset(fit.used), fit)
    best, constant = min(fits.values(), key=lambda fit: fit.losses_N.mean()), search.constant()
    good = [] if constant.is_as_good_as(best) else [fit for fit in fits.values() if fit.is_as_good_as(best)]
    needed = [index for index in best.used if good and all(index in fit.used for fit in good)]

    def described(fit: _Fit) -> Record:
        words = [{"cue": search.cues[k].name, "label": label} for k, label in zip(fit.used, fit.labels, strict=True)]
        return {"cues": words, "dev_cross_entropy": float(fit.losses_N.mean()), "dev_accuracy": fit.accuracy}

    return {
        "models": list(map(described, _most_different(good))),
        "needed": [search.cues[index].name for index in needed],
        "constant": described(constant),
        "dev_items": len(dev),
    }


def _most_different(fits: list[_Fit]) -> list[_Fit]:
    """The best, and then again and again the one that differs in the most words from all that are chosen."""
    left, chosen = sorted(fits, key=lambda fit: fit.losses_N.mean()), list[_Fit]()
    while left and len(chosen) < _MOST_MODELS:
        distances = [min((len(set(fit.used) ^ set(other.used)) for other in chosen), default=0) for fit in left]
        chosen.append(left.pop(int(np.argmax(distances))))
    return chosen
