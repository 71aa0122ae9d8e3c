"""SGDRegressor's fits: scikit-learn's objective and stopping rules, for any descent solver."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastml._matrix.weights import sum_weights
from fastml.objectives import SQUARED_ERROR, Penalty
from fastml.optimize.descent import Monitor
from fastml.solvers import LinearProblem, SolverResult, select_solvers, solve_linear_problem
from fastml.solvers.descent import DescentOptions, OptimizerState, SGDSchedule, SGDSolver
from fastml.solvers.descent.distributed import compute_source_weight
from fastml.solvers.descent.objective import LinearObjective
from fastml.solvers.descent.stochastic import get_loss_scale

_BATCH_ITERATIONS, _BATCH_TOL = 20, 1e-3  # for one `partial_fit`
_SPARSE_BATCH_ITERATIONS = 100  # wide sparse batches have only a diagonal preconditioner


class StoppingCriteria(NamedTuple):
    """With a `validation_fraction`, progress is measured on that fraction of held-out rows."""

    max_iter: int
    tol: float | None
    n_iter_no_change: int
    validation_fraction: float | None
    verbose: bool


class _PlateauDetector:
    """Returns True after `n_iter_no_change` consecutive values that improve by less than `tol`."""

    def __init__(self, tol: float | None, n_iter_no_change: int) -> None:
        self._tol, self._n_iter_no_change = tol, n_iter_no_change
        self._best_value, self._stall_count = math.inf, 0

    def __call__(self, value: float) -> bool:
        is_stalled = self._tol is not None and value > self._best_value - self._tol
        self._best_value = min(self._best_value, value)
        self._stall_count = (self._stall_count + 1) * is_stalled
        return is_stalled and self._stall_count % self._n_iter_no_change == 0


def _split_validation(
    problem: LinearProblem, fraction: float, rng: np.random.Generator
) -> tuple[np.ndarray, Callable[[np.ndarray, np.ndarray], float]]:
    """Return the training mask, and a function of parameters and origin for the held-out 1 - R²."""
    n = problem.X.row_count
    validation_count = math.ceil(fraction * n)
    if not 0 < validation_count < n:
        raise ValueError(
            f"validation_fraction={fraction} of {n} samples leaves no rows to train or validate on."
        )
    training_mask = np.ones(n, bool)
    training_mask[rng.choice(n, validation_count, replace=False)] = False
    indices, weights = np.flatnonzero(~training_mask), problem.weights
    if weights is not None:
        if not (weights[indices].any() and weights[training_mask].any()):
            raise ValueError(
                f"With validation_fraction={fraction}, the training or the validation rows all "
                "have a sample_weight of zero."
            )
        weights = weights[indices]
    X, y = problem.X.select_rows(indices), problem.y.select_rows(indices)
    validation = LinearObjective(
        problem._replace(X=X, y=y, weights=weights, fit_intercept=True, loss=SQUARED_ERROR)
    )
    targets = y.copy_transposed()[0]
    variance = np.average((targets - np.average(targets, None, weights)) ** 2, None, weights)
    sum_of_squares = validation.compute_total_weight() * variance or 1.0

    def compute_error(x: np.ndarray, origin: np.ndarray) -> float:
        return validation.make_loss_function(origin)(x)[0] / sum_of_squares

    return training_mask, compute_error


def _add_penalty(
    problem: LinearProblem, schedule: SGDSchedule, row_count: int
) -> tuple[LinearProblem, float]:
    """Return the problem whose objective is a multiple of scikit-learn's mean, and the multiple."""
    weights = problem.weights if schedule.name == "auto" else None
    total_weight = sum_weights(weights, row_count)
    if problem.source:
        total_weight = compute_source_weight(problem.source)
    scale, penalty = (
        total_weight / get_loss_scale(problem.loss),
        Penalty(schedule.l2 / 2, schedule.l1),
    )
    return problem._replace(alpha=np.array([scale]), penalty=penalty), scale


def fit_sgd(
    problem: LinearProblem,
    initial_coef: np.ndarray | None,
    schedule: SGDSchedule,
    stopping: StoppingCriteria,
    make_rng: Callable[[], np.random.Generator],
) -> SolverResult:
    """Fit `problem` with the penalty of `schedule`. A failure reports the mean objective."""
    is_automatic, order, compute_validation_error = schedule.name == "auto", None, None
    if stopping.validation_fraction is not None or not is_automatic:
        rng, order = make_rng(), np.arange(problem.X.row_count)  # seeding is slow
    if (fraction := stopping.validation_fraction) is not None:
        training_mask, compute_validation_error = _split_validation(problem, fraction, rng)
        order, weights = np.flatnonzero(training_mask), problem.weights
        problem = problem._replace(weights=training_mask * (1.0 if weights is None else weights))
    row_count = problem.X.row_count if order is None else len(order)
    problem, scale = _add_penalty(problem, schedule, row_count)
    has_plateaued = _PlateauDetector(stopping.tol, stopping.n_iter_no_change)

    def make_monitor(origin: np.ndarray) -> Monitor:
        def should_stop(x: np.ndarray, loss: float) -> bool:
            if stopping.verbose:
                print(f"Objective: {loss / scale:.6g}")
            if compute_validation_error:
                return has_plateaued(compute_validation_error(x, origin))
            return not is_automatic and has_plateaued(loss / scale)

        return should_stop

    is_monitored = stopping.verbose or stopping.tol is not None
    options = DescentOptions(
        stopping.max_iter, stopping.tol, make_monitor if is_monitored else None
    )
    if is_automatic:
        solvers = select_solvers(problem, options)
    else:
        assert order is not None
        solvers = [SGDSolver(options, schedule, order, rng)]
    result = solve_linear_problem(problem, initial_coef, solvers)
    if (total := result.optimization) is None or total.converged:
        return result
    loss, norm, gap = total.loss / scale, total.gradient_norm / scale, total.gap
    return result._replace(
        optimization=replace(total, loss=loss, gradient_norm=norm, gap=gap and gap / scale)
    )


def partial_fit_sgd(
    problem: LinearProblem,
    initial_coef: np.ndarray | None,
    schedule: SGDSchedule,
    previous_state: OptimizerState | None,
    first_step: int,
    make_rng: Callable[[], np.random.Generator],
) -> SolverResult:
    """Fit one more batch, which counts as one epoch."""
    row_count = problem.X.row_count
    problem = _add_penalty(problem, schedule, row_count)[0]
    if schedule.name == "auto":
        max_iter = _BATCH_ITERATIONS if problem.X.is_cheap_to_densify else _SPARSE_BATCH_ITERATIONS
        options = DescentOptions(max_iter, _BATCH_TOL, None, previous_state, is_batch=True)
        solvers = select_solvers(problem, options)
    else:
        options = DescentOptions(1, None, None, previous_state, is_batch=True)
        solvers = [SGDSolver(options, schedule, np.arange(row_count), make_rng(), first_step)]
    return solve_linear_problem(problem, initial_coef, solvers)._replace(iteration_count=1)
