"""Tests for a nonlinear fit that may have stopped at a saddle point, and starts that leave one.

Gauss-Newton steps preserve any symmetry of the start, such as two identical terms. The search then
ends with a singular Jacobian, with parameters that are still equal, or with one that never moved.
"""

import math
from contextlib import suppress
from itertools import pairwise

import numpy as np

from fastml.optimize.levenberg_marquardt import MIN_COLUMN_SQUARES, Linearization, linearize_problem
from fastml.optimize.residuals import Curve, NonlinearProblem

_SINGULAR_AMPLIFICATION = 1e10
_SINGULAR_RESTARTS = 6
_RELATIVE_PERTURBATION = 0.2


def count_restarts(point: Linearization, start: np.ndarray, bounds: np.ndarray) -> int:
    """Return how many perturbed starts must fail to improve on `point` before it is accepted."""
    if point.amplification > _SINGULAR_AMPLIFICATION:
        return _SINGULAR_RESTARTS
    pairs = list(zip(start.tolist(), point.params.tolist(), strict=True))
    for (initial, final), (next_initial, next_final) in pairwise(sorted(pairs)):
        if initial == next_initial and abs(next_final - final) < 1e-6 * abs(final):
            return _SINGULAR_RESTARTS
    for j, ((initial, final), squared_norm) in enumerate(
        zip(pairs, point.gram.diagonal().tolist(), strict=False)
    ):
        if final * final * squared_norm < 1e-10 * point.rss and abs(final) > abs(initial):
            return _SINGULAR_RESTARTS  # it diverged to where it has no effect
        is_unchanged = (final - initial) * (final - initial) * squared_norm <= 1e-12 * point.rss
        if is_unchanged and bounds[0, j] < final < bounds[1, j]:
            return 2
    return 0


def choose_center(
    problem: NonlinearProblem,
    start: np.ndarray,
    final_point: Linearization,
    bounds: np.ndarray,
    attempt: int,
) -> Linearization:
    """Return the point to perturb: `start` for an even `attempt`, and else `final_point`."""
    initial = linearize_problem(problem, start) or final_point
    if attempt % 2 == 0:
        return initial
    # Merged terms with amplitudes of opposite sign are a local minimum. With equal amplitudes they
    # give the same fit at a saddle point, so average the parameters of equal Jacobian columns.
    gram = initial.gram[:-1, :-1]
    squared_norms = gram.diagonal()
    is_equal = squared_norms + squared_norms[:, None] - 2 * gram < 1e-10 * squared_norms
    np.fill_diagonal(is_equal, True)
    averages = is_equal @ final_point.params / is_equal.sum(axis=1)
    return linearize_problem(problem, np.clip(averages, *bounds)) or final_point


def perturb_start(
    curve: Curve, point: Linearization, bounds: np.ndarray, attempt: int
) -> np.ndarray:
    """Return random parameters within `bounds` near `point`, further away for a later `attempt`."""
    center, column_norms = point.params, np.sqrt(point.gram.diagonal()[:-1])
    # A parameter's magnitude overstates its scale at a large offset, and understates it near 0.
    y = curve.whiten(curve.y)
    max_scale = max(math.sqrt(point.rss), float(y.std()) * math.sqrt(len(y))) / column_norms
    is_zero = np.abs(center) <= 1e-8 * np.minimum(max_scale, 1.0)
    scale = np.fmin(np.where(is_zero, 1.0, np.abs(center)), max_scale)
    if attempt == 2 and (magnitude := _get_min_magnitude(curve)) < 1e-6:
        scale[column_norms == 0] /= magnitude  # rounding hides the effect of a small change
    lower, upper = bounds
    noise = np.random.default_rng(attempt).normal(size=len(center))
    step = _RELATIVE_PERTURBATION * (1 + attempt // 2) * np.minimum(scale, upper - lower) * noise
    is_feasible = (lower < center + step) & (center + step < upper)
    return np.clip(np.where(is_feasible, center + step, center - step), lower, upper)


def check_underflow(curve: Curve, point: Linearization) -> None:
    """Raise ValueError if a parameter was not fitted because a variable is too small to square."""
    is_lost = point.gram.diagonal()[:-1] <= MIN_COLUMN_SQUARES
    # A nonzero gradient shows that a power of the variable underflowed.
    limit = 1e-30 if point.gram[-1, :-1][is_lost].any() else 1e-140
    if is_lost.any() and (magnitude := _get_min_magnitude(curve)) < limit:
        raise ValueError(
            f"An input variable has a maximum absolute value of {magnitude:.3g}, so the squared "
            f"derivative in parameter {is_lost.argmax()} underflows float64. Rescale the variable."
        )


def _get_min_magnitude(curve: Curve) -> float:
    """Return the smallest nonzero maximum absolute value of a variable in `curve.x`, at most 1."""
    with suppress(TypeError, ValueError):  # x may be any object
        x = np.abs(np.asarray(curve.x, float))
        maxima = x.max(axis=x.shape.index(len(curve.y)))
        return float(np.min(maxima, where=maxima > 0, initial=1.0))
    return 1.0
