"""The table of each item's scores, and how they are averaged."""

import math

import numpy as np
import pandas as pd

from capo_jax.evaluation.metrics.table import WEIGHTS

EVERYONE = "all"
HUMAN = "human"
KEYS = ["method", "annotator", "split", "item"]


def metric_names(scores: pd.DataFrame) -> list[str]:
    return [name for name in scores.columns if name not in {"cell", "seed", *KEYS, *WEIGHTS.values()}]


def weights_of(scores: pd.DataFrame, metric: str) -> np.ndarray:
    return scores[WEIGHTS[metric]].to_numpy(float) if metric in WEIGHTS else np.ones(len(scores))


def mean(scores: pd.DataFrame, metric: str) -> float:
    values = scores[metric].to_numpy(float) if metric in scores else np.array([])
    known = ~np.isnan(values)
    return float(np.average(values[known], weights=weights_of(scores, metric)[known])) if known.any() else math.nan


def means_by_annotator(scores: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Each `mean`, of each annotator's rows and last of all rows."""
    names = metric_names(scores)
    values_NK = scores[names].to_numpy(float)
    weights_KN = np.reshape([weights_of(scores, name) for name in names], values_NK.T.shape)
    weights_NK = np.where(np.isnan(values_NK), 0, weights_KN.T)
    sums_NK, groups = np.nan_to_num(values_NK) * weights_NK, scores.groupby("annotator").indices
    rows = {name: groups[name] for name in sorted(groups) if name != EVERYONE} | {EVERYONE: slice(None)}
    with np.errstate(invalid="ignore"):
        means = {name: sums_NK[own].sum(axis=0) / weights_NK[own].sum(axis=0) for name, own in rows.items()}
    return {annotator: dict(zip(names, own_K.tolist(), strict=True)) for annotator, own_K in means.items()}
