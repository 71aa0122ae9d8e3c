"""Factor analysis from `Moments`, or from X if it is wide."""

from typing import NamedTuple

import numpy as np

from fastml._data import ArrayLike, as_weights, require_memory
from fastml._linalg.eigen import compute_signs
from fastml._linalg.eigen_refinement import add_compensated, insert_zero_rows, select_submatrix
from fastml._linalg.rounding import EPS, find_varying_columns
from fastml._matrix import CenteredMatrix, DesignMatrix
from fastml._matrix.weight_statistics import compute_effective_row_count, compute_weight_statistics
from fastml._threading import configure_blas_threads, limit_blas_threads
from fastml.moments import Moments, compute_moments
from fastml.moments.factored import MAX_STORED_ORDER, FactoredMoments
from fastml.optimize.result import warn_unconverged

from .maximize_likelihood import MIN_NOISE, LikelihoodResult, maximize_likelihood
from .multistart import maximize_from_starts
from .profile import DualProfileLikelihood, Profile, ProfileLikelihood, ProfilePoint
from .result import FactorResult
from .rotation import find_rotation

CONSTANT_NOISE = 1e-12  # given to a constant column, as in scikit-learn


class FactorSettings(NamedTuple):
    """The validated parameters of `FactorAnalysis`."""

    n_components: int | None = None
    rotation: str | None = None
    tol: float = 1e-2
    max_iter: int = 1000
    noise_variance_init: np.ndarray | None = None
    kaiser_normalization: bool = False


class ColumnStatistics(NamedTuple):
    row_count: float  # effective, if the rows have weights
    origin: np.ndarray
    offset: np.ndarray
    std: np.ndarray  # standard deviations


def fit_factors_from_matrix(
    X: DesignMatrix, settings: FactorSettings, sample_weight: ArrayLike | None
) -> tuple[FactorResult, FactoredMoments | None]:
    """Return the fit of `X`, and its moments if they are available and small enough to store."""
    weights = as_weights(sample_weight, X.row_count)
    if X.column_count > max(X.row_count, 64):
        with limit_blas_threads():
            return _fit_wide(X, weights, settings), None
    moments = compute_moments(X, weights)
    stored_moments = (
        FactoredMoments.of_moments(moments, X.eps) if X.column_count <= MAX_STORED_ORDER else None
    )
    return fit_factors_from_moments(moments, settings, X.eps), stored_moments


def fit_factors_from_moments(
    moments: Moments, settings: FactorSettings, eps: np.ndarray | float = EPS
) -> FactorResult:
    """Fit the data that `moments` summarizes; `eps` is the machine epsilon of each column."""
    d = len(moments.scatter)
    require_memory(4 * 8 * d * d, f"the {d} x {d} correlation matrix", "use fewer columns of X")
    correlation, norms = compute_varying_correlation(moments, eps)
    row_count = compute_effective_row_count(moments.weight_statistics, moments.weight)
    factor_count = get_factor_count(settings, moments.count, row_count, d)
    column_statistics = ColumnStatistics(
        row_count, moments.origin, moments.offset, norms / moments.weight**0.5
    )
    with configure_blas_threads(len(correlation)):
        return _fit_profile(
            ProfileLikelihood(correlation, factor_count),
            column_statistics,
            moments.count - 1,
            settings,
        )


def compute_varying_correlation(
    moments: Moments, eps: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the correlations of the varying columns, and all norms, which are 0 for the others."""
    norms = np.sqrt(moments.scatter.diagonal())
    norms *= find_varying_columns(eps, moments.origin, norms / moments.weight**0.5)
    varying = np.flatnonzero(norms)
    correlation = select_submatrix(moments.scatter, varying) / norms[varying]
    correlation /= norms[varying, None]
    np.fill_diagonal(correlation, 1)
    return correlation, norms


def _fit_wide(
    X: DesignMatrix, weights: np.ndarray | None, settings: FactorSettings
) -> FactorResult:
    X_centered = CenteredMatrix(X, weights)
    norms, d = X_centered.column_norms, X.column_count
    is_overflow = bool(norms.max() > 1e150)
    if is_overflow or norms.min(where=norms > 0, initial=1) < 1e-140:
        raise X.make_magnitude_error(is_overflow=is_overflow, is_weighted=weights is not None)
    statistics = compute_weight_statistics(weights)
    total_weight = statistics["total"] if statistics else X.row_count
    row_count = compute_effective_row_count(statistics, total_weight)
    factor_count = get_factor_count(settings, X_centered.max_rank + 1, row_count, d)
    require_memory(
        5 * 8 * factor_count * d, f"{factor_count} factors of {d} columns", "reduce n_components"
    )
    column_statistics = ColumnStatistics(
        row_count, X_centered.origins[0], X_centered.offsets[0], norms / total_weight**0.5
    )
    return _fit_profile(
        DualProfileLikelihood(X_centered, factor_count),
        column_statistics,
        X_centered.max_rank,
        settings,
    )


def get_factor_count(
    settings: FactorSettings, row_count: int, effective_row_count: float, column_count: int
) -> int:
    if row_count < 2:
        raise ValueError(f"Factor analysis needs at least 2 rows, but X has {row_count} sample.")
    # Duplicate rows add only zero factors, so limit the effect of large weights.
    max_count = min(column_count, max(row_count, min(int(effective_row_count), 4 * row_count)))
    return max_count if settings.n_components is None else min(settings.n_components, max_count)


def standardize_initial_noise(settings: FactorSettings, std: np.ndarray) -> np.ndarray | None:
    """Return any `noise_variance_init` of the varying columns, as fractions of their variance."""
    if (noise := settings.noise_variance_init) is None:
        return None
    if noise.shape != std.shape:
        raise ValueError(
            "noise_variance_init dimension does not match the number of features: "
            f"expected shape {std.shape}, got {noise.shape}."
        )
    return np.clip(noise[std > 0] / std[std > 0] ** 2, MIN_NOISE, 1e8)


def _fit_profile(
    profile: Profile, column_statistics: ColumnStatistics, max_rank: int, settings: FactorSettings
) -> FactorResult:
    std = column_statistics.std
    point, losses, converged = _find_optimum(
        profile, column_statistics, max_rank, standardize_initial_noise(settings, std), settings
    )
    if not converged:
        warn_unconverged("Factor analysis", len(losses), float(np.linalg.norm(point.gradient)))
    constant = np.log(2 * np.pi * np.where(std, std * std, CONSTANT_NOISE)).sum()
    history = -0.5 * column_statistics.row_count * (np.array(losses) + constant)
    return build_factor_result(
        point.compute_loadings(),
        point.noise,
        history,
        column_statistics,
        profile.factor_count,
        settings,
    )


def build_factor_result(
    standardized: np.ndarray,
    noise_fractions: np.ndarray,
    history: np.ndarray,
    column_statistics: ColumnStatistics,
    factor_count: int,
    settings: FactorSettings,
) -> FactorResult:
    """Restore the units of the varying columns' `standardized` loadings, and rotate them."""
    d, varying = len(column_statistics.std), np.flatnonzero(column_statistics.std)
    std = column_statistics.std[varying]
    standardized *= compute_signs(standardized) if len(varying) else 1
    active_count = standardized.shape[1]
    loadings = np.zeros((factor_count, d))
    loadings[:active_count] = insert_zero_rows(standardized * std[:, None], varying, d).T
    rotation = np.eye(factor_count)
    components: np.ndarray = loadings
    if settings.rotation and active_count > 1:
        rotation[:active_count, :active_count] = find_rotation(
            settings.rotation, standardized, std, normalize=settings.kaiser_normalization
        )
        components = np.linalg.solve(rotation, loadings)
    noise = np.full(d, CONSTANT_NOISE)
    noise[varying] = noise_fractions * std**2
    mean, remainder = add_compensated(column_statistics.origin, column_statistics.offset)
    return FactorResult(components, noise, mean, remainder, loadings, rotation, history)


def _find_optimum(
    profile: Profile,
    column_statistics: ColumnStatistics,
    max_rank: int,
    initial_noise: np.ndarray | None,
    settings: FactorSettings,
) -> LikelihoodResult:
    varying_count, factor_count = profile.column_count, profile.factor_count
    if factor_count == 0 or varying_count == 0:
        no_axes = np.empty((varying_count, 0))
        point = ProfilePoint(
            np.ones(varying_count),
            varying_count,
            np.zeros(varying_count),
            np.empty(0),
            no_axes,
            no_axes,
        )
    elif factor_count >= min(max_rank, varying_count - 1):
        point = _compute_exact_fit(profile, max_rank)
    else:
        # `tol` bounds the remaining log-likelihood increase, which one step can underestimate.
        tolerance = 1e-3 * settings.tol * 2 / max(column_statistics.row_count, max_rank)
        if initial_noise is not None:
            return maximize_likelihood(profile, initial_noise, tolerance, settings.max_iter)
        return maximize_from_starts(profile, max_rank, tolerance, settings.max_iter)
    return LikelihoodResult(point, [point.loss], True)


def _compute_exact_fit(profile: Profile, max_rank: int) -> ProfilePoint:
    """Return an exact fit: with enough factors, equal noise up to the minimum eigenvalue is one."""
    varying_count, min_eigenvalue = profile.column_count, 0.0
    if varying_count <= max_rank:
        min_eigenvalue = profile(np.ones(varying_count), None, 0).values[varying_count - 1]
        # keeps the last factor nonzero
        min_eigenvalue /= 2 if profile.factor_count >= varying_count else 1
    return profile(np.full(varying_count, max(min_eigenvalue, MIN_NOISE)), None, 0)
