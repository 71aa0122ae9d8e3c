"""Solve S_B w = λ S_W w from the pooled classes."""

from collections.abc import Callable

import numpy as np

from fastml._linalg.eigen import compute_signs
from fastml._linalg.eigen_refinement import add_compensated
from fastml._linalg.rounding import bound_rounding, estimate_rounding, find_varying_columns
from fastml._matrix import compute_row_norms
from fastml.decomposition.lda.pooling import PooledClasses
from fastml.decomposition.lda.result import LDAResult
from fastml.decomposition.lda.within import WithinCovariance
from fastml.moments.limits import require_representable


@np.errstate(over="ignore")  # overflow raises ValueError in require_representable
def solve_discriminants(
    pooled: PooledClasses, classes: np.ndarray, n_components: int, tol: float
) -> LDAResult:
    """Return the principal axes of the class means, whitened by the pooled covariance."""
    within, priors = pooled.within, pooled.priors
    K, d = pooled.origins.shape
    relative_means = (pooled.origins - pooled.origins[0]) + pooled.offsets
    relative_center = priors @ relative_means
    centered_means = relative_means - relative_center
    inverse_std = within.inverse_std
    if not inverse_std.all():  # scale a column without within-class variance by `between_std`
        between_std = compute_row_norms((relative_means - relative_means.mean(axis=0)).T) / np.sqrt(
            K
        )
        between_std *= find_varying_columns(within.eps, pooled.origins[0], between_std)
        inverse_std = np.where(
            inverse_std > 0, inverse_std, 1 / np.where(between_std > 0, between_std, np.inf)
        )
    require_representable(inverse_std, "the discriminants")
    white_means, unwhiten = _whiten(centered_means * inverse_std, within, tol)

    _, singular_values, axes = np.linalg.svd(
        np.sqrt(priors)[:, None] * white_means, full_matrices=False
    )
    max_count = min(K - 1, d)
    rank = min(
        max_count, np.count_nonzero(singular_values > 1e-12 * singular_values.max(initial=0.0))
    )
    contrasts = white_means[1:] - white_means[:1] if K == 2 else white_means
    directions = unwhiten(np.concatenate([axes[:rank], contrasts]))
    scalings, eigenvalues = np.zeros((d, max_count)), np.zeros(max_count)
    scalings[:, :rank] = (directions[:rank] * inverse_std).T * compute_signs(directions[:rank].T)
    eigenvalues[:rank] = singular_values[:rank] ** 2
    coef = directions[rank:] * inverse_std
    require_representable(np.concatenate([scalings.T, coef]), "the discriminants")

    with np.errstate(divide="ignore"):
        decision_at_center = np.log(priors) - 0.5 * np.einsum("ij,ij->i", white_means, white_means)
    center, remainder = add_compensated(pooled.origins[0], relative_center)
    decision_at_center = (
        np.diff(decision_at_center) if K == 2 else decision_at_center
    ) - coef @ remainder
    return LDAResult(
        classes=classes,
        priors=priors,
        means=pooled.origins + pooled.offsets,
        centre=center,
        centre_remainder=remainder,
        scalings=scalings,
        eigenvalues=eigenvalues,
        n_components=n_components,
        coef=coef,
        level=decision_at_center,
        intercept=decision_at_center - coef @ center,
        covariance=pooled.covariance,
    )


def _whiten(
    means: np.ndarray, within: WithinCovariance, tol: float
) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """Return the scaled class means in coordinates of unit covariance, and that map's transpose."""
    K, d = means.shape
    coordinates, std = within.project_onto_axes(means), np.sqrt(within.variances)
    rank = len(std)
    if rank == d:
        return coordinates / std, lambda white_means: within.combine_axes(white_means / std)

    # The components of the means orthogonal to the axes span at most K more dimensions.
    residuals = means - within.combine_axes(coordinates)
    noise = 1e-11 * (np.abs(coordinates / std).max(initial=0.0) + np.abs(means).max())
    is_ill_conditioned = (
        rank and within.variances[-1] < 1e-3 * within.variances[0] + within.complement_variance
    )
    if is_ill_conditioned or np.abs(residuals).max() < 1e-3 * np.abs(means).max():
        correction = within.project_onto_axes(residuals)  # reorthogonalize
        coordinates, residuals = (
            coordinates + correction,
            residuals - within.combine_axes(correction),
        )
    # LAPACK decomposes the tall transpose faster.
    left_vectors, separations, _ = np.linalg.svd(residuals.T / K**0.5, full_matrices=False)
    residual_axes = left_vectors.T
    if within.complement_variance:
        residual_axes = residual_axes[separations > 1e-14 * np.abs(means).max()]
        residual_std = np.sqrt(within.complement_variance)
    else:
        # These directions have no within-class variance. Drop those in which the means differ only
        # by rounding error. The others separate perfectly, and get a small standard deviation.
        is_significant = separations > noise
        max_error = bound_rounding(float(within.rounding.max()), d)
        if separations[is_significant].min(initial=np.inf) <= noise + 2 * max_error:
            max_std = np.sqrt(within.variances.max(initial=1.0))
            # An axis mixes the sums of several average references with either sign.
            errors = estimate_rounding(np.abs(residual_axes.T), within.rounding, max_std)
            is_significant = separations > noise + 2 * errors
        residual_axes = residual_axes[is_significant]
        residual_std = min(tol, separations[is_significant].min(initial=np.inf) / 100)

    def unwhiten(white_means: np.ndarray) -> np.ndarray:
        return (
            within.combine_axes(white_means[:, :rank] / std)
            + white_means[:, rank:] @ residual_axes / residual_std
        )

    return np.concatenate(
        [coordinates / std, residuals @ residual_axes.T / residual_std], axis=1
    ), unwhiten
