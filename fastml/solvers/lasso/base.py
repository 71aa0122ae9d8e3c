"""What the solvers of L1-penalized least squares share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._linalg.solve import LinearSolution, concatenate_solutions
from fastml.moments import FactoredMoments
from fastml.moments.factored import MAX_STORED_ORDER
from fastml.objectives import Penalty
from fastml.solvers.interface import LinearProblem, Solver, SolverResult


class PathResult(NamedTuple):
    """The solutions of one target at m alphas, in the units of `LinearProblem`."""

    solution: LinearSolution
    dual_gaps: np.ndarray
    iteration_counts: np.ndarray


class GramRows(NamedTuple):
    """Some rows of a Gram matrix: their diagonal `block`, and the map from a (k, len(block))
    matrix to its product with the rows."""

    block: np.ndarray
    multiply: Callable[[np.ndarray], np.ndarray]


class PathProblem(ABC):
    """The data of a least-squares problem, prepared for any penalties.

    `moments` are those of ``[X, y]`` if they are known, as accurately as the solves so far needed.
    """

    total_weight: float
    sums_of_squares: np.ndarray  # (t,), of the centered targets
    moments: FactoredMoments | None = None

    @abstractmethod
    def compute_correlations(self, target: int = 0) -> np.ndarray:
        """Return the (d,) weighted products of the centered X with a centered `target`."""

    @abstractmethod
    def select_gram_rows(self, indices: np.ndarray) -> GramRows:
        """Return the rows of the Gram matrix of the centered X with the increasing `indices`."""

    @abstractmethod
    def solve_path(
        self,
        penalty: Penalty,
        alphas: np.ndarray,
        initial_coef: np.ndarray | None = None,
        target: int = 0,
    ) -> PathResult:
        """Solve for `target` at each of the decreasing `alphas`, from the (d,) `initial_coef`."""


class WorkingSetLimitError(Exception):
    """The solution has too many nonzeros for a working set to be faster than the Gram matrix."""


class LassoSolver(Solver):
    """A solver of the squared error plus a penalty with an L1 term."""

    def supports_problem(self, problem: LinearProblem) -> bool:
        has_data = problem.offset is None and problem.source is None
        return bool(problem.penalty.l1) and problem.loss.is_quadratic and has_data

    @abstractmethod
    def prepare_problem(self, problem: LinearProblem) -> PathProblem:
        """Do the work that does not depend on the penalty of `problem`."""

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult | None:
        prepared, d, paths = self.prepare_problem(problem), problem.X.column_count, []
        for k in range(len(problem.alpha)):
            start = None if initial_coef is None else initial_coef[:d, k]
            try:
                paths.append(
                    prepared.solve_path(problem.penalty, problem.alpha[k : k + 1], start, k)
                )
            except WorkingSetLimitError:
                return None
        return SolverResult(
            concatenate_solutions([path.solution for path in paths]),
            self.name,
            moments=prepared.moments if d + len(paths) <= MAX_STORED_ORDER else None,
            iteration_count=int(max(path.iteration_counts[0] for path in paths)),
            dual_gaps=np.concatenate([path.dual_gaps for path in paths]),
        )


def compute_dual_gaps(
    penalty: Penalty,
    alphas: np.ndarray,
    coefs: np.ndarray,
    correlations: np.ndarray,
    rss: np.ndarray,
) -> np.ndarray:
    """Return the duality gap of each row of `coefs`, whose residuals r have `correlations` X.T @ r.

    The dual point is r, scaled to be feasible. Unpenalized features are assumed to be optimal.
    """
    weights, l1 = penalty.feature_weights, alphas * (penalty.l1 / 2)
    weighted = coefs if weights is None else coefs * weights
    if penalty.l2:
        ridge_gradients = weighted * (alphas * penalty.l2)[:, None]
        correlations, rss = correlations - ridge_gradients, rss + np.vecdot(ridge_gradients, coefs)
    magnitudes = correlations if penalty.positive else abs(correlations)
    if weights is not None:
        magnitudes = magnitudes / np.where(weights > 0, weights, np.inf)
    columns = (
        l1,
        np.maximum.reduce(magnitudes, axis=1),
        np.add.reduce(abs(weighted), axis=1),
        np.vecdot(coefs, correlations),
        rss,
    )
    return np.array(list(map(compute_dual_gap, *(column.tolist() for column in columns))))


def compute_dual_gap(
    l1: float, max_correlation: float, l1_norm: float, product: float, rss: float
) -> float:
    """Return that of ``rss + 2 * l1 * l1_norm``, given the `product` of coef and correlations."""
    scale = l1 / max_correlation if max_correlation > l1 > 0 else 1.0
    return max((1 - scale) ** 2 * rss + 2 * (l1 * l1_norm - scale * product), 0.0)
