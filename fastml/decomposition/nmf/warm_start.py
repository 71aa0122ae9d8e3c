"""Improvement of the initial factors, by solving a cheaper least-squares problem."""

import numpy as np

from fastml._matrix import DesignMatrix
from fastml.decomposition.nmf.initialization import Factors
from fastml.decomposition.nmf.iteration import minimize_loss
from fastml.decomposition.nmf.multistart import is_search_affordable, search_starts
from fastml.decomposition.nmf.operands import Operand
from fastml.decomposition.nmf.updates import LeastSquaresFactor, Penalty

_MAX_ITERATIONS, _TOLERANCE = 30, 3e-2
_MIN_ENTRY = 0.2  # relative to the mean of its component; multiplicative updates keep zeros
_MIN_MEAN = 1e-6  # of a row or column, relative to that of X


def improve_factors(
    X: DesignMatrix,
    operands: tuple[Operand, Operand],
    factors: Factors,
    penalties: tuple[Penalty, Penalty],
    beta: float,
    rng: np.random.Generator | np.random.RandomState,
) -> Factors | None:
    """Return factors near a minimum, or None to start from `factors`.

    For `beta` from 1 to 2, the squared errors have weights: the square root of the curvature of the
    divergence at the product of the row and column means. The curvature itself would assign whole
    components to a few rare columns.
    """
    is_small = is_search_affordable(X.shape, factors[0].shape[1])
    if not (1 <= beta <= 2 and operands[0].mean):
        return None
    if beta == 2:
        rows = slice(0, X.row_count)
        return search_starts(X.copy_rows(rows), factors, penalties, rng) if is_small else None
    scales = [_compute_relative_means(operand) ** ((beta - 2) / 4) for operand in operands]
    start = factors[0] * scales[0], factors[1] * scales[1]
    solution = None
    if is_small:
        values = X.copy_rows(slice(0, X.row_count)) * scales[0] * scales[1].T
        solution = search_starts(values, start, (Penalty(), Penalty()), rng)
    if solution is None:
        left, right = (
            LeastSquaresFactor(*pair, Penalty(), 2) for pair in zip(operands, start, strict=True)
        )
        left.scales, right.scales = (scales[0], scales[1]), (scales[1], scales[0])
        minimize_loss(left, right, _MAX_ITERATIONS, _TOLERANCE)
        solution = left.values, right.values
    W, H_transposed = (
        np.maximum(factor, _MIN_ENTRY * factor.mean(axis=0)) / scale
        for factor, scale in zip(solution, scales, strict=True)
    )
    return (W, H_transposed) if W.all() and H_transposed.all() else None


def _compute_relative_means(operand: Operand) -> np.ndarray:
    """Return the mean of each row over that of all, as a column."""
    n, d = operand.shape
    return (operand.multiply(slice(0, n), np.ones((d, 1))) / (d * operand.mean)).clip(_MIN_MEAN)
