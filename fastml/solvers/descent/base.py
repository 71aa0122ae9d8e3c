"""The options, results and base class that the descent solvers share."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastml._linalg.solve import LinearSolution
from fastml.objectives import ResidualLoss
from fastml.optimize.descent import Monitor
from fastml.optimize.result import OptimizationResult
from fastml.solvers.interface import LinearProblem, Solver, SolverResult

from .distributed import DistributedObjective
from .objective import LinearObjective

type OptimizerState = dict[str, Any]  # arrays and numbers; estimators pickle it, so keys are fixed


class DescentOptions(NamedTuple):
    """The stopping criteria of a descent, and its position in a sequence of batches.

    Attributes
    ----------
    max_iter : int
    tol : float or None
    make_monitor : callable or None
        Maps an origin to the `Monitor` of parameters about that origin.
    previous_state : OptimizerState or None
        The `SolverResult.state` of the earlier rows.
    is_batch : bool
        Whether more rows will follow.
    """

    max_iter: int = 1000
    tol: float | None = 1e-6
    make_monitor: Callable[[np.ndarray], Monitor] | None = None
    previous_state: OptimizerState | None = None
    is_batch: bool = False


class DescentResult(NamedTuple):
    """The optimizer's result for parameters about `origin`, and the state to resume from."""

    optimization: OptimizationResult
    origin: np.ndarray
    state: OptimizerState | None = None


class DescentSolver(Solver):
    """Minimizes a `ResidualLoss` of one target plus a uniform penalty. Its `rss` is NaN."""

    options: DescentOptions

    def supports_problem(self, problem: LinearProblem) -> bool:
        is_uniform = problem.penalty.feature_weights is None and not problem.penalty.positive
        has_kernel = (
            is_uniform and isinstance(problem.loss, ResidualLoss) and problem.offset is None
        )
        return has_kernel and problem.moments is None and problem.y.column_count == 1

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult:
        objective = (DistributedObjective if problem.source else LinearObjective)(problem)
        start = None
        if initial_coef is not None:
            start = np.zeros(objective.feature_count + 1)
            start[: len(initial_coef)] = initial_coef[:, 0]
            start[-1] *= problem.fit_intercept
        optimization, origin, state = self.minimize_objective(objective, start)
        coef, prediction = optimization.x[:-1, None].copy(), optimization.x[-1:] + origin[-1]
        with np.errstate(all="ignore"):  # the caller reports divergence
            solution = LinearSolution.from_origin(coef, np.array([np.nan]), origin[:-1], prediction)
        return SolverResult(
            solution,
            self.name,
            converged=optimization.converged,
            iteration_count=optimization.n_iter,
            optimization=optimization,
            state=state,
        )

    @abstractmethod
    def minimize_objective(
        self, objective: LinearObjective, start: np.ndarray | None
    ) -> DescentResult:
        """Minimize `objective` from `start`, the coefficients followed by the intercept."""
