"""Levenberg-Marquardt as a trust-region method, within bounds, on the Gram matrix of [J, r]."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._kernels.optimize.trust_region import compute_bounded_step, compute_cholesky_factor
from fastml._linalg.spectrum import EPS, compute_refined_spectrum, find_null_directions

from .residuals import NonlinearProblem
from .result import OptimizationResult, Status

# Maximum `Linearization.amplification` for a Cholesky factorization. The covariance needs the lower
# limit, because no later step corrects its error.
_STEP_LIMIT, COVARIANCE_LIMIT = 1e12, 1e7
MIN_COLUMN_SQUARES = 1e-290  # a column of J with a smaller sum of squares counts as zero
_FAST_RATE = 0.01  # maximum ratio of consecutive decreases for fast convergence

type IterationCallback = Callable[
    [np.ndarray, float, int], None
]  # receives params, loss, iteration


class Linearization(NamedTuple):
    """The Gram matrix of [J, r] at `params`, its factor [R, c], and (J'J)⁻¹ if J has full rank."""

    gram: np.ndarray
    gram_factor: np.ndarray
    params: np.ndarray
    rss: float
    inverse: np.ndarray | None
    amplification: float = math.inf  # the trace of (J'J)⁻¹ for unit columns of J


def linearize_problem(
    problem: NonlinearProblem,
    params: np.ndarray,
    max_amplification: float = _STEP_LIMIT,
    gram: np.ndarray | None = None,
) -> Linearization | None:
    """Factor J'J as accurately as a QR of J. Return None if the Gram matrix is not finite."""
    gram = problem.compute_gram(params) if gram is None else gram
    p, rss = len(params), gram.item(-1)
    gram_factor, inverse = np.empty((p, p + 1)), np.empty((p, p))
    amplification = compute_cholesky_factor(gram, gram_factor, inverse)
    if amplification < max_amplification and amplification * problem.precision**2 < 1:
        return Linearization(gram, gram_factor, params, rss, inverse, amplification)
    if math.isnan(amplification):
        return None

    gram_factor[:] = 0.0
    nonzero_columns = np.flatnonzero(gram.diagonal()[:-1] > MIN_COLUMN_SQUARES)
    if not len(nonzero_columns):
        return Linearization(gram, gram_factor, params, rss, None)
    column_norms = np.sqrt(gram.diagonal()[nonzero_columns])

    def compute_projected_gram(basis: np.ndarray) -> np.ndarray:
        unscaled = np.zeros((p + 1, basis.shape[1]))
        unscaled[nonzero_columns] = basis / column_norms[:, None]
        matrix = problem.make_matrix(params)
        return matrix.compute_projected_scatter(None, unscaled, np.zeros(p + 1), center=False)

    scaled = gram[nonzero_columns][:, nonzero_columns] / column_norms / column_norms[:, None]
    eigenvalues, eigenvectors = compute_refined_spectrum(scaled, compute_projected_gram)
    in_range = ~find_null_directions(
        eigenvalues, eigenvectors, np.full(len(nonzero_columns), problem.precision)
    )
    singular_values, eigenvectors = np.sqrt(eigenvalues[in_range]), eigenvectors[:, in_range]
    whitener, rank = eigenvectors / singular_values / column_norms[:, None], len(singular_values)
    gram_factor[:rank, nonzero_columns] = (eigenvectors * singular_values).T * column_norms
    gram_factor[:rank, p] = gram[nonzero_columns, p] @ whitener
    if rank < p:
        return Linearization(gram, gram_factor, params, rss, None)
    return Linearization(gram, gram_factor, params, rss, whitener @ whitener.T, amplification)


def estimate_parameter_effect(point: Linearization) -> float:
    """Estimate the norm of the change in the model output if all parameters were set to zero."""
    return math.sqrt(point.gram.diagonal()[:-1].dot(point.params * point.params))


def fit_amplitudes(
    problem: NonlinearProblem, point: Linearization, bounds: np.ndarray
) -> Linearization:
    """Solve for the parameters in which the model is linear, with the others fixed.

    If the initial output is much smaller than y, a step in all parameters would move rates and
    positions across poles or onto plateaus just to scale the output up.
    """
    if not is_output_small(point, point.rss):
        return point
    linear_bounds, trial = (
        compute_amplitude_bounds(problem, point, bounds),
        np.empty_like(point.params),
    )
    # Rounding gives identical terms huge amplitudes of opposite sign, unless the step is bounded.
    radius = math.inf if point.amplification < _STEP_LIMIT else math.sqrt(point.rss)
    compute_bounded_step(*point[:3], linear_bounds, np.zeros_like(linear_bounds), radius, trial)
    candidate = linearize_problem(problem, trial)
    return candidate if candidate and candidate.rss < point.rss else point


def is_output_small(point: Linearization, rss: float) -> bool:
    """Return True if the model output is small relative to ``sqrt(rss)``."""
    return 0 < estimate_parameter_effect(point) < 0.3 * math.sqrt(rss)


def compute_amplitude_bounds(
    problem: NonlinearProblem, point: Linearization, bounds: np.ndarray
) -> np.ndarray:
    """Return `bounds` for parameters in which the model is linear, and equal bounds for others."""
    linear_bounds = np.array([point.params, point.params])
    for j, (gradient, curvature) in enumerate(
        zip(point.gram[-1, :-1], point.gram.diagonal(), strict=False)
    ):
        if gradient and curvature:
            probe = point.params.copy()
            probe[j] = min(max(probe[j] - gradient / curvature, bounds[0, j]), bounds[1, j])
            step = probe[j] - point.params[j]
            decrease = -step * (2 * gradient + step * curvature)
            if abs(point.rss - decrease - problem.compute_gram(probe)[-1, -1]) < 1e-4 * decrease:
                linear_bounds[:, j] = bounds[:, j]
    return linear_bounds


def minimize_levenberg_marquardt(
    problem: NonlinearProblem,
    point: Linearization,
    bounds: np.ndarray,
    *,
    rounding: float,
    tol: float,
    max_iter: int,
    callback: IterationCallback | None = None,
) -> tuple[OptimizationResult, np.ndarray]:
    """Minimize the sum of squares from `point`. Return the result and the final Gram matrix.

    Converges when the predicted decrease is below ``tol * rss``, or below the noise caused by
    `rounding`, the error of one residual. `bounds` is (2, p): lower and upper.
    """
    p, rss, effect = len(point.params), point.rss, estimate_parameter_effect(point)
    radius = max(effect, 1e-12 * math.sqrt(rss)) if 0 < effect < math.inf else math.sqrt(rss)
    step_state, history = np.zeros((2, p)), [rss]
    previous_decrease, status = math.inf, Status.CONVERGED
    newton_decrease = 0.0  # of the previous step, or 0 if the radius truncated it
    is_precise = problem.is_precise  # of the Jacobian at `point`

    while rss := point.rss:
        trial = np.empty(p)
        step_norm, decrease, is_truncated = compute_bounded_step(
            *point[:3], bounds, step_state, radius, trial
        )
        loss_noise = 4 * EPS * rss + 8 * rounding * (math.sqrt(rss) + rounding)
        # Bounds or rounding can make the predicted decrease negative.
        if decrease < -loss_noise and (radius := min(radius, step_norm) / 2):
            continue
        # Near the minimum, changes in the sum of squares are below its rounding error but the
        # gradient is still accurate. Take Gauss-Newton steps while they keep shrinking.
        loss_tolerance = loss_noise + 1e-11 * rss
        is_refining = not is_truncated and decrease <= loss_tolerance
        if not decrease > (loss_noise if is_truncated else tol * rss) or (
            is_refining and decrease > 0.95 * previous_decrease
        ):
            problem.promote_precision()
            if is_precise or not (precise_point := linearize_problem(problem, point.params)):
                break
            point, radius, previous_decrease = precise_point, max(radius, math.sqrt(rss)), math.inf
            is_precise, newton_decrease = True, 0.0
            continue
        if len(history) > max_iter:
            status = Status.OUT_OF_ITERATIONS
            break
        # Gauss-Newton steps shrink linearly, which predicts the last one. It is too short to change
        # J, so only the preceding J must be computed at full precision.
        rate = decrease / newton_decrease if newton_decrease and not is_truncated else 1.0
        final_decrease = min(1e5 * tol, 1e-10) * rss
        if (
            rate < _FAST_RATE
            and decrease < final_decrease
            and rate * decrease < tol * rss
            and is_precise
        ):
            point = point._replace(params=trial)
            history.append(rss := rss - decrease)
            break
        is_final = (
            rate * decrease < min(final_decrease, tol * rss / rate)
            if rate < _FAST_RATE
            else decrease < 1e-6 * rss
        )
        if is_final and not is_truncated:
            problem.promote_precision()
        newton_decrease = 0.0

        candidate = linearize_problem(problem, trial)
        if candidate and candidate.rss > rss + loss_tolerance:
            # Second-order correction: in a curved valley, a short second step restores the
            # decrease.
            trial = np.empty(p)
            compute_bounded_step(*candidate[:3], bounds, step_state.copy(), 0.1 * step_norm, trial)
            candidate = linearize_problem(problem, trial)
        if candidate and candidate.rss < (
            rss + loss_tolerance if is_refining else rss - 1e-4 * decrease
        ):
            gain_ratio = (rss - candidate.rss) / decrease
            if is_refining or gain_ratio > 0.75:
                radius = max(radius, (4 if abs(gain_ratio - 1) < 0.05 else 2) * step_norm)
            elif gain_ratio < 0.25:
                radius = min(radius, step_norm) / 2
            previous_decrease = (
                decrease if is_refining and is_precise == problem.is_precise else math.inf
            )
            point, is_precise, newton_decrease = (
                candidate,
                problem.is_precise,
                0.0 if is_truncated else decrease,
            )
        else:
            radius = min(radius, step_norm) / 4
            step_state[1] = 0  # the model may be undefined on a bound: stay interior
        history.append(point.rss)
        if callback:
            callback(point.params, point.rss, len(history) - 1)

    gradient_norm = 2 * math.hypot(*point.gram[-1, :-1].tolist())
    n_iter = len(history) - 1
    return OptimizationResult(
        point.params, rss, gradient_norm, n_iter, status, np.array(history)
    ), point.gram
