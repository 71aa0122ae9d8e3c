"""Gradient descent with momentum, adaptive gains and early exaggeration."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._kernels.embedding.forces import apply_gradient_step
from fastml.manifold.initialization import INITIAL_STD

from .gradient import TSNEObjective

EARLY_STEPS = 250
_CHECK_INTERVAL = 50
_REBUILD_INTERVAL, _SETTLED_REBUILD_INTERVAL, _SETTLED_STEP = 10, 25, 400
_REORDER_STEPS = (0, 50, EARLY_STEPS)
_CACHED_POINTS = 4096  # up to this n_samples, the embedding fits in L1 in any order


class TSNESchedule(NamedTuple):
    """Optimizer settings. If `learning_rate` is None, each phase uses the largest stable rate."""

    exaggeration: float = 12.0
    learning_rate: float | None = None
    max_steps: int = 1000
    max_stalled_steps: int = 300
    min_gradient: float = 1e-7

    def get_learning_rate(self, n_points: int, exaggeration: float) -> float:
        return self.learning_rate or n_points / exaggeration / 4


class TSNEResult(NamedTuple):
    """The embedding, its KL divergence, the mean of Σ w, and the iteration count."""

    embedding: np.ndarray
    divergence: float
    normalization: float
    n_steps: int


type ProgressCallback = Callable[[int, str], None]  # as yielded by `track_progress`


def optimize_embedding(
    objective: TSNEObjective, schedule: TSNESchedule, report_progress: ProgressCallback
) -> TSNEResult:
    early_steps = range(min(EARLY_STEPS, schedule.max_steps))
    step_count = _run_phase(
        objective,
        schedule._replace(max_stalled_steps=EARLY_STEPS),
        early_steps,
        0.5,
        report_progress,
    )
    # Exaggeration shrinks data without clusters towards a point, where the gradient vanishes.
    if 0 < (std := objective.points.std(dtype=float)) < INITIAL_STD:
        objective.points *= INITIAL_STD / std
    late_steps = range(step_count, schedule.max_steps)
    step_count = _run_phase(
        objective, schedule._replace(exaggeration=1.0), late_steps, 0.8, report_progress
    )
    # a smaller angle, for an accurate reported divergence
    normalization = objective.compute_forces(objective.angle / 3)
    return TSNEResult(
        objective.get_embedding(),
        objective.compute_divergence(normalization),
        normalization,
        step_count,
    )


def _run_phase(
    objective: TSNEObjective,
    schedule: TSNESchedule,
    steps: range,
    momentum: float,
    report_progress: ProgressCallback,
) -> int:
    """Run `steps`, stopping early on convergence. Return the index of the next step."""
    n, n_components = objective.points.shape
    # Converts forces to the gradient.
    gradient_scale = 2 * max(n_components, 2) / n / objective.scale
    rate = schedule.get_learning_rate(n, schedule.exaggeration) * gradient_scale / objective.scale
    velocities, gains = np.zeros_like(objective.points), np.ones_like(objective.points)
    best_divergence, best_step = math.inf, steps.start
    for step in steps:
        if step % (_REBUILD_INTERVAL if step < _SETTLED_STEP else _SETTLED_REBUILD_INTERVAL) == 0:
            for axis in objective.points.T:  # recenter: a drift would cost float32 precision
                axis -= axis.mean()
            objective.rebuild_tree()
        if step in _REORDER_STEPS and n > _CACHED_POINTS:
            order = objective.reorder_points()
            velocities, gains = velocities[order], gains[order]
        normalization = objective.compute_forces(objective.angle)
        divergence = (
            objective.compute_divergence(normalization)
            if (step + 1) % _CHECK_INTERVAL == 0
            else None
        )
        arrays = objective.points, velocities, gains, objective.attraction, objective.repulsion
        apply_gradient_step(
            *(a.ravel() for a in arrays),
            (rate * schedule.exaggeration, rate / normalization, momentum),
        )
        report_progress(1, "" if divergence is None else f"KL {divergence:.4f}")
        if divergence is not None:
            if divergence < best_divergence:
                best_divergence, best_step = divergence, step
            gradient = gains * (
                schedule.exaggeration * objective.attraction - objective.repulsion / normalization
            )
            has_converged = (
                gradient_scale * math.sqrt(np.square(gradient, dtype=float).sum())
                <= schedule.min_gradient
            )
            if has_converged or step - best_step > max(schedule.max_stalled_steps, 0):
                return step + 1
    return steps.stop
