"""Least squares with several categorical columns of many levels, by conjugate gradient.

The preconditioner solves exactly for the intercept, the numeric columns, the largest categorical
column and the small ones, so their scales and correlations do not slow the iteration. For the
other categorical columns, it is the diagonal.
"""

from collections.abc import Callable

import numpy as np

from fastml._linalg.conjugate_gradient import solve_conjugate_gradient
from fastml._linalg.solve import FactoredSystem, LinearSolution, concatenate_solutions
from fastml._matrix import CategoricalMatrix, DenseMatrix
from fastml._threading import limit_blas_threads
from fastml.objectives import SQUARED_ERROR

from .interface import LinearProblem, Solver, SolverResult
from .level_elimination import LevelMoments, ReducedEquations, drop_column_spans

_MAX_EXACT_LEVELS = 32  # of all small categorical columns; each is read in every iteration
_TYPICAL_PASSES, _MAX_PASSES, _MAX_RESTARTS = 60, 5_000, 4
_TOLERANCE = 1e-13  # of the preconditioned gradient, relative to its initial norm
_PROBE_TOLERANCE, _MIN_NULL_ENTRY = 1e-10, 1e-5


def _list_iterated_blocks(problem: LinearProblem) -> list[tuple[CategoricalMatrix, slice]]:
    blocks = problem.X.list_categorical_blocks()[:-1]
    level_counts = np.cumsum([block.column_count for block, _ in blocks])
    return blocks[np.count_nonzero(level_counts <= _MAX_EXACT_LEVELS) :]


class LevelIterationSolver(Solver):
    """Returns None if it does not converge, or if the solution is not unique."""

    name = "level_iteration"

    def supports_problem(self, problem: LinearProblem) -> bool:
        is_ridge = problem.is_ridge_on_rows and not problem.penalty.positive
        return is_ridge and bool(_list_iterated_blocks(problem))

    def estimate_cost(self, problem: LinearProblem) -> float:
        X, pass_count = problem.X, _TYPICAL_PASSES * np.where(problem.alpha > 0, 1, 2).sum()
        return float(pass_count * (200_000 + X.estimate_cost("product") + 20 * X.column_count))

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult | None:
        blocks, solutions = _list_iterated_blocks(problem), []
        exact_X, exact_columns = drop_column_spans(problem.X, [span for _, span in blocks])
        with limit_blas_threads():
            levels = LevelMoments(problem._replace(X=exact_X))
            counts = np.zeros(problem.X.column_count + 1)
            for block, span in blocks:
                origin = np.zeros(block.column_count)
                counts[span] = block.compute_column_moments(problem.weights, origin).sums
            for target in range(len(problem.alpha)):
                system = _TargetSystem(problem, target, levels, exact_columns, counts)
                if not (system.has_unique_solution() and (solution := system.solve())):
                    return None
                solutions.append(solution)
        return SolverResult(concatenate_solutions(solutions), self.name)


class _TargetSystem:
    """The normal equations of one target. The unknowns are the coefficients and the intercept.

    `counts` holds the weight of each level that is not in `exact_columns`, and zeros elsewhere.
    """

    def __init__(
        self,
        problem: LinearProblem,
        target: int,
        levels: LevelMoments,
        exact_columns: np.ndarray,
        counts: np.ndarray,
    ) -> None:
        X, alpha, p = problem.X, problem.alpha[target], len(levels.remaining_columns)
        self._problem, self._alpha, self._exact_columns = problem, alpha, exact_columns
        self._Xy = X.concatenate_columns(problem.y.slice_columns(target, target + 1))
        self._reduced = ReducedEquations(levels, alpha, slice(target, target + 1))
        self._system = FactoredSystem(self._reduced, alpha)
        self._inverse_diagonal = (counts > 0) / np.where(counts > 0, counts + alpha, 1)
        self._origin = np.zeros(X.column_count + 1)
        self._origin[exact_columns[levels.remaining_columns]] = levels.origin[:p]
        self._compute_sums: Callable[[np.ndarray, float], np.ndarray] = X.concatenate_columns(
            DenseMatrix([np.zeros((X.row_count, 1))])
        ).make_gradient_function(problem.weights, SQUARED_ERROR, self._origin)
        self._y_origin = levels.origin[p + target : p + target + 1]

    def _apply_matrix(self, x: np.ndarray) -> np.ndarray:
        product = self._compute_sums(x[:-1], x[-1])[:-1] / 2
        product[:-1] += self._alpha * x[:-1]
        return product

    def _precondition(self, gradient: np.ndarray) -> np.ndarray:
        step, columns = gradient * self._inverse_diagonal, self._exact_columns
        coef_step, intercept_step = self._reduced.solve_gradient(
            self._system, gradient[columns, None], gradient[-1:]
        )
        step[columns], step[-1:] = coef_step[:, 0], intercept_step
        return step

    def _solve_system(self, rhs: np.ndarray, tolerance: float) -> np.ndarray | None:
        result = solve_conjugate_gradient(
            self._apply_matrix,
            rhs,
            max_iterations=_MAX_PASSES,
            relative_tolerance=tolerance,
            precondition=self._precondition,
        )
        return result.x if result.converged else None

    def has_unique_solution(self) -> bool:
        """Without a penalty, test whether solving recovers a random vector from its product."""
        if self._alpha:
            return True
        if self._reduced.spans_intercept or self._system.factor.rank < len(self._reduced.eps):
            return False
        probe = np.random.default_rng(0).normal(size=len(self._origin))
        probe *= (is_iterated := self._inverse_diagonal > 0)
        recovered = self._solve_system(self._apply_matrix(probe), _PROBE_TOLERANCE)
        return (
            recovered is not None
            and not (abs(recovered - probe)[is_iterated] > _MIN_NULL_ENTRY).any()
        )

    def solve(self) -> LinearSolution | None:
        """Iterate, and restart from residuals in extended precision until those are small."""
        x, origin = np.zeros(len(self._origin)), np.append(self._origin[:-1], self._y_origin)
        target_norm, previous_norm = 0.0, np.inf
        for _ in range(_MAX_RESTARTS):
            gradient, residual_sum, rss = self._Xy.compute_residual_sums(
                self._problem.weights, origin, x[:-1, None], x[-1:]
            )
            rhs = np.append(gradient[:, 0] - self._alpha * x[:-1], residual_sum)
            norm = np.sqrt(abs(rhs @ self._precondition(rhs)))
            target_norm = target_norm or _TOLERANCE * norm
            # A gradient that no longer halves has reached the rounding error of x.
            if norm <= 10 * target_norm or norm > previous_norm / 2:
                prediction_at_origin = self._y_origin + x[-1]
                return LinearSolution.from_origin(
                    x[:-1, None], rss, origin[:-1], prediction_at_origin
                )
            if (step := self._solve_system(rhs, target_norm / norm)) is None:
                return None
            x, previous_norm = x + step, norm
        return None
