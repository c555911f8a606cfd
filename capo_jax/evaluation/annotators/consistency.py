"""Agreement of annotators with themselves, where they labelled an item in more than one round."""

import collections
import itertools
import math
from collections.abc import Sequence

import numpy as np

from capo_jax import seeds
from capo_jax.data.corpus import Annotation, Item
from capo_jax.data.tasks import Task
from capo_jax.data.words import spaced
from capo_jax.errors import CapoError
from capo_jax.evaluation.annotators import rounds
from capo_jax.storage import Record

_SWAPS = 999
_SURPRISE = 0.001
_MIN_COPIES = 5
_ASSUMED_AGREEMENT = 0.9  # Where no one else has repeats to compare with.

Repeat = tuple[Annotation, Annotation]  # The earlier, and the later.


def self_consistency(task: Task, items: Sequence[Item]) -> dict[str, Record]:
    """By annotator, for those with repeats."""
    repeats = _repeats(items)
    same = {name: sum(a.label == b.label for a, b in own) for name, own in repeats.items()}
    all_same, all_repeats, found = sum(same.values()), sum(map(len, repeats.values())), {}
    for name, own in sorted(repeats.items()):
        peers = all_repeats - len(own)
        usual = (all_same - same[name] + 1) / (peers + 2) if peers else _ASSUMED_AGREEMENT
        explained = [a.explanation == b.explanation for a, b in own if len(spaced(a.explanation).split()) > 2]
        is_copied = len(explained) >= _MIN_COPIES and np.mean(explained) >= 0.9
        found[name] = {
            "repeats": len(own),
            "agreement": same[name] / len(own),
            **_drift(task, own, seeds.generator("drift", name)),
            "identical_explanations": float(np.mean(explained)) if explained else math.nan,
            "suspicious": bool(is_copied or (same[name] == len(own) and usual ** len(own) < _SURPRISE)),
        }
    return found


def _repeats(items: Sequence[Item]) -> dict[str, list[Repeat]]:
    """Each annotator's successive rounds on an item, by the first label of each."""
    order, *others = rounds.orders({a.round for item in items for a in item.annotations} - {""})
    repeats = collections.defaultdict(list)
    for item in items:
        given = {(a.annotator, order[a.round]): a for a in reversed(item.annotations) if a.round}
        for earlier, later in itertools.pairwise(given[key] for key in sorted(given)):
            if earlier.annotator != later.annotator:
                continue
            if any(other[earlier.round] > other[later.round] for other in others):
                raise CapoError(
                    f"{later.annotator} labelled item {item.id!r} on {earlier.round!r} and on {later.round!r}, and no "
                    "date tells whether the day or the month comes first. Write the dates as in 2024-01-31."
                )
            repeats[later.annotator].append((earlier, later))
    return repeats


def _drift(task: Task, repeats: Sequence[Repeat], rng: np.random.Generator) -> Record:
    """On a scale the mean change in steps, and otherwise the share of labels that moved on balance.

    Its p-value comes from swapping the earlier and the later label at random.
    """
    moves = collections.Counter((task.labels.index(a.label), task.labels.index(b.label)) for a, b in repeats)
    (earlier_M, later_M), counts_M = np.array(list(moves)).T, np.array(list(moves.values()))
    net_SM = np.vstack([counts_M, 2 * rng.binomial(counts_M, 0.5, (_SWAPS, len(moves))) - counts_M]) / len(repeats)
    if task.ordinal or len(task.labels) == 2:
        drifts = net_SM @ (later_M - earlier_M)
    else:
        unit = np.eye(len(task.labels))
        drifts = np.abs(net_SM @ (unit[later_M] - unit[earlier_M])).sum(axis=1) / 2
    return {"drift": float(drifts[0]), "drift_p_value": float(np.mean(np.abs(drifts) >= abs(drifts[0]) - 1e-12))}
