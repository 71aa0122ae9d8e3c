"""Multistart maximization, because the likelihood can have many local maxima."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import lapack

from .maximize_likelihood import MIN_NOISE, LikelihoodResult, maximize_likelihood
from .profile import Profile, ProfileLikelihood, ProfilePoint
from .subset import MAX_CANDIDATES, compute_subset_noise

_MIN_EIGENVALUE_RATIO = 5.0  # minimum ratio of the last factor's eigenvalue to the next one
_HEYWOOD_NOISE = 1e-3  # local maxima often differ in which columns have less noise than this
_COLLINEAR_NOISE = 0.05  # the median noise fraction below which the columns are nearly collinear


def maximize_from_starts(
    profile: Profile,
    degrees_of_freedom: int,
    tolerance: float,
    max_iter: int,
) -> LikelihoodResult:
    """Maximize from the principal components, then from other starts unless there is a gap."""
    best = maximize_likelihood(profile, np.ones(profile.column_count), tolerance, max_iter)
    if _has_spectral_gap(
        best.point, profile.factor_count, profile.column_count / degrees_of_freedom
    ):
        return best
    for start in _generate_starts(profile, best.point):
        result = maximize_likelihood(profile, start, tolerance, max_iter, best_point=best.point)
        # On a tie keep the earlier start, so that rounding does not change the result.
        if result.point.loss < best.point.loss - 10 * max(tolerance, result.point.rounding):
            best = result
    return best


def _has_spectral_gap(point: ProfilePoint, factor_count: int, aspect_ratio: float) -> bool:
    """Return True if the factors' eigenvalues are well separated from the remaining ones.

    The required ratio grows if the next eigenvalue is larger than noise can explain.
    """
    if point.noise.min() < _HEYWOOD_NOISE:
        return False
    last_value, next_value = point.values[factor_count - 1 : factor_count + 1]
    noise_edge = (1 + aspect_ratio**0.5) ** 2  # the edge of the Marchenko-Pastur law
    return bool(last_value > _MIN_EIGENVALUE_RATIO * next_value * max(1, next_value / noise_edge))


def _generate_starts(profile: Profile, point: ProfilePoint) -> Iterator[np.ndarray]:
    if np.median(point.noise) < _COLLINEAR_NOISE and profile.factor_count <= MAX_CANDIDATES // 4:
        yield compute_subset_noise(profile)
    if isinstance(profile, ProfileLikelihood):
        yield _compute_residual_variances(profile.correlation)
    # Random noise favors other columns than the earlier starts, and is scale-invariant.
    yield np.exp(np.random.default_rng(0).uniform(-4, 0, profile.column_count))


def _compute_residual_variances(correlation: np.ndarray) -> np.ndarray:
    """Return 1 - R² of each column regressed on the others, an upper bound on its noise."""
    lower, _ = lapack.dpotrf(correlation + 1e-9 * np.eye(len(correlation)), lower=True)
    inverse, _ = lapack.dtrtri(lower, lower=True)
    return np.clip(1 / np.einsum("ij,ij->j", inverse, inverse), MIN_NOISE, 1)
