"""Least squares with d > n, by the n x n Gram matrix of the rows."""

import numpy as np
from scipy.linalg import lapack
from scipy.linalg.blas import dnrm2

from fastml._linalg.factor import (
    Factor,
    compute_cholesky_factor,
    compute_reorthogonalized_factor,
    compute_truncated_factor,
    scale_gram,
)
from fastml._linalg.rounding import ARITHMETIC_ERROR
from fastml._linalg.spectrum import EPS, SMALL_EIGENVALUE_RATIO
from fastml._matrix import CenteredMatrix
from fastml._matrix.weights import normalize_weights
from fastml.moments.limits import require_representable

from .centering import CenteredTargets, center_features
from .equations import get_tolerance
from .interface import (
    LinearProblem,
    Solver,
    SolverResult,
    configure_wide_solver_threads,
    estimate_factorization_cost,
)

BLAS_PRECISION = 2 * EPS  # relative error of a Gram matrix
# With columns of more unequal norms, solvers that scale them are much more accurate than the dual.
_MAX_COLUMN_NORM_RATIO = 100.0
# Beyond this squared condition number, rounding the dual solution leaves larger residuals too.
_MAX_AMPLIFICATION = 1e17
_TINY = np.finfo(np.float64).tiny


class DualSolver(Solver):
    """Solves ``(XX' + alpha) a = y`` for ``coef = X'a``, unless that is too ill-conditioned."""

    name = "dual"

    def supports_problem(self, problem: LinearProblem) -> bool:
        return problem.is_ridge_on_rows and not problem.penalty.positive

    def estimate_cost(self, problem: LinearProblem) -> float:
        return estimate_factorization_cost(problem.X.row_count)

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult | None:
        with configure_wide_solver_threads(problem):
            return _solve_dual_problem(problem)


def _solve_dual_problem(problem: LinearProblem) -> SolverResult | None:
    X, y = center_features(problem), CenteredTargets(problem)
    with np.errstate(all="ignore"):
        gram = X.compute_row_gram()
    if not gram.diagonal().max() < 1e290:
        problem.X.require_finite()
        return None
    mean_diagonal, mean_direction = (
        gram.trace() / len(gram),
        np.sqrt(normalize_weights(X.weights, len(gram))),
    )
    mean_column = np.sqrt(mean_diagonal * problem.fit_intercept) * mean_direction
    if problem.fit_intercept:
        # Centering makes `mean_direction` a null vector. The targets are orthogonal to it, so its
        # eigenvalue can be replaced.
        gram += mean_column[:, None] * mean_column
    eps = problem.X.eps
    noise = dnrm2(eps * X.mean) * (1.0 if X.root_weights is None else X.root_weights.max())
    noise += ARITHMETIC_ERROR * eps.max() * mean_diagonal**0.5
    targets = y.values
    y_scales = np.maximum(np.abs(targets).max(axis=0), _TINY)
    targets /= y_scales

    coef, rss = np.empty((problem.X.column_count, len(y_scales))), np.empty(len(y_scales))
    alphas, tolerance = sorted(set(problem.alpha.tolist())), get_tolerance(problem.X)
    for alpha in alphas:
        if (factorization := _factor_gram(X, gram, mean_column, alpha, noise)) is None:
            return None
        factor, row_norms, null_vectors = factorization
        group = problem.alpha == alpha if len(alphas) > 1 else slice(None)
        scaled_coef, dual = _solve_and_refine(
            X, targets[:, group], alpha, factor, row_norms, tolerance
        )
        residuals = alpha * dual if alpha else null_vectors.T @ targets[:, group]
        with np.errstate(over="ignore"):  # the exact values may be out of range
            coef[:, group] = scaled_coef * y_scales[group]
            rss[group] = np.square(residuals * y_scales[group]).sum(axis=0)
    require_representable(coef, "the coefficients")
    gram_factor = factor.gram_factor * row_norms
    if problem.fit_intercept:
        gram_factor -= (gram_factor @ mean_direction)[:, None] * mean_direction
    rank = factor.rank - problem.fit_intercept
    return SolverResult(y.make_solution(X, coef, rss), DualSolver.name, rank, gram_factor)


def _factor_gram(
    X: CenteredMatrix, gram: np.ndarray, mean_column: np.ndarray, alpha: float, noise: float
) -> tuple[Factor, np.ndarray, np.ndarray] | None:
    """Return a factor of the scaled ``gram + alpha``, the row scales, and the null vectors.

    `gram` holds the products of the rows of X, extended by `mean_column`.
    """
    n, row_norms = len(gram), np.sqrt(gram.diagonal() + alpha)
    if (min_norm := row_norms.min()) < 1e-140:
        return None
    rounding = noise / min_norm
    if cholesky := compute_cholesky_factor(scale_gram(gram, row_norms), BLAS_PRECISION, rounding):
        return cholesky, row_norms, np.empty((n, 0))
    if alpha:
        return None

    def compute_projected_gram(basis: np.ndarray) -> np.ndarray:
        basis = basis / row_norms[:, None]
        projected_mean = mean_column @ basis
        return X.compute_row_gram(basis) + projected_mean[:, None] * projected_mean

    scaled = scale_gram(gram, row_norms)
    if not _is_clearly_singular(scaled) and _are_similar(X.column_norms):
        arguments = scaled, compute_projected_gram, BLAS_PRECISION, rounding
        cholesky = compute_reorthogonalized_factor(*arguments)
        if cholesky and cholesky.amplification <= _MAX_AMPLIFICATION:
            return cholesky, row_norms, np.empty((n, 0))
    if not (truncated := compute_truncated_factor(gram, BLAS_PRECISION, noise)):
        return None
    # Duplicate rows give null vectors, but so do columns of small scale. Each column is therefore
    # checked for orthogonality to them, relative to its own norm.
    factor, null_vectors = truncated
    if _compute_max_cosine(X, null_vectors) > 50 * np.sqrt(BLAS_PRECISION * factor.contraction):
        return None
    return factor, np.ones(n), null_vectors


def _is_clearly_singular(scaled: np.ndarray) -> bool:
    """Return True if a gap separates null eigenvalues from the others, as with duplicate rows."""
    upper, _, rank, _ = lapack.dpstrf(scaled.T, tol=10 * len(scaled) * BLAS_PRECISION)
    return rank < len(scaled) and upper[rank - 1, rank - 1] > SMALL_EIGENVALUE_RATIO


def _are_similar(norms: np.ndarray) -> bool:
    return norms.max() <= _MAX_COLUMN_NORM_RATIO * norms.min(where=norms > 0, initial=np.inf)


def _compute_max_cosine(X: CenteredMatrix, directions: np.ndarray) -> float:
    """Return the largest cosine between a column of X and the span of orthonormal `directions`."""

    def compute_block_maximum(_: slice, columns: np.ndarray) -> float:
        columns = columns / np.maximum(np.abs(columns).max(axis=1, keepdims=True), _TINY)
        projected_norms = np.linalg.norm(columns @ directions, axis=1)
        return (projected_norms / np.maximum(np.linalg.norm(columns, axis=1), 1.0)).max()

    return X.map_column_blocks(compute_block_maximum, max)


def _solve_and_refine(
    X: CenteredMatrix,
    y: np.ndarray,
    alpha: float,
    factor: Factor,
    row_norms: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and the dual solution, with a relative error under `tolerance`."""

    def solve_system(rhs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dual = factor.unwhiten(factor.whiten(rhs / row_norms[:, None])) / row_norms[:, None]
        return X.compute_transpose_product(dual), dual

    coef, dual = solve_system(y)
    error = factor.contraction
    while error > tolerance:
        coef_step, dual_step = solve_system(y - X.compute_product(coef) - alpha * dual)
        coef, dual, error = coef + coef_step, dual + dual_step, error * factor.contraction
    return coef, dual
