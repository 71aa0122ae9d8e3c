"""The lasso and the elastic net in scikit-learn's scaling, at one alpha or along a path."""

from typing import NamedTuple

import numpy as np

from fastml._linalg.solve import LinearSolution
from fastml._matrix.weights import sum_weights
from fastml._threading import limit_blas_threads
from fastml.moments import FactoredMoments
from fastml.objectives import ElasticNetPenalty, L2Penalty
from fastml.solvers import LinearProblem, solve_linear_problem
from fastml.solvers.lasso.base import PathProblem, PathResult
from fastml.solvers.lasso.multi_task import solve_multi_task
from fastml.solvers.normal_equations import get_stored_moments

_MAX_ALPHA = 1e307  # above any gradient, since sums of squares do not overflow
_MIN_ALPHA_MAX = float(np.finfo(np.float64).resolution)


class ElasticNetFit(NamedTuple):
    """A fit of t targets. `moments` let `partial_fit` continue, and may be None."""

    solution: LinearSolution
    dual_gaps: np.ndarray
    iteration_count: int
    moments: FactoredMoments | None = None


def compute_total_weight(problem: LinearProblem) -> float:
    if problem.moments is not None:
        return problem.moments.weights.item()
    return sum_weights(problem.weights, problem.X.row_count)


def fit_elastic_net(
    problem: LinearProblem,
    alpha: float,
    l1_ratio: float,
    positive: bool,
    initial_coef: np.ndarray | None = None,
) -> ElasticNetFit:
    """Minimize half the weighted mean squared error plus ``ElasticNetPenalty(alpha, l1_ratio)``.

    `problem` supplies only the data. Without an L1 term, the least-squares solvers apply.
    """
    scale, t = 2 * compute_total_weight(problem), len(problem.alpha)
    if alpha * l1_ratio:
        penalty = ElasticNetPenalty(1.0, l1_ratio, positive=positive)
        problem = problem._replace(
            alpha=np.full(t, min(scale * alpha, _MAX_ALPHA)), penalty=penalty
        )
    else:
        ridge = L2Penalty(1.0, positive=positive)
        problem = problem._replace(alpha=np.full(t, scale * alpha / 2), penalty=ridge)
    result = solve_linear_problem(problem, initial_coef)
    dual_gaps = np.zeros(t) if result.dual_gaps is None else result.dual_gaps / scale
    moments = get_stored_moments(result, problem.shape[0])
    return ElasticNetFit(result.solution, dual_gaps, max(result.iteration_count, 1), moments)


def solve_elastic_net_path(
    problem: PathProblem,
    alphas: np.ndarray,
    l1_ratio: float,
    positive: bool,
    initial_coef: np.ndarray | None = None,
) -> PathResult:
    """Do `fit_elastic_net` for one target at each of the decreasing `alphas`."""
    scale, penalty = 2 * problem.total_weight, ElasticNetPenalty(1.0, l1_ratio, positive=positive)
    path = problem.solve_path(penalty, np.minimum(alphas, _MAX_ALPHA / scale) * scale, initial_coef)
    return path._replace(dual_gaps=path.dual_gaps / scale)


class AlphaGrid(NamedTuple):
    """Decreasing `alphas`, or their number and the ratio `eps` of the last to the first."""

    alphas: np.ndarray | int
    eps: float

    def make_alphas(self, l1_ratio: float, positive: bool, gradient: np.ndarray) -> np.ndarray:
        """Return the alphas. A grid starts where all coefficients are zero, at `gradient`."""
        if not isinstance(self.alphas, int):
            return self.alphas
        if not l1_ratio:
            raise ValueError(
                "Automatic alpha grid generation is not supported for l1_ratio=0, at which no "
                f"alpha gives zero coefficients. Pass an array as alphas, not {self.alphas}."
            )
        penalty = ElasticNetPenalty(1.0, l1_ratio, positive=positive)
        alpha_max = penalty.compute_alpha_max(gradient)
        if not alpha_max:
            return np.full(self.alphas, _MIN_ALPHA_MAX)
        return alpha_max * self.eps ** (np.arange(self.alphas) / max(self.alphas - 1, 1))


def compute_null_gradient(problem: PathProblem) -> np.ndarray:
    """Return the gradient of half the mean squared error where all coefficients are zero."""
    return problem.compute_correlations() / -problem.total_weight


@limit_blas_threads()
def solve_multi_task_path(
    problem: PathProblem, grid: AlphaGrid, l1_ratio: float, initial_coef: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the alphas, (t, d, m) coefficients, duality gaps and iteration counts of t targets."""
    weight, t = problem.total_weight, len(problem.sums_of_squares)
    linear = np.array([problem.compute_correlations(k) for k in range(t)])
    alphas = grid.make_alphas(l1_ratio, False, np.linalg.norm(linear, axis=0) / weight)
    l1, l2 = alphas * (weight * l1_ratio), alphas * (weight * (1 - l1_ratio))
    coefs, gaps, counts = solve_multi_task(problem, linear, l1, l2, initial_coef)
    return alphas, np.moveaxis(coefs, 0, 2), gaps / weight, counts
