"""Sums over unweighted rows whose entries are all 1, such as one-hot data. Values are not read."""

import numpy as np

from ..aliases import CSRArrays, FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..linear.residuals import add_compensated, compute_intercept
from ..vector import get_lane_count, offset_pointer, store
from .entries import get_entry_pointers
from .sums import get_triangle_offset

_MIN_FLUSH_PERIOD = 256
_BLOCK_ROW_COUNT = 8192 + 16  # not a power of two, which would cause cache set conflicts


def allocate_workspace(column_count: int, max_row_entries: int) -> np.ndarray:
    """Allocate a transposed block of column indices, followed by a triangle of counts."""
    return np.zeros(
        (max_row_entries + 1) * _BLOCK_ROW_COUNT + (column_count + 1) * (column_count + 2) // 2,
        np.uint32,
    )


@inline_helper
def _count_pairs(
    block_indices: Pointer,
    max_row_entries: int,
    block_row_count: int,
    row_offsets: Pointer,
    counts: Pointer,
) -> None:
    """Count co-occurring columns by pairs of entry positions.

    For one-hot data, each pair of variables then accesses few cache lines.
    """
    for p in range(max_row_entries):
        current = offset_pointer(block_indices, p * _BLOCK_ROW_COUNT)
        for i in range(block_row_count):
            row_offsets[i] = get_triangle_offset(np.int64(current[i]))
        for q in range(0, p - 1, 2):
            first, second = (
                offset_pointer(block_indices, q * _BLOCK_ROW_COUNT),
                offset_pointer(block_indices, (q + 1) * _BLOCK_ROW_COUNT),
            )
            for i in range(block_row_count):
                row, j, k = offset_pointer(counts, row_offsets[i]), first[i], second[i]
                row[j] += 1
                row[k] += 1
        last = offset_pointer(block_indices, (p - 1) * _BLOCK_ROW_COUNT)
        for i in range(block_row_count * (p & 1)):
            counts[row_offsets[i] + last[i]] += 1


@kernel
def count_products(
    entries: CSRArrays,
    dense_columns: FloatArray,
    codes: IntArray,
    column_count: int,
    max_row_entries: int,
    workspace: IntArray,
    sums: FloatArray,
    compensation: FloatArray,
) -> None:
    """Compute `sums.add_products` exactly, into zero-initialized `sums`.

    Rows are padded to `max_row_entries` entries.
    """
    (indptr, columns, _), dense_count, triangle_size = (
        get_entry_pointers(entries),
        dense_columns.shape[1],
        get_triangle_offset(column_count),
    )
    counts, row_offsets = (
        offset_pointer(workspace, (max_row_entries + 1) * _BLOCK_ROW_COUNT),
        offset_pointer(workspace, 0),
    )
    block_indices = offset_pointer(workspace, _BLOCK_ROW_COUNT)
    high, period, class_count = (
        offset_pointer(sums, 0),
        max(_MIN_FLUSH_PERIOD, compensation.size // 8),
        1,
    )
    for block_start in range(0, len(dense_columns), _BLOCK_ROW_COUNT):
        block_row_count = min(_BLOCK_ROW_COUNT, len(dense_columns) - block_start)
        for period_start in range(block_start, block_start + block_row_count, period):
            for i in range(period_start, min(period_start + period, block_start + block_row_count)):
                row, entry_count = offset_pointer(columns, indptr[i]), indptr[i + 1] - indptr[i]
                dense, code = (
                    offset_pointer(dense_columns, i * dense_count),
                    codes[i] if codes.size else 0,
                )
                class_sums = offset_pointer(
                    high, get_triangle_offset(column_count + dense_count + code)
                )
                class_count = max(class_count, code + 1)
                class_sums[column_count + dense_count + code] += 1.0
                for p in range(entry_count):
                    block_indices[p * _BLOCK_ROW_COUNT + i - block_start] = j = row[p]
                    class_sums[j] += 1.0
                for p in range(entry_count, max_row_entries):
                    block_indices[p * _BLOCK_ROW_COUNT + i - block_start] = column_count
                for a in range(dense_count):
                    product_row, value = (
                        offset_pointer(high, get_triangle_offset(column_count + a)),
                        dense[a],
                    )
                    class_sums[column_count + a] += value
                    for p in range(entry_count):
                        product_row[row[p]] += value
                    for b in range(a + 1):
                        product_row[column_count + b] += value * dense[b]
            for index in range(compensation.size):
                compensation[index], high[triangle_size + index] = (
                    compensation[index] + high[triangle_size + index],
                    0.0,
                )
        _count_pairs(block_indices, max_row_entries, block_row_count, row_offsets, counts)
    for index in range(triangle_size):
        high[index] = counts[index]
    for j in range(column_count):  # the square of 1 is 1
        for k in range(column_count + dense_count, column_count + dense_count + class_count):
            high[get_triangle_offset(j) + j] += compensation[
                get_triangle_offset(k) + j - triangle_size
            ]


@inline_helper
def _split_value(value: float, split_constant: float) -> tuple[float, float]:
    """Split `value` into a multiple of the last bit of `split_constant`, and the remainder."""
    multiple = (value + split_constant) - split_constant
    return multiple, value - multiple


@kernel
def add_residual_sums(
    entries: CSRArrays,
    dense_columns: FloatArray,
    origin: FloatArray,
    coef: FloatArray,
    prediction_at_origin: FloatArray,
    sums: FloatArray,
) -> None:
    """Compute `sums.add_residual_sums`, into zero-initialized `sums`.

    Every term is split at the same bit, chosen so that the high parts sum exactly.
    """
    (indptr, columns, _), (target_count, column_count), lane_count = (
        get_entry_pointers(entries),
        coef.shape,
        get_lane_count(sums),
    )
    base, split_buffers = np.empty(2 * lane_count), np.empty((2, 2 * column_count + 2))
    for t in range(target_count):
        split_coef, column_sums = (
            offset_pointer(split_buffers[0], 0),
            offset_pointer(split_buffers[1], 0),
        )
        constant, error = compute_intercept(origin, coef, prediction_at_origin, t)
        store(base, 0, constant)
        store(base, lane_count, error)
        residual_bound = 0.0
        for i in range(len(dense_columns)):
            residual_bound = max(residual_bound, abs(dense_columns[i, t]))
        residual_bound += abs(base[0])
        for j in range(column_count):
            residual_bound += abs(coef[t, j])
        split_constant = 4 * len(dense_columns) * residual_bound
        for j in range(column_count):
            split_coef[2 * j], split_coef[2 * j + 1] = _split_value(coef[t, j], split_constant)
        base_high, base_low = _split_value(base[0], split_constant)
        base_low += base[lane_count]
        split_buffers[1] = sum_of_squares = squares_error = total_high = total_low = 0.0
        for i in range(len(dense_columns)):
            first, last = indptr[i], indptr[i + 1]
            high, low = _split_value(dense_columns[i, t], split_constant)
            high, low = high - base_high, low - base_low
            for p in range(first, last):
                pair = offset_pointer(split_coef, 2 * np.int64(columns[p]))
                high, low = high - pair[0], low - pair[1]
            for p in range(first, last):
                pair = offset_pointer(column_sums, 2 * np.int64(columns[p]))
                pair[0], pair[1] = pair[0] + high, pair[1] + low
            total_high, total_low = total_high + high, total_low + low
            sum_of_squares, squares_error = add_compensated(
                sum_of_squares, squares_error, (high + low) * (high + low)
            )
        column_sums[2 * column_count], column_sums[2 * column_count + 1] = total_high, total_low
        for j in range(column_count + 1):
            sums[t, j, 0, 0], sums[t, j, 1, 0] = add_compensated(
                split_buffers[1, 2 * j], 0.0, split_buffers[1, 2 * j + 1]
            )
        sums[t, column_count + 1, 0, 0], sums[t, column_count + 1, 1, 0] = (
            sum_of_squares,
            squares_error,
        )
