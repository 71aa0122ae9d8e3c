"""Steps of a least-squares solve whose many NumPy calls would dominate a small fit."""

import numpy as np

from ..aliases import FloatArray
from ..compile import kernel
from ..vector import get_lane_count, sum_lanes
from .residuals import compute_intercept

ORIGIN, OFFSET, PENALTY, NORM = range(4)  # the rows of `features`
# The rows of `targets`. The first two are constant.
Y_ORIGIN, Y_SQUARES, CENTERED_INTERCEPT, INTERCEPT, RSS, PREVIOUS_DECREASE = range(6)


@kernel
def scale_gram(gram: FloatArray, norms: FloatArray) -> None:
    """Divide the rows and columns of `gram` by `norms`, and set its diagonal to 1."""
    reciprocals = np.empty(len(norms))
    for j in range(len(norms)):
        reciprocals[j] = 1 / norms[j]
    for i in range(len(norms)):
        row, factor = gram[i], reciprocals[i]
        for j in range(len(row)):
            row[j] = row[j] * reciprocals[j] * factor
        row[i] = 1.0


@kernel
def apply_step(
    features: FloatArray,
    targets: FloatArray,
    coef: FloatArray,
    scaled_step: FloatArray,
    sums: FloatArray,
    weight: float,
    limits: tuple[float, float, float, float],
    is_first: bool,
) -> bool:
    """Add a step to the (t, d) `coef` and update `targets`. Return True if it was the last one.

    Parameters
    ----------
    features : (4, d) array
        The norm is zero for a column that is left out.
    scaled_step : (t, k) array
        The step in the k other coefficients, times their norms.
    sums : (3, t) array
        The objective's decrease by the step; before it, the sum of residuals (zero without an
        intercept) and of their squares.
    limits : tuple
        The relative error that is accepted; that of the products; that of the first step; and the
        error that a later step leaves, over the square root of its decrease.
    """
    tolerance, precision, first_error, step_error = limits
    column_count, is_accurate = coef.shape[1], True
    origins, mean_squares = np.empty(column_count + len(coef)), 0.0
    for j in range(column_count):
        origins[j] = features[ORIGIN, j]
        if features[NORM, j]:
            mean_squares += (origins[j] / features[NORM, j]) ** 2
    for t in range(len(coef)):
        origins[column_count + t] = targets[Y_ORIGIN, t]
        decrease, residual_sum, rss = sums[0, t], sums[1, t], sums[2, t]
        # Adding the last step to coef rounds most of it away, but a cancelling intercept needs it.
        high, low = compute_intercept(origins, coef, targets[CENTERED_INTERCEPT], t)
        intercept = sum_lanes(high + low) / get_lane_count(coef)
        offset_product = origin_product = penalty_change = 0.0
        norm2, k = targets[Y_SQUARES, t], 0
        for j in range(column_count):
            if features[NORM, j]:
                step, root_penalty = (
                    scaled_step[t, k] / features[NORM, j],
                    np.sqrt(features[PENALTY, j]),
                )
                offset_product += features[OFFSET, j] * step
                origin_product += origins[j] * step
                if root_penalty:
                    penalty_change += root_penalty * (2 * coef[t, j] + step) * (root_penalty * step)
                coef[t, j] += step
                norm2 += (coef[t, j] * features[NORM, j]) ** 2
                k += 1
        intercept_step = residual_sum / weight - offset_product
        targets[CENTERED_INTERCEPT, t] += intercept_step
        targets[INTERCEPT, t] = intercept = intercept + (intercept_step - origin_product)
        rss = rss - residual_sum * (residual_sum / weight) - decrease - penalty_change
        targets[RSS, t] = 0.0 if rss < 0 else rss

        # Errors are relative to the norm of the scaled coefficients, or to less if means beyond a
        # standard deviation amplify them into a small intercept.
        scale = norm = np.sqrt(norm2)
        if mean_squares * weight > k:
            scale = min(norm, (abs(intercept) + norm * np.sqrt(k / weight)) / np.sqrt(mean_squares))
        if is_first:  # the RSS is a difference of two sums, which cancel on a near-perfect fit
            is_accurate &= precision * norm2 <= min(1e3 * tolerance, 1e-4) * rss
            is_accurate &= first_error * norm <= tolerance * scale
            targets[PREVIOUS_DECREASE, t] = np.inf
        else:  # a decrease that no longer halves has reached the rounding error of coef
            is_done = step_error * np.sqrt(decrease) <= tolerance * scale
            is_done |= decrease >= 0.5 * targets[PREVIOUS_DECREASE, t]
            targets[PREVIOUS_DECREASE, t] = 0.0 if is_done else decrease
            is_accurate &= is_done
    return is_accurate
