"""Mehrotra's interior-point method for a piecewise-linear loss.

First-order methods can stall at any nonsmooth point. This one stops on the duality gap.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._kernels.optimize import barrier
from fastml._linalg.spectrum import EPS
from fastml._matrix.explicit import Matrix
from fastml.objectives import Penalty, PiecewiseLinearLoss

from .descent import Monitor
from .newton_systems import NewtonSystems
from .result import OptimizationResult, Status

type ToleranceFunction = Callable[[np.ndarray, float], float]

_STALL_ITERATIONS = 6  # the gap must decrease within this many steps, or rounding dominates
_BOUND_THRESHOLD = 1e-5  # relative gap below which lower bounds are recorded, in case of a stall
# Largest dense matrix that is factored. Conjugate gradient suits wide data with an L2 penalty.
_MAX_ORDER, _MAX_ORDER_WITH_L2 = 6000, 2048
_FRACTION_TO_BOUNDARY = 0.995


class PiecewiseLinearProblem(NamedTuple):
    """``weights @ loss(y, A @ x) + penalty(x[:-1])``.

    `weights` are positive, and `penalty` has no feature weights or constraint.
    """

    A: Matrix
    y: np.ndarray
    weights: np.ndarray
    loss: PiecewiseLinearLoss
    penalty: Penalty

    def compute_value(self, x: np.ndarray, residuals: np.ndarray | None = None) -> float:
        excess = self.A @ x - self.y if residuals is None else residuals
        if epsilon := self.loss.breakpoint:
            excess = excess - excess.clip(-epsilon, epsilon)
        lower, upper = self.loss.slopes
        values = np.maximum(lower * excess, upper * excess)
        return self.weights.dot(values) + self.penalty.compute_value(x[:-1])


class _InteriorPoint:
    """A primal-dual iterate. An L1 penalty adds one absolute-value term per coefficient.

    Unequal slopes are a symmetric loss plus the linear term ``_mean_slopes @ residuals``.
    """

    def __init__(self, problem: PiecewiseLinearProblem, x: np.ndarray) -> None:
        n, mean_weight, penalty = len(problem.y), problem.weights.mean(), problem.penalty
        self._problem, self.x, self._row_count = problem, x, n
        max_order = _MAX_ORDER_WITH_L2 if penalty.l2 and n <= 2 * len(x) else _MAX_ORDER
        self.systems = NewtonSystems(problem.A, max_order)
        self._transposed = problem.A.T
        self._l1_scale = penalty.l1 / mean_weight
        l1_weights = np.full((len(x) - 1) * bool(penalty.l1), mean_weight)
        lower, upper = problem.loss.slopes
        self._weights = np.append(problem.weights * ((upper - lower) / 2), l1_weights)
        self._mean_slopes = np.append(problem.weights * ((upper + lower) / 2), 0 * l1_weights)
        self._l2_hessian = np.full(len(x), 2 * penalty.l2)
        self._l2_hessian[-1] = 0
        self.residuals = problem.A @ x - problem.y
        residuals, epsilon = self._append_l1_terms(self.residuals, x), np.zeros(len(self._weights))
        epsilon[:n] = problem.loss.breakpoint
        bound = np.maximum(abs(residuals) - epsilon, 0)
        bound += bound.mean() + 0.1 * abs(residuals).mean()
        self._state, self._step = np.empty((2, 6, len(residuals)))
        asymmetry = self._mean_slopes / self._weights  # these multipliers give a derivative of 0
        self._state[2] = (1 - abs(asymmetry)) / 3
        self._state[:2] = self._state[2] + np.maximum([-asymmetry, asymmetry], 0)
        self._state[3:] = bound - residuals + epsilon, bound + residuals + epsilon, bound
        self._linearization = np.empty((8, len(residuals)))
        self.complementarity = math.inf

    def _append_l1_terms(self, residuals: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.append(residuals, self._l1_scale * x[:-1]) if self._l1_scale else residuals

    def _compute_gradient(self, derivatives: np.ndarray) -> np.ndarray:
        """Return the gradient of the objective, given the `derivatives` of the symmetric terms."""
        derivatives = derivatives + self._mean_slopes
        gradient = self._transposed @ derivatives[: self._row_count] + self._l2_hessian * self.x
        if self._l1_scale:
            gradient[:-1] += self._l1_scale * derivatives[self._row_count :]
        return gradient

    def _compute_hessian(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the square roots of the rows' curvatures, and the penalty's diagonal Hessian."""
        n, curvatures, diagonal = self._row_count, self._linearization[1], self._l2_hessian.copy()
        if self._l1_scale:
            diagonal[:-1] += self._l1_scale**2 * curvatures[n:]
        return np.sqrt(curvatures[:n]), diagonal

    def take_step(self) -> None:
        """Take one predictor-corrector step."""
        state, step, weights = self._state, self._step, self._weights
        n, linearization = self._row_count, self._linearization
        step.fill(0)
        barrier.linearize_barrier(state, step, 0.0, weights, linearization)
        row_scale, diagonal = self._compute_hessian()
        solve_system = self.systems.make_solver(row_scale, diagonal)
        derivatives = weights * (state[0] - state[1])
        # Inexact steps make the slacks drift from the residuals; this step corrects that.
        drift = self.residuals - 0.5 * (state[4, :n] - state[3, :n])
        for is_corrector in False, True:
            rhs = (linearization[0, :n] - derivatives[:n]) / row_scale
            derivatives[n:] = linearization[0, n:]
            direction, solved = solve_system(
                rhs + row_scale * drift, self._compute_gradient(derivatives)
            )
            change = self._append_l1_terms((solved - rhs) / row_scale, direction)
            max_step_size, constant, linear, quadratic = barrier.complete_newton_step(
                state, linearization, change, weights, step
            )
            step_size = min(_FRACTION_TO_BOUNDARY * max_step_size, 1.0)
            self.complementarity = constant + step_size * (linear + step_size * quadratic)
            if not is_corrector:
                centering = min(self.complementarity / constant, 1) ** 3
                target = centering * constant / (3 * weights.sum())
                barrier.linearize_barrier(state, step, target, weights, linearization)
        step *= step_size
        state += step
        self.x = self.x + step_size * direction
        self.residuals = self._problem.A @ self.x - self._problem.y

    def compute_duals(self) -> np.ndarray:
        """Return the estimated derivative of each row's weighted loss."""
        derivatives = self._weights * (self._state[0] - self._state[1]) + self._mean_slopes
        return derivatives[: self._row_count]

    def compute_lower_bound(self) -> tuple[float, float]:
        """Return the dual objective minus a margin for infeasibility, and the infeasibility."""
        x, derivatives = self.x, self._weights * (self._state[0] - self._state[1])
        infeasibility = abs(self._compute_gradient(derivatives))
        dual = (derivatives + self._mean_slopes).dot(self._append_l1_terms(self.residuals, x))
        epsilon_term = self._problem.loss.breakpoint * abs(derivatives[: self._row_count]).sum()
        dual += 0.5 * x.dot(self._l2_hessian * x) - epsilon_term
        norm = math.sqrt(infeasibility.dot(infeasibility))
        return max(dual - 2 * infeasibility.dot(abs(x)), 0.0), norm

    def compute_vertex_solution(self) -> np.ndarray:
        """Return `x` refitted so that the coefficients and residuals that tend to 0 are 0."""
        ratios, n = self._state / (self._state - self._step), self._row_count
        # A term that tends to 0 decreases with the gap while both its multipliers converge. Any
        # other converges while one of its multipliers decreases.
        is_zero = ratios[:2].min(axis=0) > ratios[5]
        zero_mask = np.zeros(len(self.x), bool)
        zero_mask[: len(is_zero) - n] = is_zero[n:]
        x, (row_scale, diagonal) = self.x * ~zero_mask, self._compute_hessian()
        errors = self._problem.A @ (x - self.x)
        if not self._problem.loss.breakpoint:
            errors += is_zero[:n] * self.residuals
        x[~zero_mask] += self.systems.solve_on_columns(
            row_scale, diagonal, row_scale * errors, ~zero_mask
        )
        return x


def minimize_piecewise_linear(
    problem: PiecewiseLinearProblem,
    start: np.ndarray,
    max_iter: int,
    compute_tolerance: ToleranceFunction,
    monitor: Monitor | None = None,
    *,
    needs_vertex: bool = True,
) -> tuple[OptimizationResult, np.ndarray]:
    """Iterate until the duality gap is ``compute_tolerance(x, loss)``.

    Return the best point, and the dual point of the largest lower bound.
    """
    # Outliers can make `start` worse than 0.
    best_x = min(start, np.zeros_like(start), key=problem.compute_value)
    best_loss, lower_bound, norm = problem.compute_value(best_x), 0.0, 0.0
    duals = np.zeros(len(problem.y))
    if best_loss <= (tolerance := compute_tolerance(best_x, best_loss)):
        losses = np.array([best_loss])
        result = OptimizationResult(best_x, best_loss, norm, 1, Status.CONVERGED, losses, best_loss)
        return result, duals
    history, gaps, status = list[float](), list[float](), Status.OUT_OF_ITERATIONS
    point, needs_zeros = _InteriorPoint(problem, best_x), needs_vertex and bool(problem.penalty.l1)
    has_vertex = needs_zeros or (needs_vertex and not problem.loss.breakpoint)
    with np.errstate(all="ignore"):  # a nonfinite iterate never becomes the best
        while len(history) < max_iter and status is Status.OUT_OF_ITERATIONS:
            point.take_step()
            x, loss = point.x, problem.compute_value(point.x, point.residuals)
            gaps.append(gap := point.complementarity)
            is_stalled = len(gaps) > _STALL_ITERATIONS and gap > 0.9 * gaps[-_STALL_ITERATIONS - 1]
            if is_stalled or not gap > EPS * min(best_loss, tolerance):
                status = Status.STALLED
            is_last = status is Status.STALLED or len(gaps) == max_iter
            if is_last or min(gap, loss) <= max(tolerance, _BOUND_THRESHOLD * loss):
                (bound, norm), tolerance = point.compute_lower_bound(), compute_tolerance(x, loss)
                if bound >= lower_bound:
                    lower_bound, duals = bound, point.compute_duals()
                if has_vertex and (is_last or loss - lower_bound <= tolerance):
                    vertex_loss = problem.compute_value(vertex := point.compute_vertex_solution())
                    if vertex_loss <= max(lower_bound, min(loss, best_loss) * is_last) + tolerance:
                        x, loss, best_loss = vertex, vertex_loss, math.inf
                if loss - lower_bound <= tolerance and (
                    is_last or x is not point.x or not needs_zeros
                ):
                    status = Status.CONVERGED
            if loss < best_loss:
                best_x, best_loss = x, loss
            history.append(best_loss)
            if monitor and monitor(best_x, best_loss):
                status = Status.CONVERGED
        if not (problem.penalty.l1 or problem.penalty.l2):
            x = point.systems.remove_null_component(best_x)
            if x is not best_x and (loss := problem.compute_value(x)) <= best_loss + tolerance:
                best_x, best_loss = x, loss
    losses, gap = np.array(history), best_loss - lower_bound
    return OptimizationResult(best_x, best_loss, norm, len(losses), status, losses, gap), duals
