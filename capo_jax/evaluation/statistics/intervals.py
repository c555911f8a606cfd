"""Intervals over items, seeds and annotators. An item's annotators, and both methods on it, stay together.

Shapes: N rows of scores, K statistics, I items, D draws, S seeds, A annotators, P levels of significance.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from capo_jax import seeds
from capo_jax.evaluation.item_scores import EVERYONE, metric_names, weights_of

DRAWS = 2000
ALPHA = 0.05
POWER = 0.8

_LEVELS_P = np.unique([*np.geomspace(1e-12, 1, 300), ALPHA])[::-1]


class Interval(NamedTuple):
    estimate: Any
    low: Any
    high: Any

    @property
    def excludes_zero(self) -> bool:
        return bool(self.low > 0 or self.high < 0)


class Resampled(NamedTuple):
    """A statistic on the items as they are, and on each bootstrap draw of them. Or several, under a leading axis.

    Attributes:
        seed_error: Its standard error from the spread over seeds, with `freedom` degrees of freedom.
        people_margin: At 95%, from the spread over annotators. NaN with fewer than two.
    """

    estimate: Any
    draws_D: np.ndarray
    items: Any
    seeds: Any = 1
    seed_error: Any = 0.0
    freedom: Any = 1
    people_margin: Any = np.nan

    @property
    def seed_sd(self) -> Any:
        return np.where(self.seeds > 1, self.seed_error * np.sqrt(self.seeds), np.nan)[()]

    def take(self, index: Any) -> "Resampled":
        return Resampled._make(part[index] for part in self)

    def item_interval(self) -> Interval:
        """The expanded percentile interval: the plain one is too narrow for some dozens of items."""
        items, ordered_D = np.maximum(self.items, 2), np.sort(self.draws_D)
        tail = scipy.special.ndtr(scipy.special.stdtrit(items - 1, ALPHA / 2) * np.sqrt(items / (items - 1)))
        last = np.isfinite(ordered_D).sum(axis=-1) - 1  # A draw with none of its items is NaN, and sorts last.

        def quantile(share: Any) -> Any:
            at = np.asarray(share * last)[..., None]
            below, above = (np.take_along_axis(ordered_D, near(at).astype(int), -1) for near in (np.floor, np.ceil))
            return np.where(self.items > 1, (below + (above - below) * (at % 1))[..., 0], np.nan)[()]

        return Interval(self.estimate, quantile(tail), quantile(1 - tail))

    def interval(self, of_items: Interval | None = None) -> Interval:
        """Over items and seeds. Their margins add in squares, which keeps its coverage whichever is the larger."""
        estimate, low, high = of_items or self.item_interval()
        margin = scipy.special.stdtrit(self.freedom, 1 - ALPHA / 2) * self.seed_error
        wider = estimate - np.hypot(estimate - low, margin), estimate + np.hypot(high - estimate, margin)
        return Interval(estimate, *np.where(margin > 0, wider, (low, high)))

    def people_interval(self, of_these: Interval | None = None) -> Interval:
        """For annotators like these, and not for these alone. Their margin adds in squares too."""
        estimate, low, high = of_these or self.interval()
        below, above = np.hypot(estimate - low, self.people_margin), np.hypot(high - estimate, self.people_margin)
        return Interval(estimate, estimate - below, estimate + above)

    def detectable(self, of_items: Interval | None = None) -> Any:
        """The smallest true difference for which `interval` would exclude zero with a probability of POWER."""
        _, low, high = of_items or self.item_interval()
        freedom = np.maximum(self.items - 1, 1)
        item_error = (high - low) / 2 / scipy.special.stdtrit(freedom, 1 - ALPHA / 2)
        return np.hypot(item_error * _errors_needed(freedom), self.seed_error * _errors_needed(self.freedom))

    def p_value(self, of_items: Interval | None = None) -> Any:
        """The level at which `interval` would reach zero, if both of its margins scale as Student's t does."""
        estimate, low, high = of_items or self.item_interval()
        freedom, size = np.maximum(self.items - 1, 1), np.abs(estimate)[..., None]
        item_error = np.where(estimate > 0, estimate - low, high - estimate) / scipy.special.stdtrit(
            freedom, 1 - ALPHA / 2
        )
        margins_P = np.hypot(_margins(item_error, freedom), _margins(self.seed_error, self.freedom))
        beyond = np.clip((margins_P < size).sum(axis=-1, keepdims=True), 1, len(_LEVELS_P) - 1)
        near, far = (np.take_along_axis(margins_P, index, -1) for index in (beyond - 1, beyond))
        share = np.clip((size - near) / np.maximum(far - near, 1e-30), 0, 1)
        return (_LEVELS_P[beyond - 1] ** (1 - share) * _LEVELS_P[beyond] ** share)[..., 0][()]

    def summary(self) -> dict[str, Any]:
        """Its columns in a table."""
        narrow = self.item_interval()
        counts = {"items": self.items, "seeds": self.seeds, "seed_sd": self.seed_sd}
        others = {"low_items": narrow.low, "high_items": narrow.high, "p_value": self.p_value(narrow)}
        wide = self.interval(narrow)
        _, low, high = self.people_interval(wide)
        power = {"low_people": low, "high_people": high, "detectable": self.detectable(narrow)}
        return wide._asdict() | counts | others | power


def _errors_needed(freedom: Any) -> Any:
    kinds, index = np.unique(freedom, return_inverse=True)
    return (scipy.special.stdtrit(kinds, 1 - ALPHA / 2) + scipy.special.stdtrit(kinds, POWER))[index]


def _margins(error: Any, freedom: Any) -> np.ndarray:
    kinds, index = np.unique(freedom, return_inverse=True)
    return np.asarray(error)[..., None] * np.array(list(map(_quantiles, kinds)))[index]


@functools.lru_cache(1024)
def _quantiles(freedom: float) -> np.ndarray:
    return -scipy.special.stdtrit(freedom, _LEVELS_P / 2)


def corrected(p_values: ArrayLike, is_primary: ArrayLike = False) -> np.ndarray:
    """For their number, by Benjamini and Hochberg. A primary comparison stands alone."""
    found = np.array(p_values, float)
    others = ~(np.isnan(found) | np.asarray(is_primary, bool))
    found[others] = scipy.stats.false_discovery_control(found[others])
    return found


class Bootstrap:
    """One set of draws. Statistics that share it are resampled on the same items, so they can be combined."""

    def __init__(self, items: ArrayLike) -> None:
        self.items = pd.Index(sorted(set(np.asarray(items))))

    def means(
        self, items: ArrayLike, values_NK: np.ndarray, weights_NK: np.ndarray, seeds_N: ArrayLike, people_N: ArrayLike
    ) -> Resampled:
        """Weighted means over rows. A value is NaN where its row has none."""
        weights_NK = np.where(np.isnan(values_NK), 0, weights_NK)
        both_NK = np.nan_to_num(values_NK) * weights_NK, weights_NK
        present, (sums_IK, weights_IK) = _sums_by(self.items.get_indexer(items), both_NK)
        _, (sums_SK, weights_SK) = _sums_by(np.asarray(seeds_N), both_NK)
        counts_ID, seeds_K = _counts(len(self.items))[present], np.count_nonzero(weights_SK, axis=0)
        with np.errstate(invalid="ignore"):
            draws_KD, means_SK = (sums_IK.T @ counts_ID) / (weights_IK.T @ counts_ID), sums_SK / weights_SK
            squares_K = np.nansum(np.square(means_SK - np.nansum(means_SK, axis=0) / seeds_K), axis=0)
            estimate_K, freedom_K = sums_IK.sum(axis=0) / weights_IK.sum(axis=0), np.maximum(seeds_K - 1, 1)
            errors_K = np.sqrt(squares_K / freedom_K / seeds_K)
        items_K, people_K = np.count_nonzero(weights_IK, axis=0), _people_margin(np.asarray(people_N), both_NK)
        return Resampled(estimate_K, draws_KD, items_K, seeds_K, errors_K, freedom_K, people_K)

    def mean(self, items: ArrayLike, values: ArrayLike, seeds_N: ArrayLike = 0) -> Resampled:
        values_N1 = np.asarray(values, float)[:, None]
        seeds_N, people_N = np.broadcast_to(seeds_N, len(values_N1)), np.zeros(len(values_N1))
        return self.means(items, values_N1, np.ones_like(values_N1), seeds_N, people_N).take(0)


def _people_margin(people_N: np.ndarray, both_NK: Sequence[np.ndarray]) -> np.ndarray:
    """By the jackknife. For people of equal weight that is Student's margin, and unequal ones count as fewer."""
    if np.ptp(people_N) == 0:
        return np.full(both_NK[0].shape[1], np.nan)
    _, (sums_AK, weights_AK) = _sums_by(people_N, both_NK)
    people_K, total_K = np.count_nonzero(weights_AK, axis=0), weights_AK.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        moves_AK = (sums_AK - weights_AK * sums_AK.sum(axis=0) / total_K) / (total_K - weights_AK)
        errors_K = np.sqrt(np.square(moves_AK).sum(axis=0) * (people_K - 1) / people_K)
        freedom_K = np.maximum(total_K**2 / np.square(weights_AK).sum(axis=0) - 1, 1)
    return np.where(people_K > 1, scipy.special.stdtrit(freedom_K, 1 - ALPHA / 2) * errors_K, np.nan)


@functools.lru_cache(8)
def _counts(items: int) -> np.ndarray:
    """[I, D]: how often each draw has each item."""
    return seeds.generator("bootstrap", 0).multinomial(items, np.full(items, 1 / items), DRAWS).T.astype(float, "C")


def _sums_by(groups_N: np.ndarray, arrays_NK: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    order = np.argsort(groups_N, kind="stable")
    present, starts = np.unique(groups_N[order], return_index=True)
    return present, [np.add.reduceat(array_NK[order], starts) for array_NK in arrays_NK]


class ScoreTable:
    """Rows of scores.csv, with a column `seed`. Those of two methods pair up within a cell, annotator and item."""

    def __init__(self, scores: pd.DataFrame, bootstrap: Bootstrap | None = None, metrics: Sequence[str] = ()) -> None:
        self.metrics = [name for name in metrics or metric_names(scores) if name in scores]
        self.bootstrap = bootstrap or Bootstrap(scores["item"])
        places = scores.groupby(["cell", "annotator", "item"], sort=False).ngroup().to_numpy()
        first = np.unique(places, return_index=True)[1]
        self._annotators, self._items, self._seeds = (
            scores[k].to_numpy()[first] for k in ("annotator", "item", "seed")
        )
        self._people = pd.factorize(self._annotators)[0]
        values_NK = scores[self.metrics].to_numpy(float)
        weights_NK = np.stack([weights_of(scores, name) for name in self.metrics], axis=1)
        self._scores: dict[str, np.ndarray] = {}  # By method, [values and weights, places, metrics].
        for method, rows in scores.groupby("method", sort=False).indices.items():
            self._scores[method] = np.full((2, len(first), len(self.metrics)), np.nan)
            self._scores[method][:, places[rows]] = values_NK[rows], weights_NK[rows]

    @property
    def annotators(self) -> list[str]:
        return [*sorted(set(self._annotators) - {EVERYONE}), EVERYONE]

    def seed_means(self, method: str, metric: str) -> np.ndarray:
        values_N, weights_N = self._scores[method][..., self.metrics.index(metric)]
        known = ~np.isnan(values_N)
        _, (sums_S, weights_S) = _sums_by(self._seeds[known], [(values_N * weights_N)[known], weights_N[known]])
        return sums_S / weights_S

    def add_difference(self, name: str, method: str, baseline: str) -> None:
        """So that a difference can be compared with another, as methods are."""
        if {method, baseline} <= self._scores.keys():
            self._scores[name] = self._scores[method].copy()
            self._scores[name][0] -= self._scores[baseline][0]

    def each(
        self, pairs: Sequence[tuple[str, str | None]], annotator: str = EVERYONE
    ) -> Iterator[tuple[tuple[str, Any, str], Resampled]]:
        """`estimates`, one by one."""
        names, found = self.estimates(pairs, annotator)
        return ((name, found.take(index)) for index, name in enumerate(names) if found)

    def estimates(
        self, pairs: Sequence[tuple[str, str | None]], annotator: str = EVERYONE
    ) -> tuple[list[tuple[str, Any, str]], Resampled | None]:
        """Method minus baseline wherever both have a score, and the (method, baseline, metric) of each statistic.

        With no baseline, the method's own mean.
        """
        rows = np.flatnonzero((self._annotators == annotator) | (annotator == EVERYONE))
        names: list[tuple[str, Any, str]] = []
        parts = []
        for method, baseline in (pair for pair in pairs if set(filter(None, pair)) <= self._scores.keys()):
            own = self._scores[method][:, rows]
            own[0] -= self._scores[baseline][0, rows] if baseline else 0
            known = np.flatnonzero(~np.isnan(own[0]).all(axis=0))
            names += [(method, baseline, self.metrics[index]) for index in known]
            parts.append(own[..., known])
        if not names:
            return [], None
        values_NK, weights_NK = np.concatenate(parts, axis=-1)
        items, seeds_N, people_N = self._items[rows], self._seeds[rows], self._people[rows]
        return names, self.bootstrap.means(items, values_NK, weights_NK, seeds_N, people_N)
