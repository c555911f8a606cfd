"""Surface features of an explanation, and the phrases that give an author away."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import scipy

from capo_jax.data.words import is_english, punctuation, words

FEATURES = ("words", "input_reuse", "negation", "modals", "punctuation", "variety")

_ANY_LANGUAGE = ("words", "input_reuse", "punctuation", "variety")
_TEXTS_TO_TELL = 5000
_NEGATIONS = frozenset(["no", "not", "never", "none", "nothing", "nobody", "neither", "nor", "without", "cannot"])
_MODALS = frozenset(["can", "could", "may", "might", "must", "shall", "should", "will", "would"])
_BINS = 5


def features_of(texts: Iterable[str]) -> tuple[str, ...]:
    """Those of FEATURES that mean something in the language of `texts`."""
    return FEATURES if is_english(itertools.islice(texts, _TEXTS_TO_TELL)) else _ANY_LANGUAGE


def notes(names: Collection[str]) -> list[str]:
    """On the features that are not among `names`."""
    left_out = " and ".join(name for name in FEATURES if name not in names)
    return [f"The text is not English, so the style features {left_out} are left out."] if left_out else []


def features(explanation: str, inputs: Mapping[str, str]) -> list[float]:
    """In the order of FEATURES: the number of words, then five shares of it."""
    written, given = words(explanation), set(words(" ".join(inputs.values())))
    counts = (
        sum(word in given for word in written),
        sum(word in _NEGATIONS or word.endswith("n't") for word in written),
        sum(word in _MODALS for word in written),
        punctuation(explanation),
        len(set(written)),
    )
    return [len(written), *(count / max(len(written), 1) for count in counts)]


def quintiles(train_KF: np.ndarray) -> list[np.ndarray]:
    """Their edges, for each feature."""
    return [np.unique(np.quantile(train, np.linspace(0, 1, _BINS + 1)[1:-1])) for train in train_KF.T]


def divergences(generated_NF: np.ndarray, human_MF: np.ndarray, bins: Sequence[np.ndarray]) -> list[float]:
    """KL(generated || human) of each feature, in nats, over the `quintiles` of the human training text."""

    def shares(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
        return np.bincount(np.digitize(values, edges, right=True), minlength=len(edges) + 1) + 0.5

    return [
        float(scipy.stats.entropy(shares(generated, edges), shares(human, edges)))
        for generated, human, edges in zip(generated_NF.T, human_MF.T, bins, strict=True)
    ]


def telling_phrases(texts: Sequence[str], authors: Sequence[str], count: int = 10) -> dict[str, list[str]]:
    """For each author, the word 1- to 3-grams with the highest z-score of log odds against everyone else."""
    from sklearn.feature_extraction.text import CountVectorizer

    vectorizer = CountVectorizer(tokenizer=words, token_pattern=None, ngram_range=(1, 3), binary=True)
    present = vectorizer.fit_transform(texts)
    phrases, total = vectorizer.get_feature_names_out(), np.asarray(present.sum(axis=0))[0]
    result, (names, numbers) = {}, np.unique(authors, return_inverse=True)
    for number, author in enumerate(names.tolist()):
        own = numbers == number
        used = np.asarray(present[own].sum(axis=0))[0]
        table = np.stack([used, own.sum() - used, total - used, (~own).sum() - total + used]) + 0.5
        z = np.log(table[0] * table[3] / (table[1] * table[2])) / np.sqrt((1 / table).sum(axis=0))
        chosen: list[str] = []
        for index in np.argsort(-z, kind="stable"):
            if len(chosen) == count or z[index] <= 0:
                break
            if not any(f" {a} " in f" {b} " for c in chosen for a, b in ((c, phrases[index]), (phrases[index], c))):
                chosen.append(phrases[index])
        result[author] = chosen
    return result
