"""Bootstrap intervals over items. An item's annotators, and both methods on it, stay together.

Shapes: I items, D draws.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.stats

from capo_jax import seeds
from capo_jax.evaluation.item_scores import weights_of

DRAWS = 2000
LEVEL = 0.95


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class Resampled(NamedTuple):
    """A statistic on the items as they are, and on each bootstrap draw of them."""

    estimate: float
    draws_D: np.ndarray
    items: int

    def interval(self) -> Interval:
        """The expanded percentile interval: the plain one is too narrow for some dozens of items."""
        if self.items < 2:
            return Interval(self.estimate, math.nan, math.nan)
        spread = scipy.stats.t.ppf((1 + LEVEL) / 2, self.items - 1) * math.sqrt(self.items / (self.items - 1))
        tail = scipy.stats.norm.cdf(-spread)
        return Interval(self.estimate, *np.nanquantile(self.draws_D, [tail, 1 - tail]).tolist())


class Bootstrap:
    """One set of draws. Statistics that share it are resampled on the same items, so they can be combined."""

    def __init__(self, items: Sequence[str], seed: int = 0) -> None:
        self.items = sorted(set(items))
        shares_I = np.full(len(self.items), 1 / len(self.items))
        self._counts_DI = np.float64(seeds.generator("bootstrap", seed).multinomial(len(self.items), shares_I, DRAWS))

    def mean(self, items: pd.Series, values: pd.Series, weights: pd.Series) -> Resampled:
        """The weighted mean of `values`, where `items` says which item each belongs to."""
        index = pd.Index(self.items).get_indexer(items)
        sums_I, weights_I = (np.bincount(index, x, len(self.items)) for x in (values * weights, weights))
        with np.errstate(invalid="ignore"):
            draws_D = (self._counts_DI @ sums_I) / (self._counts_DI @ weights_I)
        return Resampled(float(sums_I.sum() / weights_I.sum()), draws_D, int(np.count_nonzero(weights_I)))


def differences(scores: pd.DataFrame, metric: str, method: str, baseline: str | None = None) -> pd.DataFrame:
    """`method` minus `baseline` wherever both have a score, with columns `value` and `weight`.

    Rows pair up within a cell, annotator and item. With no baseline, the values are the method's own.
    """
    keys = ["cell", "annotator", "item"]
    known = scores[scores[metric].notna()]
    own = known[known.method == method]
    rows = own[keys].assign(value=own[metric], weight=weights_of(own, metric))
    if baseline is not None:
        other = known[known.method == baseline]
        rows = rows.merge(other[keys].assign(other=other[metric]), on=keys)
        rows["value"] -= rows.pop("other")
    return rows


def resample(rows: pd.DataFrame, bootstrap: Bootstrap | None = None) -> Resampled:
    """The mean of what `differences` gives. Seeds are averaged, so the interval speaks of items only."""
    return (bootstrap or Bootstrap(rows["item"].tolist())).mean(rows["item"], rows["value"], rows["weight"])


def seed_spread(rows: pd.DataFrame, seed: pd.Series) -> float:
    """The standard deviation of the estimates of single seeds, or NaN for one seed."""
    means = [np.average(own["value"], weights=own["weight"]) for _, own in rows.groupby(seed)]
    return float(np.std(means, ddof=1)) if len(means) > 1 else math.nan
