"""The Hessian of earlier batches, also if they have too many columns for a d x d matrix.

The most recent rows then contribute their exact Hessian, as ``factor.T @ factor``. Each row of
`factor` is a row of X followed by 1, times ``sqrt(2 * weight)``. Older rows contribute a diagonal.
"""

import math

import numpy as np
from scipy.sparse.linalg import LinearOperator

from fastml._matrix.explicit import (
    Matrix,
    copy_with_constant,
    select_last_rows,
    stack_rows,
    to_row_major,
)
from fastml._matrix.weights import fill_weights

from .base import OptimizerState
from .objective import LinearObjective

_MAX_DENSE_ENTRIES, _MAX_SPARSE_ENTRIES = 2**24, 2**20  # each descent step reads them twice
_SAMPLE_ROWS = 128


def append_rows(factor: Matrix | None, objective: LinearObjective) -> Matrix:
    """Return `factor` followed by the rows of `objective`, without the oldest beyond the limit."""
    X, n = objective.X, objective.row_count
    rows = slice(max(n - _MAX_DENSE_ENTRIES * n // objective.Xy.stored_count, 0), n)
    latest = copy_with_constant(X, rows, np.zeros(X.column_count), 1.0, 0)
    latest = to_row_major(latest * np.sqrt(2 * fill_weights(objective.weights, n))[rows, None])
    stacked = latest if factor is None else stack_rows([factor, latest])
    return select_last_rows(stacked, _MAX_DENSE_ENTRIES, _MAX_SPARSE_ENTRIES)


def estimate_previous_hessian(
    objective: LinearObjective, state: OptimizerState, curvature: float
) -> tuple[np.ndarray | LinearOperator, np.ndarray]:
    """Return the Hessian of the earlier rows, and the part for which `state` has no rows.

    Inexact terms are underestimated, or later batches could not correct the early ones.
    """
    damping = row_damping = 1.0 if objective.loss.is_quadratic else 0.5
    if state["hessian"].ndim == 1:
        damping = min(math.sqrt(objective.feature_count / state["count"]), 0.5)
    estimate, origin = curvature * damping * state["hessian"], state["origin"]
    if (factor := state.get("recent_rows")) is None:
        return estimate, estimate
    stored_weight = float((factor[:, [-1]] ** 2).sum()) / 2
    estimate *= max(1 - stored_weight / state["weight"], 0)
    if isinstance(factor, np.ndarray):
        estimate *= _estimate_uncorrelated_fraction(factor, origin)
    scale = curvature * row_damping
    return _make_hessian(factor, origin, objective.fit_intercept, scale, estimate), estimate


def center_rows(factor: np.ndarray, origin: np.ndarray, fit_intercept: bool) -> np.ndarray:
    """Return a copy of `factor` whose Gram matrix is the Hessian about `origin`."""
    return factor - factor[:, -1:] * np.append(origin[:-1], not fit_intercept)


def _estimate_uncorrelated_fraction(factor: np.ndarray, origin: np.ndarray) -> float:
    """Return the fraction of the columns' variance that is not due to a few common components.

    A diagonal overstates the curvature in all other directions by the inverse of this fraction. It
    is the median eigenvalue over the mean, for a standardized sample of the rows.
    """
    sample = center_rows(factor[-min(_SAMPLE_ROWS, len(origin) // 4) :], origin, False)
    norms = np.linalg.norm(sample, axis=0)
    sample = sample[sample.any(axis=1)] / np.where(norms > 0, norms, 1)
    if not sample.any():
        return 1.0
    eigenvalues = np.linalg.eigvalsh(sample @ sample.T)
    return float(np.clip(np.median(eigenvalues) / eigenvalues.mean(), 0, 1))


def _make_hessian(
    factor: Matrix, origin: np.ndarray, fit_intercept: bool, scale: float, diagonal: np.ndarray
) -> LinearOperator:
    """Return `scale` times the Hessian of `factor` about `origin`, plus `diagonal`."""
    transposed = factor.T

    def multiply_vector(vector: np.ndarray) -> np.ndarray:
        shifted = np.append(vector[:-1], vector[-1] - origin[:-1] @ vector[:-1])
        product = transposed @ (factor @ shifted)
        product[:-1] -= product[-1] * origin[:-1]
        product[-1] *= fit_intercept
        return scale * product + diagonal * vector

    return LinearOperator((len(origin), len(origin)), multiply_vector, dtype=np.float64)
