"""Factorizations of the within-class covariance of LDA, in standardized columns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from fastml._data import require_memory
from fastml._linalg import interruptible
from fastml._linalg.eigen import Eigenpairs, compute_dense_eigenpairs
from fastml._linalg.eigen_refinement import (
    compute_dual_rounding,
    compute_refinement_threshold,
    insert_zero_rows,
    refine_small_eigenpairs,
    select_submatrix,
)
from fastml._linalg.rounding import (
    compute_relative_rounding,
    estimate_rounding,
    find_varying_columns,
)
from fastml._linalg.spectrum import EPS, SMALL_EIGENVALUE_RATIO, ProjectedGramFunction
from fastml._matrix import CenteredMatrix, DesignMatrix
from fastml._threading import configure_blas_threads
from fastml.moments.limits import require_representable


@dataclass(frozen=True)
class WithinCovariance:
    """The covariance of X diag(inverse_std), as `variances` along orthonormal axes.

    The variance in every orthogonal direction is `complement_variance`. If there are d axes, they
    need only be uncorrelated.
    """

    inverse_std: np.ndarray  # 0 for a column that does not vary within any class
    variances: np.ndarray
    complement_variance: float
    rounding: np.ndarray  # of each scaled column in storage
    eps: np.ndarray  # of each column's dtype
    project_onto_axes: Callable[[np.ndarray], np.ndarray]  # (m, d) points to (m, r) along the axes
    combine_axes: Callable[[np.ndarray], np.ndarray]  # the transpose: (m, r) to (m, d)


def factor_covariance(
    covariance: np.ndarray,
    compute_projected_gram: ProjectedGramFunction | None,
    eps: np.ndarray,
    means: np.ndarray,
) -> WithinCovariance:
    """Factor a d x d `covariance`; `compute_projected_gram` recomputes B' covariance B from X."""
    d = len(covariance)
    std, magnitudes = np.sqrt(covariance.diagonal()), np.abs(means).max(axis=0)
    std *= find_varying_columns(eps, magnitudes, std)
    varying = np.flatnonzero(std)
    inverse_std, rounding = _invert_std(std), _compute_rounding(eps, magnitudes, std)
    varying_scales = inverse_std[varying, None]
    correlation = select_submatrix(covariance, varying) * varying_scales * varying_scales.T
    with configure_blas_threads(d):
        can_use_cholesky = compute_projected_gram is not None and len(varying) == d
        if can_use_cholesky and (upper := _try_cholesky(correlation, rounding)) is not None:
            return WithinCovariance(
                inverse_std,
                np.ones(d),
                0.0,
                rounding,
                eps,
                lambda x: lapack.dtrtrs(upper, x.T, trans=1)[0].T,
                lambda z: lapack.dtrtrs(upper, z.T)[0].T,
            )
        pairs = compute_dense_eigenpairs(correlation)
    if len(varying) and pairs.values[-1] < compute_refinement_threshold(pairs.values[0], rounding):
        if compute_projected_gram is None:
            max_eigenvalue = pairs.values[0]
            errors = estimate_rounding(
                pairs.vectors, rounding[varying], max_eigenvalue**0.5, pairs.values
            )
            is_nonnull = pairs.values > np.clip(
                errors**2, d * EPS * max_eigenvalue, SMALL_EIGENVALUE_RATIO * max_eigenvalue
            )
            pairs = Eigenpairs(pairs.values[is_nonnull], pairs.vectors[:, is_nonnull])
        else:
            pairs = refine_small_eigenpairs(
                pairs,
                lambda basis: compute_projected_gram(
                    insert_zero_rows(basis * varying_scales, varying, d)
                ),
                rounding[varying],
            )
    axes = insert_zero_rows(pairs.vectors, varying, d)
    return WithinCovariance(
        inverse_std, pairs.values, 0.0, rounding, eps, lambda x: x @ axes, lambda z: z @ axes.T
    )


def factor_wide_covariance(
    X_centered: CenteredMatrix, ridge_std: np.ndarray | None
) -> WithinCovariance:
    """Factor R'R + diag(ridge_spreads²) through the n x n matrix R R'."""
    std = X_centered.column_norms if ridge_std is None else ridge_std
    inverse_std = _invert_std(std)
    eps = X_centered.source.eps
    rounding = _compute_rounding(eps, np.abs(X_centered.origins).max(axis=0), std)
    X_centered.scale_columns(inverse_std)
    gram = X_centered.compute_row_gram()
    with configure_blas_threads(len(gram)):
        pairs = compute_dense_eigenpairs(gram)
    rank, row_rounding = X_centered.max_rank, compute_dual_rounding(rounding, len(gram))
    if rank and pairs.values[rank - 1] > compute_refinement_threshold(
        pairs.values[0], row_rounding
    ):
        values, vectors = pairs.values[:rank], pairs.vectors[:, :rank]
    else:
        values, vectors = refine_small_eigenpairs(pairs, X_centered.compute_row_gram, row_rounding)
    row_coefficients = vectors / np.sqrt(values)  # the axes are R' mix
    ridge = 0.0 if ridge_std is None else 1.0
    return WithinCovariance(
        inverse_std,
        values + ridge,
        ridge,
        rounding,
        eps,
        lambda points: X_centered.compute_product(points.T).T @ row_coefficients,
        lambda coordinates: (
            X_centered.compute_transpose_product(row_coefficients @ coordinates.T).T
        ),
    )


def require_covariance_memory(X: DesignMatrix) -> None:
    """Raise an error if the d x d covariance exceeds the available memory."""
    d = X.column_count
    remedy = "reduce the columns first, or omit store_covariance and covariance_estimator"
    require_memory(5 * 8 * d * d, f"the {d} x {d} within-class covariance", remedy)


def _try_cholesky(correlation: np.ndarray, rounding: np.ndarray) -> np.ndarray | None:
    """Return the upper factor (10 times cheaper than `eigh`), or None if ill-conditioned."""
    upper, info = interruptible.cholesky(correlation.copy().T, clean=False)
    max_eigenvalue = np.sqrt(
        np.einsum("ij,ij->", correlation, correlation)
    )  # bounds every eigenvalue
    threshold = compute_refinement_threshold(max_eigenvalue, rounding)
    return None if info or lapack.dpocon(upper, 1.0)[0] < threshold else upper


def _invert_std(std: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        inverse_std = 1 / np.where(std > 0, std, np.inf)
    require_representable(inverse_std, "the discriminants")
    return inverse_std


def _compute_rounding(eps: np.ndarray, magnitudes: np.ndarray, std: np.ndarray) -> np.ndarray:
    divisors = np.where(std > 0, std, np.inf)
    return compute_relative_rounding(eps, magnitudes, divisors)
