"""The loss and gradient of a linear model on a C-contiguous matrix that fits the cache.

A vector load may run past the end of a row into the next one. Those lanes meet zero coefficients,
or are added to padding. The last rows are copied, so that no load runs past the end of X.
"""

import numpy as np

from ..aliases import FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import L1_BYTES, LINE_BYTES, VECTOR_BYTES
from ..lifetime import keep_alive
from ..packing import align_pointer, load_transposed, round_up
from ..parallel import Schedule, make_parallel_sum
from ..vector import (
    broadcast_scalar,
    cast_to_pointer,
    get_address,
    get_item_size,
    get_lane_count,
    load,
    load_as,
    load_first,
    multiply_add,
    offset_pointer,
    prefetch,
    select_if_less,
    store,
    sum_lanes,
)
from .gradients import compute_loss_and_derivative

MAX_COLUMNS = 1024  # with more, a group of rows leaves the fast caches between its two reads
_LANES = VECTOR_BYTES // 8
_GROUP_ROWS = 2 * _LANES
_MAX_BLOCK_ROWS = 128
_MAX_TRANSPOSED_COLUMNS = 12  # shorter rows are faster to vectorize across rows
_LANE_INDICES = np.arange(8.0)


@inline_helper
def _predict_transposed(
    block: Pointer, row_count: int, column_count: int, coef: Pointer, out: Pointer
) -> None:
    row_stride = get_item_size(block) * column_count
    for i in range(0, row_count, _GROUP_ROWS):
        upper = offset_pointer(block, i * column_count)
        lower = offset_pointer(upper, _LANES * column_count)
        a = b = c = d = broadcast_scalar(0, out)
        j = 0
        while j < column_count:
            p, q = load_transposed(offset_pointer(upper, j), row_stride, out)
            r, s = load_transposed(offset_pointer(lower, j), row_stride, out)
            a, b = multiply_add(p, coef[j], a), multiply_add(q, coef[j + 1], b)
            c, d = multiply_add(r, coef[j], c), multiply_add(s, coef[j + 1], d)
            j += 2
        store(out, i, a + b)
        store(out, i + _LANES, c + d)


@inline_helper
def _predict_by_row(
    block: Pointer, row_count: int, column_count: int, coef: Pointer, out: Pointer
) -> None:
    for i in range(0, row_count, 4):
        rows = offset_pointer(block, i * column_count)
        a = b = c = d = broadcast_scalar(0, out)
        for j in range(0, column_count, _LANES):
            factors = load(coef, j)
            a = multiply_add(load_as(rows, j, out), factors, a)
            b = multiply_add(load_as(rows, column_count + j, out), factors, b)
            c = multiply_add(load_as(rows, 2 * column_count + j, out), factors, c)
            d = multiply_add(load_as(rows, 3 * column_count + j, out), factors, d)
        out[i], out[i + 1] = sum_lanes(a), sum_lanes(b)
        out[i + 2], out[i + 3] = sum_lanes(c), sum_lanes(d)


@inline_helper
def _add_scaled_pair(row: Pointer, factor: float, a: Vector, b: Vector) -> tuple[Vector, Vector]:
    low, high = load_as(row, 0, _LANE_INDICES), load_as(row, _LANES, _LANE_INDICES)
    return multiply_add(low, factor, a), multiply_add(high, factor, b)


@inline_helper
def _add_scaled_rows(
    block: Pointer, row_count: int, column_count: int, factors: Pointer, out: Pointer
) -> None:
    """Add ``factors @ block`` to `out`, and prefetch the next block meanwhile."""
    next_block, j = get_address(offset_pointer(block, row_count * column_count)), 0
    step_bytes = 8 * _LANES * get_item_size(block)
    while j + _LANES < column_count:
        a = b = c = d = e = f = g = h = broadcast_scalar(0, out)
        for i in range(0, row_count, 4):
            for line in range(step_bytes // LINE_BYTES):
                prefetch(next_block + line * LINE_BYTES)
            next_block += step_bytes
            row = offset_pointer(block, i * column_count + j)
            a, b = _add_scaled_pair(row, factors[i], a, b)
            c, d = _add_scaled_pair(offset_pointer(row, column_count), factors[i + 1], c, d)
            e, f = _add_scaled_pair(offset_pointer(row, 2 * column_count), factors[i + 2], e, f)
            g, h = _add_scaled_pair(offset_pointer(row, 3 * column_count), factors[i + 3], g, h)
        store(out, j, load(out, j) + ((a + c) + (e + g)))
        store(out, j + _LANES, load(out, j + _LANES) + ((b + d) + (f + h)))
        j += 2 * _LANES
    if j < column_count:
        a = b = c = d = broadcast_scalar(0, out)
        for i in range(0, row_count, 4):
            row = offset_pointer(block, i * column_count + j)
            a = multiply_add(load_as(row, 0, out), factors[i], a)
            b = multiply_add(load_as(row, column_count, out), factors[i + 1], b)
            c = multiply_add(load_as(row, 2 * column_count, out), factors[i + 2], c)
            d = multiply_add(load_as(row, 3 * column_count, out), factors[i + 3], d)
        store(out, j, load(out, j) + ((a + b) + (c + d)))


@inline_helper
def _sum_gradient(
    start: int,
    stop: int,
    out: FloatArray,
    X: FloatArray,
    y: FloatArray,
    coef: FloatArray,
    intercept: float,
    loss: int,
    epsilon: float,
) -> None:
    column_count = X.shape[1]
    stride, tail_size = round_up(column_count, _LANES), _GROUP_ROWS * column_count + _LANES
    workspace = np.empty(2 * stride + _MAX_BLOCK_ROWS + tail_size + 8)
    padded_coef = align_pointer(workspace)
    gradient, values = offset_pointer(padded_coef, stride), offset_pointer(padded_coef, 2 * stride)
    tail = cast_to_pointer(get_address(offset_pointer(values, _MAX_BLOCK_ROWS)), X)
    gradient_sum = loss_sum = zero = broadcast_scalar(0, out)
    for j in range(0, stride, _LANES):
        store(padded_coef, j, load_first(coef, j, column_count - j))
        store(gradient, j, zero)
    group_count = max(L1_BYTES // (2 * get_item_size(X) * column_count * _GROUP_ROWS), 1)
    block_row_count = min(group_count * _GROUP_ROWS, _MAX_BLOCK_ROWS)
    direct_stop = min(stop, (X.size - _LANES) // column_count)
    row = start
    while row < stop:
        block = offset_pointer(X, row * column_count)
        row_count = min(block_row_count, (direct_stop - row) // _GROUP_ROWS * _GROUP_ROWS)
        if row_count <= 0:
            row_count = min(_GROUP_ROWS, stop - row)
            for j in range(0, tail_size, get_lane_count(X)):
                store(tail, j, load_first(block, j, max(row_count * column_count - j, 0)))
            block = tail
        padded_row_count = round_up(row_count, _GROUP_ROWS)
        if column_count <= _MAX_TRANSPOSED_COLUMNS:
            _predict_transposed(block, padded_row_count, column_count, padded_coef, values)
        else:
            _predict_by_row(block, padded_row_count, column_count, padded_coef, values)
        for i in range(0, padded_row_count, _LANES):
            errors = load(values, i) + intercept
            if i + _LANES <= row_count:
                errors -= load_as(y, row + i, out)
            else:  # a zero error has a zero loss and derivative
                for k in range(i, row_count):
                    values[k] = y[row + k]
                errors -= load(values, i)
                errors = select_if_less(load(_LANE_INDICES, 0), row_count - i, errors, 0)
            value, derivative = compute_loss_and_derivative(loss, epsilon, errors)
            store(values, i, derivative)
            gradient_sum, loss_sum = gradient_sum + derivative, loss_sum + value
        _add_scaled_rows(block, padded_row_count, column_count, values, gradient)
        row += row_count
    for j in range(column_count):
        out[j] = gradient[j]
    out[column_count], out[column_count + 1] = sum_lanes(gradient_sum), sum_lanes(loss_sum)
    keep_alive(workspace)


_sum_gradient_in_parallel = make_parallel_sum(_sum_gradient)


@kernel
def compute_contiguous_gradient(
    schedule: Schedule,
    X: FloatArray,
    y: FloatArray,
    coef: FloatArray,
    intercept: float,
    loss: int,
    epsilon: float,
    out: FloatArray,
) -> None:
    """Set `out` as `gradients.add_gradient` does."""
    _sum_gradient_in_parallel(schedule, 0, len(X), out, (X, y, coef, intercept, loss, epsilon))
