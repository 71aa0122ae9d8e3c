"""Least squares with d > n, in an orthonormal basis of the row space, where the solution lies."""

import numpy as np
from scipy import linalg

from fastml._data import as_matrix, require_memory
from fastml._linalg import interruptible
from fastml._linalg.rounding import compute_relative_rounding
from fastml._linalg.row_space import compute_row_space
from fastml._linalg.solve import LinearSolution
from fastml._linalg.spectrum import compute_refined_spectrum, find_null_directions
from fastml._matrix import CenteredMatrix
from fastml._matrix.weights import normalize_weights, sum_weights

from .centering import center_features
from .dual import BLAS_PRECISION
from .interface import (
    LinearProblem,
    SolveFunction,
    Solver,
    SolverResult,
    configure_wide_solver_threads,
)


class RowSpaceSolver(Solver):
    """Reduces X to at most n columns on a dense copy, accurately for any column scales."""

    name = "row_space"

    def __init__(self, solve_subproblem: SolveFunction) -> None:
        self._solve_subproblem = solve_subproblem

    def supports_problem(self, problem: LinearProblem) -> bool:
        return problem.is_ridge_on_rows and not problem.penalty.positive

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult:
        X = center_features(problem)
        with configure_wide_solver_threads(problem):
            basis = _compute_basis(X, problem.X.eps)
            coordinates = as_matrix(problem.X.compute_product(basis, shift=X.origin))
            result = self._solve_subproblem(problem._replace(X=coordinates))
            coef, prediction_at_origin, rss, *_ = result.solution
            solution = LinearSolution.from_origin(basis @ coef, rss, X.origin, prediction_at_origin)
        return SolverResult(solution, self.name, result.rank, result.gram_factor)


def copy_normalized_columns(X: CenteredMatrix) -> tuple[np.ndarray, np.ndarray]:
    """Return X' with each row scaled to norm 1 (or left zero), and the (d,) divisors."""
    require_memory(48 * X.row_count * X.column_count, "copies of X", "fit fewer features")
    columns = X.copy_matrix().T
    max_abs = np.abs(columns).max(axis=1)
    max_abs[max_abs == 0] = 1.0
    columns /= max_abs[:, None]
    norms = np.maximum(np.sqrt(np.einsum("ij,ij->i", columns, columns)), 1.0)
    columns /= norms[:, None]
    return columns, max_abs * norms


def _compute_basis(X: CenteredMatrix, eps: np.ndarray) -> np.ndarray:
    """Return a (d, max(rank, 1)) orthonormal basis of the row space of X."""
    columns, column_norms = copy_normalized_columns(X)
    varying = np.flatnonzero(columns.any(axis=1))
    eigenvalues, eigenvectors = compute_refined_spectrum(
        columns.T @ columns, lambda basis: interruptible.compute_gram(columns @ basis)
    )
    total_weight = sum_weights(X.weights, X.row_count)
    rounding = compute_relative_rounding(eps, X.mean, column_norms / total_weight**0.5)[varying]
    row_rounding = linalg.norm(rounding) * np.sqrt(normalize_weights(X.weights, X.row_count))
    nonzero = ~find_null_directions(eigenvalues, eigenvectors, row_rounding, BLAS_PRECISION)
    basis = np.zeros((len(column_norms), max(nonzero.sum(), 1)))
    if nonzero.any():
        coordinates = (columns @ eigenvectors[:, nonzero])[varying]
        singular_values = np.sqrt(eigenvalues[nonzero])
        basis[varying] = compute_row_space(coordinates, singular_values, column_norms[varying])
    return basis
