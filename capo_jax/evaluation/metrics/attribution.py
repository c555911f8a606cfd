"""Classifiers that tell who wrote an explanation. They are fitted on human text only."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import threadpoolctl
from etils import epy

from capo_jax.data.words import without_punctuation

with epy.lazy_imports():
    from sklearn import linear_model
    from sklearn.feature_extraction import text as extraction

Embed = Callable[[Sequence[str]], np.ndarray]
Featurize = Callable[[Sequence[str]], Any]  # Gives a row for each text, dense or sparse.

GROUP_DRAWS = 200

_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)  # Finding them takes longer than a small fit.


def plain(text: str) -> str:
    """Without case and punctuation, either of which can give an author away for no good reason."""
    return " ".join(without_punctuation(text.lower()).split())


def fit_classifier(features: Any, authors: Sequence[str] | np.ndarray, balanced: bool = False) -> Any:
    """If `balanced`, each author counts the same, however many texts they have."""
    classifier = linear_model.LogisticRegression(
        C=10, solver="newton-cg", class_weight="balanced" if balanced else None
    )
    if isinstance(features, np.ndarray):
        # Embeddings round differently on each machine, and a fit that stops early turns that into several points.
        classifier, features = classifier.set_params(tol=1e-8), features.astype(np.float64)
    # NumPy's and SciPy's threads otherwise spin in each other's way.
    with _thread_pools().limit(limits=1), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # A crowd has few texts for each author.
        return classifier.fit(features, authors)


class NGrams:
    """The character 1- to 4-grams of some texts, after `clean`. They are counted once, for fits on any part of them."""

    def __init__(self, texts: Sequence[str], clean: Callable[[str], str] = str) -> None:
        self._counter = extraction.CountVectorizer(analyzer="char", ngram_range=(1, 4), preprocessor=clean)
        self._rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        self._counts = self._counter.fit_transform(self._rows)

    def tfidf(self, texts: Sequence[str]) -> Featurize:
        """Unit-length TF-IDF vectors, with the n-grams and weights of `texts` alone. An empty text's is 0."""
        counts = self._count(texts)
        used = np.unique(counts.indices)
        weights = extraction.TfidfTransformer(sublinear_tf=True).fit(counts[:, used])
        return lambda others: weights.transform(self._count(others)[:, used])

    def _count(self, texts: Sequence[str]) -> Any:
        if all(text in self._rows for text in texts):
            return self._counts[[self._rows[text] for text in texts]]
        return self._counter.transform(texts)


def character_features(texts: Sequence[str], clean: Callable[[str], str] = str) -> Featurize:
    return NGrams(texts, clean).tfidf(texts)


def energy_score(products: np.ndarray, samples: int) -> float:
    """From the inner products of the samples' vectors, followed by those of the person's own texts."""
    squares = products.diagonal()
    distances = np.sqrt(np.maximum(squares[:, None] + squares - 2 * products, 0))
    return distances[:samples, samples:].mean() - distances[:samples, :samples].sum() / (2 * samples * (samples - 1))


class Attributor:
    def __init__(
        self, featurize: Featurize, texts: Sequence[str], authors: Sequence[str], balanced: bool = False
    ) -> None:
        self._featurize = featurize
        self._classifier = fit_classifier(featurize(texts), authors, balanced)
        self.authors: list[str] = self._classifier.classes_.tolist()
        self._known = {"": np.zeros(len(self.authors))}

    @classmethod
    def of_characters(cls, texts: Sequence[str], authors: Sequence[str], clean: Callable[[str], str] = str) -> Self:
        return cls(character_features(texts, clean), texts, authors)

    def probabilities(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, authors]. An empty text, as unparsable output gives, is nobody's: a row of zeros."""
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(new, self._classifier.predict_proba(self._featurize(new)), strict=True))
        return np.array([self._known[text] for text in texts])


def is_named(probabilities: np.ndarray, author: int) -> np.ndarray:
    """For each row, whether `author` is the likeliest."""
    return (probabilities.argmax(axis=-1) == author) & probabilities.any(axis=-1)


def draw_groups(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Indices [groups, size], with no repeat in a group. Groups of one are all the singles, undrawn."""
    if size == 1:
        return np.arange(count)[:, None]
    return np.stack([rng.choice(count, size, replace=False) for _ in range(GROUP_DRAWS)])


def group_accuracy(per_item: Sequence[np.ndarray], author: int, size: int, rng: np.random.Generator) -> float:
    """How often the mean probability of `size` explanations, each of another item, names `author`."""
    groups = [
        np.mean([per_item[item][rng.integers(len(per_item[item]))] for item in group], axis=0)
        for group in draw_groups(len(per_item), size, rng)
    ]
    return float(is_named(np.array(groups), author).mean())
