"""A piecewise-linear loss with an L1 penalty, minimized on a working set of columns.

A column can have a nonzero coefficient only if its *score*, the magnitude of its product with the
dual solution over the penalty, reaches 1. Rough solves estimate the scores, since interior dual
points change little with the set. Exact solves follow, until no other column scores above 1.
"""

from collections.abc import Callable

import numpy as np

from .descent import Monitor
from .interior import PiecewiseLinearProblem, ToleranceFunction, minimize_piecewise_linear
from .result import OptimizationResult, Status

_MIN_SIZE = 64
# A working set saves no time up to this many stored entries, or this many with any implicit zeros.
_MAX_SMALL_ENTRIES, _MAX_SMALL_SIZE = 2**12, 2**14
_MAX_FRACTION = 0.5  # a larger working set is replaced by all the columns
_MIN_SCORE = 0.7  # at which a column enters or stays in the working set
_GROWTH_FACTOR, _MAX_NEW_COLUMNS_PER_ROW = 4, 1.5
_ROUGH_GAP, _MAX_ROUGH_SOLVES = 0.03, 6
_FEW_VIOLATIONS = 0.1  # relative to the working set; with fewer, the next solve is exact


def _find_eligible_columns(problem: PiecewiseLinearProblem) -> np.ndarray:
    """Return the mask of the columns that some dual point could give a score above 1."""
    lower, upper = problem.loss.slopes
    bounds = (upper - lower) * (problem.weights @ abs(problem.A))
    bounds += abs((upper + lower) * (problem.weights @ problem.A))
    return bounds[:-1] > 2 * problem.penalty.l1


def _estimate_duals(problem: PiecewiseLinearProblem) -> np.ndarray:
    """Return the derivatives of the loss at a constant prediction, with a sum of zero."""
    (lower, upper), y, weights = problem.loss.slopes, problem.y, problem.weights
    level = np.quantile(y, lower / (lower - upper), weights=weights, method="inverted_cdf")
    slopes = np.where(y < level, upper, lower) * (y != level)
    return weights * (slopes - np.average(slopes, weights=weights))


def minimize_on_working_sets(
    problem: PiecewiseLinearProblem,
    start: np.ndarray,
    *,
    max_iter: int,
    compute_tolerance: ToleranceFunction,
    monitor: Monitor | None = None,
) -> OptimizationResult:
    """Do `minimize_piecewise_linear`. The solves share `max_iter`."""
    (n, d), l1 = problem.A.shape, problem.penalty.l1
    if not l1 or d <= 2 * _MIN_SIZE:
        return minimize_piecewise_linear(problem, start, max_iter, compute_tolerance, monitor)[0]
    is_eligible = _find_eligible_columns(problem)
    relative_size = min(problem.A.size / _MAX_SMALL_ENTRIES, n * d / _MAX_SMALL_SIZE)
    is_small = relative_size * is_eligible.mean() <= 1
    is_selected = np.full(d - 1, is_small)
    scores = abs(_estimate_duals(problem) @ problem.A)[:-1] * is_eligible / l1
    best_x = min(start, np.zeros(d), key=problem.compute_value)
    best_loss, lower_bound, history = problem.compute_value(best_x), 0.0, list[float]()
    max_new_count, is_stopped = max(_MIN_SIZE, min(n, d) // 4), False
    rough_count = _MAX_ROUGH_SOLVES if scores.max() > 1 else 0

    def expand(x: np.ndarray) -> np.ndarray:
        expanded = np.zeros(d)
        expanded[columns] = x
        return expanded

    def record_iterate(x: np.ndarray, loss: float) -> bool:
        nonlocal best_x, best_loss, is_stopped
        if loss < best_loss:
            best_x, best_loss = expand(x), loss
        return (is_stopped := bool(monitor and monitor(best_x, best_loss)))

    def make_tolerance_function(relative_gap: float) -> Callable[[np.ndarray, float], float]:
        return lambda x, loss: max(compute_tolerance(expand(x), loss), relative_gap * loss)

    is_exact = is_small
    while True:
        if not is_exact:  # exact solves only add columns, so they terminate
            is_selected &= scores > _MIN_SCORE
        candidates = np.flatnonzero(~is_selected)
        near_count = int(np.count_nonzero(scores[candidates] > _MIN_SCORE))
        new_count = max(min(near_count, max_new_count), _MIN_SIZE)
        is_selected[candidates[np.argsort(-scores[candidates], kind="stable")[:new_count]]] = True
        is_selected |= np.count_nonzero(is_selected) > _MAX_FRACTION * is_eligible.sum()
        is_selected &= is_eligible
        is_exact = not rough_count or (is_selected == is_eligible).all()
        columns = np.flatnonzero(np.append(is_selected, True))
        result, duals = minimize_piecewise_linear(
            problem._replace(A=problem.A[:, columns]),
            best_x[columns],
            max_iter - len(history),
            make_tolerance_function(0.0 if is_exact else _ROUGH_GAP),
            record_iterate,
            needs_vertex=is_exact,
        )
        history += np.minimum(result.history, history[-1] if history else np.inf).tolist()
        scores = abs(duals @ problem.A)[:-1] * is_eligible / l1
        # The dual point divided by the largest score is feasible for all the columns.
        max_score = scores[~is_selected].max(initial=1.0)
        lower_bound = max(lower_bound, (result.loss - (result.gap or 0.0)) / max_score)
        x, loss, status = expand(result.x), result.loss, result.status
        if is_exact and (max_score == 1 or loss - lower_bound <= compute_tolerance(x, loss)):
            break
        if is_stopped or len(history) >= max_iter:
            x, loss = best_x, best_loss
            status = Status.CONVERGED if is_stopped else Status.OUT_OF_ITERATIONS
            break
        violation_count = np.count_nonzero(scores[~is_selected] > 1)
        is_near = is_exact or violation_count <= _FEW_VIOLATIONS * len(columns)
        rough_count = 0 if is_near else rough_count - 1
        max_new_count = min(_GROWTH_FACTOR * max_new_count, int(_MAX_NEW_COLUMNS_PER_ROW * n))
    gap, losses = loss - lower_bound, np.array(history)
    return OptimizationResult(x, loss, result.gradient_norm, len(losses), status, losses, gap)
