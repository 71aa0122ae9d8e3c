"""`LinearProblem`, the `Solver` interface and `SolverResult`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastml._data.sources import RepeatableSource
from fastml._linalg.solve import LinearSolution
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.moments import FactoredMoments
from fastml.objectives import SQUARED_ERROR, L2Penalty, Loss, Penalty
from fastml.optimize.result import OptimizationResult

from .statistics import InferenceStatistics

RIDGE, NONNEGATIVE_RIDGE = L2Penalty(1.0), L2Penalty(1.0, positive=True)

_MIN_THREADED_PRODUCT_SIZE = 2**12  # entries of X from which BLAS may use threads for a product


class LinearProblem(NamedTuple):
    """Minimize ``sum(weights * loss(y, X @ coef + intercept + offset)) + alpha * penalty(coef)``.

    Each of the t targets is solved independently. The arguments have been validated.

    Attributes
    ----------
    X, y : (n, d) and (n, t) matrices
    weights : (n,) array or None
    alpha : (t,) array
        Each target's multiple of `penalty`. Zero keeps only the constraint `penalty.positive`.
    fit_intercept : bool
    penalty : Penalty
    loss : Loss
    offset : (n,) array or None
    moments : FactoredMoments or None
        The moments of ``[X, y]``, if the rows are not available. X and y then have zero rows.
    column_scales : (d,) array or None
        What preprocessing divided the columns of X by. The minimum-norm solution of a
        rank-deficient problem is defined in the original units.
    source : RepeatableSource or None
        The source of the rows, for a descent. X and y then give only the column layout.
    """

    X: DesignMatrix
    y: DesignMatrix
    weights: np.ndarray | None
    alpha: np.ndarray
    fit_intercept: bool
    penalty: Penalty = RIDGE
    loss: Loss = SQUARED_ERROR
    offset: np.ndarray | None = None
    moments: FactoredMoments | None = None
    column_scales: np.ndarray | None = None
    source: RepeatableSource | None = None

    @staticmethod
    def from_moments(
        moments: FactoredMoments, alpha: np.ndarray, fit_intercept: bool, penalty: Penalty = RIDGE
    ) -> "LinearProblem":
        """Return the problem whose targets are the last ``len(alpha)`` columns of `moments`."""
        X = DenseMatrix([np.empty((0, len(moments.eps) - len(alpha)))])
        y, moments = DenseMatrix([np.empty((0, len(alpha)))]), set_centering(moments, fit_intercept)
        return LinearProblem(X, y, None, alpha, fit_intercept, penalty, moments=moments)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape (n, d) of the training data."""
        n = self.X.row_count if self.moments is None else self.moments.count
        return n, self.X.column_count

    @property
    def is_least_squares(self) -> bool:
        """Whether the objective is the squared error plus a quadratic penalty, with no offset."""
        return self.loss.is_quadratic and not self.penalty.l1 and self.offset is None

    @property
    def is_ridge_on_rows(self) -> bool:
        """Whether this is least squares on the rows of X, plus ``alpha * sum(coef**2)``."""
        is_uniform = self.penalty.l2 == 1 and self.penalty.feature_weights is None
        return is_uniform and self.moments is None and self.is_least_squares


class SolverResult(NamedTuple):
    """The output of `Solver.solve_problem`.

    Attributes
    ----------
    solution : LinearSolution
        The coefficients, intercepts and residual sums of squares.
    solver_name : str
    rank : int or None
        None if the solver did not factor X.
    gram_factor : array
        Without a penalty, it has the singular values of the centered, weighted X. It is empty
        if `rank` is None.
    factor_columns : slice or array
        The columns of X that a `gram_factor` of the normal equations covers.
    statistics : InferenceStatistics or None
        Set by an unpenalized, unconstrained solve of the normal equations.
    moments : FactoredMoments or None
        The moments of ``[X, y]``, if the solver formed them and `statistics` is None.
    converged : bool
    iteration_count : int
        0 for a direct solve.
    gradient_ratio : float
        The final gradient norm of an iterative solver, divided by its tolerance.
    amplification : float
        As in `Factor`.
    optimization : OptimizationResult or None
        The loss history and stopping reason of a descent.
    state : dict or None
        What a descent needs to continue with more rows.
    dual_gaps : (t,) array or None
        With an L1 penalty, a bound on each objective's excess over its minimum.
    """

    solution: LinearSolution
    solver_name: str
    rank: int | None = None
    gram_factor: np.ndarray = np.empty((0, 0))
    factor_columns: slice | np.ndarray = slice(None)
    statistics: InferenceStatistics | None = None
    moments: FactoredMoments | None = None
    converged: bool = True
    iteration_count: int = 0
    gradient_ratio: float = 0.0
    amplification: float = 0.0
    optimization: OptimizationResult | None = None
    state: dict[str, Any] | None = None
    dual_gaps: np.ndarray | None = None


# A solver that reduces its problem to smaller ones receives this from `select_solvers`.
SolveFunction = Callable[[LinearProblem], SolverResult]


class Solver(ABC):
    """One algorithm for a `LinearProblem`. Solvers do not select each other.

    A solver that `select_solvers` ranks by cost also has ``estimate_cost(problem)``, the
    approximate nanoseconds of `solve_problem`.
    """

    name: ClassVar[str]
    supports_column_scales: ClassVar[bool] = False

    @abstractmethod
    def supports_problem(self, problem: LinearProblem) -> bool:
        """Return True if the algorithm applies to the loss, penalty and data of `problem`."""

    @abstractmethod
    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult | None:
        """Return the result, or None if the data is numerically unsuitable for the algorithm.

        `initial_coef`, of shape (d, t), is a warm start; an extra last row holds the intercepts.
        Direct solvers ignore it.
        """


def set_centering(moments: FactoredMoments, fit_intercept: bool) -> FactoredMoments:
    """Return `moments` about the means if `fit_intercept`, else about zero."""
    if fit_intercept and not moments.centred:
        raise ValueError("fit_intercept=True needs the means, which the earlier fit did not keep.")
    return moments if fit_intercept else moments.about_zero()


def estimate_factorization_cost(order: int) -> float:
    """Return the nanoseconds to scale and factor a symmetric matrix of `order` rows."""
    return order**2 * (30 + 0.05 * order)


def configure_solver_threads(order: int, target_count: int) -> AbstractContextManager[None]:
    """Set the BLAS threads for a Cholesky solve.

    With several targets, LAPACK starts its threads at any `order`.
    """
    order = max(order, SMALL_CHOLESKY.start * (target_count > 1))
    return configure_blas_threads(order, SMALL_CHOLESKY)


def configure_wide_solver_threads(problem: LinearProblem) -> AbstractContextManager[None]:
    """Set the BLAS threads for a solve with d > n, whose products use them even if n is small."""
    n, d = problem.shape
    order = max(n, SMALL_CHOLESKY.start * (n * d >= _MIN_THREADED_PRODUCT_SIZE))
    return configure_solver_threads(order, len(problem.alpha))
