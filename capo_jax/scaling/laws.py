"""The law `value = limit + amplitude * parameters ** -size_exponent * examples ** -data_exponent`.

Its form is that of Zhang et al., arXiv 2402.17193. docs/reference/report.md describes the fit and its intervals.

Shapes: P points, K terms, D bootstrap draws of the items.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from capo_jax.errors import CapoError
from capo_jax.evaluation.statistics.intervals import Resampled
from capo_jax.scaling import profile

LEAST = 3  # Sizes, or amounts of data.

_EXPONENTS = {"parameters": "size_exponent", "examples": "data_exponent"}
_STRAY_SEED = 4.0  # A seed further from the median than this many robust standard deviations is moved in to there.


class Point(NamedTuple):
    """One size and amount of data. `examples` is NaN if it is not known, and `of_items` None."""

    parameters: float
    examples: float
    values: np.ndarray  # Of each seed.
    of_items: Resampled | None = None


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


class Backtest(NamedTuple):
    """The largest point, and what a law that was fitted without its size predicts for it."""

    parameters: float
    examples: float
    predicted: float
    observed: float

    @property
    def relative_error(self) -> float:
        return abs(self.predicted - self.observed) / self.observed


@dataclasses.dataclass(frozen=True, repr=False)
class Law:
    """`points` must pass `why_no_law`."""

    points: Sequence[Point]

    def __repr__(self) -> str:
        return f"Law({self.formula})"

    @property
    def coefficients(self) -> dict[str, float]:
        exponents = {_EXPONENTS[axis]: float(x) for axis, x in zip(self._axes, self._solution_K[1:], strict=True)}
        return {"limit": float(self._fit.profile.limits_G[self._fit.chosen]), **exponents}

    @property
    def amplitude(self) -> float:
        return float(np.exp(self._solution_K @ self._terms(1, 1)))

    @property
    def has_limit(self) -> bool:
        """If not, the points cannot tell the limit from 0, and the law is a pure power law."""
        return bool(self._fit.chosen)

    @property
    def formula(self) -> str:
        found = self.coefficients
        powers = "".join(f" * {axis}^-{found[_EXPONENTS[axis]]:.3f}" for axis in self._axes)
        return f"{found['limit']:.3f} + " * self.has_limit + f"{self.amplitude:.4g}{powers}"

    @functools.cached_property
    def backtest(self) -> Backtest:
        """With too few sizes, it is the largest amount of data that is left out."""
        axis = next(axis for axis in self._axes if len(_distinct(self.points, axis)) >= LEAST)
        last = max(self.points, key=lambda point: (getattr(point, axis), point.parameters, point.examples))
        rest = [point for point in self.points if getattr(point, axis) < getattr(last, axis)]
        can_tell = _axes(rest) == self._axes and _can_tell_apart(rest)
        predicted = Law(rest).predict(last.parameters, last.examples).value if can_tell else math.nan
        return Backtest(last.parameters, last.examples, predicted, float(last.values.mean()))

    def predict(self, parameters: float, examples: float | None = None) -> Estimate:
        """By default, for the largest amount of data."""
        terms_K = self._asked(parameters, examples)
        value, low, high = self._fit.predict(terms_K)
        found = _widened(value, value - low, high - value, self._over_items(terms_K))
        return found._replace(low=max(found.low, 0.0))

    def minus(self, other: "Law", parameters: float, examples: float | None = None) -> Estimate:
        """The gap to a law of the same sizes, amounts and items. What throws both off alike cancels."""
        laws, terms_K = (self, other), self._asked(parameters, examples)
        values, lows, highs = np.array([law._fit.predict(terms_K) for law in laws]).T
        scales = np.maximum(values - lows, highs - values) / [law._fit.reach for law in laws]
        misfit = np.linalg.norm(scales[0] * self._fit.misfit_P - scales[1] * other._fit.misfit_P)
        seeds = np.linalg.norm(scales * [law._settled[1] for law in laws])
        ours, theirs = (law._over_items(terms_K) for law in laws)
        gap, margin = float(values[0] - values[1]), float(max(misfit, seeds))
        paired = ours._replace(estimate=gap, draws_D=ours.draws_D - theirs.draws_D) if ours and theirs else None
        return _widened(gap, margin, margin, paired)

    @functools.cached_property
    def _axes(self) -> list[str]:
        return _axes(self.points)

    @functools.cached_property
    def _centre(self) -> np.ndarray:
        return _logs(self.points).mean(axis=0)

    def _terms(self, parameters: float, examples: float) -> np.ndarray:
        given = {"parameters": parameters, "examples": examples}
        return np.append(1, self._centre - np.log([given[axis] for axis in self._axes]))

    def _asked(self, parameters: float, examples: float | None) -> np.ndarray:
        examples = max(point.examples for point in self.points) if examples is None else examples
        for axis, asked in zip(_EXPONENTS, (parameters, examples), strict=True):
            if math.isnan(known := getattr(self.points[0], axis)):
                continue
            if not 0 < asked < math.inf:
                raise CapoError(f"{axis} must be a number above 0, not {asked}.")
            if axis not in self._axes and asked != known:
                raise CapoError(f"The law has seen only {known:g} {axis}, so it cannot predict for {asked:g}.")
        return self._terms(parameters, examples)

    @functools.cached_property
    def _terms_PK(self) -> np.ndarray:
        return np.array([self._terms(point.parameters, point.examples) for point in self.points])

    @functools.cached_property
    def _settled(self) -> tuple[np.ndarray, float]:
        """Each point's mean over seeds, and how far the seeds move its logarithm, at 95%."""
        logs = [np.log(point.values) for point in self.points]
        if gaps := [abs(a - b) for own in logs for a, b in itertools.combinations(own, 2)]:
            furthest = _STRAY_SEED * 1.048 * np.median(gaps)  # The factor makes that median a standard deviation.
            for own in (own for own in logs if len(own) > 2):
                own.clip(np.median(own) - furthest, np.median(own) + furthest, out=own)
        means_P, freedom = np.array([np.exp(own).mean() for own in logs]), sum(len(own) - 1 for own in logs)
        if not freedom:
            return means_P, 0.0
        variance = sum(len(own) * own.var() for own in logs) / freedom * np.mean([1 / len(own) for own in logs])
        return means_P, float(special.stdtrit(freedom, 0.975) * variance**0.5)

    @functools.cached_property
    def _fit(self) -> profile.Fit:
        return profile.fit(self._terms_PK, *self._settled)

    @property
    def _solution_K(self) -> np.ndarray:
        return self._fit.profile.coefficients_GK[self._fit.chosen]

    def _over_items(self, terms_K: np.ndarray) -> Resampled | None:
        """The prediction on each draw of the items. A draw shifts and tilts the points, and the law goes with them."""
        known = [point.of_items for point in self.points if point.of_items]
        if len(known) < len(self.points) or min(own.items for own in known) < 2:
            return None
        value = self._fit.profile.values_G(terms_K)[self._fit.chosen]
        with np.errstate(divide="ignore", invalid="ignore"):  # A draw whose loss is 0 is left out.
            shifts_PD = np.log([own.draws_D / own.estimate for own in known])
            draws_D = value * np.exp(terms_K @ np.linalg.pinv(self._terms_PK) @ shifts_PD)
        return Resampled(value, draws_D, min(own.items for own in known))


def _widened(value: float, below: float, above: float, of_items: Resampled | None) -> Estimate:
    """The margins add in squares."""
    _, low, high = of_items.item_interval() if of_items else (value, value, value)
    return Estimate(value, value - math.hypot(below, value - low), value + math.hypot(above, high - value))


def _distinct(points: Sequence[Point], axis: str) -> set[float]:
    return {value for point in points if not math.isnan(value := getattr(point, axis))}


def _axes(points: Sequence[Point]) -> list[str]:
    return [axis for axis in _EXPONENTS if len(_distinct(points, axis)) > 1]


def _logs(points: Sequence[Point]) -> np.ndarray:
    axes = _axes(points)
    return np.log([[getattr(point, axis) for axis in axes] for point in points])


def _can_tell_apart(points: Sequence[Point]) -> bool:
    logs = _logs(points)
    return np.linalg.matrix_rank(logs - logs.mean(axis=0), tol=1e-6) == logs.shape[1]


def why_no_law(points: Sequence[Point]) -> str:
    """Empty if the points give one."""
    sizes, amounts = (len(_distinct(points, axis)) for axis in _EXPONENTS)
    if max(sizes, amounts) < LEAST:
        return f"A law needs {LEAST} sizes or {LEAST} amounts of data, and there are {sizes} size(s)."
    if len(points) <= len(_axes(points)) + 1 or not _can_tell_apart(points):
        return "Size and data change together, so a law cannot tell them apart. Run some size with several amounts."
    return ""


def fit_law(frame: pd.DataFrame) -> Law:
    """`frame` has a row for each run, with `parameters`, a loss as `value`, and optionally `examples` and `seed`."""
    if missing := [name for name in ("parameters", "value") if name not in frame]:
        raise CapoError(f"fit_law needs a column {missing[0]!r}. There are: {', '.join(map(str, frame.columns))}.")
    axes = [axis for axis in _EXPONENTS if axis in frame]
    numbers = frame[[*axes, "value"]].apply(pd.to_numeric, errors="coerce").astype(float)
    for name, column in numbers.items():
        if len(wrong := frame[name][~column.between(0, math.inf, inclusive="neither")]):
            raise CapoError(f"fit_law needs numbers above 0, and row {wrong.index[0]} has {name} = {wrong.iloc[0]}.")
    if "seed" in frame and len(again := frame.index[frame.duplicated([*axes, "seed"])]):
        raise CapoError(
            f"Row {again[0]} has the {', '.join(axes)} and seed of an earlier one. "
            "Give fit_law the rows of one method, metric, annotator and split."
        )
    runs = numbers.reindex(columns=[*_EXPONENTS, "value"]).groupby(list(_EXPONENTS), dropna=False).value
    points = [Point(float(size), float(examples), own.to_numpy()) for (size, examples), own in runs]
    if reason := why_no_law(points):
        raise CapoError(reason)
    return Law(points)
