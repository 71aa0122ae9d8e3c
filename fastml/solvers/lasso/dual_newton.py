"""The elastic net with more nonzeros than rows, by semismooth Newton steps on its dual.

The dual variable is the residual r. It gives the coefficients ``soft_threshold(X.T @ r, l1) / l2``,
and each step solves an n x n system.
"""

import numpy as np
from scipy.linalg import lapack

from fastml._linalg.rounding import EPS
from fastml._matrix.column_store import ColumnBlock

_MAX_STEPS, _REFINEMENT_COUNT = 100, 3
_STEP_SIZE_TOLERANCE = 1e-5  # relative, of the bisection


def find_dual_support(
    block: ColumnBlock,
    y: np.ndarray,
    residual: np.ndarray,
    penalties: tuple[np.ndarray, np.ndarray, bool],
    max_steps: int = _MAX_STEPS,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return coefficients with the optimal signs, and the Cholesky factor of their n x n system.

    Return None if the systems are too ill-conditioned. `penalties` are as in `descend_columns`,
    with a positive l2. `residual` is the warm start.
    """
    l1, l2, positive = penalties
    lower = -np.inf if positive else -l1

    def compute_coef(correlations: np.ndarray) -> np.ndarray:
        return (correlations - correlations.clip(lower, l1)) / l2

    correlations = block.compute_transpose_product(residual)
    for _ in range(max_steps):
        signs = np.sign(coef := compute_coef(correlations))
        hessian = block.compute_row_gram(abs(signs) / l2) + np.eye(len(y))
        factor, failure = lapack.dpotrf(hessian)
        if failure:
            return None
        step = lapack.dpotrs(factor, y - residual - block.compute_product(coef))[0]
        change = block.compute_transpose_product(step)
        if (np.sign(coef := compute_coef(correlations + change)) == signs).all():
            return coef, factor
        low, high, slope, curvature = 0.0, 1.0, step @ (residual - y), step @ step
        while high - low > _STEP_SIZE_TOLERANCE * high + EPS:
            middle = (low + high) / 2
            coef = compute_coef(correlations + middle * change)
            is_descending = slope + middle * curvature + change @ coef < 0
            low, high = (middle, high) if is_descending else (low, middle)
        residual, correlations = residual + high * step, correlations + high * change
    return None


def solve_dual(
    block: ColumnBlock,
    y: np.ndarray,
    residual: np.ndarray,
    penalties: tuple[np.ndarray, np.ndarray, bool],
) -> np.ndarray | None:
    """Return the refined coefficients of `find_dual_support`, or None if either step fails."""
    if (support := find_dual_support(block, y, residual, penalties)) is None:
        return None
    (coef, factor), (l1, l2, _) = support, penalties
    signs = np.sign(coef)
    reciprocals = abs(signs) / l2
    for _ in range(_REFINEMENT_COUNT):  # the division by l2 amplifies rounding errors
        correlations = block.compute_transpose_product(y - block.compute_product(coef))
        scaled = reciprocals * (correlations - l2 * coef - l1 * signs)
        projection = lapack.dpotrs(factor, block.compute_product(scaled))[0]
        coef += scaled - reciprocals * block.compute_transpose_product(projection)
    return coef if (coef * signs >= 0).all() else None
