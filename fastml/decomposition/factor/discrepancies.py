"""The statistics of the data that a `FactorSummary` compares a factor model with."""

from typing import NamedTuple

import numpy as np

from fastml._data import as_matrix
from fastml._matrix import DesignMatrix
from fastml._matrix.weight_statistics import compute_effective_row_count
from fastml.decomposition.missing import FactorModel, read_incomplete_rows, score_incomplete_rows
from fastml.decomposition.pca.missing import fit_isotropic_model
from fastml.moments import Moments, compute_moments

from .fit import compute_varying_correlation
from .missing import count_effective_rows, select_varying_columns
from .result import FactorResult

_MIN_EIGENVALUE = 1e-12  # relative to the largest; a correlation matrix is singular below it


class Discrepancies(NamedTuple):
    """Twice the mean log-likelihood ratio of the unrestricted covariance to two restricted ones.

    They and `precision` are NaN if the correlation matrix is singular.
    """

    independence: float
    model: float
    correlation: np.ndarray  # of the varying columns
    precision: np.ndarray  # its inverse
    is_varying: np.ndarray
    row_count: float


def _invert_correlation(correlation: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the inverse and the log-determinant, or NaN if `correlation` is singular."""
    values, vectors = np.linalg.eigh(correlation)
    if len(values) and values[0] <= _MIN_EIGENVALUE * values[-1]:
        return np.full_like(correlation, np.nan), np.nan
    return (vectors / values) @ vectors.T, float(np.log(values).sum())


def _standardize_model(
    result: FactorResult, origin: np.ndarray, offset: np.ndarray, std: np.ndarray
) -> FactorModel:
    """Return the model of the varying columns of ``(X - origin - offset) / std``."""
    mean, is_varying = (result.mean - origin) + (result.mean_remainder - offset), std > 0
    std = std[is_varying]
    loadings = (result.unrotated[:, is_varying] / std).T
    return FactorModel(loadings, mean[is_varying] / std, result.noise_variance[is_varying] / std**2)


def compare_with_moments(result: FactorResult, moments: Moments, eps: np.ndarray) -> Discrepancies:
    """Return the discrepancies for the complete rows that `moments` summarizes."""
    correlation, norms = compute_varying_correlation(moments, eps)
    precision, log_determinant = _invert_correlation(correlation)
    std = norms / moments.weight**0.5
    loadings, mean, noise = _standardize_model(result, moments.origin, moments.offset, std)
    discrepancy = np.nan
    if np.isfinite(log_determinant):
        covariance = loadings @ loadings.T + np.diag(noise)
        trace = np.linalg.solve(covariance, correlation + np.outer(mean, mean)).trace()
        discrepancy = np.linalg.slogdet(covariance)[1] - log_determinant + trace - len(noise)
    row_count = compute_effective_row_count(moments.weight_statistics, moments.weight)
    return Discrepancies(-log_determinant, discrepancy, correlation, precision, std > 0, row_count)


def compare_with_rows(
    result: FactorResult, X: DesignMatrix, weights: np.ndarray | None
) -> Discrepancies:
    return compare_with_moments(result, compute_moments(X, weights), X.eps)


def compare_with_incomplete_rows(
    result: FactorResult, X: DesignMatrix, weights: np.ndarray | None
) -> Discrepancies:
    """Return the discrepancies of the likelihoods of the values of X that are not NaN."""
    rows = read_incomplete_rows(X, weights)
    model = _standardize_model(result, rows.origin, rows.offset, rows.std)
    is_varying, rows = rows.std > 0, select_varying_columns(rows)
    (n, d), row_count = rows.values.shape, count_effective_rows(rows)
    if not 0 < d < n:
        undefined = np.full((d, d), np.nan)
        return Discrepancies(np.nan, np.nan, undefined, undefined, is_varying, row_count)
    (loadings, _, noise), losses = fit_isotropic_model(rows, d)
    covariance = loadings @ loadings.T + np.diag(noise)
    std = np.sqrt(covariance.diagonal())
    correlation = covariance / std / std[:, None]
    precision, log_determinant = _invert_correlation(correlation)
    min_loss = losses[-1] if np.isfinite(log_determinant) else np.nan
    standardized = as_matrix(np.where(rows.is_observed, rows.values, np.nan))
    scores = score_incomplete_rows(standardized, model, np.zeros(d))
    observed_count = np.average(rows.is_observed.sum(axis=1), weights=rows.weights)
    independence = observed_count * np.log(2 * np.pi * np.e) - 2 * min_loss
    discrepancy = -2 * (np.average(scores, weights=rows.weights) + min_loss)
    return Discrepancies(independence, discrepancy, correlation, precision, is_varying, row_count)
