"""The lasso and the elastic net from the Gram matrix, which takes one pass over X."""

import math
from collections.abc import Callable

import numpy as np

from fastml._data import require_memory
from fastml._linalg.eigen_refinement import FLOAT32_TOLERANCE
from fastml._linalg.equations import NormalEquations
from fastml._linalg.gram_factor import is_well_conditioned
from fastml._linalg.rounding import compute_relative_rounding, find_varying_columns
from fastml._linalg.solve import LinearSolution
from fastml.moments import FactoredMoments, compute_factored_moments
from fastml.objectives import Penalty
from fastml.solvers.equations import MatrixEquations, MomentEquations
from fastml.solvers.interface import LinearProblem, configure_solver_threads, set_centering

from .base import GramRows, LassoSolver, PathProblem, PathResult, compute_dual_gaps
from .quadratic import MIN_ACCURATE_PIVOT, QuadraticPath


class GramProblem(PathProblem):
    """Normal `equations`, whose features have the machine epsilons `eps`.

    `factor_moments` returns accurate moments of ``[X, y]``, with the centering of `equations`. It
    is called once if a support is ill-conditioned.
    """

    def __init__(
        self,
        equations: NormalEquations,
        eps: np.ndarray,
        factor_moments: Callable[[], FactoredMoments],
    ) -> None:
        self._equations, self._eps, self._factor_moments = equations, eps, factor_moments
        self.total_weight, self._gram, self._xy = equations.weight, equations.xx, equations.xy
        self.sums_of_squares = equations.yy
        self._root: np.ndarray | None = None
        self._std = np.sqrt(equations.xx.diagonal()) / math.sqrt(equations.weight)
        self._is_varying = mask = find_varying_columns(eps, equations.x_origin, self._std)
        if np.count_nonzero(mask) < len(mask):
            self._gram, self._xy = self._gram * np.outer(mask, mask), self._xy * mask[:, None]

    def compute_correlations(self, target: int = 0) -> np.ndarray:
        return self._xy[:, target]

    def select_gram_rows(self, indices: np.ndarray) -> GramRows:
        rows = self._gram[indices]
        return GramRows(rows.take(indices, axis=1), lambda coef: coef @ rows)

    def solve_path(
        self,
        penalty: Penalty,
        alphas: np.ndarray,
        initial_coef: np.ndarray | None = None,
        target: int = 0,
    ) -> PathResult:
        equations, linear, multiples = self._equations, self._xy[:, target], alphas / 2
        solver = QuadraticPath(self._gram, linear, penalty, initial_coef)
        solver.solve_multiples(multiples)
        if min(solver.min_pivots.tolist()) < MIN_ACCURATE_PIVOT:
            self._refine_solutions(solver, multiples, target)
        coefs, correlations = solver.coefs, solver.correlations
        rss = np.maximum(equations.yy[target] - np.vecdot(coefs, linear + correlations), 0.0)
        mean_residuals = equations.y_offset[target] - coefs.dot(equations.x_offset)
        prediction = equations.y_origin[target] + mean_residuals
        solution = LinearSolution.from_origin(coefs.T, rss, equations.x_origin, prediction)
        dual_gaps = compute_dual_gaps(penalty, alphas, coefs, correlations, rss)
        return PathResult(solution, dual_gaps, solver.iteration_counts)

    def _refine_solutions(self, solver: QuadraticPath, multiples: np.ndarray, target: int) -> None:
        if self._root is None:
            self.moments = self._factor_moments()
            self._root = self.moments.root()
        d, mask = len(self._eps), self._is_varying
        root = np.vstack([(self._root[:, :d] * mask).T, self._root[:, d + target]])
        std = np.where(mask, self._std, 1.0)
        rounding = compute_relative_rounding(self._eps, self._equations.x_origin, std)
        solver.refine_solutions(multiples, root, rounding)


def factor_rows(problem: LinearProblem) -> FactoredMoments:
    """Return moments of ``[X, y]`` that keep the directions of small variance."""
    X, y, weights = problem[:3]
    moments = compute_factored_moments(X.concatenate_columns(y), weights, n_targets=y.column_count)
    return set_centering(moments, problem.fit_intercept)


class GramLassoSolver(LassoSolver):
    """Forms X'WX in one pass, or takes the moments, and solves on it with `QuadraticPath`."""

    name = "gram_lasso"

    def estimate_cost(self, problem: LinearProblem) -> float:
        return problem.X.estimate_cost("moments") + 20 * problem.X.column_count**2

    def prepare_problem(self, problem: LinearProblem) -> PathProblem:
        moments, d = problem.moments, problem.X.column_count
        require_memory(32 * d * d, f"the {d} x {d} Gram matrix", "fit fewer features")
        if moments is not None:
            equations = MomentEquations(moments, d).equations
            return GramProblem(equations, moments.eps[:d], lambda: moments)
        rows = MatrixEquations(problem)
        min_eigenvalue = rows.equations.precision / FLOAT32_TOLERANCE
        if min_eigenvalue > MIN_ACCURATE_PIVOT:  # the products were float32
            with configure_solver_threads(d, 1):
                is_accurate = is_well_conditioned(rows.equations.xx, min_eigenvalue)
            if not is_accurate:
                rows.promote_precision()
        prepared = GramProblem(rows.equations, rows.eps, lambda: factor_rows(problem))
        if rows.moments is not None:
            eps = np.concatenate([rows.eps, problem.y.eps])
            prepared.moments = FactoredMoments.of_moments(rows.moments, eps, problem.fit_intercept)
        return prepared
