"""Single passes over the outputs of a model, for its finite-difference Jacobian."""

import math

from ..aliases import FloatArray
from ..compile import kernel
from ..vector import broadcast_scalar, get_lane_count, load, multiply_add, store, sum_lanes


@kernel
def copy_with_norms(values: FloatArray, out: FloatArray) -> tuple[float, float]:
    """Copy `values` to `out`, and return the norms of `values` and ``values - values.mean()``."""
    row_count, lane_count, origin = len(values), get_lane_count(out), values[0]
    vector_stop = row_count - row_count % lane_count
    sums = shifted_squares = squares = broadcast_scalar(0, out)
    for i in range(0, vector_stop, lane_count):
        vector = load(values, i)
        store(out, i, vector)
        shifted = vector - origin  # so that a large mean does not cancel
        sums += shifted
        shifted_squares = multiply_add(shifted, shifted, shifted_squares)
        squares = multiply_add(vector, vector, squares)
    total, shifted_total = sum_lanes(sums), sum_lanes(shifted_squares)
    sum_of_squares = sum_lanes(squares)
    for i in range(vector_stop, row_count):
        out[i] = value = values[i]
        total += value - origin
        shifted_total += (value - origin) * (value - origin)
        sum_of_squares += value * value
    centered_squares = shifted_total - total * (total / row_count)
    if not 0 <= centered_squares <= sum_of_squares:  # rounding, or the shifted sums overflowed
        centered_squares = 0.0 if centered_squares < 0 else sum_of_squares
    return math.sqrt(sum_of_squares), math.sqrt(centered_squares)


@kernel
def store_difference_quotient(
    high: FloatArray, low: FloatArray, step: float, out: FloatArray
) -> float:
    """Set `out`, which may be `high`, to ``(high - low) / step``, and return its norm."""
    row_count, lane_count = len(out), get_lane_count(out)
    vector_stop, squares = row_count - row_count % lane_count, broadcast_scalar(0, out)
    for i in range(0, vector_stop, lane_count):
        quotients = (load(high, i) - load(low, i)) / step
        store(out, i, quotients)
        squares = multiply_add(quotients, quotients, squares)
    sum_of_squares = sum_lanes(squares)
    for i in range(vector_stop, row_count):
        out[i] = quotient = (high[i] - low[i]) / step
        sum_of_squares += quotient * quotient
    return math.sqrt(sum_of_squares)
