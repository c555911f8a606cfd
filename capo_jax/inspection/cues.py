"""The words and topics of inputs that might move a label.

Shapes: N items, K cues.
"""

import collections
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer

from capo_jax.data.words import without, words

Inputs = Mapping[str, str]

_LEAST_ITEMS = 5
_MOST_WORDS = 3000
_TOPICS, _TOPIC_WORDS = 12, 8


class Cue(NamedTuple):
    """An item has it if it has any of its words."""

    words: tuple[str, ...]

    @property
    def name(self) -> str:
        return " / ".join(self.words)

    def removed_from(self, inputs: Inputs) -> dict[str, str]:
        return {name: without(text, self.words) for name, text in inputs.items()}


def common_words(items: Sequence[Inputs]) -> list[Cue]:
    """Those that enough items have, and enough lack."""
    counts = collections.Counter(word for inputs in items for word in sorted(_words(inputs)))
    usable = [word for word, count in counts.most_common() if _LEAST_ITEMS <= count <= len(items) - _LEAST_ITEMS]
    return [Cue((word,)) for word in usable[:_MOST_WORDS]]


def topics(items: Sequence[Inputs], cues: Sequence[Cue]) -> list[Cue]:
    """Sets of the rarer of these words that occur in the same items, by non-negative factors of their TF-IDF."""
    present_NK = presence(items, cues)
    rare_K = np.flatnonzero(present_NK.mean(axis=0) <= 0.1)
    count = min(_TOPICS, len(rare_K) // _TOPIC_WORDS, len(items))
    if not count:
        return []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Rough topics will do.
        factors = NMF(count, init="nndsvda", random_state=0).fit(
            TfidfTransformer().fit_transform(present_NK[:, rare_K])
        )
    tops = ([k for k in np.argsort(-own)[:_TOPIC_WORDS] if own[k] > own.max() / 4] for own in factors.components_)
    return [Cue(tuple(cues[rare_K[k]].words[0] for k in top)) for top in tops if len(top) > 1]


def presence(items: Sequence[Inputs], cues: Sequence[Cue]) -> np.ndarray:
    """[N, K]"""
    found = [[not own.isdisjoint(cue.words) for cue in cues] for own in map(_words, items)]
    return np.array(found, bool).reshape(len(items), len(cues))


def _words(inputs: Inputs) -> set[str]:
    return set(words(" ".join(inputs.values())))
