"""The Hessian of the squared error, from which L-BFGS is preconditioned for every loss."""

import math
from typing import NamedTuple

import numpy as np

from fastml._linalg.rounding import ARITHMETIC_ERROR, find_varying_columns
from fastml._matrix.weights import find_max_weight_row
from fastml.optimize.preconditioners import get_diagonal

from .base import DescentOptions
from .objective import LinearObjective, Quadratic

# The full Hessian is always formed up to the first column count, and up to the second if there
# are as many rows. Otherwise only its diagonal is.
_MAX_SMALL_COLUMNS, MAX_FACTORED_ORDER = 256, 2048
_MAX_DENSE_BATCH_COLUMNS = 4096  # for which `partial_fit` stores the full Hessian
_FACTORIZATION_FLOPS_PER_ENTRY = 300  # limits the order for X with few stored entries


class HessianEstimate(NamedTuple):
    """The Hessian of the squared error about `origin`, with constant columns set to 0.

    Attributes
    ----------
    origin : (d + 1,) array
    hessian : (d + 1, d + 1) or (d + 1,) array
        The matrix, or only its diagonal.
    squared_error : Quadratic or None
        None if `hessian` is a diagonal.
    column_errors : (d + 1,) array
        Each column's rounding error, in the units of the square root of the diagonal.
    """

    origin: np.ndarray
    hessian: np.ndarray
    squared_error: Quadratic | None
    column_errors: np.ndarray


def estimate_hessian(
    objective: LinearObjective, options: DescentOptions, total_weight: float
) -> HessianEstimate:
    """Make one pass. The origin is that of `options.previous_state`, or else the mean."""
    origin = options.previous_state["origin"] if options.previous_state else None
    if objective.is_in_memory and not _needs_full_hessian(objective, options):
        (origin, hessian), squared_error = _compute_diagonal(objective, origin, total_weight), None
    else:
        moments = objective.compute_moments(objective.fit_intercept)
        origin = moments.mean if origin is None else origin
        squared_error = objective.make_squared_error(moments, origin)
        hessian = squared_error.hessian
    norms, eps = np.sqrt(np.maximum(get_diagonal(hessian), 0)), objective.Xy.eps
    eps[-1], sqrt_weight = 0, math.sqrt(2 * total_weight)  # the intercept is exact
    # An earlier origin may be a row, from which the others differ by sqrt(2) standard deviations.
    std = norms / (sqrt_weight * (math.sqrt(2) if options.previous_state else 1.0))
    varying_mask = find_varying_columns(eps, origin, std)
    if np.count_nonzero(varying_mask) < len(varying_mask):
        hessian[~varying_mask] = hessian[..., ~varying_mask] = eps[~varying_mask] = 0
        if squared_error:
            squared_error.gradient[~varying_mask] = 0
    column_errors = eps * np.hypot(ARITHMETIC_ERROR * norms, sqrt_weight * origin)
    return HessianEstimate(origin, hessian, squared_error, column_errors)


def _needs_full_hessian(objective: LinearObjective, options: DescentOptions) -> bool:
    X, d = objective.X, objective.feature_count
    if options.previous_state:
        return options.previous_state["hessian"].ndim == 2
    if options.is_batch:  # later batches need it, however few rows this one has
        return d <= (_MAX_DENSE_BATCH_COLUMNS if X.is_cheap_to_densify else MAX_FACTORED_ORDER)
    if d <= _MAX_SMALL_COLUMNS:
        return True
    is_affordable = X.is_cheap_to_densify or d**3 <= _FACTORIZATION_FLOPS_PER_ENTRY * X.stored_count
    return is_affordable and d <= min(X.row_count, MAX_FACTORED_ORDER)


def _compute_diagonal(
    objective: LinearObjective, origin: np.ndarray | None, total_weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return `origin`, by default the mean, and the diagonal of the Hessian about it."""
    Xy, weights = objective.Xy, objective.weights
    center = origin is None and objective.fit_intercept
    if origin is None:  # a row of the data, so that a constant column gives exact zeros
        origin = Xy.copy_rows(np.array([find_max_weight_row(weights)]))[0] * center
    with np.errstate(all="ignore"):  # checked below
        moments = Xy.compute_column_moments(weights, origin)
    sums, sums_of_squares = moments.sums[0], moments.sums_of_squares[0]
    if not np.isfinite(sums_of_squares).all():
        Xy.require_finite()
        raise Xy.make_magnitude_error(is_overflow=True, is_weighted=weights is not None)
    if center:
        origin = origin + sums / total_weight
        sums_of_squares = sums_of_squares - sums * (sums / total_weight)
    sums_of_squares[-1] = total_weight * objective.fit_intercept
    return origin, 2 * sums_of_squares


def copy_hessian_factor(
    objective: LinearObjective, origin: np.ndarray, multiplier: float
) -> np.ndarray:
    """Return the (n, d + 1) matrix whose Gram matrix is `multiplier` times the Hessian."""
    factor, weights = objective.Xy.copy_rows(slice(0, objective.row_count)), objective.weights
    factor -= origin
    factor[:, -1] = objective.fit_intercept
    factor *= np.sqrt(2 * multiplier * (1 if weights is None else weights[:, None]))
    return factor
