"""Exact leave-one-out errors of ridge regression, without refitting."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._errors import MagnitudeError
from fastml._kernels import packing
from fastml._kernels.linear.leave_one_out import add_leave_one_out_errors
from fastml._linalg import interruptible
from fastml._linalg.equations import NormalEquations, RefinableProblem
from fastml._linalg.ridge_path import RidgePath, compute_ridge_path
from fastml._linalg.solve import LinearSolution
from fastml._linalg.spectrum import EPS, compute_descending_eigh, recompute_small_eigenpairs
from fastml._matrix import FLOAT64, CenteredMatrix
from fastml._matrix.weights import fill_weights, normalize_weights, select_optional
from fastml._threading import limit_blas_threads, run_tasks
from fastml.moments import compute_moments
from fastml.solvers import LinearProblem, solve_linear_problem
from fastml.solvers.centering import CenteredTargets, center_features
from fastml.solvers.equations import MatrixEquations, get_tolerance, make_normal_equations
from fastml.solvers.normal_equations import solve_equations

# Fits all rows, given an alpha for each target.
RefitFunction = Callable[[np.ndarray], LinearSolution]


class LeaveOneOutResult(NamedTuple):
    """The errors of the models fitted without the row that they predict."""

    rss: np.ndarray  # (n_alphas, t), weighted
    errors: np.ndarray  # (n_alphas, t, n), not weighted; may be empty without `store_errors`
    refit: RefitFunction


def refit_all_rows(
    problem: LinearProblem, least_squares: RefinableProblem | None, alpha: np.ndarray
) -> LinearSolution:
    """Fit all rows, reusing the normal equations of `least_squares` if it is given."""
    if least_squares is None:
        return solve_linear_problem(problem._replace(alpha=alpha)).solution
    return solve_equations(least_squares, alpha).solution


def _compute_centered_intercepts(equations: NormalEquations, path: RidgePath) -> np.ndarray:
    """Return each model's prediction at `x_origin`, minus `y_origin`."""
    x_terms = equations.x_offset.dot(path.coef).reshape(len(path.gains), -1)
    return (equations.y_offset - x_terms).ravel()


def compute_primal_errors(
    problem: LinearProblem, least_squares: RefinableProblem, alphas: np.ndarray, store_errors: bool
) -> LeaveOneOutResult:
    """Divide each residual by one minus its leverage, in one more pass over X."""
    Xy, weights = problem.X.concatenate_columns(problem.y), problem.weights
    equations, path = least_squares.equations, compute_ridge_path(least_squares, alphas)
    shape = len(alphas), problem.y.column_count
    origin = np.concatenate([equations.x_origin, equations.y_origin, [0.0]])
    matrix = np.ascontiguousarray(np.concatenate([path.basis.T, path.coef.T]))
    offset = np.append(
        -equations.x_offset @ path.basis, _compute_centered_intercepts(equations, path)
    )
    model = origin, matrix, offset, path.gains, problem.fit_intercept / equations.weight
    min_complement = min(max(1e5 * path.error, 1e-9), 1e-4)
    errors, skipped = np.empty((*shape, Xy.row_count * store_errors)), np.zeros(Xy.row_count, bool)
    column_count = Xy.column_count + 2 + len(matrix) + len(alphas)
    block_row_count = packing.get_streaming_row_count(
        column_count, Xy.is_row_major and column_count < 400, FLOAT64
    )

    def compute_block_errors(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
        workspace, sums = (
            packing.allocate_panel(column_count, block_row_count, FLOAT64),
            np.zeros(shape),
        )
        span = blocks, start, stop, weights is not None
        add_leave_one_out_errors(
            *span, *model, min_complement, workspace, block_row_count, sums, errors, skipped
        )
        return sums

    row_ns = 0.4 * column_count + 0.03 * (matrix.size + path.gains.size)
    if problem.X.is_cheap_to_densify:
        rss = Xy.map_blocks(compute_block_errors, row_ns, operator.iadd, weights=weights)
    else:
        rss = _compute_sparse_errors(problem, model, min_complement, errors, skipped)
    for row in skipped.nonzero()[0].tolist():
        error = _refit_without_row(problem, alphas, row).reshape(shape)
        rss += error**2 * (1.0 if weights is None else weights[row])
        if store_errors:
            errors[:, :, row] = error
    return LeaveOneOutResult(rss, errors, partial(refit_all_rows, problem, least_squares))


def _compute_sparse_errors(
    problem: LinearProblem,
    model: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float],
    min_complement: float,
    errors: np.ndarray,
    skipped: np.ndarray,
) -> np.ndarray:
    """Do `add_leave_one_out_errors` on all rows, from their stored entries."""
    (origin, matrix, offset, gains, intercept_leverage), (n, d) = model, problem.shape
    projected, rank = problem.X.make_lazy_product(matrix.T, origin[:d]), gains.shape[1]
    y, weights = problem.y.copy_transposed(origin[d:-1]), problem.weights

    def compute_block_errors(start: int, stop: int) -> np.ndarray:
        block = slice(start, stop)
        z = projected.copy_rows(block)
        z += offset
        block_weights = fill_weights(select_optional(weights, block), len(z))
        complement = 1 - block_weights * (intercept_leverage + gains @ np.square(z[:, :rank]).T)
        skipped[block] = (complement < min_complement).any(axis=0)
        residuals = y[:, block] - z[:, rank:].T.reshape(len(gains), len(y), -1)
        residuals /= np.where(skipped[block], np.inf, complement)[:, None]
        if errors.size:
            errors[:, :, block] = residuals
        return np.square(residuals) @ block_weights

    with limit_blas_threads():
        return run_tasks(compute_block_errors, n, max(2**16 // len(matrix), 16), operator.iadd)


def _refit_without_row(problem: LinearProblem, alphas: np.ndarray, row: int) -> np.ndarray:
    """Return the errors of a `row` whose leverage is so near 1 that ``1 - leverage`` cancels."""
    X, y, weights = problem[:3]
    other_weights = fill_weights(weights, X.row_count).copy()
    other_weights[row] = 0.0
    try:
        least_squares = MatrixEquations(
            problem._replace(weights=other_weights), allow_float32=False
        )
    except MagnitudeError:  # the whole columns are within range, so the remainder is negligible
        Xy = X.concatenate_columns(y)
        moments = compute_moments(
            Xy, other_weights, center=problem.fit_intercept, allow_underflow=True
        )
        equations = make_normal_equations(moments, X.column_count)
        least_squares = MatrixEquations(
            problem._replace(weights=other_weights), equations=equations
        )
    equations, path = least_squares.equations, compute_ridge_path(least_squares, alphas)
    x_row, y_row = (matrix.copy_rows(slice(row, row + 1))[0] for matrix in (X, y))
    predicted = (x_row - equations.x_origin) @ path.coef + _compute_centered_intercepts(
        equations, path
    )
    return np.tile(y_row - equations.y_origin, len(alphas)) - predicted


def compute_row_spectrum(
    problem: LinearProblem, X: CenteredMatrix, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenpairs of XX', without the null vector that centering creates.

    Small eigenvalues are recomputed from X if they are significant relative to `alpha`.
    """
    with np.errstate(all="ignore"):
        gram = X.compute_row_gram()
    if not gram.trace() < 1e290:
        problem.X.require_finite()
        raise problem.X.make_magnitude_error(is_overflow=True)
    if problem.fit_intercept:  # make that null vector's eigenvalue the largest, and drop it
        mean_vector = np.sqrt(normalize_weights(X.weights, len(gram)) * (2 * gram.trace() or 1.0))
        gram += np.outer(mean_vector, mean_vector)
    eigenvalues, eigenvectors = compute_descending_eigh(gram)
    eigenvalues, eigenvectors = (
        eigenvalues[int(problem.fit_intercept) :],
        eigenvectors[:, int(problem.fit_intercept) :],
    )
    if eigenvalues[-1] + alpha > 1e-6 * eigenvalues[0]:
        return np.maximum(eigenvalues, 0.0), eigenvectors

    def compute_projected_gram(basis: np.ndarray) -> np.ndarray:
        return interruptible.compute_gram(X.compute_transpose_product(basis))

    return recompute_small_eigenpairs(eigenvalues, eigenvectors, compute_projected_gram)


def compute_dual_errors(problem: LinearProblem, alphas: np.ndarray) -> LeaveOneOutResult:
    """With G the inverse of XX' + alpha, the errors are Gy / diag(G), and nothing cancels."""
    X, y = center_features(problem), CenteredTargets(problem)
    eigenvalues, eigenvectors = compute_row_spectrum(problem, X, alphas.min())
    gains = 1 / (alphas[:, None] + eigenvalues)
    shape = len(alphas), problem.y.column_count, -1
    rotated = y.values.T @ eigenvectors
    dual = (gains[:, None] * rotated).reshape(-1, len(eigenvalues)) @ eigenvectors.T
    errors = dual.reshape(shape) / (gains @ eigenvectors.T**2)[:, None]
    rss = (errors**2).sum(axis=2)
    if X.root_weights is not None:
        errors /= X.root_weights

    def refit(alpha: np.ndarray) -> LinearSolution:
        if EPS * eigenvalues.sum() > get_tolerance(problem.X) * (eigenvalues[-1] + alpha.min()):
            return refit_all_rows(problem, None, alpha)
        best_dual = eigenvectors @ (rotated / (alpha[:, None] + eigenvalues)).T
        return y.make_solution(
            X, X.compute_transpose_product(best_dual), ((alpha * best_dual) ** 2).sum(axis=0)
        )

    if problem.weights is None or problem.weights.all():
        return LeaveOneOutResult(rss, errors, refit)
    # A row of weight zero is left out of the full fit already.
    coef = X.compute_transpose_product(dual.T)
    predicted = problem.X.compute_product(coef, shift=X.origin, offset=-X.offset @ coef)
    all_errors = problem.y.copy_transposed(y.origin + y.offset) - predicted.T.reshape(shape)
    all_errors[:, :, problem.weights > 0] = errors
    return LeaveOneOutResult(rss, all_errors, refit)
