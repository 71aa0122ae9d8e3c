"""The residuals of a least-squares fit: their scores, and the check that they are the fit's."""

import numpy as np

from fastml._data import as_weights
from fastml._data.groups import Grouping
from fastml._data.sources import Batch
from fastml._matrix.weights import sum_weights
from fastml.moments.summaries import Summaries
from fastml.regression.inference.covariance import CoefficientCovariance
from fastml.regression.inference.influence import Influence, compute_influence
from fastml.regression.inference.sandwich import (
    DATA_MISMATCH_MESSAGE,
    CovarianceOptions,
    reduce_scores,
)
from fastml.regression.inference.scores import Scores


def compute_scaled_residuals(
    fit: CoefficientCovariance, batch: Batch
) -> tuple[np.ndarray, np.ndarray | None, Summaries]:
    """Return the (t, n) residuals times `weights` over `residual_scales`, the weights, and the
    sums for `check_residuals`."""
    X, targets = batch.X, batch.read_targets()
    # `batch.weights` has a magnitude limit, which a fit in memory does not have.
    weights = as_weights(batch.sample_weight, X.row_count, allow_all_zero=True)
    if targets.column_count != len(fit.sigma):
        raise ValueError(f"y has {targets.column_count} targets, but {len(fit.sigma)} were fitted.")
    residuals = targets.copy_transposed()
    with np.errstate(all="ignore"):
        residuals -= fit.predict(X).T
        if weights is not None:
            residuals *= np.sqrt(weights)
        residuals /= fit.residual_scales[:, None]
        rss = np.einsum("ij,ij->i", residuals, residuals)
    if not (rss <= 4).all():
        targets.require_finite()
        raise ValueError(DATA_MISMATCH_MESSAGE)
    if weights is not None:  # after `rss`, which takes one factor of sqrt(weights) per residual
        residuals *= np.sqrt(weights)
    return residuals, weights, Summaries((sum_weights(weights, X.row_count), rss))


def reduce_residual_batch(
    fit: CoefficientCovariance,
    options: CovarianceOptions,
    batch: Batch,
    groupings: list[Grouping] | None,
    start: int | None,
) -> Summaries:
    """Return the sums for `check_residuals`, then for a robust covariance `reduce_scores` of each
    target's scaled residuals."""
    residuals, weights, totals = compute_scaled_residuals(fit, batch)
    if options.cov_type == "nonrobust":
        return Summaries((totals,))
    scores = (Scores(fit, batch.X, row[None], weights, weights) for row in residuals)
    return Summaries((totals, *(reduce_scores(s, options, groupings, start=start) for s in scores)))


def compute_residual_influence(
    fit: CoefficientCovariance, batch: Batch, *, is_single_target: bool
) -> Influence:
    """Return the influence of each row of `batch`, which must hold the training data."""
    residuals, weights, totals = compute_scaled_residuals(fit, batch)
    check_residuals(fit, totals)
    scores, sigma = (
        Scores(fit, batch.X, residuals, weights, weights),
        fit.sigma / fit.residual_scales,
    )
    return compute_influence(scores, sigma, is_single_target=is_single_target)


def check_residuals(fit: CoefficientCovariance, totals: Summaries) -> None:
    """Raise `ValueError` unless the weight and RSS in `totals` are those of the fit."""
    (weight, rss), statistics = totals.parts, fit.statistics
    norm = statistics["residual_norm"]
    errors = abs(np.sqrt(rss) * fit.residual_scales - norm)
    is_same_weight = abs(weight - statistics["weight"]) <= 1e-5 * weight
    if not is_same_weight or (errors > 1e-3 * norm + fit.residual_rounding_error).any():
        raise ValueError(DATA_MISMATCH_MESSAGE)
