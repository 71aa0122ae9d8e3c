"""L-BFGS refinement of an embedding whose stress is small, where SMACOF converges slowly."""

from collections.abc import Callable, Iterator

import numpy as np

from fastml.manifold.mds.steps import SmacofStep
from fastml.optimize.lbfgs import LBFGSHistory

_HISTORY_SIZE = 12
_MIN_VARIANCE_RATIO = 1e-14
_MAX_BACKTRACKS = 30


def _compute_gradient(points: np.ndarray, current: SmacofStep) -> np.ndarray:
    """Return the gradient of the stress over 2n: minus the SMACOF update of the centered points."""
    return (points - points.mean(axis=0) - current.next_points).ravel()


def iterate_lbfgs(
    compute_step: Callable[[np.ndarray], SmacofStep], points: np.ndarray, current: SmacofStep
) -> Iterator[tuple[np.ndarray, SmacofStep]]:
    """Yield points of decreasing stress with their `compute_step`, until the line search fails.

    `current` is ``step(points)``.
    """
    # The curvature along a principal axis is roughly proportional to its standard deviation.
    variances, axes = np.linalg.eigh(points.T @ points)
    ratios = (variances / variances[-1]).clip(_MIN_VARIANCE_RATIO)
    preconditioner = axes / np.sqrt(ratios) @ axes.T
    shape, gradient = points.shape, _compute_gradient(points, current)
    history = LBFGSHistory(
        points.size,
        lambda vector, _: (vector.reshape(shape) @ preconditioner).ravel(),
        _HISTORY_SIZE,
    )
    while True:
        displacement = -history.solve(gradient, None)
        for _ in range(_MAX_BACKTRACKS):
            trial_points = points + displacement.reshape(shape)
            if (trial := compute_step(trial_points)).stress < current.stress:
                break
            displacement /= 3
        else:
            return
        points, current, previous_gradient = trial_points, trial, gradient
        gradient = _compute_gradient(points, current)
        history.add(displacement, gradient - previous_gradient, None)
        yield points, current
