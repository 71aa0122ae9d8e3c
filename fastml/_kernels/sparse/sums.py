"""Sums over sparse rows: of products, of columns, of residuals and of gradients."""

import numpy as np

from ..aliases import CSRArrays, FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..linear.residuals import add_compensated, add_product, compute_intercept
from ..optimize.gradients import compute_loss_and_derivative
from ..vector import broadcast_scalar, get_lane_count, load, offset_pointer, store, sum_lanes
from .entries import compute_row_dot, get_entry_pointers

DEVIATIONS, SQUARES, STORED_WEIGHT = range(3)  # the sums of a column
_MIN_FLUSH_PERIOD = 256


@inline_helper
def get_triangle_offset(row: int) -> int:
    """Return the index at which `row` starts in a packed lower triangle."""
    return row * (row + 1) >> 1


@inline_helper
def _add_compensated(high: Pointer, low: Pointer, index: int, value: float, exact: bool) -> None:
    if exact:
        high[index] += value
    else:
        high[index], low[index] = add_compensated(high[index], low[index], value)


@kernel
def add_products(
    entries: CSRArrays,
    dense_columns: FloatArray,
    weights: FloatArray,
    codes: IntArray,
    column_count: int,
    exact: bool,
    sums: FloatArray,
    compensation: FloatArray,
) -> None:
    """Add the products of canonical rows to `sums`, a packed row-major lower triangle.

    A row consists of `column_count` sparse columns, `dense_columns`, and a class indicator.
    `compensation` accumulates the rounding errors. If `exact`, sparse products sum without error,
    so `compensation` covers only the other columns and periodically absorbs their sums.
    """
    (indptr, columns, values), dense_count = get_entry_pointers(entries), dense_columns.shape[1]
    high, low, tail = (
        offset_pointer(sums, 0),
        offset_pointer(compensation, 0),
        offset_pointer(sums, sums.size - compensation.size),
    )
    period = max(_MIN_FLUSH_PERIOD, compensation.size // 8)
    for block_start in range(0, len(dense_columns), period):
        for i in range(block_start, min(block_start + period, len(dense_columns))):
            first, last, weight = indptr[i], indptr[i + 1], weights[i] if weights.size else 1.0
            for p in range(first, last):
                row_offset, value = get_triangle_offset(np.int64(columns[p])), weight * values[p]
                for q in range(first, p + 1):
                    _add_compensated(high, low, row_offset + columns[q], value * values[q], exact)
            dense, code = (
                offset_pointer(dense_columns, i * dense_count),
                codes[i] if codes.size else 0,
            )
            for a in range(dense_count + 1):
                dense_value, j = (
                    (dense[a], column_count + a)
                    if a < dense_count
                    else (1.0, column_count + a + code)
                )
                row_offset, value = get_triangle_offset(j), weight * dense_value
                for q in range(first, last):
                    _add_compensated(high, low, row_offset + columns[q], value * values[q], exact)
                for b in range(a):
                    _add_compensated(
                        high, low, row_offset + column_count + b, value * dense[b], exact
                    )
                _add_compensated(high, low, row_offset + j, value * dense_value, exact)
        for cell in range(compensation.size if exact else 0):
            low[cell], tail[cell] = low[cell] + tail[cell], 0.0


@kernel
def unpack_products(sums: FloatArray, factor: FloatArray, out: FloatArray) -> None:
    """Write the leading columns of the triangle `sums`, minus ``factor @ factor.T``, to `out`."""
    # So that both triangles fill whole cache lines.
    for first in range(0, len(out), 8):
        for j in range(min(first + 8, len(out))):
            for i in range(max(first, j), min(first + 8, len(out))):
                value = sums[get_triangle_offset(i) + j]
                for k in range(factor.shape[1]):
                    value -= factor[i, k] * factor[j, k]
                out[i, j] = out[j, i] = value


@kernel
def add_column_sums(
    entries: CSRArrays, weights: FloatArray, codes: IntArray, origins: FloatArray, sums: FloatArray
) -> FloatArray:
    """Sum ``w * (x - origin)`` and ``w * (x - origin)**2`` by class; return the class weights.

    Implicit zeros are included. `entries` has no duplicates, `weights` may be negative, and `sums`
    starts as zeros of shape (classes, columns, 3).
    """
    (indptr, columns, values), (class_count, column_count) = (
        get_entry_pointers(entries),
        origins.shape,
    )
    totals = np.zeros(class_count)
    for i in range(entries[0].size - 1):
        code, weight = codes[i] if codes.size else 0, weights[i] if weights.size else 1.0
        origin, table = (
            offset_pointer(origins, code * column_count),
            offset_pointer(sums, 3 * code * column_count),
        )
        totals[code] += weight
        for p in range(indptr[i], indptr[i + 1]):
            difference, cell = values[p] - origin[columns[p]], offset_pointer(table, 3 * columns[p])
            cell[DEVIATIONS] += weight * difference
            cell[SQUARES] += weight * difference * difference
            cell[STORED_WEIGHT] += weight
    for k in range(class_count):
        for j in range(column_count):
            # Both weights were added in one order, so a full column leaves exactly 0.
            zero_deviation = (totals[k] - sums[k, j, STORED_WEIGHT]) * origins[k, j]
            sums[k, j, DEVIATIONS] -= zero_deviation
            sums[k, j, SQUARES] += zero_deviation * origins[k, j]
    return totals


@inline_helper
def _add_term(cell: Pointer, value: Vector, high: Vector, low: Vector) -> None:
    lane_count = get_lane_count(cell)
    high_part, low_part = add_product(
        load(cell, 0), load(cell, lane_count) + value * low, value, high
    )
    store(cell, 0, high_part)
    store(cell, lane_count, low_part)


@kernel
def add_residual_sums(
    entries: CSRArrays,
    dense_columns: FloatArray,
    weights: FloatArray,
    origin: FloatArray,
    coef: FloatArray,
    prediction_at_origin: FloatArray,
    sums: FloatArray,
) -> None:
    """Compute `levels.add_residual_sums`. Each lane receives an equal fraction of a row."""
    (indptr, columns, values), (target_count, column_count) = (
        get_entry_pointers(entries),
        coef.shape,
    )
    zero, lane_count = broadcast_scalar(0, sums), get_lane_count(sums)
    for t in range(target_count):
        base, base_error = compute_intercept(origin, coef, prediction_at_origin, t)
        coef_pointer, target_sums = (
            offset_pointer(coef, t * column_count),
            offset_pointer(sums, t * (column_count + 2) * 2 * lane_count),
        )
        for i in range(len(dense_columns)):
            high_part, low_part = add_compensated(base, base_error, zero - dense_columns[i, t])
            for p in range(indptr[i], indptr[i + 1]):
                high_part, error = add_product(
                    high_part, zero, zero + values[p], coef_pointer[columns[p]]
                )
                low_part += error
            high_part, low_part = add_compensated(-high_part, zero, -low_part)
            weight = (weights[i] if weights.size else 1.0) / lane_count
            high, low = add_product(zero, low_part * weight, high_part, weight)
            for p in range(indptr[i], indptr[i + 1]):
                _add_term(
                    offset_pointer(target_sums, columns[p] * 2 * lane_count),
                    zero + values[p],
                    high,
                    low,
                )
            _add_term(
                offset_pointer(target_sums, column_count * 2 * lane_count), zero + 1.0, high, low
            )
            _add_term(
                offset_pointer(target_sums, (column_count + 1) * 2 * lane_count),
                high_part,
                high,
                low,
            )


@kernel
def add_gradient(
    entries: CSRArrays,
    y: FloatArray,
    weights: FloatArray,
    coef: FloatArray,
    prediction_at_origin: float,
    loss: int,
    epsilon: float,
    out: FloatArray,
) -> None:
    """Set `out` to the coefficient gradient, the intercept gradient and the loss."""
    (indptr, columns, values), gradient = get_entry_pointers(entries), offset_pointer(out, 0)
    gradient_sum = loss_sum = broadcast_scalar(0, out)
    lane_count = get_lane_count(out)
    errors, row_weights = np.zeros(lane_count), np.zeros(lane_count)
    out[:] = 0
    for first in range(0, y.size, lane_count):
        row_count = min(lane_count, y.size - first)
        for k in range(lane_count):
            i = first + min(k, row_count - 1)
            prediction = compute_row_dot(
                columns, values, indptr[i], indptr[i + 1], offset_pointer(coef, 0), 1
            )
            errors[k] = prediction + prediction_at_origin - y[i]
            row_weights[k] = (weights[i] if weights.size else 1.0) * (k < row_count)
        value, derivative = compute_loss_and_derivative(loss, epsilon, load(errors, 0))
        gradient_sum += derivative * load(row_weights, 0)
        loss_sum += value * load(row_weights, 0)
        store(errors, 0, derivative * load(row_weights, 0))
        for k in range(row_count):
            row_gradient = errors[k]
            for p in range(indptr[first + k], indptr[first + k + 1]):
                gradient[columns[p]] += row_gradient * values[p]
    out[-2] += sum_lanes(gradient_sum)
    out[-1] += sum_lanes(loss_sum)


@kernel
def add_squared_error_gradient(
    entries: CSRArrays,
    y: FloatArray,
    weights: FloatArray,
    coef: FloatArray,
    prediction_at_origin: float,
    out: FloatArray,
) -> None:
    """Compute `add_gradient` for the squared loss, without batching rows into vectors."""
    (indptr, columns, values), gradient, coef_pointer = (
        get_entry_pointers(entries),
        offset_pointer(out, 0),
        offset_pointer(coef, 0),
    )
    gradient_sum = loss_sum = 0.0
    out[:] = 0
    for i in range(y.size):
        first, last = indptr[i], indptr[i + 1]
        error = (
            compute_row_dot(columns, values, first, last, coef_pointer, 1)
            + prediction_at_origin
            - y[i]
        )
        row_gradient = 2 * error * (weights[i] if weights.size else 1.0)
        gradient_sum, loss_sum = gradient_sum + row_gradient, loss_sum + row_gradient * error
        for p in range(first + 1, last, 2):
            gradient[columns[p - 1]] += row_gradient * values[p - 1]
            gradient[columns[p]] += row_gradient * values[p]
        if (last - first) & 1:
            gradient[columns[last - 1]] += row_gradient * values[last - 1]
    out[-2], out[-1] = gradient_sum, loss_sum / 2
