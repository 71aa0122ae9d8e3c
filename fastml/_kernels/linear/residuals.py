"""Residuals of a linear model and their sums in double-double, for iterative refinement.

A double-double is a pair (high, low) whose exact sum carries about 32 digits.
"""

from ..aliases import DoubleDouble, FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..vector import (
    broadcast_scalar,
    fused_multiply_add,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    store,
)

PADDING_COLUMNS = 5
_BIAS_FACTOR = 3.0


@inline_helper
def add_compensated(high: Vector, low: Vector, value: Vector) -> DoubleDouble:
    """Add `value` to a double-double. The rounding error (Knuth's two-sum) is added to `low`."""
    result = high + value
    added = result - high
    return result, low + ((high - (result - added)) + (value - added))


@inline_helper
def add_product(high: Vector, low: Vector, a: Vector, b: Vector) -> DoubleDouble:
    product = a * b
    return add_compensated(high, low + fused_multiply_add(a, b, -product), product)


@inline_helper
def _add_biased(high: Vector, low: Vector, a: Vector, b: Vector) -> DoubleDouble:
    """Compute `add_product` in 4 operations, for a `high` that is initialized with a *bias*.

    The bias is `_BIAS_FACTOR` times the sum of the terms' magnitudes, so each change of `high` is
    exact.
    """
    result = fused_multiply_add(a, b, high)
    return result, low + fused_multiply_add(a, b, high - result)


@inline_helper
def add_dot(
    column: Pointer, high: Pointer, low: Pointer, padded_row_count: int, sums: Pointer
) -> None:
    """Add ``column * (high + low)`` to the double-double vector at `sums`, lane by lane."""
    lane_count = get_lane_count(column)
    bias = bias_2 = sum_low = sum_low_2 = broadcast_scalar(0, column)
    for i in range(0, padded_row_count, 2 * lane_count):
        u, v = load(column, i), load(column, i + lane_count)
        bias += abs(u * load(high, i))
        bias_2 += abs(v * load(high, i + lane_count))
        sum_low = multiply_add(u, load(low, i), sum_low)
        sum_low_2 = multiply_add(v, load(low, i + lane_count), sum_low_2)
    sum_high = sum_high_2 = bias = (bias + bias_2) * _BIAS_FACTOR
    for i in range(0, padded_row_count, 2 * lane_count):
        sum_high, sum_low = _add_biased(sum_high, sum_low, load(column, i), load(high, i))
        sum_high_2, sum_low_2 = _add_biased(
            sum_high_2, sum_low_2, load(column, i + lane_count), load(high, i + lane_count)
        )
    sum_low += sum_low_2 + load(sums, lane_count)
    sum_high, sum_low = add_compensated(
        load(sums, 0), sum_low, (sum_high - bias) + (sum_high_2 - bias)
    )
    # Renormalize, so that `sum_low` stays small over many blocks.
    sum_high, sum_low = add_compensated(sum_high, broadcast_scalar(0, column), sum_low)
    store(sums, 0, sum_high)
    store(sums, lane_count, sum_low)


@inline_helper
def predict_compensated(
    panel: Pointer, stride: int, coef: Pointer, column_count: int
) -> tuple[DoubleDouble, DoubleDouble]:
    """Return ``panel @ coef`` for 2 vectors of rows, as a double-double for each."""
    lane_count = get_lane_count(panel)
    bias = bias_2 = sum_low = sum_low_2 = broadcast_scalar(0, panel)
    for j in range(column_count):
        bias += abs(load(panel, j * stride) * coef[j])
        bias_2 += abs(load(panel, j * stride + lane_count) * coef[j])
    sum_high, sum_high_2 = bias, bias_2 = bias * _BIAS_FACTOR, bias_2 * _BIAS_FACTOR
    for j in range(column_count):
        sum_high, sum_low = _add_biased(sum_high, sum_low, load(panel, j * stride), coef[j])
        sum_high_2, sum_low_2 = _add_biased(
            sum_high_2, sum_low_2, load(panel, j * stride + lane_count), coef[j]
        )
    return (sum_high - bias, sum_low), (sum_high_2 - bias_2, sum_low_2)


@inline_helper
def compute_intercept(
    origin: Pointer, coef: FloatArray, prediction_at_origin: Pointer, t: int
) -> DoubleDouble:
    """Return ``origin_y + prediction_at_origin - origin_x @ coef`` for target `t`."""
    column_count, zero = coef.shape[1], broadcast_scalar(0, coef)
    sum_high, sum_low = add_compensated(
        zero + origin[column_count + t], zero, zero + prediction_at_origin[t]
    )
    for j in range(column_count):
        sum_high, sum_low = add_product(sum_high, sum_low, zero - origin[j], coef[t, j])
    return sum_high, sum_low


@inline_helper
def store_residuals(
    predicted: tuple[DoubleDouble, DoubleDouble],
    intercept: DoubleDouble,
    target: Pointer,
    weights: Pointer,
    stride: int,
    first: int,
) -> None:
    """Store r, and the high and low part of w r, in the columns 2, 3 and 4 after `weights`."""
    zero = broadcast_scalar(0, weights)
    for k in range(2):
        i = first + k * get_lane_count(weights)
        high, low = add_compensated(intercept[0], intercept[1] + predicted[k][1], -load(target, i))
        high, low = add_compensated(high, low, predicted[k][0])
        high, low = add_compensated(-high, zero, -low)
        weight = load(weights, i)
        weighted = weight * high
        store(weights, 2 * stride + i, high)
        store(weights, 3 * stride + i, weighted)
        store(weights, 4 * stride + i, fused_multiply_add(weight, high, -weighted) + weight * low)


@kernel
def merge_sums(sums: FloatArray, other_sums: FloatArray) -> FloatArray:
    """Add the double-double vectors `other_sums` to `sums`, and return `sums`."""
    lane_count = get_lane_count(sums)
    for i in range(0, sums.size, 2 * lane_count):
        sum_high, sum_low = add_compensated(
            load(sums, i),
            load(sums, i + lane_count) + load(other_sums, i + lane_count),
            load(other_sums, i),
        )
        store(sums, i, sum_high)
        store(sums, i + lane_count, sum_low)
    return sums


@kernel
def round_sums(sums: FloatArray, origin: FloatArray, out: FloatArray) -> None:
    """Shift the feature sums to `origin`, sum the lanes and round. Overwrites `sums`."""
    target_count, sum_count, _, lane_count = sums.shape
    for t in range(target_count):
        plain_sum = offset_pointer(sums, (t * sum_count + sum_count - 2) * 2 * lane_count)
        for j in range(sum_count):
            cell = offset_pointer(sums, (t * sum_count + j) * 2 * lane_count)
            if j < sum_count - 2:
                low_term = load(cell, lane_count) - origin[j] * load(plain_sum, lane_count)
                sum_high, sum_low = add_product(
                    load(cell, 0), low_term, load(plain_sum, 0), -origin[j]
                )
                store(cell, 0, sum_high)
                store(cell, lane_count, sum_low)
            high = low = 0.0
            for lane in range(lane_count):
                high, low = add_compensated(high, low + cell[lane_count + lane], cell[lane])
            out[j, t] = high + low
