"""Trends over model size. Each fit is made again on every bootstrap draw, which is the same at all sizes."""

from collections.abc import Sequence

import numpy as np

from capo_jax.evaluation.statistics import Interval, Resampled

SIZES_FOR_SLOPE = 3
SIZES_FOR_POWER_LAW = 5

_EXPONENTS = np.geomspace(0.01, 3, 400)


def trend(sizes: Sequence[float], points: Sequence[Resampled]) -> tuple[str, Interval] | None:
    """The "difference" of two sizes (the larger minus the smaller), or a "slope" for each tenfold growth."""
    if len(set(sizes)) < 2:
        return None
    centred = np.log10(sizes) - np.log10(sizes).mean()
    weights = centred / np.square(centred).sum()
    # The weights sum to zero only up to rounding, which would give equal values an interval that excludes zero.
    values_SD = _stack(points)
    slopes_D = weights @ (values_SD - values_SD[0])
    if len(set(sizes)) < SIZES_FOR_SLOPE:
        return "difference", _interval(np.ptp(centred) * slopes_D, points)
    return "slope", _interval(slopes_D, points)


def power_law(sizes: Sequence[float], points: Sequence[Resampled]) -> dict[str, Interval] | None:
    """The limit c and the exponent b of y = c + a N^-b, by least squares. None with too few sizes."""
    if len(set(sizes)) < SIZES_FOR_POWER_LAW:
        return None
    # For a given exponent the fit is linear, so all draws are solved at once over a grid of exponents.
    values_SD = _stack(points)
    terms_ES = (np.array(sizes) / min(sizes)) ** -_EXPONENTS[:, None]
    centred_ES = terms_ES - terms_ES.mean(axis=1, keepdims=True)
    norms_E = np.square(centred_ES).sum(axis=1)
    products_ED = centred_ES @ values_SD
    best_D = (np.square(products_ED) / norms_E[:, None]).argmax(axis=0)
    scales_D = products_ED[best_D, np.arange(len(best_D))] / norms_E[best_D]
    limits_D = values_SD.mean(axis=0) - scales_D * terms_ES.mean(axis=1)[best_D]
    return {"limit": _interval(limits_D, points), "exponent": _interval(_EXPONENTS[best_D], points)}


def _stack(points: Sequence[Resampled]) -> np.ndarray:
    """[sizes, 1 + draws], with the estimates first."""
    return np.array([np.append(point.estimate, point.draws_D) for point in points])


def _interval(values: np.ndarray, points: Sequence[Resampled]) -> Interval:
    return Resampled(float(values[0]), values[1:], min(point.items for point in points)).interval()
