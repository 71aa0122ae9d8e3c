"""Least squares on many one-hot columns, whose factorization is deferred until it is needed.

Their Gram matrix holds exact counts. If the levels have similar frequencies, a few conjugate
gradient iterations on it reach machine precision, in a tenth of the time of a factorization.
"""

from dataclasses import replace

import numpy as np

from fastml._errors import MagnitudeError
from fastml._linalg.conjugate_gradient import solve_conjugate_gradient
from fastml._linalg.equations import NormalEquations
from fastml._linalg.solve import LinearSolution
from fastml._linalg.spectrum import EPS, compute_graded_factor
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads, limit_blas_threads
from fastml.moments import FactoredMoments
from fastml.moments.factored import MAX_STORED_ORDER

from .equations import MatrixEquations
from .interface import LinearProblem, Solver, SolverResult
from .normal_equations import solve_equations

_MAX_TARGETS, _MAX_ITERATIONS = 4, 49
_MAX_FREQUENCY_RATIO = 6.0  # between the largest and smallest diagonal entry of the Gram matrix
_TOLERANCE = 4e-15  # of a coefficient, relative to the standard deviation of y
_MIN_CURVATURE = 1e-3  # of a search direction, relative to the smallest diagonal entry
_MIN_RSS = 1e-6  # relative to y's sum of squares; a smaller RSS has lost digits to cancellation


def is_unweighted_one_hot(problem: LinearProblem) -> bool:
    """Return True if X stores only ones, and there are no weights and no constraint."""
    return problem.weights is None and not problem.penalty.positive and problem.X.is_indicator


class CategoricalGramSolver(Solver):
    """Iterates on the Gram matrix, and factors it only if that does not converge.

    An unpenalized result without a `rank` has `moments` for `factor_count_moments`.
    """

    name = "categorical_gram"

    def supports_problem(self, problem: LinearProblem) -> bool:
        n, d = problem.shape
        is_in_range = MAX_STORED_ORDER < d <= n and len(problem.alpha) <= _MAX_TARGETS
        return is_in_range and problem.is_ridge_on_rows and is_unweighted_one_hot(problem)

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult | None:
        try:
            equations = MatrixEquations(problem, allow_float32=False)
        except MagnitudeError:
            return None
        with limit_blas_threads():
            result = _solve_iteratively(equations.equations, problem.alpha)
        if result is None:
            return solve_equations(equations, problem.alpha)._replace(solver_name=self.name)
        if problem.alpha.any():
            return result
        assert equations.moments
        eps = problem.X.concatenate_columns(problem.y).eps
        moments = FactoredMoments.of_moments(equations.moments, eps, problem.fit_intercept)
        return result._replace(moments=moments)


def _solve_iteratively(equations: NormalEquations, alpha: np.ndarray) -> SolverResult | None:
    """Return None unless conjugate gradient converges for every target.

    Without a preconditioner the iterates stay in the row space, so the solution has minimum norm.
    """
    xx, xy, diagonal = equations.xx, equations.xy, equations.xx.diagonal()
    min_diagonal = diagonal.min(where=diagonal > 0, initial=np.inf)
    if not 0 < diagonal.max() < _MAX_FREQUENCY_RATIO * min_diagonal:
        return None
    coef, y_std, iteration_count = np.empty_like(xy), np.sqrt(equations.yy / equations.weight), 0
    for k in range(len(alpha)):
        result = solve_conjugate_gradient(
            lambda vector: xx @ vector + alpha[k] * vector,  # noqa: B023
            xy[:, k] / (y_std[k] or 1.0),
            max_iterations=_MAX_ITERATIONS,
            tolerance=float(_TOLERANCE * np.linalg.norm(diagonal)),
            min_curvature=_MIN_CURVATURE * min_diagonal,
        )
        if not result.converged:
            return None
        coef[:, k], iteration_count = result.x * y_std[k], iteration_count + result.iteration_count
    rss = equations.yy - ((xy + alpha * coef) * coef).sum(axis=0)
    if not (rss > _MIN_RSS * equations.yy).all():
        return None
    prediction_at_origin = equations.y_origin + (equations.y_offset - equations.x_offset @ coef)
    solution = LinearSolution.from_origin(coef, rss, equations.x_origin, prediction_at_origin)
    return SolverResult(solution, CategoricalGramSolver.name, iteration_count=iteration_count)


def factor_count_moments(moments: FactoredMoments) -> FactoredMoments:
    """Replace a scatter of exact counts by its factor. Pivots at rounding level are zero."""
    assert moments.scatter is not None
    with configure_blas_threads(order := len(moments.scatter), SMALL_CHOLESKY):
        gram_factor = compute_graded_factor(moments.scatter, 10 * order * EPS)
    return replace(moments, scatter=None, roots=(gram_factor,))
