"""Least squares by the d x d normal equations, with iterative refinement."""

from itertools import pairwise

import numpy as np

from fastml._data import require_memory
from fastml._linalg.equations import RefinableProblem
from fastml._linalg.solve import FactoredSystem, concatenate_solutions, solve_factored_system
from fastml.moments import FactoredMoments, compute_factored_moments
from fastml.moments.factored import MAX_STORED_ORDER, MIN_STORED_EIGENVALUE

from .equations import MatrixEquations, MomentEquations
from .interface import (
    LinearProblem,
    Solver,
    SolverResult,
    configure_solver_threads,
    estimate_factorization_cost,
)
from .nonnegative import solve_nonnegative
from .statistics import collect_inference_statistics, rebuild_moments


class NormalEquationsSolver(Solver):
    """Forms X'WX in one pass and factors it. Without `supports_inference`, omits `statistics`."""

    name = "normal_equations"
    supports_column_scales = True

    def __init__(self, supports_inference: bool = True) -> None:
        self._supports_inference = supports_inference

    def supports_problem(self, problem: LinearProblem) -> bool:
        return problem.is_least_squares

    def estimate_cost(self, problem: LinearProblem) -> float:
        return problem.X.estimate_cost("moments") / 2 + estimate_factorization_cost(
            problem.X.column_count
        )

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult:
        X, penalty, d = problem.X, problem.penalty, problem.X.column_count
        require_memory(32 * d * d, f"the {d} x {d} normal equations", "fit fewer features")
        alpha = problem.alpha if penalty.l2 == 1 else problem.alpha * penalty.l2
        if problem.moments is not None:
            moment_equations = MomentEquations(problem.moments, d)
            return solve_equations(
                moment_equations, alpha, penalty.feature_weights, penalty.positive
            )
        equations = MatrixEquations(problem)
        result = solve_equations(equations, alpha, penalty.feature_weights, penalty.positive)
        if result.statistics is not None:
            return result if self._supports_inference else result._replace(statistics=None)
        moments, is_rescaled = equations.moments, problem.column_scales is not None
        if is_rescaled or moments is None or len(moments.origin) > MAX_STORED_ORDER:
            return result
        Xy = X.concatenate_columns(problem.y)
        if result.amplification > 1 / MIN_STORED_EIGENVALUE:
            return result._replace(moments=compute_factored_moments(Xy, problem.weights))
        return result._replace(
            moments=FactoredMoments.of_moments(moments, Xy.eps, problem.fit_intercept)
        )


def solve_equations(
    equations: RefinableProblem,
    alpha: np.ndarray,
    feature_weights: np.ndarray | None = None,
    positive: bool = False,
) -> SolverResult:
    """Solve each target k with the penalty ``alpha[k] * feature_weights @ coef**2``."""
    d, alphas = len(equations.eps), alpha.tolist()
    # Consecutive targets with the same alpha share a factorization.
    boundaries = [k for k in range(1, len(alphas)) if alphas[k] != alphas[k - 1]]
    solutions = []
    with configure_solver_threads(d, len(alphas)):
        for start, stop in pairwise([0, *boundaries, len(alphas)]):
            penalty = alphas[start] if feature_weights is None else alphas[start] * feature_weights
            system = FactoredSystem(equations, penalty)
            solution = solve_factored_system(equations, system, slice(start, stop))
            if positive:
                solutions += [
                    solve_nonnegative(equations, system, target, coef)
                    for target, coef in enumerate(solution.coef.T, start)
                ]
            else:
                solutions.append(solution)
    solution, factor = concatenate_solutions(solutions), system.factor
    gram_factor, statistics = factor.gram_factor * system.column_norms, None
    if not (positive or any(alphas)):
        statistics = collect_inference_statistics(equations, system, solution, gram_factor)
    return SolverResult(
        solution,
        NormalEquationsSolver.name,
        factor.rank,
        gram_factor,
        system.columns,
        statistics,
        amplification=factor.amplification,
    )


def get_stored_moments(result: SolverResult, row_count: int) -> FactoredMoments | None:
    """Return the moments from which `partial_fit` can continue after an in-memory fit."""
    if result.statistics is None or len(result.statistics["origin"]) > MAX_STORED_ORDER:
        return result.moments
    return rebuild_moments(result.statistics, row_count)
