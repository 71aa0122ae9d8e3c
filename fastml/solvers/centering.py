"""The centered, weighted X and y of a `LinearProblem`, without its rows of zero weight."""

import numpy as np

from fastml._linalg.solve import LinearSolution
from fastml._matrix import CenteredMatrix
from fastml._matrix.weights import find_max_weight_row, normalize_weights

from .interface import LinearProblem


def center_features(problem: LinearProblem) -> CenteredMatrix:
    return problem.X.center_columns(
        problem.weights, center=problem.fit_intercept, drop_zero_weights=True
    )


class CenteredTargets:
    """The (n, t) `values` of ``sqrt(W) (y - mean)``, and the mean as ``origin + offset``."""

    def __init__(self, problem: LinearProblem) -> None:
        y, weights = problem.y.copy_finite_rows(slice(0, problem.y.row_count)), problem.weights
        if weights is not None and not weights.all():
            y, weights = y[weights > 0], weights[weights > 0]
        self.origin = self.offset = np.zeros(y.shape[1])
        if problem.fit_intercept:
            # Subtracting a row first makes a constant target exactly zero.
            self.origin = y[find_max_weight_row(weights)].copy()
            y -= self.origin
            self.offset = normalize_weights(weights, len(y)) @ y
            y -= self.offset
        self.values = y if weights is None else y * np.sqrt(weights)[:, None]

    def make_solution(self, X: CenteredMatrix, coef: np.ndarray, rss: np.ndarray) -> LinearSolution:
        """Return the solution with coefficients `coef` that passes through the means."""
        mean = self.origin + self.offset
        return LinearSolution(coef, mean - X.mean @ coef, rss, X.origin, mean - X.offset @ coef)
