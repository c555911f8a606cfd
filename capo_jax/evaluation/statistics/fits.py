"""Trends over model size. Each fit is made again on every bootstrap draw, which is the same at all sizes."""

from collections.abc import Sequence

import numpy as np

from capo_jax.evaluation.statistics.intervals import Resampled

SIZES_FOR_SLOPE = 3


def trend(sizes: Sequence[float], points: Sequence[Resampled]) -> tuple[str, Resampled] | None:
    """The "difference" of two sizes (the larger minus the smaller), or a "slope" for each tenfold growth."""
    if len(set(sizes)) < 2:
        return None
    centred = np.log10(sizes) - np.log10(sizes).mean()
    weights = centred / np.square(centred).sum()
    # The weights sum to zero only up to rounding, which would give equal values an interval that excludes zero.
    values_SD = _stack(points)
    slopes_D = weights @ (values_SD - values_SD[0])
    kind, scale = ("slope", 1) if len(set(sizes)) >= SIZES_FOR_SLOPE else ("difference", np.ptp(centred))
    return kind, _resampled(scale * slopes_D, points, *_seed_error(scale * weights, points))


def _seed_error(weights_S: np.ndarray, points: Sequence[Resampled]) -> tuple[float, float]:
    """Of a weighted sum of sizes, each of which trains on its own, with Satterthwaite's degrees of freedom.

    A size that ran with one seed is given the pooled spread of the others.
    """
    seeds_S, variances_S = np.array([(point.seeds, point.seeds * point.seed_error**2) for point in points]).T
    several_S, freedom_S = seeds_S > 1, seeds_S - 1
    if not variances_S.any():
        return 0.0, 1.0
    borrowed = np.square(weights_S[~several_S]).sum() * freedom_S / freedom_S.sum()
    parts = ((np.square(weights_S) / seeds_S + borrowed) * variances_S)[several_S]
    return parts.sum() ** 0.5, parts.sum() ** 2 / max((np.square(parts) / freedom_S[several_S]).sum(), 1e-300) or 1.0


def _stack(points: Sequence[Resampled]) -> np.ndarray:
    """[sizes, 1 + draws], with the estimates first."""
    return np.array([np.append(point.estimate, point.draws_D) for point in points])


def _resampled(values: np.ndarray, points: Sequence[Resampled], *of_seeds: float) -> Resampled:
    items, seeds = min(point.items for point in points), max(point.seeds for point in points)
    return Resampled(values[0], values[1:], items, seeds, *of_seeds)
