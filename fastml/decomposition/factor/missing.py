"""Factor analysis of rows with missing values."""

import numpy as np

from fastml._data import ArrayLike, as_matrix, as_weights
from fastml._matrix import DesignMatrix
from fastml._matrix.weight_statistics import compute_effective_row_count, compute_weight_statistics
from fastml._matrix.weights import sum_weights
from fastml.decomposition.missing import (
    FactorModel,
    IncompleteRows,
    maximize_observed_likelihood,
    read_incomplete_rows,
    score_incomplete_rows,
    transform_incomplete_rows,
)
from fastml.decomposition.missing.maximize import ObservedFit
from fastml.decomposition.missing.rows import check_factor_count
from fastml.decomposition.pca.missing import fit_isotropic_model
from fastml.moments import FactoredMoments

from .fit import (
    CONSTANT_NOISE,
    ColumnStatistics,
    FactorSettings,
    build_factor_result,
    fit_factors_from_matrix,
    get_factor_count,
    standardize_initial_noise,
)
from .result import FactorResult

_MIN_INITIAL_NOISE = 0.02
_MIN_SIGNAL = 1e-6  # the ratio of a factor's variance to the noise below which it is set to 0


def fit_factors_with_missing(
    X: DesignMatrix, settings: FactorSettings, sample_weight: ArrayLike | None
) -> tuple[FactorResult, FactoredMoments | None]:
    """Do `fit_factors_from_matrix` by the likelihood of the values of X that are not NaN."""
    rows, d = read_incomplete_rows(X, as_weights(sample_weight, X.row_count)), X.column_count
    if rows.is_observed.all():
        return fit_factors_from_matrix(X.select_rows(rows.indices), settings, rows.weights)[0], None
    varying, row_count = np.flatnonzero(rows.std), count_effective_rows(rows)
    factor_count = get_factor_count(settings, len(rows.values), row_count, d)
    initial_noise = standardize_initial_noise(settings, rows.std)
    model, losses = FactorModel(np.empty((0, 0)), np.empty(0), np.empty(0)), [0.0]
    if len(varying):
        model, losses = _fit_varying_columns(
            select_varying_columns(rows), factor_count, initial_noise, settings
        )
    offset = rows.offset.copy()
    offset[varying] += model.mean * rows.std[varying]
    # The density of X differs from that of the standardized varying columns by a constant factor.
    log_units = np.full(d, 0.5 * np.log(2 * np.pi * CONSTANT_NOISE))
    log_units[varying] = np.log(rows.std[varying])
    fractions = np.average(rows.is_observed, axis=0, weights=rows.weights)
    is_active = (1 / model.noise) @ model.loadings**2 > _MIN_SIGNAL
    return build_factor_result(
        model.loadings[:, is_active],
        model.noise,
        -row_count * (np.array(losses) + fractions @ log_units),
        ColumnStatistics(row_count, rows.origin, offset, rows.std),
        factor_count,
        settings,
    ), None


def transform_with_missing(result: FactorResult, X: DesignMatrix) -> np.ndarray:
    """Return the mean of the factors, given the values of each row that are not NaN."""
    model = _make_factor_model(result)
    return transform_incomplete_rows(X, model, result.mean_remainder, result._rotated_axes)


def score_with_missing(result: FactorResult, X: DesignMatrix) -> np.ndarray:
    """Return the log-density of the values of each row that are not NaN."""
    return score_incomplete_rows(X, _make_factor_model(result), result.mean_remainder)


def _make_factor_model(result: FactorResult) -> FactorModel:
    return FactorModel(result.unrotated.T, result.mean, result.noise_variance)


def count_effective_rows(rows: IncompleteRows) -> float:
    """Return the number of rows, which for real weights is Kish's effective number."""
    total_weight = sum_weights(rows.weights, len(rows.values))
    return compute_effective_row_count(compute_weight_statistics(rows.weights), total_weight)


def select_varying_columns(rows: IncompleteRows) -> IncompleteRows:
    """Return `rows` without their constant columns."""
    if rows.std.all():
        return rows
    fields = "values", "is_observed", "origin", "offset", "std"
    return rows._replace(**{f: getattr(rows, f).compress(rows.std > 0, axis=-1) for f in fields})


def _fit_varying_columns(
    rows: IncompleteRows,
    factor_count: int,
    initial_noise: np.ndarray | None,
    settings: FactorSettings,
) -> ObservedFit:
    if (k := check_factor_count(rows, factor_count)) == len(rows.std) - 1:
        return fit_isotropic_model(rows, k)
    # Start from the fit of the mean-imputed rows, whose variances are the observed fractions.
    fractions = np.average(rows.is_observed, axis=0, weights=rows.weights)
    start_settings = FactorSettings(
        k, tol=1.0, noise_variance_init=None if initial_noise is None else initial_noise * fractions
    )
    start = fit_factors_from_matrix(as_matrix(rows.values), start_settings, rows.weights)[0]
    noise = np.maximum(start.noise_variance / fractions, _MIN_INITIAL_NOISE)
    loadings = (start.unrotated / np.sqrt(fractions)).T
    # `tol` bounds the remaining log-likelihood increase, which one step can underestimate.
    tolerance = 1e-4 * settings.tol / max(count_effective_rows(rows), len(rows.values))
    return maximize_observed_likelihood(
        rows, loadings, noise, tolerance, settings.max_iter, "Raise max_iter or tol."
    )
