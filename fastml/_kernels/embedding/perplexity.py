"""Gaussian weights on each point's neighbors, at the bandwidth that gives a target perplexity."""

import math

from ..aliases import FloatArray
from ..compile import kernel
from ..elementary import exp
from ..vector import broadcast_scalar, get_lane_count, load, multiply_add, store, sum_lanes

_MAX_SCALED_SQUARE = 1e100  # has zero weight at every bandwidth searched
_MIN_WEIGHT = 1e-20  # smaller weights would make subnormal float32 products, which are slow


@kernel
def calibrate_bandwidths(
    distances: FloatArray,
    perplexity: float,
    scaled_squares: FloatArray,
    weights: FloatArray,
    out: FloatArray,
) -> None:
    """Set each row of `out` to weights that sum to 1, from ascending `distances`.

    Trailing distances may be infinite. `scaled_squares` and `weights` are buffers for one row,
    padded to full vectors. If ties or too few neighbors make `perplexity` unattainable, the closest
    attainable value is used.
    """
    k, target_entropy = distances.shape[1], math.log(perplexity)
    for j in range(k, len(scaled_squares)):
        scaled_squares[j] = _MAX_SCALED_SQUARE
    for i in range(len(distances)):
        # Shift by the nearest distance and divide by a typical one, for scale invariance.
        nearest, reference = distances[i, 0], 0.0
        for j in range(min(math.ceil(perplexity), k) - 1, k):
            if nearest < distances[i, j] < math.inf:
                reference = distances[i, j]
                break
        reference = reference or 2 * nearest or 1.0
        inverse_sum, inverse_difference = 1 / (reference + nearest), 1 / (reference - nearest)
        for j in range(k):
            scaled_square = (
                (distances[i, j] - nearest)
                * inverse_difference
                * ((distances[i, j] + nearest) * inverse_sum)
            )
            scaled_squares[j] = min(scaled_square, _MAX_SCALED_SQUARE)
        low, log_precision, high, weight_sum = -100.0, 1.0, 100.0, 1.0
        # Newton's method on the logarithm of the precision, within a bracket.
        for _ in range(100):
            weight_sums = first_moments = second_moments = broadcast_scalar(0, scaled_squares)
            precision = math.exp(log_precision)
            for j in range(0, len(scaled_squares), get_lane_count(scaled_squares)):
                x = load(scaled_squares, j) * precision
                weight = exp(-x)
                store(weights, j, weight)
                weight_sums, first_moments = (
                    weight_sums + weight,
                    multiply_add(weight, x, first_moments),
                )
                second_moments = multiply_add(weight * x, x, second_moments)
            weight_sum = sum_lanes(weight_sums)
            mean = sum_lanes(first_moments) / weight_sum
            entropy_error = math.log(weight_sum) + mean - target_entropy
            low, high = (log_precision, high) if entropy_error > 0 else (low, log_precision)
            if abs(entropy_error) < 1e-7 or high - low < 1e-7:
                break
            log_precision += min(
                max(
                    entropy_error / max(sum_lanes(second_moments) / weight_sum - mean**2, 1e-300),
                    -4,
                ),
                4,
            )
            if not low < log_precision < high:
                log_precision = (low + high) / 2
        for j in range(k):
            out[i, j] = weights[j] / weight_sum if weights[j] > _MIN_WEIGHT else 0
