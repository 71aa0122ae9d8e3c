"""The elementwise work of an interior-point step on ``max(abs(error) - epsilon, 0)``.

That loss is the minimum t with t ≥ error - epsilon, t ≥ -error - epsilon and t ≥ 0. A `state` has
six rows: the multipliers p, q and z of those three bounds, which sum to 1, then their slacks a, b
and t. The derivative of the loss is p - q. A `step` has the same layout.
"""

from ..aliases import FloatArray
from ..compile import kernel


@kernel
def linearize_barrier(
    state: FloatArray, step: FloatArray, target: float, weights: FloatArray, out: FloatArray
) -> None:
    """Linearize the conditions p·a = q·b = z·t = `target`, corrected by a predictor `step`.

    The rows of `out` are the weighted derivative of the loss at the current error, its derivative
    with respect to the error, and the terms that `complete_newton_step` needs.
    """
    for i in range(weights.size):
        p, q, z = state[0, i], state[1, i], state[2, i]
        inverse_a, inverse_b, inverse_t = 1 / state[3, i], 1 / state[4, i], 1 / state[5, i]
        new_p = (target - step[0, i] * step[3, i]) * inverse_a
        new_q = (target - step[1, i] * step[4, i]) * inverse_b
        new_z = (target - step[2, i] * step[5, i]) * inverse_t
        ratio_p, ratio_q, ratio_z = p * inverse_a, q * inverse_b, z * inverse_t
        inverse_sum = 1 / (ratio_p + ratio_q + ratio_z)
        t_step = (new_p + new_q + new_z - (p + q + z)) * inverse_sum
        out[0, i] = weights[i] * (new_p - new_q - (ratio_p - ratio_q) * t_step)
        out[1, i] = (
            weights[i] * (4 * ratio_p * ratio_q + ratio_z * (ratio_p + ratio_q)) * inverse_sum
        )
        out[2, i], out[3, i] = new_p - p - ratio_p * t_step, new_q - q - ratio_q * t_step
        out[4, i], out[5, i] = t_step, (ratio_p - ratio_q) * inverse_sum
        out[6, i], out[7, i] = (
            ratio_p * (2 * ratio_q + ratio_z) * inverse_sum,
            ratio_q * (2 * ratio_p + ratio_z) * inverse_sum,
        )


@kernel
def complete_newton_step(
    state: FloatArray, model: FloatArray, change: FloatArray, weights: FloatArray, step: FloatArray
) -> tuple[float, float, float, float]:
    """Fill `step` for a `change` of the errors, using the `model` from `linearize_barrier`.

    Returns the largest step length that keeps `state` positive, and the coefficients of the
    weighted sum of the products as a quadratic in the step length.
    """
    max_decrease, constant, linear, quadratic = 1e-300, 0.0, 0.0, 0.0
    for i in range(weights.size):
        dp, dq = model[2, i] + model[6, i] * change[i], model[3, i] - model[7, i] * change[i]
        dt = model[4, i] + model[5, i] * change[i]
        step[0, i], step[1, i], step[2, i] = dp, dq, -dp - dq
        step[3, i], step[4, i], step[5, i] = dt - change[i], dt + change[i], dt
        product = linear_term = quadratic_term = 0.0
        for k in range(3):
            u, du, s, ds = state[k, i], step[k, i], state[k + 3, i], step[k + 3, i]
            if -du > max_decrease * u or -ds > max_decrease * s:
                max_decrease = max(-du / u, -ds / s)
            product, linear_term, quadratic_term = (
                product + u * s,
                linear_term + (u * ds + s * du),
                quadratic_term + du * ds,
            )
        constant += weights[i] * product
        linear += weights[i] * linear_term
        quadratic += weights[i] * quadratic_term
    return 1 / max_decrease, constant, linear, quadratic
