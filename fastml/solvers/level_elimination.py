"""Least squares with a categorical column of many levels, in memory linear in their count.

The Gram matrix of its indicators is diagonal, so their coefficients and the intercept are
eliminated exactly. The Schur complement for the remaining columns Z is their scatter within the
levels, plus a scatter of the level means that the penalty leaves. Both are sums of squares, so
nothing cancels, and the usual factorizations and iterative refinement apply.
"""

from itertools import batched

import numpy as np
from scipy import linalg

from fastml._linalg.equations import NormalEquations, RefinableProblem
from fastml._linalg.solve import FactoredSystem, LinearSolution, concatenate_solutions
from fastml._matrix import DesignMatrix, make_matrix
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads

from .equations import get_tolerance
from .interface import LinearProblem, Solver, SolverResult, estimate_factorization_cost
from .normal_equations import solve_equations
from .statistics import InferenceStatistics, compute_null_basis

_MAX_MEAN_COUNT = 2**23  # of all remaining columns in all levels


def has_many_levels(X: DesignMatrix, min_column_count: int) -> bool:
    """Return True if X has more than `min_column_count` columns, most from one categorical."""
    blocks, d = X.list_categorical_blocks(), X.column_count
    return bool(blocks) and min_column_count < d < 2 * blocks[-1][0].column_count


def drop_column_spans(X: DesignMatrix, spans: list[slice]) -> tuple[DesignMatrix, np.ndarray]:
    """Return X without the disjoint `spans` of columns, read in place, and the columns kept."""
    bounds = sorted(bound for span in spans for bound in (span.start, span.stop))
    kept = [pair for pair in batched([0, *bounds, X.column_count], 2) if pair[0] < pair[1]]
    sides = [X.slice_columns(*pair) for pair in kept]
    parts = [part for side in sides for part in side.parts]
    matrix = make_matrix(parts, [argument for side in sides for argument in side.arguments])
    return matrix, np.concatenate([np.arange(*pair) for pair in kept])


class LevelMoments:
    """The moments of ``[Z, y]`` within each level of the largest categorical column of X.

    Attributes
    ----------
    span : slice
        The columns of X that are eliminated.
    remaining_columns : (p,) array
        The indices of the others, which form Z.
    slots : (n,) array
        Each row's level. Rows without an indicator, such as those of a reference, have the last.
    counts : (slots,) array
        The weight of each.
    origin : (p + t,) array
        A point near the rows, or zero without an intercept.
    means : (slots, p + t) array
        Each slot's mean minus `origin`.
    """

    def __init__(self, problem: LinearProblem) -> None:
        X, self.problem = problem.X, problem
        block, self.span = X.list_categorical_blocks()[-1]
        self.Zy, columns = drop_column_spans(X.concatenate_columns(problem.y), [self.span])
        self.remaining_columns = columns[: -problem.y.column_count]
        self.slots = block.compute_slots()
        self.moments = self.Zy.compute_moments(problem.weights, self.slots, block.column_count + 1)
        self.counts, origins = self.moments.counts, self.moments.origins
        self.origin = origins[self.counts.argmax()] * problem.fit_intercept
        self.means = origins - self.origin
        self.means += self.moments.offsets


class ReducedEquations(RefinableProblem):
    """The `RefinableProblem` of Z, with the intercept and the levels at their optimum.

    Attributes
    ----------
    center : (p + t,) array
        The point, minus the origin, at which the prediction equals y if no indicator is 1.
    deviations : (slots, p + t) array
        Each slot's mean minus that point.
    gains : (slots,) array
        The fraction of a slot's mean residual that its coefficient fits.
    mean_weights : (slots,) array
        The weight that each slot's mean keeps in the reduced problem.
    spans_intercept : bool
        Whether the indicators are unpenalized and sum to the intercept's column.
    """

    fit_intercept = False

    def __init__(self, levels: LevelMoments, alpha: float, targets: slice) -> None:
        problem, counts, p = levels.problem, levels.counts, len(levels.remaining_columns)
        self.levels, self._alpha, self._targets = levels, alpha, targets
        self._y_columns = slice(p + targets.start, p + targets.stop)
        self.eps, self.tolerance = problem.X.eps[levels.remaining_columns], get_tolerance(problem.X)
        self.gains = np.divide(counts, counts + alpha, np.zeros(len(counts)), where=counts > 0)
        self.mean_weights = alpha * self.gains
        self.gains[-1], self.mean_weights[-1] = 0.0, counts[-1]
        self.spans_intercept = problem.fit_intercept and not self.mean_weights.any()
        # If the indicators span the intercept, equal weights give their coefficients minimum norm.
        center_weights = self.mean_weights if self.mean_weights.any() else self.gains
        total_weight, origin = counts.sum(), levels.origin
        self.center = center_weights / center_weights.sum() @ levels.means * problem.fit_intercept
        self.deviations = levels.means - self.center
        weighted = self.deviations * np.sqrt(self.mean_weights)[:, None]
        scatter = levels.moments.within + weighted.T @ weighted
        # A column's rounding error is relative to its magnitude, including that of the level means.
        means = levels.means[:, :p]
        magnitudes = np.hypot(
            origin[:p], np.einsum("k,kj,kj->j", counts / total_weight, means, means) ** 0.5
        )
        zeros = np.zeros(targets.stop - targets.start)
        self.equations = NormalEquations(
            scatter[:p, :p],
            scatter[:p, self._y_columns],
            scatter.diagonal()[self._y_columns],
            *(magnitudes, np.zeros(p), zeros, zeros),
            total_weight,
            levels.moments.precision,
        )

    def compute_projected_gram(self, basis: np.ndarray) -> np.ndarray:
        levels, p = self.levels, len(basis)
        within = levels.Zy.slice_columns(0, p).compute_projected_scatter(
            levels.problem.weights, basis, levels.moments.origins[:, :p], levels.slots
        )
        between = self.deviations[:, :p] @ basis * np.sqrt(self.mean_weights)[:, None]
        return within + between.T @ between

    def compute_residual_sums(
        self, coef: np.ndarray, centered_intercept: np.ndarray, targets: slice
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        levels, solution = self.levels, self.expand_solution(coef, np.empty(0))
        X, y, weights = levels.problem[:3]
        Xy = X.concatenate_columns(y.slice_columns(self._targets.start, self._targets.stop))
        origin = np.concatenate([solution.origin, levels.origin[self._y_columns]])
        gradient, residual_sum, rss = Xy.compute_residual_sums(
            weights, origin, solution.coef, self._compute_centered_intercept(coef)
        )
        # Subtracting the gradient of the eliminated unknowns cancels their rounding errors.
        level_coef = solution.coef[levels.span]
        gradient[levels.span] -= self._alpha * level_coef
        objective = rss + self._alpha * np.square(level_coef).sum(axis=0)
        return self._reduce_gradient(gradient, residual_sum), np.zeros_like(rss), objective

    def _reduce_gradient(self, gradient: np.ndarray, residual_sum: np.ndarray) -> np.ndarray:
        levels, p = self.levels, len(self.eps)
        reduced = gradient[levels.remaining_columns] - np.outer(self.center[:p], residual_sum)
        return reduced - self.deviations[:-1, :p].T @ (
            gradient[levels.span] * self.gains[:-1, None]
        )

    def solve_gradient(
        self, system: FactoredSystem, gradient: np.ndarray, residual_sum: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Newton steps of all coefficients and of the prediction at the origin.

        `system` factors these equations, and the (d, k) `gradient` is taken about the origin.
        """
        levels, gains = self.levels, self.gains[:-1]
        coef, level_gradient = np.zeros((len(self.eps), len(residual_sum))), gradient[levels.span]
        if system.factor.rank:
            whitened = system.whiten(self._reduce_gradient(gradient, residual_sum))
            coef = system.unscale_coef(system.factor.unwhiten(whitened))
        intercept = np.zeros_like(residual_sum)
        if levels.problem.fit_intercept:
            intercept = (residual_sum - gains @ level_gradient) / self.mean_weights.sum()
        step, counts = self.expand_directions(coef), np.where(gains > 0, levels.counts[:-1], 1)
        step[levels.span] += gains[:, None] * (level_gradient / counts[:, None] - intercept)
        return step, intercept - self.center[: len(coef)] @ coef

    def _compute_centered_intercept(self, coef: np.ndarray) -> np.ndarray:
        return self.center[self._y_columns] - self.center[: len(coef)] @ coef

    def expand_directions(self, coef: np.ndarray) -> np.ndarray:
        """Return the (d, k) changes of all coefficients that (p, k) changes of those of Z cause."""
        out = np.empty((self.levels.problem.X.column_count, coef.shape[1]))
        out[self.levels.remaining_columns] = coef
        out[self.levels.span] = self.deviations[:-1, : len(coef)] @ coef * -self.gains[:-1, None]
        return out

    def expand_solution(self, coef: np.ndarray, objective: np.ndarray) -> LinearSolution:
        """Return the whole solution, given `coef` of Z and the RSS plus the levels' penalty."""
        levels, all_coef = self.levels, self.expand_directions(coef)
        all_coef[levels.span] += self.deviations[:-1, self._y_columns] * self.gains[:-1, None]
        origin = np.zeros(len(all_coef))
        origin[levels.remaining_columns] = levels.origin[: len(coef)]
        prediction = levels.origin[self._y_columns] + self._compute_centered_intercept(coef)
        if objective.size:
            objective = objective - self._alpha * np.square(all_coef[levels.span]).sum(axis=0)
        return LinearSolution.from_origin(all_coef, objective.clip(0), origin, prediction)

    def solve(self) -> tuple[LinearSolution, InferenceStatistics | None]:
        """Return the solution of minimum norm and, if unpenalized, the statistics of Z."""
        result = solve_equations(self, np.full(len(self.equations.yy), self._alpha))
        coef, objective = result.solution.coef, result.solution.rss
        if result.statistics and (null := compute_null_basis(result.statistics)).size:
            directions = self.expand_directions(null)
            norms = np.linalg.norm(directions, axis=0)
            all_coef = self.expand_solution(coef, objective).coef
            coef = coef - null / norms @ linalg.lstsq(directions / norms, all_coef)[0]
        return self.expand_solution(coef, objective), result.statistics


class LevelEliminationSolver(Solver):
    """Eliminates the largest categorical column, and factors the Schur complement."""

    name = "level_elimination"

    def supports_problem(self, problem: LinearProblem) -> bool:
        level_count, p = _count_columns(problem)
        is_ridge = problem.is_ridge_on_rows and not problem.penalty.positive
        return is_ridge and level_count > 0 and max(level_count, p) * p <= _MAX_MEAN_COUNT

    def estimate_cost(self, problem: LinearProblem) -> float:
        level_count, p = _count_columns(problem)
        means_cost = level_count * p * (30 + 0.05 * p)
        return problem.X.estimate_cost("moments") + means_cost + estimate_factorization_cost(p)

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult:
        levels, t = LevelMoments(problem), len(problem.alpha)
        is_shared = (problem.alpha == problem.alpha[0]).all()
        groups = [slice(0, t)] if is_shared else [slice(k, k + 1) for k in range(t)]
        order = max(len(levels.origin), SMALL_CHOLESKY.start)
        with configure_blas_threads(order, SMALL_CHOLESKY):
            solutions = [
                ReducedEquations(levels, problem.alpha[group.start], group).solve()[0]
                for group in groups
            ]
        return SolverResult(concatenate_solutions(solutions), self.name)


def _count_columns(problem: LinearProblem) -> tuple[int, int]:
    """Return the number of eliminated columns, and of the other columns of X and y."""
    blocks = problem.X.list_categorical_blocks()
    level_count = blocks[-1][0].column_count if blocks else 0
    return level_count, problem.X.column_count - level_count + problem.y.column_count
