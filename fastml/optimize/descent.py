"""First-order minimization of any objective: gradient descent with a fixed step, and L-BFGS."""

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg.blas import dnrm2

from .lbfgs import LBFGSHistory, Preconditioner
from .line_search import find_step_size
from .result import OptimizationResult, Status

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # returns loss and gradient
type Monitor = Callable[[np.ndarray, float], bool]  # takes an iterate and its loss; True stops
type _Iterate = tuple[np.ndarray, float, np.ndarray]  # parameters, loss and gradient

# A stable step keeps the loss below these multiples of its initial value.
_MAX_TRANSIENT_GROWTH, _MAX_FINAL_GROWTH = 1e12, 1e4
_STALL_ITERATIONS = 10  # iterations without progress that identify a nonsmooth minimum
_LOSS_EPS = 2.0**-50  # relative rounding error of a loss
_ARMIJO_FACTOR, _CURVATURE_FACTOR = 1e-4, 0.9


def run_iterations(
    objective: Objective,
    start: np.ndarray,
    update: Callable[[np.ndarray, np.ndarray], np.ndarray],
    *,
    max_iter: int,
    tol: float | None,
    monitor: Monitor | None = None,
    baseline_loss: float = 0.0,
) -> OptimizationResult:
    """Repeat ``x = update(x, gradient)`` until the gradient norm is at most `tol`.

    Divergence is relative to the loss at `start`, or to `baseline_loss` if that is higher.
    """
    x, history, status = start, list[float](), Status.OUT_OF_ITERATIONS
    with np.errstate(all="ignore"):  # overflow is reported as divergence
        loss, gradient = objective(x)
        reference_loss, initial_norm = max(loss, baseline_loss), dnrm2(gradient)
        for _ in range(max_iter):
            x = update(x, gradient)
            loss, gradient = objective(x)
            history.append(loss)
            if not loss <= _MAX_TRANSIENT_GROWTH * reference_loss:
                break
            if (tol is not None and dnrm2(gradient) <= tol) or (monitor and monitor(x, loss)):
                status = Status.CONVERGED
                break
    norm, recent = dnrm2(gradient), history[-4:]
    is_increasing = len(recent) > 1 and recent == sorted(set(recent)) and norm > initial_norm
    if not loss <= (2 if is_increasing else _MAX_FINAL_GROWTH) * reference_loss:
        status = Status.DIVERGED
    return OptimizationResult(x, loss, norm, len(history), status, np.array(history))


def minimize_fixed_step(
    objective: Objective,
    start: np.ndarray,
    step_size: float,
    *,
    momentum: float = 0.0,
    max_iter: int,
    tol: float | None,
) -> OptimizationResult:
    """Repeat ``v = momentum * v - step_size * gradient; x += v`` until ``|gradient| <= tol``."""
    velocity = np.zeros_like(start)

    def take_step(x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        nonlocal velocity
        if not momentum:
            return x - step_size * gradient
        velocity = momentum * velocity - step_size * gradient
        return x + velocity

    return run_iterations(objective, start, take_step, max_iter=max_iter, tol=tol)


class L1Term:
    """The term ``weights @ abs(x)``."""

    def __init__(self, weights: np.ndarray) -> None:
        self.weights, self.nonsmooth_mask = weights, weights > 0

    def compute_subgradient(self, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the minimum-norm subgradient of this term plus a function with `gradient`."""
        at_zero = -np.clip(gradient, -self.weights, self.weights)
        return gradient + np.where(x != 0, self.weights * np.sign(x), at_zero)


def _search_line(
    objective: Objective,
    x: np.ndarray,
    loss: float,
    subgradient: np.ndarray,
    direction: np.ndarray,
    l1: L1Term | None,
) -> _Iterate | None:
    """Return an iterate along `direction` that meets the weak Wolfe conditions.

    These also suit nonsmooth losses. With `l1`, trial points are projected onto the orthant of `x`.
    """
    if l1:
        orthant = np.where(x != 0, np.sign(x), -np.sign(subgradient)) * l1.nonsmooth_mask
        l1_gradient = orthant * l1.weights

    def try_step(step_size: float) -> tuple[_Iterate | None, bool]:
        trial = x + step_size * direction
        if l1:
            trial[trial * orthant < 0] = 0
        step = trial - x
        trial_loss, gradient = objective(trial)
        predicted_change = subgradient.dot(step)
        if not trial_loss < loss + _ARMIJO_FACTOR * min(predicted_change, 0):
            return None, False
        derivative = (gradient + l1_gradient if l1 else gradient).dot(step)
        is_long_enough = derivative >= _CURVATURE_FACTOR * predicted_change or (
            l1 is not None and np.count_nonzero(trial) < np.count_nonzero(x)
        )
        return (trial, trial_loss, gradient), bool(is_long_enough)

    decrease_rate = -subgradient.dot(direction)
    min_interval = _LOSS_EPS * abs(loss) / decrease_rate if decrease_rate > 0 else math.inf
    return find_step_size(try_step, min_interval)


def _compute_direction(
    solve: Preconditioner, x: np.ndarray, subgradient: np.ndarray, l1: L1Term | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a descent direction and the mask of the parameters that it may change.

    With `l1`, a parameter leaves 0 only in the direction opposite to its subgradient.
    """
    if l1 is None:
        return -solve(subgradient, None), None
    zero_mask = (x == 0) & l1.nonsmooth_mask
    free_mask = ~zero_mask | (subgradient != 0)
    while True:
        direction = -solve(subgradient * free_mask, free_mask)
        ascent_mask = zero_mask & free_mask & (direction * subgradient > 0)
        if not ascent_mask.any():
            return direction, free_mask
        free_mask = free_mask & ~ascent_mask


def minimize_lbfgs(
    objective: Objective,
    start: np.ndarray,
    preconditioner: Preconditioner,
    *,
    max_iter: int,
    tol: float | None,
    l1: L1Term | None = None,
    monitor: Monitor | None = None,
    estimate_inlier_loss: Callable[[np.ndarray], float] | None = None,
    estimate_rounding_loss: Callable[[np.ndarray], float] = lambda _x: 0.0,
) -> OptimizationResult:
    """Minimize `objective` plus `l1` by preconditioned, orthant-wise L-BFGS.

    It converges when the preconditioned gradient norm is at most ``tol * sqrt(loss)``, when neither
    decreases any more, or when the loss is at most `estimate_rounding_loss`. If outliers can
    dominate the loss, `tol` is also relative to `estimate_inlier_loss`. The status is STALLED if no
    step decreases the loss.
    """

    def evaluate_with_l1(x: np.ndarray) -> tuple[float, np.ndarray]:
        assert l1
        loss, gradient = objective(x)
        return loss + l1.weights.dot(abs(x)), gradient

    evaluate = evaluate_with_l1 if l1 else objective
    x, history, last_update = start, LBFGSHistory(len(start), preconditioner), None
    losses, min_decreases, status = list[float](), [math.inf], Status.CONVERGED
    with np.errstate(all="ignore"):  # the line search rejects steps that overflow
        loss, gradient = evaluate(x)
        subgradient = l1.compute_subgradient(x, gradient) if l1 else gradient
        while True:
            steepest_direction, free_mask = _compute_direction(preconditioner, x, subgradient, l1)
            remaining = predicted_decrease = -subgradient.dot(steepest_direction)
            min_decreases.append(min(min_decreases[-1], predicted_decrease))
            # The gradient does not vanish at a nonsmooth minimum, so use the recent decrease.
            earlier = -_STALL_ITERATIONS - 1
            if len(losses) > _STALL_ITERATIONS and min_decreases[-1] > min_decreases[earlier] / 2:
                remaining = min(remaining, losses[earlier] - loss)
            rtol = max(tol**2, _LOSS_EPS) if tol and losses else _LOSS_EPS
            if remaining <= rtol * abs(loss) and (
                estimate_inlier_loss is None or remaining <= rtol * estimate_inlier_loss(x)
            ):
                break
            if predicted_decrease <= _LOSS_EPS**2 * min_decreases[1]:
                break
            if 0 <= loss <= estimate_rounding_loss(x):
                break
            if len(losses) == max_iter:
                status = Status.OUT_OF_ITERATIONS
                break
            iterate = None
            if last_update:  # deferred, since the last iteration does not need it
                history.add(*last_update)
            if history:
                direction, free_mask = _compute_direction(history.solve, x, subgradient, l1)
                iterate = _search_line(evaluate, x, loss, subgradient, direction, l1)
            if iterate is None:
                history.clear()
                iterate = _search_line(evaluate, x, loss, subgradient, steepest_direction, l1)
            if iterate is None:
                status = Status.STALLED
                break
            last_update = iterate[0] - x, iterate[2] - gradient, free_mask
            x, loss, gradient = iterate
            subgradient = l1.compute_subgradient(x, gradient) if l1 else gradient
            losses.append(loss)
            if monitor and monitor(x, loss):
                break
    losses = losses or [loss]
    return OptimizationResult(x, loss, dnrm2(subgradient), len(losses), status, np.array(losses))
