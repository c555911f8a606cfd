"""The cues that move an annotator's model more than the pooled one: found on train, and confirmed on held-out items.

Shapes: N items, K cues, C labels.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.stats
from statsmodels.stats.multitest import multipletests

from capo_jax.data.corpus import Item
from capo_jax.data.tasks import Task
from capo_jax.evaluation.metrics import labels
from capo_jax.evaluation.statistics.intervals import ALPHA
from capo_jax.inspection import cues
from capo_jax.inspection.cues import Cue, Inputs
from capo_jax.storage import Record

LEAST_EFFECT = 0.1  # In probability. Any two models differ by a little on almost every word.

_TRIED = 20
_LEAST_HELD_OUT = 4

Model = Callable[[Sequence[Inputs]], np.ndarray]  # Gives [N, C].


def find(
    task: Task, train: Sequence[Item], held_out: Sequence[Item], annotator: str, model: Model, pooled: Model
) -> Record:
    """`cues` are confirmed, and `unconfirmed` are the others that were tried. Both are strongest first."""
    seen, unseen = [item.inputs for item in train], [item.inputs for item in held_out]
    words = cues.common_words(seen)
    every = words + cues.topics(seen, words)
    testable = list(itertools.compress(every, cues.presence(unseen, every).sum(axis=0) >= _LEAST_HELD_OUT))
    candidates = _screen(testable, cues.presence(seen, testable), model(seen), pooled(seen)) if testable else []

    own_NC, pooled_NC = (model(unseen), pooled(unseen)) if candidates else (np.zeros(0), np.zeros(0))
    rows = []
    for cue, label in candidates:
        has_N = cues.presence(unseen, [cue])[:, 0]
        removed = [cue.removed_from(inputs) for inputs in itertools.compress(unseen, has_N)]
        own, theirs = (own_NC[has_N] - model(removed))[:, label], (pooled_NC[has_N] - pooled(removed))[:, label]
        row: Record = {"cue": cue.name, "kind": "topic" if cue.words[1:] else "word", "label": task.labels[label]}
        row |= _confirmation(own, theirs, gaps_N := (own_NC - pooled_NC)[:, label], has_N)
        row |= {"association": _contrast(gaps_N, has_N)}
        rows.append(row | _human_effect(task, held_out, annotator, label, pooled_NC, has_N))

    corrected = multipletests([row["p_value"] for row in rows], method="holm")[1].tolist() if rows else []
    rows = sorted(
        (row | {"p_corrected": p} for row, p in zip(rows, corrected, strict=True)), key=lambda r: -r["effect"]
    )
    confirmed = [row for row in rows if row["p_corrected"] < ALPHA]
    named = {row["cue"] for row in confirmed if row["kind"] == "word"}
    return {
        "cues": [row for row in confirmed if row["kind"] == "word" or named.isdisjoint(row["cue"].split(" / "))],
        "unconfirmed": [row for row in rows if row["p_corrected"] >= ALPHA],
        "screened": len(testable),
        "tried": len(rows),
        "held_out_items": len(held_out),
    }


def _screen(every: list[Cue], present_NK: np.ndarray, own_NC: np.ndarray, pooled_NC: np.ndarray) -> list[tuple]:
    """(cue, label), by the t statistic of the two models' difference, between items with and without a cue."""
    found = []
    for cue, has_N in zip(every, present_NK.T, strict=True):
        moved_C, beyond_C = (x[has_N].mean(axis=0) - x[~has_N].mean(axis=0) for x in (own_NC, own_NC - pooled_NC))
        label = int(np.minimum(moved_C, beyond_C).argmax())
        if min(moved_C[label], beyond_C[label]) > 0:
            t = _between(own_NC[:, label] - pooled_NC[:, label], has_N).statistic
            found.append((np.nan_to_num(t), (cue, label)))
    return [candidate for _, candidate in sorted(found, key=lambda pair: -pair[0])[:_TRIED]]


def _confirmation(own: np.ndarray, theirs: np.ndarray, gaps_N: np.ndarray, has_N: np.ndarray) -> Record:
    """Removal can leave a text that no model has met, so the cue must go with as large a gap in unedited texts."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # For effects that are all alike.
        tests = [scipy.stats.ttest_1samp(x, LEAST_EFFECT, alternative="greater") for x in (own, own - theirs)]
        low, high = scipy.stats.ttest_1samp(own - theirs, 0).confidence_interval()
    p_values = np.nan_to_num(
        [test.pvalue for test in (*tests, _between(gaps_N - LEAST_EFFECT * has_N, has_N, "greater"))], nan=1
    )
    effects = {"effect": (own - theirs).mean(), "low": low, "high": high, "model_effect": own.mean()}
    return {name: float(x) for name, x in effects.items()} | {"items": len(own), "p_value": float(p_values.max())}


def _human_effect(
    task: Task, items: Sequence[Item], annotator: str, label: int, pooled_NC: np.ndarray, has_N: np.ndarray
) -> Record:
    """The `association` of the annotator's own labels, against the same pooled model."""
    theirs = [index for index, item in enumerate(items) if item.by(annotator)]
    shares = (labels.soft_label(task, items[index], [annotator]) for index in theirs)
    gaps_N = np.array([own_C[label] / sum(own_C) for own_C in shares]) - pooled_NC[theirs, label]
    low, high = _between(gaps_N, has_N[theirs]).confidence_interval()
    return {"human_effect": _contrast(gaps_N, has_N[theirs]), "human_low": float(low), "human_high": float(high)}


def _contrast(values_N: np.ndarray, has_N: np.ndarray) -> float:
    return float(values_N[has_N].mean() - values_N[~has_N].mean()) if 0 < has_N.sum() < len(has_N) else np.nan


def _between(values_N: np.ndarray, has_N: np.ndarray, alternative: str = "two-sided") -> Any:
    with warnings.catch_warnings(action="ignore"):  # Too few items, or no spread, give NaN.
        return scipy.stats.ttest_ind(values_N[has_N], values_N[~has_N], equal_var=False, alternative=alternative)
