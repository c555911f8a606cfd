"""Classifiers that tell who wrote an explanation. They are fitted on human training text only."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import threadpoolctl
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from capo_jax.data.words import without_punctuation

Embed = Callable[[Sequence[str]], np.ndarray]

GROUP_DRAWS = 200


def plain(text: str) -> str:
    """Without case and punctuation, either of which can give an author away for no good reason."""
    return " ".join(without_punctuation(text.lower()).split())


def fit_classifier(features: Any, authors: Sequence[str] | np.ndarray) -> LogisticRegression:
    classifier = LogisticRegression(C=10, max_iter=2000)
    if isinstance(features, np.ndarray):
        # Embeddings round differently on each machine, and a fit that stops early turns that into several points.
        classifier, features = classifier.set_params(tol=1e-8), features.astype(np.float64)
    with threadpoolctl.threadpool_limits(1):  # NumPy's and SciPy's threads otherwise spin in each other's way.
        return classifier.fit(features, authors)


def character_features(texts: Sequence[str], clean: Callable[[str], str] = str) -> Callable[[Sequence[str]], Any]:
    """Fitted on `texts`: unit-length TF-IDF vectors of character 1- to 4-grams, after `clean`. An empty text's is 0."""
    return (
        TfidfVectorizer(analyzer="char", ngram_range=(1, 4), preprocessor=clean, sublinear_tf=True).fit(texts).transform
    )


def energy_score(products: np.ndarray, samples: int) -> float:
    """From the inner products of the samples' vectors, followed by those of the person's own texts."""
    squares = products.diagonal()
    distances = np.sqrt(np.maximum(squares[:, None] + squares - 2 * products, 0))
    return distances[:samples, samples:].mean() - distances[:samples, :samples].sum() / (2 * samples * (samples - 1))


class Attributor:
    def __init__(self, featurize: Callable[[Sequence[str]], Any], texts: Sequence[str], authors: Sequence[str]) -> None:
        features = featurize(texts)
        # A feature that none of its texts has would get no weight, and only take memory.
        used = slice(None) if isinstance(features, np.ndarray) else np.unique(features.indices)
        self._featurize = lambda texts: featurize(texts)[:, used]
        self._classifier = fit_classifier(features[:, used], authors)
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
