"""The preconditioned conjugate gradient method (Hestenes and Stiefel, 1952)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class ConjugateGradientResult(NamedTuple):
    """The last iterate, whether it met a tolerance, and the number of steps taken."""

    x: np.ndarray
    converged: bool
    iteration_count: int


def solve_conjugate_gradient(
    apply_matrix: Callable[[np.ndarray], np.ndarray],
    rhs: np.ndarray,
    *,
    max_iterations: int,
    tolerance: float = 0.0,
    relative_tolerance: float = 0.0,
    inverse_diagonal: np.ndarray | None = None,
    precondition: Callable[[np.ndarray], np.ndarray] | None = None,
    min_curvature: float = 0.0,
) -> ConjugateGradientResult:
    """Solve ``A @ x = rhs`` for a positive semidefinite A, starting from zero.

    Parameters
    ----------
    apply_matrix : callable
        Maps a (d,) vector v to ``A @ v``.
    rhs : (d,) array
    max_iterations : int
    tolerance : float
        Converge when the Euclidean norm of the residual is at most this.
    relative_tolerance : float
        Converge when the residual, in the preconditioner's norm, has fallen by this factor.
    inverse_diagonal : (d,) array, optional
        A diagonal preconditioner, which multiplies the residual.
    precondition : callable, optional
        Any other preconditioner, as a function of the residual.
    min_curvature : float
        Stop, unconverged, before a step along a direction p with
        ``p @ A @ p <= min_curvature * p @ p``. If A is singular, such a step would amplify
        rounding errors into its null space.
    """
    x, residual = np.zeros(len(rhs)), rhs.astype(np.float64)
    direction, previous_norm2, target_norm2 = np.zeros(len(rhs)), np.inf, 0.0
    for iteration in range(max_iterations + 1):
        preconditioned = residual if inverse_diagonal is None else residual * inverse_diagonal
        if precondition:
            preconditioned = precondition(residual)
        norm2 = residual.dot(preconditioned)
        if iteration == 0:
            target_norm2 = relative_tolerance**2 * norm2
        euclidean_norm2 = residual.dot(residual) if preconditioned is not residual else norm2
        if norm2 <= target_norm2 or euclidean_norm2 <= tolerance**2:
            return ConjugateGradientResult(x, True, iteration)
        if iteration == max_iterations:
            break
        direction *= norm2 / previous_norm2
        direction += preconditioned
        product = apply_matrix(direction)
        curvature = direction.dot(product)
        if not curvature > (min_curvature and min_curvature * direction.dot(direction)):
            break
        step_size = norm2 / curvature
        x += step_size * direction
        residual -= step_size * product
        previous_norm2 = norm2
    return ConjugateGradientResult(x, False, iteration)
