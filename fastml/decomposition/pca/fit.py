"""Principal component analysis: validate `n_components`, solve, and select the components."""

from numbers import Integral, Real

import numpy as np

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_weights, require_memory
from fastml._data.sources import BatchStatistics, as_source
from fastml._errors import make_parameter_error
from fastml._linalg.block_lanczos import CONVERGED, StoppingRule
from fastml._linalg.eigen import complete_basis, compute_signs
from fastml._linalg.eigen_refinement import add_compensated
from fastml._matrix import DesignMatrix
from fastml._matrix.weight_statistics import (
    WeightStatistics,
    compute_effective_row_count,
    compute_variance_divisor,
    compute_weight_statistics,
)
from fastml.decomposition.pca.axes import compute_axes_from_summary, compute_principal_axes
from fastml.decomposition.pca.dimension import (
    count_components_by_evidence,
    count_components_for_fraction,
)
from fastml.decomposition.pca.moments import ComponentRequest, PrincipalAxes
from fastml.decomposition.pca.result import PCAResult
from fastml.moments.factored import MAX_STORED_ORDER, FactoredMoments
from fastml.moments.factoring import reduce_unlabeled_batch


def pca(
    X: MatrixLike,
    n_components: ComponentRequest | None = None,
    *,
    sample_weight: ArrayLike | None = None,
) -> PCAResult:
    """Find the orthogonal axes along which the rows of X vary most.

    Parameters
    ----------
    X : array-like or table of shape (n, d), or a source of batches
    n_components : int, float, "mle" or None
        A count; a fraction of the variance to exceed, between 0 and 1; ``"mle"`` for Minka's
        estimate of the dimension; or None for all ``min(n, d)``.
    sample_weight : array-like of shape (n,), optional
        Integer weights count as duplicate rows, and others are reliability weights, as in
        `covariance`.

    Returns
    -------
    PCAResult

    Examples
    --------
    >>> import fastml
    >>> result = fastml.pca([[0, 0], [3, 4], [6, 8]], 1)
    >>> result.components.round(6), result.explained_variance.round(6)
    (array([[0.6, 0.8]]), array([25.]))
    """
    if source := as_source(X, None, sample_weight):
        return fit_pca_from_statistics(source.reduce_batches(reduce_unlabeled_batch), n_components)
    return fit_pca_from_matrix(as_matrix(X, sparse=True), n_components, sample_weight)[0]


def fit_pca_from_matrix(
    X: DesignMatrix,
    n_components: object,
    sample_weight: ArrayLike | None,
    rule: StoppingRule = CONVERGED,
) -> tuple[PCAResult, FactoredMoments | None]:
    """Return `pca` of `X`, and its moments if they are available and small enough to store."""
    n, d = X.row_count, X.column_count
    weights = as_weights(sample_weight, n)
    weight_statistics = compute_weight_statistics(weights)
    total_weight, positive_count = (
        (weight_statistics["total"], int(weight_statistics["count"]))
        if weight_statistics
        else (n, n)
    )
    request, available_count = _resolve_request(
        n_components, n, d, total_weight, weight_statistics, positive_count
    )
    axes = compute_principal_axes(X, weights, request, rule=rule)
    summary, mean = None, (np.array([total_weight], float), axes.origin[None], axes.offset[None])
    if not axes.residual_norm and axes.directions.size <= MAX_STORED_ORDER**2:
        gram_factor = axes.singular_values[:, None] * axes.directions
        summary = FactoredMoments(
            *mean, positive_count, X.eps, roots=(gram_factor,), weight_statistics=weight_statistics
        )
    elif axes.scatter is not None and d <= MAX_STORED_ORDER:
        summary = FactoredMoments(
            *mean, positive_count, X.eps, axes.scatter, weight_statistics=weight_statistics
        )
    return select_components(
        axes, request, total_weight, weight_statistics, available_count
    ), summary


def fit_pca_from_statistics(statistics: BatchStatistics, n_components: object) -> PCAResult:
    """Return `pca` of the `statistics` from `reduce_unlabeled_batch`."""
    summary, total_weight = statistics.summary, statistics.summary.weights.item()
    weight_statistics = summary.weight_statistics
    request, available_count = _resolve_request(
        n_components,
        statistics.row_count,
        statistics.column_count,
        total_weight,
        weight_statistics,
        summary.count,
    )
    return select_components(
        compute_axes_from_summary(summary, request),
        request,
        total_weight,
        weight_statistics,
        available_count,
    )


def _resolve_request(
    n_components: object,
    n: int,
    d: int,
    total_weight: float,
    weight_statistics: WeightStatistics | None,
    positive_count: int,
) -> tuple[ComponentRequest, int]:
    """Return the validated `n_components`, and the number of available components."""
    if not compute_variance_divisor(weight_statistics, total_weight) > 0:
        raise ValueError(
            "PCA needs at least 2 rows, but X has 1 sample."
            if n == 1
            else f"PCA needs at least 2 rows, but sample_weight is positive in "
            f"{positive_count} of {n}."
        )
    # Duplicate rows add only null components, so limit the effect of large weights.
    row_count = compute_effective_row_count(weight_statistics, total_weight)
    available_count = min(d, max(positive_count, int(min(row_count, 4 * positive_count))))
    request = _validate_request(n_components, available_count, max(available_count, min(n, d)), d)
    if isinstance(request, int):
        require_memory(16 * request * d, f"{request} components of {d}", "reduce n_components")
    return request, available_count


def select_components(
    axes: PrincipalAxes,
    request: ComponentRequest,
    total_weight: float,
    weight_statistics: WeightStatistics | None,
    available_count: int,
) -> PCAResult:
    """Return the requested components. The other available ones define the noise variance."""
    singular_values = axes.singular_values
    scale = max([*singular_values[:1].tolist(), axes.residual_norm]) or 1.0
    variances = np.square(singular_values / scale)
    residual_scatter = float(axes.residual_norm / scale) ** 2
    if isinstance(request, str):
        row_count = compute_effective_row_count(weight_statistics, total_weight)
        component_count = count_components_by_evidence(variances, len(axes.origin), row_count)
    elif isinstance(request, float):
        component_count = (
            len(variances)
            if residual_scatter
            else count_components_for_fraction(variances, request)
        )
    else:
        component_count = request
    components = complete_basis(axes.directions[:component_count], component_count)
    total_scatter = float(variances.sum()) + residual_scatter
    if len(variances) != component_count:
        residual_scatter += float(variances[component_count:].sum())
        padding = np.zeros(max(component_count - len(variances), 0))
        singular_values = np.concatenate([singular_values[:component_count], padding])
        variances = np.square(singular_values / scale)
    divisor = compute_variance_divisor(weight_statistics, total_weight)
    scale_std = float(scale) / divisor**0.5
    noise = residual_scatter / max(1, available_count - component_count) * scale_std * scale_std
    return PCAResult(
        np.multiply(components, compute_signs(components.T)[:, None], order="C"),
        singular_values,
        variances / (total_scatter or 1.0),
        noise,
        *add_compensated(axes.origin, axes.offset),
        total_weight,
        divisor,
    )


def _validate_request(
    request: object, default: int, max_count: int, column_count: int
) -> ComponentRequest:
    if request is None:
        return default
    if isinstance(request, str) and request == "mle":
        if default < column_count:
            raise ValueError(
                "n_components='mle' needs at least as many rows as columns. "
                f"Got {default} rows and {column_count} columns."
            )
        return request
    if isinstance(request, Integral) and 0 <= int(request) <= max_count:
        return int(request)
    if isinstance(request, Real) and 0 < float(request) < 1:
        return float(request)
    if isinstance(request, Integral) and int(request) > max_count:
        raise ValueError(
            f"n_components={request} must be between 0 and min(n_samples, n_features)={max_count}."
        )
    expected = "an integer of at least 0, a fraction strictly between 0 and 1, 'mle' or None"
    raise make_parameter_error("n_components", expected, request)
