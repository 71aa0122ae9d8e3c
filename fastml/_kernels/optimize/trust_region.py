"""Linear algebra of a Levenberg-Marquardt step, at sizes where LAPACK call overhead dominates.

`products` is the Gram matrix of [J, r], for the Jacobian J and the residuals r. `factor` is a
matrix [R, c] with R'R = J'J and R'c = J'r.
"""

import math

import numpy as np

from ..aliases import FloatArray, Pointer
from ..compile import inline_helper, kernel

_MIN_DAMPING = 1e-14  # relative to the column norm; keeps a singular problem solvable
_FIXED_DAMPING = 1e30  # constrains a parameter to its entry of `fixed_steps`
# Models often degenerate on a bound, so the first steps stop before it.
_MAX_PARTIAL_STEPS = 3


@kernel
def compute_cholesky_factor(products: FloatArray, factor: FloatArray, inverse: FloatArray) -> float:
    """Fill `factor` and the `inverse` of J'J; return the inverse's trace at unit-diagonal J'J.

    The trace is infinite if J'J is not positive definite, and NaN if it is not finite.
    """
    p = len(factor)
    for j in range(p + 1):
        if not products[j, j] < np.inf:
            return np.nan
    for i in range(p):
        for j in range(p + 1):
            factor[i, j] = products[i, j] if j >= i else 0.0
        for k in range(i):
            for j in range(i, p + 1):
                factor[i, j] -= factor[k, i] * factor[k, j]
        if not factor[i, i] > 0:
            return np.inf
        pivot = math.sqrt(factor[i, i])
        for j in range(i, p + 1):
            factor[i, j] /= pivot
    trace = 0.0
    for j in range(p - 1, -1, -1):
        for i in range(j, -1, -1):
            value = 1 / factor[i, i] if i == j else 0.0
            for k in range(i + 1, p):
                value -= factor[i, k] * inverse[j, k]
            inverse[i, j] = inverse[j, i] = value / factor[i, i]
        trace += inverse[j, j] * products[j, j]
    return abs(trace) if abs(trace) < np.inf else np.inf


@inline_helper
def _solve_damped(
    factor: FloatArray, damping: Pointer, fixed_steps: Pointer, workspace: FloatArray, step: Pointer
) -> None:
    """Minimize |R step + c|² + |damping (step - fixed_steps)|² by Givens rotations."""
    p = len(factor)
    for i in range(p):
        for j in range(p + 1):
            workspace[i, j] = 0.0
        workspace[i, i], workspace[i, p] = damping[i], -damping[i] * fixed_steps[i]
    for k in range(p - 1, -1, -1):
        for j in range(p + 1):
            workspace[p, j] = factor[k, j]
        for i in range(p):
            if workspace[p, i] != 0:
                norm = math.hypot(workspace[i, i], workspace[p, i])
                cos, sin = workspace[i, i] / norm, workspace[p, i] / norm
                for j in range(i, p + 1):
                    u, v = workspace[i, j], workspace[p, j]
                    workspace[i, j], workspace[p, j] = cos * u + sin * v, cos * v - sin * u
    for i in range(p - 1, -1, -1):
        value = -workspace[i, p]
        for j in range(i + 1, p):
            value -= workspace[i, j] * step[j]
        step[i] = value / workspace[i, i]


@inline_helper
def _compute_norm_decay(
    workspace: FloatArray, scale: Pointer, step: FloatArray, norm: float
) -> float:
    """Return -d log|scale step| / d multiplier, from the triangle of `_solve_damped`."""
    p, rate = len(step), 0.0
    for i in range(p):
        value = scale[i] * (scale[i] * step[i] / norm)
        for k in range(i):
            value -= workspace[k, i] * workspace[p, k]
        workspace[p, i] = value / workspace[i, i]
        rate += workspace[p, i] * workspace[p, i]
    return rate


@kernel
def compute_bounded_step(
    products: FloatArray,
    factor: FloatArray,
    params: FloatArray,
    bounds: FloatArray,
    history: FloatArray,
    radius: float,
    trial: FloatArray,
) -> tuple[float, float, bool]:
    """Set `trial` to the minimizer of the linear model within `bounds` and `radius`.

    `history` starts as zeros. It stores each column's largest norm, which scales the trust region,
    and how often each parameter has reached a bound. Returns the scaled step norm, the predicted
    decrease of the sum of squares, and whether `radius` limited the step.
    """
    p = len(params)
    workspace, vectors = np.empty((p + 1, p + 1)), np.empty((5, p))
    step, damping, fixed_steps, is_fixed, scale = (
        vectors[0],
        vectors[1],
        vectors[2],
        vectors[3],
        vectors[4],
    )
    for j in range(p):
        history[0, j] = max(history[0, j], math.sqrt(products[j, j]))
        scale[j] = history[0, j] if history[0, j] else 1.0
        is_blocked = params[j] == bounds[0 if products[j, p] > 0 else 1, j]
        fixed_steps[j], is_fixed[j] = 0.0, is_blocked or products[j, j] == 0

    multiplier, iteration_count = 0.0, 0
    while True:
        for j in range(p):
            min_damping = _MIN_DAMPING * math.sqrt(products[j, j])
            damping[j] = (
                _FIXED_DAMPING * scale[j]
                if is_fixed[j]
                else max(math.sqrt(multiplier) * scale[j], min_damping)
            )
        _solve_damped(factor, damping, fixed_steps, workspace, step)
        sum_of_squares, blocking_index, step_fraction, blocking_distance = 0.0, -1, 1.0, 0.0
        for j in range(p):
            step[j] = fixed_steps[j] if is_fixed[j] else step[j]
            sum_of_squares += (scale[j] * step[j]) * (scale[j] * step[j])
            bound_distance = bounds[1 if step[j] > 0 else 0, j] - params[j]
            if not is_fixed[j] and abs(bound_distance) < step_fraction * abs(step[j]):
                blocking_index, step_fraction, blocking_distance = (
                    j,
                    abs(bound_distance / step[j]),
                    bound_distance,
                )
        norm = math.sqrt(sum_of_squares)
        # Newton's method, which never overshoots here.
        if norm > 1.1 * radius and iteration_count < 30:
            multiplier += (norm / radius - 1) / _compute_norm_decay(workspace, scale, step, norm)
            iteration_count += 1
        elif blocking_index >= 0:
            history[1, blocking_index] += 1
            is_fixed[blocking_index] = True
            fixed_steps[blocking_index] = (
                blocking_distance
                if history[1, blocking_index] > _MAX_PARTIAL_STEPS
                else 0.9 * blocking_distance
            )
            iteration_count = 30  # a larger multiplier cannot shorten a fixed step
        else:
            break

    for j in range(p):
        trial[j] = min(max(params[j] + step[j], bounds[0, j]), bounds[1, j])
        for side in range(2):
            if step[j] == bounds[side, j] - params[j]:
                trial[j] = bounds[side, j]
    predicted_decrease = 0.0
    for i in range(p):
        change = 0.0
        for j in range(p):
            change += factor[i, j] * (trial[j] - params[j])
        predicted_decrease -= change * (2 * factor[i, p] + change)
    return norm, predicted_decrease, multiplier > 0
