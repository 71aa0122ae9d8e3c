"""`NewtonSolver`: the starting point, the iteration and the result."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastml._linalg.solve import LinearSolution
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.optimize.result import OptimizationResult
from fastml.solvers.interface import (
    LinearProblem,
    Solver,
    SolverResult,
    estimate_factorization_cost,
)

from .iteration import MAX_RANK_ORDER, NewtonIteration, Point
from .objective import RowObjective
from .systems import Penalties, ScaledSystem

# The optimum of a sample of rows saves the first iterations, if it has this many rows per
# parameter, and converges quickly. It does not if it is separable.
_SAMPLE_ROWS_PER_PARAMETER, _MIN_SAMPLE_ROWS, _SAMPLE_STEPS = 60, 2000, range(5, 32)
_SAMPLE_MAX_ITER, _SAMPLE_TOL = 8, 3.0
_MAX_ROW_SPACE_COST = 40  # in gradients
_MAX_START_LOSS = 1.2  # over the null loss, which may be an estimate
_MIN_SPARSE_SCORE = 0.7  # the ratio of gradient to penalty that selects a sparse column
_MAX_SPARSE_FRACTION = 0.3  # of the columns; a larger working set saves less than its copy costs
_MIN_WORKING_SET, _WORKING_SET_TOL = 64, 3.0


class NewtonOptions(NamedTuple):
    """The maximum number of Hessians, and the length of the last step in standard errors."""

    max_iter: int = 100
    tol: float = 1e-4


class NewtonSolver(Solver):
    """Newton's method for one target, with a smooth loss whose second derivative is not negative.

    The result's `state` holds the `RowObjective` as "objective", and the "divergent_direction" of
    `NewtonIteration`. Its `optimization.x` holds the parameters of that objective, and its `rss`
    is NaN. With a source, an offset that is not None stands for each batch's validated one.
    """

    name = "Newton"

    def __init__(self, options: NewtonOptions | None = None) -> None:
        self.options = options or NewtonOptions()

    def supports_problem(self, problem: LinearProblem) -> bool:
        has_rows = problem.moments is None and len(problem.alpha) == 1
        return has_rows and problem.loss.is_smooth and not problem.penalty.positive

    @np.errstate(all="ignore")  # a trial step may overflow
    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult:
        objective = RowObjective(problem)
        with configure_blas_threads(objective.order, SMALL_CHOLESKY):
            optimization, state = self._minimize_objective(
                objective, _get_penalties(problem), _convert_warm_start(objective, initial_coef)
            )
        coef, predictor = optimization.x[:, :-1].T, optimization.x[:, -1]
        rss = np.full(len(predictor), np.nan)
        return SolverResult(
            LinearSolution.from_origin(coef, rss, objective.origin, predictor),
            self.name,
            converged=optimization.converged,
            iteration_count=optimization.n_iter,
            optimization=optimization,
            state=state,
        )

    def _minimize_objective(
        self, objective: RowObjective, penalties: Penalties, start: np.ndarray | None
    ) -> tuple[OptimizationResult, dict[str, Any]]:
        """Return the result and its `SolverResult.state`."""
        result, direction = minimize_objective(objective, penalties, self.options, start)
        if penalties.l1 is None and not np.count_nonzero(penalties.l2):
            objective.require_no_underflow(result.x)
        return result, {"objective": objective, "divergent_direction": direction}


def minimize_objective(
    objective: RowObjective,
    penalties: Penalties,
    options: NewtonOptions,
    start: np.ndarray | None = None,
) -> tuple[OptimizationResult, np.ndarray | None]:
    """Return the result and any divergent direction. `start` is a guess of the parameters."""
    iteration, point = NewtonIteration(objective, penalties), None
    null_parameters = objective.make_null_parameters()
    uses_working_set = penalties.l1 is not None and objective.order > 2 * _MIN_WORKING_SET
    if start is not None:
        iteration.null_loss = compute_null_loss(objective)
        if len(start) > 1 and penalties.l1 is None:  # the steps keep the sum over the classes
            start = start - start.mean(axis=0)
    elif not uses_working_set:
        is_wide = objective.X.column_count > 2 * objective.X.row_count
        start = (_start_from_row_space if is_wide else _start_from_sample)(iteration, options)
    if start is not None:
        point = iteration.evaluate_point(start, not (uses_working_set or iteration.system))
    if point is None or not point.value <= _MAX_START_LOSS * (iteration.null_loss or 0.0):
        if objective.has_offset:
            null_parameters[:, -1] = _fit_null_model(objective)[1]
        iteration.null_loss = iteration.system = None
        evaluate = iteration.evaluate_point if uses_working_set else iteration.evaluate_start
        point = evaluate(null_parameters)
    if uses_working_set and np.isfinite(point.gradient).all():
        return _minimize_on_working_sets(iteration, point, options)
    result = iteration.minimize(point, *options)
    return result, iteration.divergent_direction


def _minimize_on_working_sets(
    whole: NewtonIteration, point: Point, options: NewtonOptions
) -> tuple[OptimizationResult, None]:
    """Solve for the support and the columns nearest to entering it, until no other would enter."""
    objective, l1, d = whole.objective, whole.penalties.l1, whole.objective.X.column_count
    assert l1 is not None
    null_loss, size = whole.null_loss or point.value, _MIN_WORKING_SET
    is_sparse = whole.descends_columns and not objective.X.is_cheap_to_densify
    result, iteration_count, tol = None, 0, options.tol
    is_selected, is_support = np.zeros(d, bool), point.parameters[:, :-1].any(axis=0)
    while True:
        scores = np.where(is_support, np.inf, abs(point.gradient[:, :-1]).max(axis=0) / l1)
        entering_count = np.count_nonzero(scores[~is_selected] > 1)
        if result and (not result.converged or (not entering_count and tol == options.tol)):
            return replace(result, x=point.parameters, n_iter=iteration_count), None
        if is_sparse:  # coordinate descent skips the zeros
            size = max(size, int(np.count_nonzero(scores > _MIN_SPARSE_SCORE)))
        size = min(max(size, 2 * int(np.count_nonzero(is_support))), d)
        if is_sparse and size > _MAX_SPARSE_FRACTION * d:
            whole.null_loss = null_loss
            return whole.minimize(point, *options), None
        is_selected[:] = False
        is_selected[np.argpartition(-scores, size - 1)[:size]] = True
        columns, indices = np.flatnonzero(is_selected), np.append(is_selected, True)
        subset = objective.select_columns(columns)
        iteration = NewtonIteration(subset, whole.penalties.select_columns(columns), null_loss)
        start = iteration.evaluate_point(np.ascontiguousarray(point.parameters[:, indices]), True)
        # A precise solution is wasted on a set that will change.
        tol = max(options.tol, _WORKING_SET_TOL if entering_count > size / 4 else 0)
        result = iteration.minimize(start, options.max_iter, tol)
        iteration_count = max(iteration_count, result.n_iter)
        parameters = np.zeros_like(point.parameters)
        parameters[:, indices] = result.x
        point, is_support = whole.evaluate_point(parameters), parameters[:, :-1].any(axis=0)
        size += size // 8  # which guarantees termination


def compute_null_loss(objective: RowObjective) -> float:
    """Return the minimum loss with only the offset and any intercept."""
    return _fit_null_model(objective)[0]


def _fit_null_model(objective: RowObjective) -> tuple[float, np.ndarray]:
    objective = objective.drop_columns()
    iteration = NewtonIteration(objective, Penalties(np.zeros(1)))
    is_iterative = objective.has_offset and objective.fit_intercept
    point = iteration.evaluate_point(objective.make_null_parameters(), is_iterative)
    if not is_iterative:
        return point.value, point.parameters[:, -1]
    result = iteration.minimize(point, *NewtonOptions())
    return result.loss, result.x[:, -1]


def _get_penalties(problem: LinearProblem) -> Penalties:
    penalty, strengths = problem.penalty, np.full(problem.X.column_count, problem.alpha.item())
    if penalty.feature_weights is not None:
        strengths *= penalty.feature_weights
    l1 = penalty.l1 * strengths if penalty.l1 and problem.alpha.item() else None
    return Penalties(2 * penalty.l2 * strengths, l1)


def _convert_warm_start(objective: RowObjective, coef: np.ndarray | None) -> np.ndarray | None:
    if coef is None:
        return None
    d = objective.X.column_count
    parameters = np.zeros((coef.shape[1], d + 1))
    parameters[:, : len(coef)] = coef.T
    parameters[:, d] += parameters[:, :d] @ objective.origin
    parameters[:, d] *= objective.fit_intercept
    return parameters


def _start_from_row_space(whole: NewtonIteration, options: NewtonOptions) -> np.ndarray | None:
    """Return the optimum from the n x n Gram matrix, if that is cheaper than conjugate gradient.

    Under a uniform ridge penalty, the coefficients are a combination of the rows. Steps on X then
    restore any digits that the Gram matrix loses.
    """
    objective, (l2, l1), n = whole.objective, whole.penalties, whole.objective.X.row_count
    cost = objective.X.estimate_cost("row_gram") + estimate_factorization_cost(n) / 2
    is_cheap = cost <= _MAX_ROW_SPACE_COST * objective.estimate_costs()[0] and n <= MAX_RANK_ORDER
    if not (is_cheap and whole.is_hessian_free and l1 is None and 0 < l2.min() == l2.max()):
        return None
    with configure_blas_threads(n, SMALL_CHOLESKY):
        if not (reduction := objective.reduce_to_row_space()):
            return None
        reduced, restore_parameters = reduction
        penalties = Penalties(l2[: reduced.X.column_count])
        result, _ = minimize_objective(reduced, penalties, options._replace(tol=options.tol / 100))
        whole.null_loss = result.history[0] if len(result.history) else None
        return restore_parameters(result.x)


def _start_from_sample(whole: NewtonIteration, _options: NewtonOptions) -> np.ndarray | None:
    """Return the optimum of evenly spaced rows, or None if that is unlikely to save time.

    It also gives `whole` estimates of its null loss and its Hessian.
    """
    objective = whole.objective
    sample_size = max(_SAMPLE_ROWS_PER_PARAMETER * objective.order, _MIN_SAMPLE_ROWS)
    step = min(objective.row_count // sample_size | 1, _SAMPLE_STEPS[-1])  # odd, against cycles
    if step not in _SAMPLE_STEPS or not (sample := objective.sample_rows(step)):
        return None
    iteration = NewtonIteration(sample, whole.penalties.scale_strength(1 / step))
    iteration.may_reuse = False  # so that its last Hessian is near the optimum
    try:
        parameters = sample.make_null_parameters()
        if sample.has_offset:
            parameters[:, -1] = _fit_null_model(sample)[1]
        point = iteration.evaluate_point(parameters, True)
        result = iteration.minimize(point, _SAMPLE_MAX_ITER, _SAMPLE_TOL)
    except ValueError:  # the pass over all rows raises it with the right row index
        return None
    if not result.converged or iteration.divergent_direction is not None:
        return None
    whole.null_loss = step * point.value
    if iteration.system and iteration.system.has_full_rank:
        whole.system = ScaledSystem(iteration.system, step)
    return result.x
