"""Nonnegative least squares: find the free columns, and solve for those without the constraint."""

__lazy_modules__ = [
    "fastml._matrix.column_store",
    "fastml.solvers.lasso.dual_newton",
]

import numpy as np
from scipy import linalg

from fastml._data import as_matrix, require_memory
from fastml._linalg import interruptible
from fastml._linalg.equations import RefinableProblem
from fastml._linalg.rounding import EPS
from fastml._linalg.solve import (
    FactoredSystem,
    LinearSolution,
    concatenate_solutions,
    solve_factored_system,
)
from fastml._matrix.column_store import DenseBlock

from .centering import CenteredTargets, center_features
from .interface import (
    RIDGE,
    LinearProblem,
    SolveFunction,
    Solver,
    SolverResult,
    configure_solver_threads,
)
from .lasso.dual_newton import find_dual_support
from .row_space import copy_normalized_columns

_MAX_EXCHANGES, _MAX_NEWTON_STEPS = 50, 400
# SciPy's NNLS blocks Ctrl-C, so large, well-conditioned systems use block principal pivoting.
_MIN_PIVOTING_ORDER, _MAX_PIVOTING_AMPLIFICATION = 500, 1e8
# Under this fraction of the total scatter, a penalty leaves the dual too ill-conditioned.
_MIN_RELATIVE_PENALTY = 1e-11


class NonnegativeSolver(Solver):
    """Solves a problem with d > n on a dense copy of X.

    `solve_directly` solves a constrained problem whose penalty is too small for that search.
    """

    name = "nonnegative"

    def __init__(self, solve_subproblem: SolveFunction, solve_directly: SolveFunction) -> None:
        self._solve_subproblem, self._solve_directly = solve_subproblem, solve_directly

    def supports_problem(self, problem: LinearProblem) -> bool:
        return problem.is_ridge_on_rows and problem.penalty.positive

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult:
        n = problem.X.row_count
        require_memory(32 * n * n, f"the {n} x {n} products of the rows", "fit fewer rows")
        X, solutions = center_features(problem), []
        columns, column_norms = copy_normalized_columns(X)
        raw_columns = problem.X.copy_rows(slice(0, n)).T
        with configure_solver_threads(n, len(problem.alpha)):
            for k, y in enumerate(CenteredTargets(problem).values.T):
                alpha = problem.alpha[k : k + 1]
                subproblem = problem._replace(y=problem.y.slice_columns(k, k + 1), alpha=alpha)
                if alpha[0] == 0:
                    free_mask: np.ndarray | None = _find_free_columns(columns.T, y)
                else:
                    free_mask = _find_free_ridge_columns(
                        columns * column_norms[:, None], y, alpha[0]
                    )
                solutions.append(
                    self._solve_directly(subproblem).solution
                    if free_mask is None
                    else self._solve_free_columns(subproblem, raw_columns, X.origin, free_mask)
                )
            unconstrained = self._solve_subproblem(subproblem._replace(penalty=RIDGE))
        solution = concatenate_solutions(solutions)
        return SolverResult(solution, self.name, unconstrained.rank, unconstrained.gram_factor)

    def _solve_free_columns(
        self, problem: LinearProblem, columns: np.ndarray, origin: np.ndarray, free_mask: np.ndarray
    ) -> LinearSolution:
        """Solve for the free rows of `columns`, which is X', dropping negative coefficients."""
        while True:
            X = as_matrix((columns[free_mask] if free_mask.any() else np.zeros_like(columns[:1])).T)
            solution = self._solve_subproblem(problem._replace(X=X, penalty=RIDGE)).solution
            coef = np.zeros((len(columns), 1))
            coef[free_mask] = solution.coef
            if coef.min() >= 0:
                origin = origin.copy()
                origin[free_mask] = solution.origin
                return solution._replace(coef=coef, origin=origin)
            free_mask = coef[:, 0] > 0


def solve_nonnegative(
    problem: RefinableProblem, system: FactoredSystem, target: int, unconstrained_coef: np.ndarray
) -> LinearSolution:
    """Solve for one target, whose unconstrained coefficients are `unconstrained_coef`.

    NNLS on the factor only selects the free features. Their values come from a refined solve.
    """
    gram_factor = system.factor.gram_factor
    free_mask = np.zeros(len(unconstrained_coef), dtype=bool)
    # Going through the refined solution keeps the squared condition number out of the target.
    rhs, selected = gram_factor @ (unconstrained_coef[system.columns] * system.column_norms), None
    is_well_conditioned = (
        len(gram_factor) == gram_factor.shape[1]
        and system.factor.amplification < _MAX_PIVOTING_AMPLIFICATION
    )
    if is_well_conditioned and len(gram_factor) >= _MIN_PIVOTING_ORDER:
        selected = _find_free_by_pivoting(gram_factor, rhs)
    free_mask[system.columns] = (
        _find_free_columns(gram_factor, rhs) if selected is None else selected
    )
    while True:
        solution = solve_factored_system(
            problem, FactoredSystem(problem, system.penalty, free_mask), slice(target, target + 1)
        )
        negative = solution.coef[:, 0] < 0
        if not negative.any():
            return solution
        free_mask &= ~negative


def _find_free_by_pivoting(gram_factor: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Do `_find_free_columns` by block principal pivoting, or return None if that fails."""
    target = target / (np.abs(target).max() or 1.0)
    gram, xy = interruptible.compute_gram(gram_factor), target @ gram_factor
    free_mask, rounding = xy > 0, 8 * EPS * np.linalg.norm(target)
    for _ in range(_MAX_EXCHANGES):
        coef = np.zeros(len(free_mask))
        if free_mask.any():
            upper, failed = interruptible.cholesky(
                gram[np.ix_(free_mask, free_mask)].T, clean=False
            )
            if failed:
                return None
            coef[free_mask] = linalg.cho_solve((upper, False), xy[free_mask], check_finite=False)
        infeasible = np.where(free_mask, coef < 0, xy - gram @ coef > rounding)
        if not infeasible.any():
            return free_mask
        free_mask ^= infeasible
    return None


def _find_free_columns(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return a mask of the columns, of norm about 1, whose nonnegative coefficient is nonzero."""
    # Imported here because it takes longer to load than the rest of the package.
    from scipy.optimize import nnls

    n, d = matrix.shape
    free_mask = np.zeros(d, dtype=bool)
    if not (matrix.size and target.any()):
        return free_mask
    residual = target = target / np.abs(target).max()
    # At most n columns are free, so NNLS gets only those and the steepest of the others.
    working_set_size, best_norm = 4 * n + 64, np.inf
    while True:
        negative_gradient = np.where(free_mask, np.inf, residual @ matrix)
        selected = np.sort(np.argsort(-negative_gradient, kind="stable")[:working_set_size])
        coef, residual_norm = nnls(matrix[:, selected], target, maxiter=50 * len(selected))
        free_mask[selected] = coef > 0
        if d <= working_set_size or not EPS < residual_norm < best_norm:
            return free_mask
        residual, best_norm = target - matrix[:, selected] @ coef, residual_norm


def _find_free_ridge_columns(columns: np.ndarray, y: np.ndarray, alpha: float) -> np.ndarray | None:
    """Return the free mask of the rows of `columns`, or None if `alpha` is too small."""
    squared_norms, y = np.einsum("ij,ij->i", columns, columns), y / (np.abs(y).max() or 1.0)
    if not _MIN_RELATIVE_PENALTY * squared_norms.sum() < alpha:
        return None
    penalties = np.zeros(len(columns)), np.full(len(columns), alpha), True
    # A start near zero, in the direction of y, frees the columns that correlate with y.
    support = find_dual_support(
        DenseBlock(columns, squared_norms), y, EPS * y, penalties, _MAX_NEWTON_STEPS
    )
    return None if support is None else support[0] > 0
