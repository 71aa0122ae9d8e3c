"""The leading singular values and right singular vectors of X, without centering."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastml._data import require_memory
from fastml._linalg.block_lanczos import StoppingRule
from fastml._linalg.eigen import complete_basis, compute_signs
from fastml._matrix import DesignMatrix, compute_row_norms
from fastml._matrix.weights import sum_weights
from fastml.decomposition.coordinates import compute_coordinates
from fastml.decomposition.pca.axes import compute_axes_from_summary, compute_principal_axes
from fastml.decomposition.pca.moments import PrincipalAxes
from fastml.moments.factored import MAX_STORED_ORDER, FactoredMoments
from fastml.moments.factoring import compute_factored_moments

_MAX_CANCELLATION = 1e3  # of a sum of squares about zero, over that about the mean


class TruncatedSVDResult(NamedTuple):
    """Orthonormal `components` as rows, and for each the variance of X along it."""

    components: np.ndarray
    singular_values: np.ndarray
    explained_variance: np.ndarray
    explained_variance_ratio: np.ndarray


def fit_svd_from_matrix(
    X: DesignMatrix, weights: np.ndarray | None, component_count: int, rule: StoppingRule
) -> tuple[TruncatedSVDResult, FactoredMoments | None]:
    """Return the truncated SVD of X, and its moments if they are small enough to store."""
    n, d = X.shape
    _check_component_count(component_count, d)
    if d <= min(n, MAX_STORED_ORDER):
        summary = compute_factored_moments(X, weights)
        return fit_svd_from_summary(summary, component_count), summary
    axes = compute_principal_axes(X, weights, min(component_count, n), center=False, rule=rule)
    components, singular_values = _select_components(axes, component_count)
    X_centered, total_weight = X.center_columns(weights), sum_weights(weights, n)
    total_norm = compute_row_norms(X_centered.column_norms[None]).item()
    # The scatter along a component is its squared singular value, less the share of the mean.
    mean_norms = total_weight**0.5 * abs(np.einsum("ij,j", components, X_centered.mean))
    norms = np.sqrt((singular_values - mean_norms).clip(0)) * np.sqrt(singular_values + mean_norms)
    if (is_canceled := singular_values > _MAX_CANCELLATION**0.5 * norms).any():
        mean = X_centered.origin, X_centered.offset
        scores = compute_coordinates(X, components[is_canceled].T, *mean, np.dtype(np.float64))
        if weights is not None:
            scores *= np.sqrt(weights)[:, None]
        norms[is_canceled] = compute_row_norms(scores.T)
    return _build_result(components, singular_values, norms, total_norm, total_weight), None


def fit_svd_from_summary(summary: FactoredMoments, component_count: int) -> TruncatedSVDResult:
    """Return the truncated SVD of the rows that have the centered `summary`."""
    _check_component_count(component_count, len(summary.eps))
    gram_factor = summary.root()
    uncentered = replace(summary, scatter=None, roots=(gram_factor,)).about_zero()
    axes = compute_axes_from_summary(uncentered, component_count)
    components, singular_values = _select_components(axes, component_count)
    norms = compute_row_norms(components @ gram_factor.T)
    total_norm = compute_row_norms(gram_factor.reshape(1, -1)).item()
    return _build_result(components, singular_values, norms, total_norm, summary.weights.item())


def _check_component_count(component_count: int, column_count: int) -> None:
    if component_count > column_count:
        raise ValueError(f"n_components({component_count}) must be <= n_features({column_count}).")
    description = f"{component_count} components of {column_count}"
    require_memory(16 * component_count * column_count, description, "reduce n_components")


def _select_components(axes: PrincipalAxes, component_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the components and singular values, extended with null directions if needed."""
    components = complete_basis(axes.directions[:component_count], component_count)
    singular_values = np.zeros(component_count)
    singular_values[: len(axes.singular_values)] = axes.singular_values[:component_count]
    return np.multiply(components, compute_signs(components.T)[:, None], order="C"), singular_values


@np.errstate(over="ignore")
def _build_result(
    components: np.ndarray,
    singular_values: np.ndarray,
    norms: np.ndarray,
    total_norm: float,
    total_weight: float,
) -> TruncatedSVDResult:
    """Convert the `norms` of the centered scores, and `total_norm` of centered X, to variances."""
    ratios = (norms / (total_norm or 1.0)) ** 2
    return TruncatedSVDResult(components, singular_values, norms**2 / total_weight, ratios)
