"""Newton's method for `ScaledHuberLoss`, jointly in the coefficients and the scale.

While no row crosses the threshold, the optimal coefficients are linear in the scale, and the
optimal scale has a closed form. Each step goes to that optimum, by two solves with one Hessian.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastml._matrix.weights import sum_weights
from fastml.objectives import ScaledHuberLoss
from fastml.objectives.deviances import NormalLoss
from fastml.optimize.line_search import find_step_size
from fastml.optimize.result import OptimizationResult, Status
from fastml.solvers.interface import LinearProblem

from .iteration import MAX_RANK_ORDER, NewtonIteration
from .objective import RowObjective
from .solver import NewtonSolver
from .systems import NewtonSystem, Penalties

_MIN_SCALE = 1e-11  # relative to the spread of y; an exact fit of enough rows has the infimum 0
_MIN_SCALE_RATIO, _MAX_SCALE_RATIO = 0.01, 10.0  # of one step
_MIN_DAMPING, _DAMPING_FACTOR = 1e-8, 0.1
_REUSE_DECREMENT, _REUSE_CONTRACTION = 0.1, 0.02  # below both, an expensive Hessian is kept
_SAMPLE_ROWS_PER_COLUMN, _MIN_SAMPLE_ROWS, _SAMPLE_STEPS = 40, 1000, range(5, 64)
_MIN_PIVOT_RATIO = 0.02  # of the rows' Gram factor, whose square bounds the digits lost
_SAMPLE_MAX_ITER, _SAMPLE_TOL = 15, 0.2


class _Point(NamedTuple):
    """The objective and its derivatives, which are multiplied by ``scale / 2``.

    `scale_gradient` is the derivative in the logarithm of the scale. `inlier_gradient` and
    `inlier_squares` are the products of the inliers' residuals with X and with themselves.
    """

    parameters: np.ndarray
    scale: float
    value: float
    gradient: np.ndarray
    scale_gradient: float
    inlier_gradient: np.ndarray
    inlier_squares: float

    def compute_slope(self, step: np.ndarray, scale_step: float) -> float:
        slope = float(np.vdot(self.gradient, step)) + self.scale_gradient * scale_step / self.scale
        return 2 * slope / self.scale


class _JointIteration:
    def __init__(self, objective: RowObjective, l2: np.ndarray, epsilon: float) -> None:
        self._objective, self._l2, self._epsilon = objective, l2, epsilon
        self._newton = NewtonIteration(objective, Penalties(l2))  # which chooses the systems
        self._damping = _DAMPING_FACTOR  # bounds the step of a level with only outliers

    def _evaluate_point(
        self, parameters: np.ndarray, scale: float, step: np.ndarray | float, expects_hessian: bool
    ) -> _Point:
        objective, coef = self._objective, parameters[0, :-1]
        state = np.empty((2, parameters.size + 1))
        state[0, :-1], state[1, :-1] = parameters, step
        state[0, -1], state[1, -1] = self._epsilon * scale, self._damping
        expects_hessian = expects_hessian and not self._newton.is_hessian_free
        loss, sums, _ = objective.evaluate_loss(state, expects_hessian)
        products, shrinkage = sums[:, :-1], self._l2 * coef
        squares, inlier_squares = sums.item(0, -1), sums.item(1, -1)
        products[0, :-1] += (scale / 2) * shrinkage
        if not objective.fit_intercept:
            products[:, -1] = 0
        value = objective.total_weight * scale + 2 * loss / scale + float(shrinkage.dot(coef)) / 2
        scale_gradient = (objective.total_weight * scale * scale - squares) / 2
        return _Point(
            parameters, scale, value, products[:1], scale_gradient, products[1:], inlier_squares
        )

    def _compute_step(self, system: NewtonSystem, point: _Point) -> tuple[np.ndarray, float]:
        """Return the steps of the parameters and of the scale."""
        step = system.compute_step(point.parameters, point.gradient)
        inlier_step = system.compute_step(point.parameters, point.inlier_gradient)
        tangent = step - inlier_step  # the change of the parameters for each multiple of the scale
        # The model is ``rss / ratio + ratio * slope``, for a ratio of the new scale to the old.
        rss = point.inlier_squares + float(np.vdot(point.inlier_gradient, inlier_step))
        slope = 2 * point.scale_gradient + point.inlier_squares
        slope += float(np.vdot(point.gradient - point.inlier_gradient, tangent))
        ratio = math.sqrt(max(rss, 0) / slope) if slope > 0 else math.inf if slope < rss else 0.0
        ratio = min(max(ratio, _MIN_SCALE_RATIO, _MIN_SCALE / point.scale), _MAX_SCALE_RATIO)
        return step + (ratio - 1) * tangent, (ratio - 1) * point.scale

    def _search_line(
        self,
        point: _Point,
        step: np.ndarray,
        scale_step: float,
        decrement: float,
        expects_hessian: bool,
    ) -> tuple[_Point, float] | None:
        """Return the next point and the step size. A shorter step raises the damping."""
        damping = self._damping

        def try_step(size: float) -> tuple[tuple[_Point, float] | None, bool]:
            factor = _DAMPING_FACTOR if size == 1 else 1 / size
            self._damping = min(max(damping * factor, _MIN_DAMPING), 1)
            parameters = point.parameters + (step if size == 1 else size * step)
            scale = point.scale + size * scale_step
            trial = self._evaluate_point(parameters, scale, step, expects_hessian)
            change = trial.value - point.value
            # Where the values differ only by rounding, the slope still shows a decrease.
            is_lower = change <= -1e-4 * size * decrement or (
                change <= 1e-13 * point.value
                and trial.compute_slope(step, scale_step) <= decrement / 2
            )
            return (trial, size) if is_lower else None, True

        return find_step_size(try_step, 0.0)

    def minimize(
        self, parameters: np.ndarray, scale: float, max_iter: int, tol: float
    ) -> tuple[OptimizationResult, float]:
        """Iterate until a step changes the predictions by `tol` times the scale, and return the
        result and the scale."""
        objective, newton = self._objective, self._newton
        point, values = self._evaluate_point(parameters, scale, 0.0, True), list[float]()
        if not math.isfinite(point.value + point.gradient.sum()):
            objective.require_finite()
        needs_hessian, previous_change, status = True, math.inf, Status.OUT_OF_ITERATIONS
        while len(values) < max_iter:
            if (is_fresh := needs_hessian) or newton.system is None:
                newton.penalties = Penalties(self._l2 * (point.scale / 2))
                newton.system = newton._make_system(0.0)
            values.append(point.value)
            step, scale_step = self._compute_step(newton.system, point)
            decrement = -point.compute_slope(step, scale_step)
            # The squared change of the predictions, in units of the scale.
            change = decrement / (point.scale * objective.total_weight)
            if change <= (tol + 1e-15 / point.scale) ** 2:
                parameters, scale = point.parameters + step, point.scale + scale_step
                point, status = point._replace(parameters=parameters, scale=scale), Status.CONVERGED
                break
            # The last Hessian suffices near the optimum, or if it is expensive and still accurate.
            is_fast = change < min(_REUSE_DECREMENT, _REUSE_CONTRACTION * previous_change)
            is_reusable = is_fast and (newton.may_reuse or change < tol)
            needs_hessian, previous_change = newton.is_hessian_free or not is_reusable, change
            following = self._search_line(point, step, scale_step, decrement, needs_hessian)
            if following is None and is_fresh:
                status = Status.STALLED
                break
            point, size = following or (self._evaluate_point(*point[:2], 0.0, True), 0.0)
            needs_hessian |= size < 1
        norm = 2 * math.hypot(*point.gradient[0].tolist(), point.scale_gradient) / point.scale
        history = np.array(values)
        result = OptimizationResult(
            point.parameters, point.value, norm, len(values), status, history
        )
        return result, point.scale


class HuberNewtonSolver(NewtonSolver):
    """Minimizes a `ScaledHuberLoss` plus an L2 penalty, for y of a spread near 1.

    The result's `state` holds the "scale".
    """

    name = "Huber Newton"

    def supports_problem(self, problem: LinearProblem) -> bool:
        is_supported = isinstance(problem.loss, ScaledHuberLoss) and problem.offset is None
        is_uniform = not problem.penalty.l1 and problem.penalty.feature_weights is None
        return is_supported and is_uniform and super().supports_problem(problem)

    def _minimize_objective(
        self, objective: RowObjective, penalties: Penalties, start: np.ndarray | None
    ) -> tuple[OptimizationResult, dict[str, Any]]:
        loss = objective.loss
        assert isinstance(loss, ScaledHuberLoss)
        reduction = _reduce_wide_objective(objective) if start is None else None
        reduced, restore_parameters = reduction or (objective, np.asarray)
        l2, scale = penalties.l2[: reduced.order], max(loss.scale, _MIN_SCALE)
        if start is None:
            start, scale = _solve_sample(reduced, l2, loss)
        iteration = _JointIteration(reduced, l2, loss.epsilon)
        result, scale = iteration.minimize(start, scale, *self.options)
        parameters = restore_parameters(result.x)
        if not (l2.any() or parameters[:, :-1].all()):
            objective.replace_loss(NormalLoss()).require_no_underflow(parameters)
        return replace(result, x=parameters), {"scale": scale}


def _reduce_wide_objective(
    objective: RowObjective,
) -> tuple[RowObjective, Callable[[np.ndarray], np.ndarray]] | None:
    """Return `reduce_to_row_space` if X is wide, and its rows are far from dependent."""
    n = objective.X.row_count
    if n > min(objective.order, MAX_RANK_ORDER) or not (result := objective.reduce_to_row_space()):
        return None
    pivots = result[0].X.compute_max_abs()
    is_accurate = len(pivots) >= n - 1 and pivots.min() > _MIN_PIVOT_RATIO * pivots.max()
    return result if is_accurate else None


def _solve_sample(
    objective: RowObjective, l2: np.ndarray, loss: ScaledHuberLoss
) -> tuple[np.ndarray, float]:
    """Return the optimum of evenly spaced rows if that saves time, or else 0 and `loss.scale`."""
    start = np.zeros((1, objective.X.column_count + 1))
    sample_size = max(_SAMPLE_ROWS_PER_COLUMN * start.size, _MIN_SAMPLE_ROWS)
    step = min(objective.row_count // sample_size | 1, _SAMPLE_STEPS[-1])  # odd, against cycles
    if step not in _SAMPLE_STEPS or not (sample := objective.sample_rows(step)):
        return start, loss.scale
    weights = sample._rows[2]
    sample.total_weight = sum_weights(weights, sample.X.row_count)
    l2 = l2 * (sample.total_weight / objective.total_weight)
    try:
        iteration = _JointIteration(sample, l2, loss.epsilon)
        result, scale = iteration.minimize(start, loss.scale, _SAMPLE_MAX_ITER, _SAMPLE_TOL)
    except (ValueError, ZeroDivisionError):  # the pass over all rows reports any invalid row
        return start, loss.scale
    is_usable = result.converged and scale > 2 * _MIN_SCALE
    return (result.x, scale) if is_usable else (start, loss.scale)
