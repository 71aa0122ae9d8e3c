"""L-BFGS, preconditioned by the covariance of X so that offsets, units and correlations cancel."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from fastml._linalg.rounding import EPS
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.optimize.descent import L1Term, Monitor, Objective, minimize_lbfgs
from fastml.optimize.preconditioners import DualPreconditioner, HessianPreconditioner, get_diagonal
from fastml.optimize.result import OptimizationResult, Status
from fastml.solvers.interface import SolveFunction

from .base import DescentOptions, DescentResult, DescentSolver, OptimizerState
from .hessian import MAX_FACTORED_ORDER, copy_hessian_factor, estimate_hessian
from .objective import LinearObjective, Quadratic
from .recent_rows import append_rows, center_rows, estimate_previous_hessian

_MAX_COPIED_ENTRIES = 2**24  # of a wide X, for the dual preconditioner
_SAMPLE_ROWS = 64
_MIN_ROWS_PER_COLUMN = 4  # with fewer, least squares is a poor start for a sparse solution
_DIAGONAL_TOL_FACTOR = 0.01  # a diagonal preconditioner underestimates the remaining decrease


class LBFGSSolver(DescentSolver):
    """Supports every `ResidualLoss`. `solve_least_squares` supplies starting points.

    With `options.previous_state`, the objective includes the earlier rows' penalty, and their loss
    as a quadratic, which is exact for the squared error.
    """

    name = "lbfgs"

    def __init__(self, options: DescentOptions, solve_least_squares: SolveFunction) -> None:
        self.options, self._solve_least_squares = options, solve_least_squares

    def minimize_objective(
        self, objective: LinearObjective, start: np.ndarray | None
    ) -> DescentResult:
        descent = PreconditionedDescent(objective, self.options)
        make_monitor = self.options.make_monitor
        with configure_blas_threads(descent.factored_order, SMALL_CHOLESKY):
            descent.initialize_point(start, self._solve_least_squares)
            result = self._run_descent(descent, make_monitor and make_monitor(descent.origin))
        return DescentResult(result, descent.origin, descent.make_state(result.x))

    def _run_descent(
        self, descent: "PreconditionedDescent", monitor: Monitor | None
    ) -> OptimizationResult:
        result = descent.run_lbfgs(self.options.max_iter, descent.tol, monitor)
        is_stalled = result.status is Status.STALLED  # at the minimum, since the loss is convex
        return replace(result, status=Status.CONVERGED) if is_stalled else result


def _cache_last_call(function: Objective) -> Objective:
    """Save a pass at the first and the last iterate, which are each evaluated twice."""
    last_call: tuple[np.ndarray, tuple[float, np.ndarray]] | None = None

    def evaluate_cached(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal last_call
        if last_call is None or x is not last_call[0]:
            last_call = x, function(x)
        return last_call[1]

    return evaluate_cached


class PreconditionedDescent:
    """The origin, starting point and preconditioner of one fit.

    The Hessian of the loss is approximated by `_curvature` times that of the squared error.
    """

    def __init__(self, objective: LinearObjective, options: DescentOptions) -> None:
        self.objective, self._previous, self.tol = objective, options.previous_state, options.tol
        self._weight = self._batch_weight = objective.compute_total_weight()
        estimate = estimate_hessian(objective, options, self._weight)
        self.origin, self._hessian, self._squared_error, self._column_errors = estimate
        n, order, is_diagonal = objective.row_count, len(self.origin), self._hessian.ndim == 1
        self._is_dual = (
            is_diagonal
            and not self._previous
            and objective.X.is_cheap_to_densify
            and n <= min(MAX_FACTORED_ORDER, _MAX_COPIED_ENTRIES // order)
        )
        self.factored_order = n if self._is_dual else order
        if self.tol and is_diagonal and not self._is_dual and objective.loss.is_smooth:
            self.tol *= _DIAGONAL_TOL_FACTOR
        self._preconditioner: HessianPreconditioner | None = None
        self._recent_rows = None
        if options.is_batch and is_diagonal:
            self._recent_rows = append_rows((self._previous or {}).get("recent_rows"), objective)

    def initialize_point(
        self, start: np.ndarray | None, solve_least_squares: SolveFunction
    ) -> None:
        """Set `start`, and the loss function and curvature that depend on it."""
        objective, origin, loss = self.objective, self.origin, self.objective.loss
        self.start, use_moments = self._choose_start(start, solve_least_squares)
        self._loss_function = _cache_last_call(
            self._squared_error
            if use_moments and self._squared_error and loss.is_quadratic
            else objective.make_loss_function(origin)
        )
        self._mean_loss = self._loss_function(self.start)[0] / self._weight
        objective.require_finite(self._mean_loss)
        if previous := self._previous:
            self._weight += previous["weight"]
            fraction = (previous["weight"] / self._weight) ** 3
            self._mean_loss += fraction * (previous["mean_loss"] - self._mean_loss)
        self._curvature = loss.estimate_curvature(self._mean_loss) / 2
        self._batch_hessian = self._hessian
        if previous:
            self._add_previous_rows(previous)
        self._rounding_weights = (8 * EPS) ** 2 * get_diagonal(self._hessian)

    def _choose_start(
        self, start: np.ndarray | None, solve_least_squares: SolveFunction
    ) -> tuple[np.ndarray, bool]:
        """Return the initial parameters, and whether the moments determine the solution."""
        objective, origin, loss = self.objective, self.origin, self.objective.loss
        penalty = objective.penalty
        if self._previous:
            return self._previous["point"], True
        if start is not None:
            return np.append(start[:-1], start[-1] + (origin[:-1] @ start[:-1] - origin[-1])), True
        is_short = objective.row_count < _MIN_ROWS_PER_COLUMN * objective.feature_count
        if penalty.l1 and is_short and not loss.is_smooth:
            return np.zeros(len(origin)), True
        if self._squared_error:
            l2_hessian = 2 * penalty.l2 * objective.penalty_weights
            preconditioner = HessianPreconditioner(self._hessian, l2_hessian, self._column_errors)
            least_squares = -preconditioner(self._squared_error.gradient)
            if loss.is_quadratic:
                self._preconditioner = preconditioner
            if preconditioner.null_basis is None:
                return self._squared_error.point if loss.is_quadratic else least_squares, True
            # The moments cannot separate small from zero singular values, but the rows can.
        elif loss.is_quadratic and not penalty.l1:
            if objective.X.is_cheap_to_densify and not self._is_dual:
                return np.zeros(len(origin)), True
            self._is_dual = False  # the start is the solution, so do not copy X
        elif loss.is_quadratic or not self._is_dual:
            return np.zeros(len(origin)), True
        solution = solve_least_squares(objective.make_ridge_problem()).solution
        coef, prediction = solution.coef[:, 0], solution.prediction_at_origin.item() - origin[-1]
        prediction += (origin[:-1] - solution.origin) @ coef
        return np.append(coef, prediction * objective.fit_intercept), False

    def _add_previous_rows(self, previous: OptimizerState) -> None:
        objective, evaluate_batch = self.objective, self._loss_function
        hessian, self._older_hessian = estimate_previous_hessian(
            objective, previous, self._curvature
        )
        evaluate_previous = Quadratic(self.start, previous["loss"], previous["gradient"], hessian)

        def evaluate_total(x: np.ndarray) -> tuple[float, np.ndarray]:
            (loss, gradient), previous_terms = evaluate_batch(x), evaluate_previous(x)
            return loss + previous_terms[0], gradient + previous_terms[1]

        self._loss_function, self._hessian = evaluate_total, self._hessian + previous["hessian"]
        l2, l1 = objective.penalty.l2 + previous["ridge"], objective.penalty.l1 + previous["lasso"]
        objective.penalty = replace(objective.penalty, l2=l2, l1=l1)

    def get_preconditioner(self) -> HessianPreconditioner:
        """Return the preconditioner, which is created on first use."""
        self._preconditioner = self._preconditioner or self._make_preconditioner()
        return self._preconditioner

    def _make_preconditioner(self) -> HessianPreconditioner:
        objective, curvature, previous = self.objective, self._curvature, self._previous
        l2_hessian = 2 * objective.penalty.l2 * objective.penalty_weights
        if self._is_dual:
            factor = copy_hessian_factor(objective, self.origin, curvature)
            return DualPreconditioner(factor, l2_hessian)
        if previous and isinstance(self._recent_rows, np.ndarray):
            factor = center_rows(self._recent_rows, self.origin, objective.fit_intercept)
            regularization = l2_hessian + self._older_hessian
            return DualPreconditioner(math.sqrt(curvature) * factor, regularization)
        if previous and "recent_rows" not in previous:
            hessian = curvature * self._batch_hessian + self._older_hessian
        else:
            hessian = curvature * self._hessian
        errors = self._column_errors * math.sqrt(curvature * self._weight / self._batch_weight)
        return HessianPreconditioner(hessian, l2_hessian, errors)

    @cached_property
    def _sample(self) -> np.ndarray:
        step = self.objective.row_count // _SAMPLE_ROWS + 1
        return self.objective.sample_rows(step) - self.origin

    def estimate_inlier_loss(self, x: np.ndarray) -> float:
        """Return a high estimate of a robust objective without its outliers, from a sample."""
        objective, sample = self.objective, self._sample
        residuals = np.sort(abs(sample[:, :-1] @ x[:-1] + (x[-1] - sample[:, -1])))
        median = residuals[len(residuals) // 2] / 2 + residuals[(len(residuals) - 1) // 2] / 2
        loss = 2 * self._batch_weight * objective.loss.max_gradient * median
        return loss + objective.penalty.compute_value(x[:-1])

    def estimate_residual_errors(self) -> np.ndarray:
        """Return the rounding error of the summed absolute residuals per unit of each parameter.

        It is 0 for a constant column.
        """
        return np.sqrt(self._rounding_weights * self._weight)

    def run_lbfgs(
        self, max_iter: int, tol: float | None, monitor: Monitor | None
    ) -> OptimizationResult:
        objective, l1 = self.objective, self.objective.penalty.l1
        is_robust = objective.loss.max_gradient < math.inf
        return minimize_lbfgs(
            objective.add_l2_penalty(self._loss_function),
            self.start,
            self.get_preconditioner(),
            max_iter=max_iter,
            tol=tol,
            l1=L1Term(l1 * objective.penalty_weights) if l1 else None,
            monitor=monitor,
            estimate_inlier_loss=self.estimate_inlier_loss if is_robust else None,
            estimate_rounding_loss=lambda x: self._rounding_weights.dot(x * x),
        )

    def make_state(self, x: np.ndarray) -> OptimizerState:
        """Return the quadratic model at the solution `x` of all the rows so far."""
        (loss, gradient), previous = self._loss_function(x), self._previous
        state = {
            "origin": self.origin,
            "point": x,
            "loss": loss,
            "gradient": gradient,
            "hessian": self._hessian,
            "weight": self._weight,
            "count": self.objective.row_count + (previous["count"] if previous else 0),
            "mean_loss": self._mean_loss if previous else loss / self._weight,
            "ridge": self.objective.penalty.l2,
            "lasso": self.objective.penalty.l1,
        }
        if self._recent_rows is not None:
            state["recent_rows"] = self._recent_rows
        return state
