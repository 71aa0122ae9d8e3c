"""Probabilistic PCA of rows with missing values."""

import numpy as np

from fastml._data import ArrayLike, as_matrix, as_weights
from fastml._linalg.block_lanczos import StoppingRule
from fastml._linalg.eigen import complete_basis
from fastml._matrix import DesignMatrix
from fastml._matrix.weight_statistics import compute_weight_statistics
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
from fastml.decomposition.pca.fit import _resolve_request, fit_pca_from_matrix, select_components
from fastml.decomposition.pca.moments import PrincipalAxes
from fastml.decomposition.pca.result import PCAResult
from fastml.moments import FactoredMoments


def fit_pca_with_missing(
    X: DesignMatrix, n_components: object, sample_weight: ArrayLike | None, rule: StoppingRule
) -> tuple[PCAResult, FactoredMoments | None]:
    """Do `fit_pca_from_matrix` by the likelihood of the values of X that are not NaN."""
    rows, d = read_incomplete_rows(X, as_weights(sample_weight, X.row_count)), X.column_count
    if rows.is_observed.all():
        return fit_pca_from_matrix(X.select_rows(rows.indices), n_components, rows.weights, rule)[
            0
        ], None
    n, statistics = len(rows.values), compute_weight_statistics(rows.weights)
    total_weight = sum_weights(rows.weights, n)
    request, _ = _resolve_request(n_components, n, d, total_weight, statistics, n)
    scale = rows.std.max()
    rows.values[:] *= rows.std / (scale or 1.0)

    def fit_axes(component_count: int) -> PrincipalAxes:
        model = fit_isotropic_model(rows, component_count).model
        norms, noise = np.linalg.norm(model.loadings, axis=0), model.noise[0]
        directions = np.linalg.qr(model.loadings).Q.T
        if component_count == d:
            directions, norms = complete_basis(directions, d), np.append(norms, 0.0)
        unit = scale * total_weight**0.5
        residual_norm = unit * np.sqrt(noise * (d - component_count))
        offset = rows.offset + scale * model.mean
        singular_values = unit * np.sqrt(norms**2 + noise)
        return PrincipalAxes(singular_values, directions, residual_norm, rows.origin, offset)

    if not isinstance(request, int):  # count the components of the unrestricted covariance
        request = len(
            select_components(fit_axes(d), request, total_weight, statistics, d).components
        )
    return select_components(fit_axes(request), request, total_weight, statistics, d), None


def fit_isotropic_model(rows: IncompleteRows, component_count: int) -> ObservedFit:
    """Fit ``rows.values``. With d - 1 components or more, the covariance is unrestricted."""
    k = check_factor_count(rows, component_count)
    start, d = fit_pca_from_matrix(as_matrix(rows.values), k, rows.weights)[0], len(rows.std)
    # Mean imputation shrinks the loadings, and its errors count as noise.
    variances = start.explained_variance
    noise = start.noise_variance * (min(len(rows.values), d) - k) / (d - k)
    noise = max(noise, 1e-3 * variances[-1:].sum())
    loadings = start.components.T * np.sqrt(np.maximum(variances - noise, 0))
    loadings /= np.sqrt(rows.is_observed.mean(axis=0))[:, None]
    return maximize_observed_likelihood(rows, loadings, np.array([noise]))


def transform_with_missing(result: PCAResult, X: DesignMatrix, *, whiten: bool) -> np.ndarray:
    """Return the coordinates of X, with each NaN replaced by its conditional mean."""
    model, axes = _make_factor_model(result), result._compute_axes(whiten)
    coordinates = transform_incomplete_rows(X, model, result.mean_remainder, axes)
    if not (whiten or result.singular_values.all()):
        result._zero_rounding_errors(coordinates, X.eps)
    return coordinates.astype(X.dtype, copy=False)


def score_with_missing(result: PCAResult, X: DesignMatrix) -> np.ndarray:
    """Return the log-density of the values of each row that are not NaN."""
    scores = score_incomplete_rows(X, _make_factor_model(result), result.mean_remainder)
    return scores.astype(X.dtype, copy=False)


def _make_factor_model(result: PCAResult) -> FactorModel:
    """Return the Gaussian model of `result` in the form of factors and isotropic noise."""
    variances, noise = result._compute_density_variances()
    noise = noise or float(variances.min())
    loadings = result.components.T * np.sqrt(np.maximum(variances - noise, 0))
    return FactorModel(loadings, result.mean, np.full(len(result.mean), noise))
