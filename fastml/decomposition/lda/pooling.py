"""Class means and the pooled covariance of LDA, with or without regularization.

Every built-in estimate has the form Σ ω r r' + diag(ridge), where r is a row minus its class
mean. Shrinkage therefore changes only ω and the diagonal, and wide data stays low-rank.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastml._errors import MagnitudeError
from fastml._linalg.eigen_refinement import FLOAT32_TOLERANCE
from fastml._linalg.rounding import find_varying_columns
from fastml._linalg.spectrum import ProjectedGramFunction
from fastml._matrix import CenteredMatrix, ClassMoments, DesignMatrix, compute_row_norms
from fastml._matrix.weight_statistics import compute_weight_statistics
from fastml._matrix.weights import find_max_weight_row, normalize_weights, select_optional
from fastml.decomposition.lda.shrinkage import estimate_ledoit_wolf
from fastml.decomposition.lda.within import (
    WithinCovariance,
    factor_covariance,
    factor_wide_covariance,
    require_covariance_memory,
)


class PooledClasses(NamedTuple):
    """The sufficient statistics of LDA. The class means are ``origins + offsets``."""

    priors: np.ndarray
    origins: np.ndarray
    offsets: np.ndarray
    within: WithinCovariance
    covariance: np.ndarray | None
    moments: ClassMoments | None = None  # None if the columns were rescaled


class Shrinkage(NamedTuple):
    """Maps the pooled covariance C to scale C + intensity mean(diag C) I + diag(ridge)²."""

    scale: float = 1.0
    intensity: float = 0.0
    ridge: np.ndarray | None = None

    def compute_ridge_std(self, std: np.ndarray) -> np.ndarray | None:
        """Return the square root of the diagonal term, given `std` = sqrt(diag C); None if 0."""
        ridge_std = self.ridge
        if self.intensity:
            uniform_std = compute_row_norms(std[None])[0] * np.sqrt(self.intensity / len(std))
            ridge_std = np.full(len(std), uniform_std)
        return ridge_std if ridge_std is not None and ridge_std.all() else None


def pool_classes(
    X: DesignMatrix,
    codes: np.ndarray,
    class_count: int,
    weights: np.ndarray | None,
    priors: np.ndarray | None,
    shrinkage: float | str | None,
    estimate_covariance: Callable[[np.ndarray], np.ndarray] | None,
    store_covariance: bool,
) -> PooledClasses:
    """Return the class statistics. A regularized covariance weights the classes by `priors`."""
    is_wide = X.column_count > X.row_count and estimate_covariance is None
    if store_covariance or not is_wide:
        require_covariance_memory(X)
    if estimate_covariance is not None:
        return _pool_with_estimator(X, codes, class_count, priors, estimate_covariance)
    shrinkage_terms = Shrinkage()
    if isinstance(shrinkage, str) or (shrinkage and priors is not None):
        counts = np.bincount(codes, weights)
        priors = counts / counts.sum() if priors is None else priors
        class_weights = priors
        if isinstance(shrinkage, str):
            class_weights, shrinkage_terms = _estimate_shrinkage(X, codes, weights, priors)
        # The lower bound keeps the mean of a class of weight 0 defined.
        row_factors = (np.maximum(class_weights, 1e-30) / counts)[codes]
        weights = row_factors if weights is None else row_factors * weights
    if shrinkage and not isinstance(shrinkage, str):
        shrinkage_terms = Shrinkage(1 - float(shrinkage), float(shrinkage))
    if is_wide:
        pooled = _pool_wide(X, codes, weights, shrinkage_terms, store_covariance)
    else:
        pooled = _pool_tall(X, codes, class_count, weights, shrinkage_terms, allow_float32=True)
    return pooled if priors is None else pooled._replace(priors=priors)


def _estimate_shrinkage(
    X: DesignMatrix, codes: np.ndarray, weights: np.ndarray | None, priors: np.ndarray
) -> tuple[np.ndarray, Shrinkage]:
    """Return each class's weight in the Ledoit-Wolf covariance, and the diagonal term."""
    class_indices, column_scales = _group_row_indices(codes), np.ones(X.column_count)
    statistics = compute_weight_statistics(weights)
    is_frequency = statistics is None or statistics["kind"] != "real"
    with np.errstate(all="ignore"):
        try:
            estimates = [
                estimate_ledoit_wolf(X, indices, weights, is_frequency) for indices in class_indices
            ]
        except MagnitudeError:
            X, column_scales = X.rescale_columns()
            estimates = [
                estimate_ledoit_wolf(X, indices, weights, is_frequency) for indices in class_indices
            ]
    intensities, variances = map(np.array, zip(*estimates, strict=True))
    # Where a column is constant in a class, its target is the mean variance of the classes.
    default_std = np.sqrt(variances.mean(axis=0))
    if not default_std.all():  # constant in every class, so one row of each gives the class means
        means = X.copy_rows(
            np.array(
                [
                    indices[find_max_weight_row(select_optional(weights, indices))]
                    for indices in class_indices
                ]
            )
        )
        between_std = compute_row_norms((means - means.mean(axis=0)).T) / np.sqrt(len(means))
        is_constant = ~find_varying_columns(X.eps, means[0], between_std)
        between_std[is_constant] = np.maximum(np.abs(means[0, is_constant]), 1.0)
        default_std = np.where(default_std > 0, default_std, between_std)
    varying_fractions = np.count_nonzero(variances, axis=1) / X.column_count
    relative_variances = np.where(variances > 0, variances / default_std / default_std, 1.0)
    ridge = (
        np.sqrt((priors * intensities * varying_fractions) @ relative_variances)
        * default_std
        * column_scales
    )
    class_weights = priors * (1 - intensities)
    return class_weights, Shrinkage(scale=float(class_weights.sum()), ridge=ridge)


def _pool_tall(
    X: DesignMatrix,
    codes: np.ndarray,
    class_count: int,
    weights: np.ndarray | None,
    shrinkage_terms: Shrinkage,
    *,
    allow_float32: bool,
) -> PooledClasses:
    column_scales = np.ones(X.column_count)
    try:
        moments = X.compute_moments(weights, codes, class_count, allow_float32=allow_float32)
    except MagnitudeError:
        X, column_scales = X.rescale_columns()
        moments = X.compute_moments(weights, codes, class_count)

    def compute_projected_gram(basis: np.ndarray) -> np.ndarray:
        return X.compute_projected_scatter(weights, basis, moments.means, codes)

    pooled = pool_class_moments(
        moments, shrinkage_terms, compute_projected_gram, X.eps, column_scales
    )
    return pooled or _pool_tall(
        X, codes, class_count, weights, shrinkage_terms, allow_float32=False
    )


def pool_class_moments(
    moments: ClassMoments,
    shrinkage_terms: Shrinkage,
    compute_projected_gram: ProjectedGramFunction,
    eps: np.ndarray,
    column_scales: np.ndarray,
) -> PooledClasses | None:
    """Factor the `moments` of X / column_scales. Return None if float32 is too inaccurate.

    `compute_projected_gram` returns ``basis.T @ moments.within @ basis`` more accurately than
    `moments` can.
    """
    total_weight = moments.counts.sum()
    covariance = moments.within * (shrinkage_terms.scale / total_weight)
    ridge_std = shrinkage_terms.compute_ridge_std(
        np.sqrt(moments.within.diagonal() / total_weight) * column_scales
    )
    # The cap prevents overflow; a column with such a ridge has no effect on the result.
    ridge = (
        np.zeros_like(column_scales)
        if ridge_std is None
        else np.minimum(ridge_std / column_scales, 1e150) ** 2
    )
    covariance.flat[:: len(ridge) + 1] += ridge

    def compute_shrunk_gram(basis: np.ndarray) -> np.ndarray:
        return (
            compute_projected_gram(basis) * (shrinkage_terms.scale / total_weight)
            + (basis.T * ridge) @ basis
        )

    is_float32 = moments.precision > 1e-10
    within = factor_covariance(
        covariance, None if is_float32 else compute_shrunk_gram, eps, moments.means
    )
    if is_float32 and (
        len(within.variances) < np.count_nonzero(within.inverse_std)
        or moments.precision > FLOAT32_TOLERANCE * within.variances.min(initial=1.0)
    ):
        return None
    with np.errstate(over="ignore"):
        covariance *= column_scales
        covariance *= column_scales[:, None]
        inverse_std = within.inverse_std / column_scales
    return PooledClasses(
        moments.counts / total_weight,
        moments.origins * column_scales,
        moments.offsets * column_scales,
        replace(within, inverse_std=inverse_std),
        covariance,
        moments if (column_scales == 1).all() else None,
    )


def _pool_wide(
    X: DesignMatrix,
    codes: np.ndarray,
    weights: np.ndarray | None,
    shrinkage_terms: Shrinkage,
    store_covariance: bool,
) -> PooledClasses:
    normalized_weights = normalize_weights(weights, X.row_count)
    scale = max(shrinkage_terms.scale, 1e-30)  # the class means need positive weights
    X_centered = CenteredMatrix(X, normalized_weights * scale, codes)
    ridge_std = shrinkage_terms.compute_ridge_std(X_centered.column_norms / np.sqrt(scale))
    covariance = None
    if store_covariance:
        deviations = X_centered.copy_matrix()
        covariance = deviations.T @ deviations
        covariance.flat[:: X.column_count + 1] += 0.0 if ridge_std is None else ridge_std**2
    within = factor_wide_covariance(X_centered, ridge_std)
    return PooledClasses(
        np.bincount(codes, normalized_weights),
        X_centered.origins,
        X_centered.offsets,
        within,
        covariance,
    )


def _pool_with_estimator(
    X: DesignMatrix,
    codes: np.ndarray,
    class_count: int,
    priors: np.ndarray | None,
    estimate_covariance: Callable[[np.ndarray], np.ndarray],
) -> PooledClasses:
    moments = X.compute_moments(None, codes, class_count)
    priors = moments.counts / X.row_count if priors is None else priors
    covariance = np.zeros_like(moments.within)
    for prior, class_indices in zip(priors, _group_row_indices(codes), strict=True):
        estimate = np.atleast_2d(estimate_covariance(X.copy_rows(class_indices)))
        is_square = estimate.shape == covariance.shape
        if not (is_square and np.isfinite(estimate).all() and estimate.diagonal().min() >= 0):
            raise ValueError(
                f"The covariance estimator must return a finite {covariance.shape} covariance with "
                f"a non-negative diagonal. Got shape {estimate.shape}, with minimum diagonal "
                f"entry {estimate.diagonal().min()}."
            )
        covariance += prior * estimate
    within = factor_covariance(covariance, None, X.eps, moments.means)
    return PooledClasses(priors, moments.origins, moments.offsets, within, covariance)


def _group_row_indices(codes: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each class."""
    counts = np.bincount(codes)
    narrow_codes = codes.astype(np.min_scalar_type(len(counts)))  # short integers get a radix sort
    return np.split(np.argsort(narrow_codes, kind="stable"), np.cumsum(counts)[:-1])
