"""Least squares for `value = limit + exp(terms @ coefficients)`, at every limit that the points allow.

For one limit the logarithm of the rest is linear, so all limits are solved at once. Residuals are of log values.

Shapes: G limits, P points, K terms. The first term is a constant, and the others' coefficients are 0 or more.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

_LIMITS = 65
_ZOOMS = 4
_OUTLIER = 3.0  # A point further off than this many robust standard deviations counts as if it were that far.
_ROUNDS = 10
_SMALLEST_ERROR = 1e-9


class Profile(NamedTuple):
    """
    Attributes:
        inverses_GKK: The coefficients' covariance, for points of unit variance.
        residuals_GP: Times the root of each point's weight.
    """

    limits_G: np.ndarray
    coefficients_GK: np.ndarray
    inverses_GKK: np.ndarray
    residuals_GP: np.ndarray

    @property
    def squares_G(self) -> np.ndarray:
        return np.square(self.residuals_GP).sum(axis=1)

    def values_G(self, terms_K: np.ndarray) -> np.ndarray:
        return self.limits_G + np.exp(self.coefficients_GK @ terms_K)


class Fit(NamedTuple):
    """
    Attributes:
        profile: Its first limit is 0, which is the pure power law.
        chosen: The place in it of the best limit, or 0 where the points cannot tell that from 0.
        reach: How far a point may lie from the law, in log value, at 95%. NaN if no point is spare.
        misfit_P: The residuals, scaled so that their norm is the reach that they alone would give.
    """

    profile: Profile
    chosen: int
    reach: float
    misfit_P: np.ndarray

    def predict(self, terms_K: np.ndarray) -> tuple[float, float, float]:
        """The value, and the lowest and highest of any law that fits about as well as the best one."""
        profile, squares_G = self.profile, self.profile.squares_G
        values_G, spare_G = profile.values_G(terms_K), self.reach**2 - (squares_G - squares_G.min())
        leverages_G = np.square(1 - profile.limits_G / values_G) * (profile.inverses_GKK @ terms_K @ terms_K)
        # A new size lies off the law as the known ones do.
        margins_G = np.sqrt(np.maximum(spare_G, 0) * (1 + leverages_G))
        allowed_G = ~(spare_G < 0)
        lows_G, highs_G = values_G * np.exp(-margins_G), values_G * np.exp(np.minimum(margins_G, 100))
        return float(values_G[self.chosen]), float(lows_G[allowed_G].min()), float(highs_G[allowed_G].max())


def fit(terms_PK: np.ndarray, values_P: np.ndarray, seed_reach: float) -> Fit:
    """`seed_reach` is how far the seeds alone move a point, in log value, at 95%."""
    terms, weights_P = terms_PK.shape[1], np.ones(len(values_P))
    for _ in range(_ROUNDS):
        found = _fit_weighted(terms_PK, values_P, weights_P, seed_reach)
        sizes_P = np.abs(found.profile.residuals_GP[found.profile.squares_G.argmin()]) / np.sqrt(weights_P)
        if not len(spare := np.sort(sizes_P)[terms + 1 :]):  # A fit can always pass through the others.
            break
        scale = max(1.4826 * np.median(spare), seed_reach / 2, _SMALLEST_ERROR)
        before_P, weights_P = weights_P, np.square(_OUTLIER * scale / np.maximum(sizes_P, _OUTLIER * scale))
        if np.allclose(weights_P, before_P, rtol=0.01):
            break
    return found


def _fit_weighted(terms_PK: np.ndarray, values_P: np.ndarray, weights_P: np.ndarray, seed_reach: float) -> Fit:
    """The limits are tried on a grid, which closes in on those that the points allow."""
    points, terms = terms_PK.shape
    # A limit that uses up the last spare point leaves nothing to show that it is wrong.
    can_test_limit = points > terms + 1
    freedom = points - terms - can_test_limit
    scale = special.stdtrit(freedom, 0.975) / np.sqrt(freedom) if freedom else np.nan
    limits_G = np.append(0, values_P.min() * (1 - np.geomspace(1, 1e-4, _LIMITS)))
    for _ in range(_ZOOMS):
        profile = _solve(terms_PK, values_P, weights_P, limits_G)
        squares_G = profile.squares_G
        best = int(squares_G.argmin()) if can_test_limit else 0
        misfit_P = scale * profile.residuals_GP[best]
        reach = float(np.max([np.linalg.norm(misfit_P), seed_reach, _SMALLEST_ERROR]))
        allowed = np.flatnonzero(~(squares_G - squares_G.min() > reach**2))
        if len(allowed) > _LIMITS / 2:
            break
        lowest, highest = limits_G[[max(allowed[0] - 1, 0), min(allowed[-1] + 1, _LIMITS)]]
        limits_G = np.append(0, np.linspace(lowest, highest, _LIMITS))
    return Fit(profile, best if allowed[0] > 0 else 0, reach, misfit_P)


def _solve(terms_PK: np.ndarray, values_P: np.ndarray, weights_P: np.ndarray, limits_G: np.ndarray) -> Profile:
    rests_GP, identity_KK = values_P - limits_G[:, None], np.eye(terms_PK.shape[1])
    weights_GP = weights_P * np.square(rests_GP / values_P)  # An error in log rest is this much smaller in log value.
    normals_GKK = np.einsum("gp,pk,pj->gkj", weights_GP, terms_PK, terms_PK)
    sums_GK = (weights_GP * np.log(rests_GP)) @ terms_PK
    free_GK = np.ones_like(sums_GK, bool)
    for _ in identity_KK:  # An exponent that comes out below 0 is held at 0, and the others are solved again.
        held_GKK = np.where(free_GK[:, :, None] & free_GK[:, None], normals_GKK, identity_KK)
        coefficients_GK = np.linalg.solve(held_GKK, (sums_GK * free_GK)[..., None])[..., 0]
        free_GK[:, 1:] &= coefficients_GK[:, 1:] >= 0
    fitted_GP = limits_G[:, None] + np.exp(coefficients_GK @ terms_PK.T)
    residuals_GP = np.sqrt(weights_P) * np.log(values_P / fitted_GP)
    return Profile(limits_G, coefficients_GK, np.linalg.inv(normals_GKK), residuals_GP)
