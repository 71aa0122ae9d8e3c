"""Local maximization of the profile likelihood from one initial noise vector."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._linalg import interruptible
from fastml.optimize.lbfgs import LBFGSHistory
from fastml.optimize.line_search import find_step_size

from .profile import Profile, ProfilePoint

MIN_NOISE = 1e-12  # as a fraction of the variance; correlations have few digits below it
# bounds on the change of a noise variance in one step
_MIN_NOISE_RATIO, _MAX_NOISE_RATIO = 0.05, 20.0
_MAX_FIXED_POINT_STEPS = 12
_MIN_FIXED_POINT_DECREASE = 0.005
_HISTORY_SIZE = 8
_MIN_STEP_SIZE = 0.004
_DECREASE_BOUND_FACTOR = 20  # bounds the remaining decrease, in multiples of the next step's


class LikelihoodResult(NamedTuple):
    """The final point, and the loss after each iteration."""

    point: ProfilePoint
    losses: list[float]
    converged: bool


def maximize_likelihood(
    profile: Profile,
    noise: np.ndarray,
    tolerance: float,
    max_iter: int,
    best_point: ProfilePoint | None = None,
) -> LikelihoodResult:
    """Minimize the loss from `noise` until the predicted decrease is below `tolerance`.

    Stop early if the result is predicted not to improve on `best_point`. Small problems take Newton
    steps, and large ones L-BFGS steps.
    """
    accuracy = 1.0
    point = profile(noise, None, accuracy)
    losses = [point.loss]

    def precondition(vector: np.ndarray, _free_mask: np.ndarray | None) -> np.ndarray:
        return vector * _compute_scoring_rates(point, gradient)

    history, steps_since_restart = (
        LBFGSHistory(len(noise), precondition, _HISTORY_SIZE, rescale=False),
        0,
    )
    # Start with cheap fixed-point steps, which set the noise to the unexplained variance.
    while len(losses) < min(max_iter, _MAX_FIXED_POINT_STEPS):
        noise = (point.noise * (1 - point.gradient)).clip(MIN_NOISE, 1)
        point = profile(noise, point, accuracy := max(accuracy / 10, 1e-3))
        losses.append(point.loss)
        if losses[-2] - losses[-1] < _MIN_FIXED_POINT_DECREASE and len(losses) > 2:
            break
    while len(losses) < max_iter:
        free_mask = (point.noise > MIN_NOISE) | (point.gradient < 0)
        gradient = point.gradient * free_mask
        if profile.use_newton:
            step = _compute_newton_step(point, gradient)
        else:
            step = history.solve(-gradient, None).clip(
                np.log(_MIN_NOISE_RATIO), np.log(_MAX_NOISE_RATIO)
            )
        step *= free_mask
        predicted_decrease = -0.5 * float(gradient @ step)
        if best_point and _cannot_improve(point, predicted_decrease, best_point):
            break
        accuracy = 1e-3 * max(min(predicted_decrease, 1.0), tolerance)
        new_point = _search_line(profile, point, step, accuracy) if predicted_decrease > 0 else None
        if new_point is None:
            history.clear()
            steps_since_restart = 0
            step = -gradient * _compute_scoring_rates(point, gradient)
            predicted_decrease = -0.5 * float(gradient @ step)
            new_point = _search_line(profile, point, step, accuracy)
        if new_point is None:
            return LikelihoodResult(point, losses, True)
        decrease = point.loss - new_point.loss
        if not profile.use_newton:
            history.add(
                np.log(new_point.noise / point.noise), new_point.gradient - point.gradient, None
            )
        point, steps_since_restart = new_point, steps_since_restart + 1
        losses.append(point.loss)
        if max(predicted_decrease, decrease - point.rounding) <= max(
            tolerance, 1e-3 * point.rounding
        ):
            return LikelihoodResult(point, losses, True)
        if steps_since_restart > 5 and losses[-6] - point.loss <= max(tolerance, point.rounding):
            return LikelihoodResult(point, losses, True)
    return LikelihoodResult(point, losses, False)


def _cannot_improve(
    point: ProfilePoint, predicted_decrease: float, best_point: ProfilePoint
) -> bool:
    """Return True if `point` is converging to `best_point`, or to a higher loss."""
    if point.loss < best_point.loss:
        return False
    differences = np.abs(point.noise - best_point.noise)
    return 0 < _DECREASE_BOUND_FACTOR * predicted_decrease < point.loss - best_point.loss or bool(
        (differences < 0.2 * best_point.noise + 0.01).all()
    )


def _search_line(
    profile: Profile, point: ProfilePoint, step: np.ndarray, accuracy: float
) -> ProfilePoint | None:
    def try_step(step_size: float) -> tuple[ProfilePoint | None, bool]:
        noise = (point.noise * np.exp(step_size * step)).clip(MIN_NOISE, 1)
        trial = profile(noise, point, accuracy)
        return (trial if trial.loss <= point.loss + point.rounding else None), True

    return find_step_size(try_step, _MIN_STEP_SIZE)


def _compute_log_step(relative_change: np.ndarray) -> np.ndarray:
    return np.log1p(relative_change.clip(_MIN_NOISE_RATIO - 1, _MAX_NOISE_RATIO - 1))


def _compute_scoring_rates(point: ProfilePoint, gradient: np.ndarray) -> np.ndarray:
    """Return the step in log Ψ per unit of gradient, from the Fisher information's diagonal."""
    information = (1 - np.einsum("ij,ij->i", point.axes, point.axes)) ** 2
    curvature = np.maximum(np.maximum(information, gradient), 1e-12)
    step = _compute_log_step(-gradient / curvature)
    return np.divide(step, -gradient, out=np.ones_like(step), where=gradient != 0)


def _compute_newton_step(point: ProfilePoint, gradient: np.ndarray) -> np.ndarray:
    """Return the Coleman-Li step: Newton's in Ψ, scaled to respect the bound at 0."""
    hessian = _compute_hessian(point)
    is_active = gradient != 0
    if not is_active.all():
        hessian *= np.outer(is_active, is_active)
    hessian.flat[:: len(hessian) + 1] += ~is_active - np.minimum(gradient, 0) + 1e-14
    _, change, info = lapack.dposv(hessian, -gradient)
    if info or change.min() < -3:
        # Descend along directions of negative curvature too, and bound the step in flat ones.
        scale = (np.abs(hessian.diagonal()) + np.abs(gradient)) ** -0.5
        values, vectors = interruptible.eigh(hessian * scale * scale[:, None])
        vectors *= scale[:, None]
        projected_gradient = gradient @ vectors
        min_curvature = np.abs(projected_gradient) * np.abs(vectors).max(axis=0)
        change = -vectors @ (
            projected_gradient / (np.maximum(np.abs(values), min_curvature) + 1e-12)
        )
    return _compute_log_step(change)


def _compute_hessian(point: ProfilePoint) -> np.ndarray:
    """Return the second derivatives of the loss in log Ψ, from all the eigenpairs."""
    column_count, active_count = point.axes.shape
    leading_values, trailing_values, trailing_vectors = (
        point.values[:active_count, None],
        point.values[active_count:],
        point.vectors[:, active_count:],
    )
    coupling = (
        (1 - trailing_values)
        * (leading_values + trailing_values)
        / np.maximum(leading_values - trailing_values, 1e-8 * leading_values)
    )
    products = (point.axes[:, :, None] * trailing_vectors[:, None]).reshape(column_count, -1)
    return ((trailing_vectors * trailing_values) @ trailing_vectors.T) * (
        trailing_vectors @ trailing_vectors.T
    ) + (products * coupling.ravel()) @ products.T
