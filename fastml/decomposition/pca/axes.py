"""The PCA solvers, and the selection of the cheapest accurate one."""

import numpy as np

from fastml._data import require_memory
from fastml._errors import MagnitudeError
from fastml._linalg.block_lanczos import (
    CONVERGED,
    StoppingRule,
    estimate_pass_count,
    find_block_lanczos_eigenpairs,
)
from fastml._linalg.eigen import (
    Eigenpairs,
    compute_dense_eigenpairs,
)
from fastml._linalg.eigen_refinement import (
    compute_dual_rounding,
    compute_median,
    insert_zero_rows,
    refine_eigenpairs_with_noise,
    refine_small_eigenpairs,
)
from fastml._linalg.rounding import ARITHMETIC_ERROR
from fastml._linalg.row_space import compute_graded_svd
from fastml._linalg.spectrum import ProjectedGramFunction
from fastml._matrix import CenteredMatrix, DesignMatrix
from fastml._matrix.weights import sum_weights
from fastml._threading import configure_blas_threads
from fastml.decomposition.pca.dimension import count_components_for_fraction
from fastml.decomposition.pca.iterative import find_sparse_axes
from fastml.decomposition.pca.moments import (
    ComponentRequest,
    PrincipalAxes,
    compute_column_rounding,
    compute_correlation_axes,
    compute_covariance_axes,
    find_leading_eigenpairs,
    is_graded,
    select_accurate_eigenpairs,
)
from fastml.moments import FactoredMoments, Moments, compute_moments
from fastml.moments.rounding import convert_factor_to_matrix

_MIN_SCALE = float(np.finfo(np.float64).tiny)  # whose reciprocal is finite


def compute_principal_axes(
    X: DesignMatrix,
    weights: np.ndarray | None,
    request: ComponentRequest,
    *,
    center: bool = True,
    rule: StoppingRule = CONVERGED,
) -> PrincipalAxes:
    """Return the principal axes, from the covariance, the row Gram matrix or Krylov iteration.

    If `center` is False, they are the right singular vectors of X itself.
    """
    n, d = X.row_count, X.column_count
    if d > n and (nonempty_columns := X.find_nonempty_columns()) is not None:
        reduced_request = (
            request if isinstance(request, float) else min(int(request), len(nonempty_columns))
        )
        singular_values, directions, residual_norm, *mean, _ = compute_principal_axes(
            X.select_columns(nonempty_columns), weights, reduced_request, center=center, rule=rule
        )
        padded = np.zeros((len(singular_values) + 2, d))
        padded[:, nonempty_columns] = np.vstack([directions, *mean])
        return PrincipalAxes(singular_values, padded[:-2], residual_norm, padded[-2], padded[-1])
    has_implicit_zeros = not X.is_cheap_to_densify
    if has_implicit_zeros and (axes := find_sparse_axes(X, weights, request, center, rule)):
        return axes
    max_passes = 0 if has_implicit_zeros else _estimate_krylov_passes(X, request, rule)
    if (d > n or max_passes) and (
        axes := _solve_by_row_gram(X, weights, request, center, rule, max_passes)
    ):
        return axes
    require_memory(5 * 8 * d * d, f"the {d} x {d} covariance", "reduce n_components")
    try:
        return _solve_by_covariance(X, weights, request, center, rule, allow_float32=True)
    except MagnitudeError:
        X, column_scales = X.rescale_columns()
        moments = compute_moments(X, weights, center=center)
        return compute_correlation_axes(
            moments,
            _make_projected_gram_function(X, weights, moments, center),
            X.eps,
            column_scales,
        )


def compute_axes_from_summary(summary: FactoredMoments, request: ComponentRequest) -> PrincipalAxes:
    """Return the principal axes from a `summary` alone, without another pass over X."""
    gram_factor = summary.root()
    if 0 < 2 * len(gram_factor) < gram_factor.shape[1]:
        # same scatter, and zero mean
        mirrored = np.concatenate([gram_factor, -gram_factor]) / np.sqrt(2)
        X = convert_factor_to_matrix(
            mirrored, summary.eps, summary.origins[0], summary.weights.item()
        )
        row_axes = compute_principal_axes(X, None, request)
        return row_axes._replace(origin=summary.origins[0], offset=summary.offsets[0])
    moments, compute_projected_gram = summary.moments(gram_factor)
    axes = compute_covariance_axes(
        moments, request, compute_projected_gram, summary.eps, center=summary.centred
    )
    assert axes is not None  # the products are float64
    return axes


def _solve_by_covariance(
    X: DesignMatrix,
    weights: np.ndarray | None,
    request: ComponentRequest,
    center: bool,
    rule: StoppingRule,
    *,
    allow_float32: bool,
) -> PrincipalAxes:
    moments = compute_moments(
        X, weights, center=center, allow_float32=allow_float32, summarize_weights=False
    )
    axes = compute_covariance_axes(
        moments,
        request,
        _make_projected_gram_function(X, weights, moments, center),
        X.eps,
        center=center,
        rule=rule,
    )
    return axes or _solve_by_covariance(X, weights, request, center, rule, allow_float32=False)


def _estimate_krylov_passes(X: DesignMatrix, request: ComponentRequest, rule: StoppingRule) -> int:
    """Return the Krylov passes over X that cost as much as forming the smaller Gram matrix.

    Return 0 if that is too few even for a spectrum that decays quickly.
    """
    if not (request and isinstance(request, int)):
        return 0
    # Both in flops for each entry of X, at the speed of a large matrix product.
    read_cost = 100 if X.is_row_major and X.dtype == np.float64 else 200
    max_passes = int(min(X.shape) / (read_cost + 100 * request / X.column_count))
    return max_passes if max_passes >= max(8, estimate_pass_count(request, rule) / 2) else 0


def _solve_by_row_gram(
    X: DesignMatrix,
    weights: np.ndarray | None,
    request: ComponentRequest,
    center: bool,
    rule: StoppingRule,
    max_passes: int,
) -> PrincipalAxes | None:
    """Solve with R R' instead of R'R. For tall X, return None unless Krylov converges."""
    n, d = X.row_count, X.column_count
    try:
        X_centered = X.center_columns(weights, center=center)
    except MagnitudeError:  # dense blocks can be scaled before they are squared
        X_centered = CenteredMatrix(X, weights, center=center)
    norms, origin, offset = X_centered.column_norms, X_centered.origin, X_centered.offset
    scale = float(norms.max())
    if scale == 0:
        return PrincipalAxes(np.empty(0), np.empty((0, d)), 0.0, origin, offset)
    if 1e-50 < scale < 1e50:
        scale = 1.0
    else:
        scale = max(scale, _MIN_SCALE)
        X_centered.scale_columns(np.full(d, 1 / scale))
    scaled_norms = norms / scale
    total_scatter = float(scaled_norms @ scaled_norms)
    total_weight = sum_weights(weights, n)
    rounding = compute_column_rounding(X.eps, origin + offset, norms, total_weight)
    row_rounding = compute_dual_rounding(rounding * scaled_norms[norms > 0], n)
    selection = None
    if max_passes and (
        pairs := find_block_lanczos_eigenpairs(
            X_centered.make_block_operator(by_rows=True),
            n,
            int(request),
            max_passes=max_passes,
            rule=rule,
        )
    ):
        selection = select_accurate_eigenpairs(
            pairs, total_scatter, request, min(d, X_centered.max_rank), row_rounding
        )
    if selection is None:
        if d <= n:
            return None
        gram = X_centered.compute_row_gram()
        with configure_blas_threads(n):
            pairs = find_leading_eigenpairs(gram, request, rule)
        selection = select_accurate_eigenpairs(
            pairs, total_scatter, request, X_centered.max_rank, row_rounding
        )
    needs_refinement = selection is None
    if selection is None:
        if is_graded(norms, X.eps):
            return _solve_graded_by_row_gram(CenteredMatrix(X, weights, center=center), rounding)
        all_pairs = (
            compute_dense_eigenpairs(gram) if pairs is None or len(pairs.values) < n else pairs
        )
        values, vectors = refine_small_eigenpairs(
            all_pairs, X_centered.compute_row_gram, row_rounding
        )
        component_count = (
            count_components_for_fraction(values, request)
            if isinstance(request, float)
            else int(request)
        )
        selection = (
            Eigenpairs(values[:component_count], vectors[:, :component_count]),
            float(values[component_count:].sum()),
        )
    (values, vectors), residual_scatter = selection
    singular_values = np.sqrt(values)
    directions = X_centered.compute_transpose_product(vectors / singular_values).T
    if needs_refinement and len(directions):
        # Reorthogonalize: an axis with a small eigenvalue contains errors along the larger ones.
        lower = np.linalg.cholesky(directions @ directions.T)
        directions = np.linalg.inv(lower) @ directions
    return PrincipalAxes(
        singular_values * scale, directions, residual_scatter**0.5 * scale, origin, offset
    )


def _solve_graded_by_row_gram(X_centered: CenteredMatrix, rounding: np.ndarray) -> PrincipalAxes:
    """Find the rank from standardized columns, as `compute_correlation_axes` does for tall X."""
    norms, n = X_centered.column_norms, X_centered.row_count
    require_memory(
        6 * 8 * n * len(norms), "the SVD of columns with very different scales", "standardize X"
    )
    varying, norms = np.flatnonzero(norms), np.where(norms > 0, np.maximum(norms, _MIN_SCALE), 1)
    X_centered.scale_columns(1 / norms)
    (values, vectors), noise = refine_eigenpairs_with_noise(
        compute_dense_eigenpairs(X_centered.compute_row_gram()),
        X_centered.compute_row_gram,
        compute_dual_rounding(rounding, n),
    )
    # With few rows, the storage error of duplicate columns shows in no null vector.
    noise += compute_median(rounding) / (2 * ARITHMETIC_ERROR)
    coordinates = X_centered.compute_transpose_product(vectors)[varying]
    singular_values, axes = compute_graded_svd(coordinates, np.sqrt(values), norms[varying], noise)
    directions = insert_zero_rows(axes, varying, len(norms)).T
    return PrincipalAxes(singular_values, directions, 0.0, X_centered.origin, X_centered.offset)


def _make_projected_gram_function(
    X: DesignMatrix, weights: np.ndarray | None, moments: Moments, center: bool
) -> ProjectedGramFunction:
    return lambda basis: X.compute_projected_scatter(weights, basis, moments.mean, center=center)
